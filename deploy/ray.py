"""A Ray driver. It uses only the `rollmq` command, so it is the user's to change."""

import json

from rollmq.deploy.deployment_spec import DeploymentSpec

FILE = "fleet.py"

_SCRIPT = '''\
"""Runs Redis, the broker and the learner here, and the workers as actors on the Ray cluster."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import ray

KEYS = Path({keys}).absolute()
PORT = int(os.environ.get("ROLLMQ_PORT", 7379))  # Redis's; the broker takes the next two
WORKERS, PROCS = {deployment.workers}, {deployment.procs}
OUT = "runs/{deployment.name}"
BROKER = {broker}
WORKER = {worker}
LEARNER = {learner}


def start(command, **options):
    """The process gets SIGTERM if this one dies."""
    command = [sys.executable, "-m", *command] if command[0] == "rollmq" else command
    prctl = ctypes.CDLL(None).prctl
    return subprocess.Popen(command, preexec_fn=lambda: prctl(1, signal.SIGTERM), **options)


@ray.remote(num_cpus=PROCS, max_restarts=-1, max_task_retries=-1)
class Worker:
    def __init__(self, redis, key, folder):
        self.key = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  (it has no name, and goes with the actor)
        self.key.write(key)
        fd = self.key.fileno()
        folder = folder if os.path.isdir(folder) else None
        self.process = start([*WORKER, redis, f"--keys=/dev/fd/{{fd}}"], pass_fds=[fd], cwd=folder)

    def stop(self):
        self.process.terminate()
        self.process.wait()


def main():
    ray.init(address="auto")
    host = ray.util.get_node_ip_address()
    redis, keys = f"--redis=rediss://{{host}}:{{PORT}}", f"--keys={{KEYS}}"
    with contextlib.ExitStack() as stack:

        def keep(command):
            stack.callback((process := stack.enter_context(start(command))).terminate)
            return process

        keep(["redis-server", KEYS / "redis.conf", "--dir", KEYS, "--bind", host, "--tls-port", str(PORT)])
        keep([*BROKER, redis, keys, f"--bind={{host}}:{{PORT + 1}}"])
        workers = [Worker.remote(redis, (KEYS / "worker.key").read_bytes(), os.getcwd()) for _ in range(WORKERS)]
        stack.callback(lambda: ray.wait([worker.stop.remote() for worker in workers], num_returns=WORKERS, timeout=30))
        return keep([*LEARNER, redis, keys, f"--out={{OUT}}"]).wait()


if __name__ == "__main__":
    sys.exit(main())
'''


def steps(deployment: DeploymentSpec, file: str) -> list[str]:
    return [f"python {file}"]


def render(deployment: DeploymentSpec) -> str:
    commands = {role: _literal(deployment.words(role)) for role in ("broker", "worker", "learner")}
    return _SCRIPT.format(deployment=deployment, keys=_text(deployment.keys), **commands)


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _literal(words: list[str]) -> str:
    return "[\n" + "".join(f"    {_text(word)},\n" for word in words) + "]"
