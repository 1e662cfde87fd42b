"""Trains and evaluates through the `rollmq` command, and holds the returns against their targets.

Run it as `python benchmarks/learning.py [NAME ...]`. It exits with 1 on a miss. `--record` keeps the figures in
results/learning.json, and the curves that plot.py draws in results/curves.json.
"""

import argparse
import json
import platform
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from rollmq.learner.algorithms import defaults

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks/results/learning.json"
CURVES = ROOT / "benchmarks/results/curves.json"
SEEDS = (0, 1, 2)
CURVE_POINTS = 40


class Figure(NamedTuple):
    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )

    def __str__(self) -> str:
        bounds = [
            f"{word} {v}" for word, v in (("at least", self.at_least), ("at most", self.at_most)) if v is not None
        ]
        verdict = f"  {'ok' if self.met else 'MISSED'}: {', '.join(bounds)}" if bounds else ""
        return f"  {self.name:<52}{self.value:9.2f}{verdict}"


class Lab:
    """Runs commands, and keeps them for the record."""

    def __init__(self, folder: Path, workers: int, engine: str) -> None:
        self._folder, self._workers, self._engine = folder, workers, engine
        self.commands: list[dict[str, Any]] = []
        self.training_logs: list[str] = []
        self.curves: dict[str, list[list[list[float]]]] = {}  # by label: for each seed, pairs of steps and return

    def train(self, arguments: str, curve: str = "") -> Path:
        out = self._folder / str(len(self.commands))
        self._run(["train", "--out", str(out), "--engine", self._engine], f"train {arguments}", arguments)
        if curve:
            lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
            points = [[line["steps"], round(line["mean_return"], 1)] for line in lines if line["mean_return"]]
            self.curves.setdefault(curve, []).append(points[:: -max(len(points) // CURVE_POINTS, 1)][::-1])
        return out

    def eval(self, run: Path, arguments: str) -> dict[str, Any]:
        return self._run(["eval", str(run)], f"eval DIR {arguments}", arguments)

    def _run(self, start: list[str], shown: str, arguments: str) -> dict[str, Any]:
        command = [sys.executable, "-m", "rollmq", *start, *shlex.split(arguments), "--workers", str(self._workers)]
        began = time.monotonic()
        done = subprocess.run([*command, "--json"], cwd=ROOT, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"rollmq {shown} failed:\n{done.stderr}")
        if start[0] == "train":
            self.training_logs.append(done.stderr)
        summary = json.loads(done.stdout.splitlines()[-1])
        facts = {key: summary[key] for key in ("steps", "weights_sha256") if key in summary}
        self.commands.append({"command": f"rollmq {shown}", "seconds": round(time.monotonic() - began), **facts})
        return summary


def _defaults(lab: Lab, env: str, target: float) -> Iterator[Figure]:
    for seed in SEEDS:
        run = lab.train(f"{env} --seed {seed}")
        yield Figure(f"seed {seed}", lab.eval(run, "--episodes 100")["mean_return"], at_least=target)


def cartpole(lab: Lab) -> Iterator[Figure]:
    return _defaults(lab, "CartPole-v1", 475)


def pendulum(lab: Lab) -> Iterator[Figure]:
    return _defaults(lab, "Pendulum-v1", -250)


def minigrid(lab: Lab) -> Iterator[Figure]:
    yield from _defaults(lab, "minigrid:MiniGrid-Empty-5x5-v0", 0.9)
    said = sum("does not read obs['mission']" in log for log in lab.training_logs)
    yield Figure("runs that name the key which they do not read", said, at_least=len(SEEDS))


def unaided(lab: Lab) -> Iterator[Figure]:
    """How often PPO reaches those two targets with its plain defaults, in place of their presets."""
    for env, target in (("CartPole-v1", 475), ("Pendulum-v1", -250)):
        plain = (f"--set {key}={json.dumps(getattr(defaults.PPO, key))}" for key in defaults.PRESETS["ppo"][env]["set"])
        flags = " ".join([env, *plain])
        runs = (lab.train(f"{flags} --seed {seed}") for seed in range(10))
        returns = [lab.eval(run, "--episodes 100")["mean_return"] for run in runs]
        yield Figure(f"{env}, seeds of 10 that reach {target}", sum(value >= target for value in returns))
        yield Figure(f"{env}, the worst seed", min(returns))


def maml(lab: Lab) -> Iterator[Figure]:
    tasks = "--tasks examples/navigation.py:sample_tasks"
    run = lab.train(f"examples/navigation.py:Navigation --algo maml {tasks} --iterations 100 --envs 400")
    # The tasks are unseen, because `eval` draws them with a seed of its own.
    for actions, flag in (("most likely", ""), ("sampled", " --stochastic")):
        summary = lab.eval(run, f"{tasks} --adapt-steps 1 --episodes 400{flag}")
        yield Figure(f"before adaptation, {actions} actions", summary["return_before_adaptation"])
        yield Figure(f"after one step, {actions} actions", summary["mean_return"], at_least=-15)


def spread(lab: Lab) -> Iterator[Figure]:
    """Returns are one agent's. Untrained, the most likely actions drift away, and sampled ones stay near."""
    untrained = lab.train("examples/spread.py:spread --iterations 1 --set lr=0")
    trained = lab.train("examples/spread.py:spread --set gamma=0.9")
    for name, run, target in (("untrained", untrained, None), ("trained", trained, -25)):
        for actions, flag in (("most likely", ""), ("sampled", " --stochastic")):
            summary = lab.eval(run, f"--episodes 200{flag}")
            yield Figure(f"{name}, {actions} actions", summary["mean_return"], at_least=target)


def mappo(lab: Lab) -> Iterator[Figure]:
    """The runs of `spread`, with and without the env's state in the critic. It has no target."""
    for name, flag in (("own observation", ""), ("with the state", " --critic-only state")):
        returns = []
        for seed in SEEDS:
            run = lab.train(f"examples/spread.py:spread --set gamma=0.9 --seed {seed}{flag}")
            returns.append(lab.eval(run, "--episodes 500")["mean_return"])
            yield Figure(f"{name}, seed {seed}", returns[-1])
            last_lines = (run / "metrics.jsonl").read_text().splitlines()[-10:]
            explained = statistics.mean(json.loads(line)["explained_variance"] for line in last_lines)
            yield Figure(f"{name}, seed {seed}, explained variance", explained)
        yield Figure(f"{name}, mean", statistics.mean(returns))


def tictactoe(lab: Lab) -> Iterator[Figure]:
    run = lab.train("examples/tictactoe.py:tictactoe --self-play 10")
    summary = lab.eval(run, "--opponent random --episodes 1000")
    yield Figure("won against a random player", summary["won"], at_least=0.85)
    yield Figure("lost", summary["lost"])


def memory(lab: Lab) -> Iterator[Figure]:
    for name, flag, bound in (("GRU", " --set recurrent=gru", {"at_least": 0.95}), ("MLP", "", {"at_most": 0.2})):
        run = lab.train(f"examples/memory.py:Recall --steps 20000{flag}")
        yield Figure(name, lab.eval(run, "--episodes 400")["mean_return"], **bound)


def flush(lab: Lab) -> Iterator[Figure]:
    """Measured by `eval`: in training, a flushed run sees no episode that is longer than the horizon."""
    for name, flag in (("without flushing", ""), ("with flushing", " --flush-every-iteration")):
        returns = []
        for seed in range(5):
            run = lab.train(f"CartPole-v1 --algo a2c --seed {seed}{flag}")
            returns.append(lab.eval(run, "--episodes 32")["mean_return"])
            yield Figure(f"{name}, seed {seed}", returns[-1])
        yield Figure(f"{name}, mean", statistics.mean(returns))
        yield Figure(f"{name}, standard deviation", statistics.stdev(returns))


def _preset(lab: Lab, arguments: str, target: float, label: str, seeds: Sequence[int] = SEEDS) -> list[Figure]:
    runs = [lab.train(f"{arguments} --seed {seed}", label) for seed in seeds]
    returns = [lab.eval(run, "--episodes 50")["mean_return"] for run in runs]
    each = [Figure(f"{label}, seed {seed}", value) for seed, value in zip(seeds, returns, strict=True)]
    return [*each, Figure(f"{label}, median", statistics.median(returns), at_least=target)]


def impala(lab: Lab) -> Iterator[Figure]:
    for mode in ("--lag 0", "--stream"):
        yield from _preset(lab, f"CartPole-v1 --algo impala {mode}", 475, mode)


def dqn(lab: Lab) -> Iterator[Figure]:
    yield from _preset(lab, "CartPole-v1 --algo dqn", 475, "--lag 0")


def sac(lab: Lab) -> Iterator[Figure]:
    yield from _preset(lab, "Pendulum-v1 --algo sac", -200, "--lag 0")


def acrobot(lab: Lab) -> Iterator[Figure]:
    yield from _preset(lab, "Acrobot-v1", -100, "--lag 0")


def lander(lab: Lab) -> Iterator[Figure]:
    """Within noise means that the two modes' ranges overlap, and that no seed of either falls short."""
    modes = [_preset(lab, f"LunarLander-v3 {mode}", 200, mode) for mode in ("--lag 0", "--lag 1")]
    yield from (*modes[0], *modes[1])
    lows, highs = ([pick(figure.value for figure in figures) for figures in modes] for pick in (min, max))
    yield Figure("the worst seed", min(lows), at_least=200)
    yield Figure("the gap between the modes' ranges", max(lows) - min(highs), at_most=0)


def cheetah(lab: Lab) -> Iterator[Figure]:
    yield _preset(lab, "HalfCheetah-v5", 1400, "--lag 0", [0])[-1]._replace(name="seed 0")


def hopper(lab: Lab) -> Iterator[Figure]:
    yield from _preset(lab, "Hopper-v5", 2000, "--lag 0")


_PRESETS = (impala, dqn, sac, acrobot, lander, cheetah, hopper)
EXPERIMENTS: dict[str, Callable[[Lab], Iterator[Figure]]] = {
    function.__name__: function
    for function in (cartpole, pendulum, unaided, *_PRESETS, maml, spread, mappo, tictactoe, memory, minigrid, flush)
}


def record(name: str, figures: list[Figure], lab: Lab) -> None:
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    results[name] = {
        "figures": [
            {key: round(v, 3) if isinstance(v, float) else v for key, v in figure._asdict().items() if v is not None}
            for figure in figures
        ],
        "met": all(figure.met for figure in figures),
        "commands": lab.commands,
        "machine": platform.machine(),
        "versions": {package: version(package) for package in ("torch", "onnxruntime", "gymnasium")},
    }
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    if lab.curves:
        curves = (json.loads(CURVES.read_text()) if CURVES.exists() else {}) | {name: lab.curves}
        CURVES.write_text(json.dumps(curves, separators=(",", ":")) + "\n")


def run_experiment(name: str, workers: int, engine: str) -> tuple[list[Figure], Lab]:
    with tempfile.TemporaryDirectory() as folder:
        lab, figures = Lab(Path(folder), workers, engine), []
        for figure in EXPERIMENTS[name](lab):
            print(f"{name:<10}{figure}", flush=True)
            figures.append(figure)
    return figures, lab


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(EXPERIMENTS)}; by default all")
    parser.add_argument("--workers", type=int, default=1, help="changes the time taken, and no figure")
    parser.add_argument("--parallel", type=int, default=1, help="how many experiments go on at one time")
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--engine", default="auto", help="the record keeps the figures of any other apart")
    options = parser.parse_args()
    for name in set(options.names) - EXPERIMENTS.keys():
        parser.error(f"no experiment is called {name!r}. Choose from: {', '.join(EXPERIMENTS)}")
    names, missed = options.names or list(EXPERIMENTS), False
    with ThreadPoolExecutor(options.parallel) as pool:
        results = pool.map(partial(run_experiment, workers=options.workers, engine=options.engine), names)
        for name, (figures, lab) in zip(names, results, strict=True):
            missed |= not all(figure.met for figure in figures)
            if options.record:
                record(name if options.engine == "auto" else f"{name}, {options.engine}", figures, lab)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
