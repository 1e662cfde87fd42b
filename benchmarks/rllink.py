"""Whether Ray 2.41's own RLlink client, unmodified, learns against rollmq, and how fast RLlink clients run."""

import argparse
import contextlib
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import ENV, PPO, command, finish, free_address, last_json, spread, until
from rllink_client import receive, send

CLIENT = (
    "import sys; from ray.rllib.env.tcp_client_inference_env_runner import _dummy_client; "
    "_dummy_client(int(sys.argv[1]))"
)
BATCH, BATCHES = 4096, 8


def ray_python(venv):
    if not (python := venv / "bin/python").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "ray[rllib]==2.41.0", "onnxruntime"], check=True)
    return python.absolute()


@contextlib.contextmanager
def clients(program, address, count):
    """Each needs a working directory of its own, and tries to connect until somebody listens."""
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            client = subprocess.Popen([*program, address.split(":")[1]], cwd=folder, **quiet)
            stack.enter_context(client)
            stack.callback(client.kill)
        yield


def training(address, out, *flags):
    return command("train", "--external", "--spaces-from", ENV, "--rllink", address, "--out", out, *flags)


def trained(program, count, *flags):
    with tempfile.TemporaryDirectory() as out, clients(program, address := free_address(), count):
        return last_json(training(address, out, *flags, "--json"))


def returns_of(program, count):
    """A run of external clients cannot be repeated, so there are three."""
    returns = []
    for seed in range(3):
        with tempfile.TemporaryDirectory() as out:
            with clients(program, address := free_address(), count):
                last = last_json(training(address, out, "--lag", 0, "--steps", 150_000, "--seed", seed, "--json"))
            evaluation = last_json(command("eval", out, ENV, "--episodes", 50, "--workers", 1, "--json"))
        returns.append([round(summary["mean_return"], 1) for summary in (last, evaluation)])
    return dict(zip(("last 100 episodes", "evaluation"), zip(*returns, strict=True), strict=True))


def our_answers():
    """So that the server which does nothing gives the client the same network and the same length of chunk."""
    with tempfile.TemporaryDirectory() as out:
        arguments = training(address := free_address(), out, "--batch-steps", BATCH, "--lag", 0)
        with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as run, contextlib.ExitStack() as stack:
            stack.callback(run.terminate)
            until(Path(out, "policy.onnx").exists, "the run")
            host, port = address.split(":")
            file = stack.enter_context(
                (link := stack.enter_context(socket.create_connection((host, port)))).makefile("rb")
            )
            return [
                send(link, {"type": kind}) or json.loads(receive(file)) for kind in ("PING", "GET_CONFIG", "GET_STATE")
            ]


def idle_rate(program, answers):
    with socket.create_server(("127.0.0.1", 0)) as listener, clients(program, f":{listener.getsockname()[1]}", 1):
        link, _ = listener.accept()
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with link, link.makefile("rb") as file:
            for answer in answers:
                receive(file)
                send(link, answer)
            for steps in (BATCH, BATCHES * BATCH):
                started = time.perf_counter()
                for _ in range(steps // answers[1]["env_steps_per_sample"]):
                    while receive(file).startswith(b'{"type": "EPISODES",'):  # which has no answer
                        pass
                    send(link, answers[2])
            return BATCHES * BATCH / (time.perf_counter() - started)


def rates(program, answers, count, *mode):
    # A rate of 0 keeps the policy, and so the episodes' length, as on the other side. The update takes as long.
    flags = "--batch-steps", BATCH, "--iterations", 1 + BATCHES, *PPO, "--set", "lr=0", *mode
    rounds = [(trained(program, 1, *flags)["steps_per_second"], idle_rate(program, answers)) for _ in range(count)]
    ours, idle = (spread(each, None) for each in zip(*rounds, strict=True))
    return {"rollmq": ours, "idle server": idle, "ratio": spread([ours / idle for ours, idle in rounds])}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--venv", type=Path, default=Path(__file__).parent.parent / "build/ray", help="made if absent")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", choices=("off-policy", "on-policy", "learning"), help="the others stay as recorded")
    options = parser.parse_args()
    ray, answers = [ray_python(options.venv), "-c", CLIENT], our_answers()
    own = [sys.executable, Path(__file__).with_name("rllink_client.py").absolute()]
    recorded = json.loads((Path(__file__).parent / "results/rllink.json").read_text())
    speeds, returns = recorded["steps_per_second"], recorded["returns_by_clients"]
    for mode, program, flags in (("off-policy", own, ()), ("on-policy", ray, ("--lag", 0))):
        if options.only in (None, mode):
            speeds[mode] = rates(program, answers, options.rounds, *flags)
    print(speeds, flush=True)
    if options.only in (None, "learning"):
        returns = {count: returns_of(ray, count) for count in (1, 4)}
    targets = {f"{mode}, 80% of the idle server's rate": one["ratio"]["median"] >= 0.8 for mode, one in speeds.items()}
    for count, figures in returns.items():
        targets[f"{count} at once reach 450"] = all(statistics.median(each) >= 450 for each in figures.values())
    finish("rllink", {"steps_per_second": speeds, "returns_by_clients": returns}, targets)


if __name__ == "__main__":
    main()
