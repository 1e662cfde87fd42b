"""Ray 2.41's own RLlink client, unmodified: whether it learns against rollmq, and how fast it runs."""

import argparse
import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import ENV, PPO, command, finish, free_address, last_json, spread, until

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
def ray_clients(python, address, count):
    """Each needs a working directory of its own, and tries to connect until somebody listens."""
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            client = subprocess.Popen([python, "-c", CLIENT, address.split(":")[1]], cwd=folder, **quiet)
            stack.enter_context(client)
            stack.callback(client.kill)
        yield


def training(address, out, *flags):
    return command("train", "--external", "--spaces-from", ENV, "--rllink", address, "--lag", 0, "--out", out, *flags)


def trained(python, count, *flags):
    with tempfile.TemporaryDirectory() as out, ray_clients(python, address := free_address(), count):
        return last_json(training(address, out, *flags, "--json"))


def send(link, message):
    link.sendall(b"%08d%b" % (len(body := json.dumps(message).encode()), body))


def receive(file):
    return file.read(int(file.read(8)))


def our_answers():
    """So that the server which does nothing gives the client the same network and the same length of chunk."""
    with tempfile.TemporaryDirectory() as out:
        arguments = training(address := free_address(), out, "--batch-steps", BATCH)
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


def idle_rate(python, answers):
    with socket.create_server(("127.0.0.1", 0)) as door, ray_clients(python, f":{door.getsockname()[1]}", 1):
        link, _ = door.accept()
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with link, link.makefile("rb") as file:
            for answer in answers:
                receive(file)
                send(link, answer)
            for steps in (BATCH, BATCHES * BATCH):
                started = time.perf_counter()
                for _ in range(steps // answers[1]["env_steps_per_sample"]):
                    receive(file)
                    send(link, answers[2])
            return BATCHES * BATCH / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--venv", type=Path, default=Path(__file__).parent.parent / "build/ray", help="made if absent")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    python, answers, rounds = ray_python(options.venv), our_answers(), []
    # A rate of 0 keeps the policy, and so the episodes' length, as on the other side. The update takes as long.
    flags = "--batch-steps", BATCH, "--iterations", 1 + BATCHES, *PPO, "--set", "lr=0"
    for _ in range(options.rounds):
        rounds.append((trained(python, 1, *flags)["steps_per_second"], idle_rate(python, answers)))
        print([round(rate) for rate in rounds[-1]], flush=True)
    returns = {count: round(trained(python, count, "--steps", 150_000)["mean_return"], 1) for count in (1, 4)}
    ratio = spread([ours / idle for ours, idle in rounds])
    rates = dict(
        zip(("rollmq", "idle server"), (spread(rates, None) for rates in zip(*rounds, strict=True)), strict=True)
    )
    targets = {f"{count} at once reach 450": value >= 450 for count, value in returns.items()}
    targets["80% of the rate against a server that does nothing"] = ratio["median"] >= 0.8
    finish("rllink", {"steps_per_second": rates, "ratio": ratio, "mean_return_by_clients": returns}, targets)


if __name__ == "__main__":
    main()
