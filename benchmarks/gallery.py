"""Whether real simulators pass `rollmq check`, train, and end on the same weights when their worker is killed.

python benchmarks/gallery.py [NAME ...]

Each is installed in a venv of its own under build/gallery, on top of a rollmq without extras. No speed is measured.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path
from typing import NamedTuple

import psutil
from common import children, finish, iterations

ROOT = Path(__file__).resolve().parent.parent
BUILD, RESULTS = ROOT / "build/gallery", ROOT / "benchmarks/results/gallery.json"
ITERATIONS, KILL_AFTER, SECONDS = 6, 3, 900
MARK = "ROLLMQ_GALLERY"  # in the environment of every process of a run

CLEAN = os.environ | {"PYTHONPATH": ""}


class Simulator(NamedTuple):
    install: str  # the arguments of pip
    env: str  # ENV and its flags
    horizon: int  # long enough for an episode to end before the kill
    packages: str  # those whose versions are recorded
    prepare: str = ""  # a script to run first


ALONE = "--env-concurrency processes"
SIMULATORS = {
    "dm_control": Simulator('"shimmy[dm-control]"', "shimmy:dm_control/cartpole-swingup-v0", 450, "dm-control shimmy"),
    "openspiel": Simulator(
        '"shimmy[openspiel]"',
        "shimmy:OpenSpielCompatibilityV0 --env-arg game_name=backgammon --reseed-steps 0",
        100,
        "open-spiel shimmy",
    ),
    "minigrid": Simulator("minigrid", "minigrid:MiniGrid-Empty-5x5-v0", 128, "minigrid"),
    "highway": Simulator("highway-env", "highway_env:highway-fast-v0", 16, "highway-env"),
    "sumo": Simulator(
        "sumo-rl eclipse-sumo libsumo", f"examples/gallery/traffic_light.py:make {ALONE}", 64, "sumo-rl libsumo"
    ),
    "vizdoom": Simulator(
        "vizdoom",
        "vizdoom.gymnasium_wrapper:VizdoomBasic-v1 --env-arg frame_skip=4 --env-arg screen_resolution=RES_160X120",
        32,
        "vizdoom",
    ),
    "bluesky": Simulator(
        "bluesky-gym", f"examples/gallery/descent.py:make {ALONE}", 16, "bluesky-gym bluesky-simulator"
    ),
    "fmu": Simulator('".[fmu]"', "fmu:tank.fmu --config examples/fmu/tank.toml", 256, "fmpy", "examples/fmu/build.py"),
}


def site_packages(folder):
    return Path(sysconfig.get_path("purelib", "venv", {"base": folder}))


def linked_torch():
    """A folder with this Python's torch alone, which saves gigabytes. It is in no venv, so pip never changes it."""
    folder = BUILD / "torch/site-packages"  # under another name, rollmq would take it for the user's own code
    folder.mkdir(parents=True, exist_ok=True)
    torch = importlib.metadata.distribution("torch")
    for name in {file.parts[0] for file in torch.files} - {".."}:
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(torch.locate_file(name))
    return folder


def install(name, *arguments):
    """Returns the venv's Python."""
    folder, wanted = BUILD / name, shlex.join(arguments)
    python, done = folder / "bin/python", folder / "installed"
    if name == "rollmq" or not done.exists() or done.read_text() != wanted:  # its kernels may have changed
        venv.create(folder, symlinks=True)
        base = linked_torch() if name == "rollmq" else site_packages(BUILD / "rollmq")  # pip adds only what it lacks
        (site_packages(folder) / "base.pth").write_text(f"import site; site.addsitedir({str(base)!r})")
        pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet"]
        editable = ["-e"] * arguments[-1].startswith(".")  # a copy of rollmq would go out of date
        subprocess.run([*pip, *arguments[:-1], *editable, arguments[-1]], cwd=ROOT, env=CLEAN, check=True)
        done.write_text(wanted)
    return python


class Bench:
    """Runs one simulator's commands in a folder that looks like a clone."""

    def __init__(self, python, folder):
        self.python, self.folder = python, folder
        (folder / "examples").symlink_to(ROOT / "examples")
        (home := BUILD / "home").mkdir(exist_ok=True)  # BlueSky keeps its settings and caches there
        self.environment = CLEAN | {"HOME": str(home), MARK: str(folder)}

    def run(self, *arguments, meanwhile=lambda process: None):
        """Returns the exit status, and what it printed to each stream."""
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            command = [self.python, *map(str, arguments)]
            with subprocess.Popen(command, cwd=self.folder, env=self.environment, stdout=out, stderr=err) as process:
                try:
                    meanwhile(process)
                    process.wait(SECONDS)
                finally:
                    process.kill()
            out.seek(0)
            err.seek(0)
            printed = out.read(), err.read()
        print(f"$ python {shlex.join(command[1:])}", *printed, sep="\n", file=sys.stderr, flush=True)
        return process.returncode, *printed

    def check(self, env):
        _, out, _ = self.run("-m", "rollmq", "check", *env)
        return dict(re.findall(r"^(\w+) +(ok|FAILED)\b", out, re.M))

    def train(self, flags, name, kill=False):
        def kill_the_worker(learner):
            deadline = time.monotonic() + SECONDS
            while learner.poll() is None and time.monotonic() < deadline:
                if iterations(self.folder / name) >= KILL_AFTER:
                    return [worker.kill() for worker in children(learner.pid, "rollmq.workers")]
                time.sleep(0.005)

        arguments = "-m", "rollmq", "train", *flags, "--out", name, "--json"
        status, out, err = self.run(*arguments, meanwhile=kill_the_worker if kill else lambda _: None)
        if status:
            return {"error": err.strip().rpartition("\n")[2] or f"status {status}"}
        summary = json.loads(out.splitlines()[-1])
        result = {key: summary[key] for key in ("steps", "mean_return", "weights_sha256", "bit_exact")}
        return result | {"deaths": len(re.findall("died of SIGKILL", err))}

    def processes_left(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                found += [process] * (process.environ().get(MARK) == str(self.folder))
        return [process.name() for process in psutil.wait_procs(found, timeout=10)[1]]


def try_simulator(name, simulator):
    python, env = install(name, *shlex.split(simulator.install)), shlex.split(simulator.env)
    short = f"--envs 2 --workers 1 --horizon {simulator.horizon} --iterations {ITERATIONS} --set epochs=1"
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(python, Path(folder))
        script = "import sys, importlib.metadata as m; print(*map(m.version, sys.argv[1:]))"
        packages = simulator.packages.split()
        versions = dict(zip(packages, bench.run("-c", script, *packages)[1].split(), strict=True))
        if simulator.prepare:
            bench.run(simulator.prepare)
        checked = bench.check(env)
        calm = bench.train([*env, *short.split()], "calm")
        killed = bench.train([*env, *short.split()], "killed", kill=True)
        left = bench.processes_left()
    exact = bool(killed.get("deaths") and killed["bit_exact"] and killed | {"deaths": 0} == calm)
    commands = {"install": f"pip install {simulator.install}", "command": f"rollmq train {simulator.env}"}
    results = {"check": checked, "calm": calm, "killed": killed, "processes_left": left, "recovers_exactly": exact}
    return commands | {"shortened_by": short, "versions": versions} | results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Default: all of {', '.join(SIMULATORS)}.")
    names = parser.parse_args().names or list(SIMULATORS)
    if unknown := set(names) - SIMULATORS.keys():
        parser.error(f"there is no simulator {', '.join(sorted(unknown))}")
    install("rollmq", "-c", "constraints.txt", ".")
    found = {name: try_simulator(name, SIMULATORS[name]) for name in names}
    found = (json.loads(RESULTS.read_text())["simulators"] if RESULTS.exists() else {}) | found
    found = {name: found[name] for name in SIMULATORS if name in found}
    targets = {
        f"{name} passes `check`, recovers exactly and leaves no process": set(one["check"].values()) == {"ok"}
        and one["recovers_exactly"]
        and not one["processes_left"]
        for name, one in found.items()
    }
    finish("gallery", {"simulators": found}, targets)


if __name__ == "__main__":
    main()
