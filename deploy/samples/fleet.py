"""Runs the learner, its brokers and any Redis here, and the workers as actors on the Ray cluster."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ray

KEYS = Path("keys").absolute()
REDIS = None  # the URL of your own, or None to start one
PORT = int(os.environ.get("ROLLMQ_PORT", 7379))  # Redis's; each broker takes the next two
ACTORS, PROCS, GPUS = 2, 1, 0
PASSED_ON = ["OMP_NUM_THREADS"]  # the environment variables that workers get from here
OUT = "runs/rollmq-sample"
BROKERS = [
    [
        "rollmq",
        "broker",
        "--run=sample",
        "--connect-timeout=300",
    ],
]
WORKERS = [
    [
        "rollmq",
        "worker",
        "CartPole-v1",
        "--procs=1",
        "--run=sample",
        "--connect-timeout=300",
    ],
]
LEARNER = [
    "rollmq",
    "train",
    "CartPole-v1",
    "--envs=32",
    "--lag=1",
    "--steps=200000",
    "--workers=0",
    "--resume",
    "--json",
    "--run=sample",
    "--connect-timeout=300",
]
MODULES = {"rollmq": "rollmq", "torchrun": "torch.distributed.run"}
MAX_EXITS, STEADY_SECONDS = 3, 60


class Process:
    """It gets SIGTERM if this one dies."""

    def __init__(self, command, **options):
        name, *words = command
        self.command = [sys.executable, "-m", MODULES[name], *words] if name in MODULES else command
        self.options, self.exits = options, 0
        self.start()

    def start(self):
        for fd in self.options.get("pass_fds", ()):
            os.lseek(fd, 0, os.SEEK_SET)  # on macOS, whoever opens /dev/fd/N shares its position
        self.process, self.started = subprocess.Popen(self.command, **self.options), time.monotonic()
        # However this process ends, the pipe closes.
        guard = ["sh", "-c", f"read _ || kill {self.process.pid}"]
        self.guard = subprocess.Popen(guard, stdin=subprocess.PIPE, start_new_session=True)

    def keep_running(self):
        """Starts it again if it has ended. Returns its exit status once it has kept doing so."""
        if (status := self.process.poll()) is None or self.exits >= MAX_EXITS:
            return status
        self.stop()
        self.exits = self.exits + 1 if time.monotonic() - self.started < STEADY_SECONDS else 1
        if self.exits >= MAX_EXITS:
            return status
        print(f"Process {self.process.pid} ended with status {status}. Starting it again.", file=sys.stderr)
        self.start()

    def stop(self):
        self.process.terminate()
        self.process.wait()
        if self.guard.returncode is None:
            self.guard.communicate(b"\n")


@ray.remote(num_cpus=PROCS, num_gpus=GPUS, max_restarts=-1, max_task_retries=-1)
class Worker:
    def __init__(self, command, key, folder, variables):
        self.key = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  (it has no name, and goes with the actor)
        self.key.write(key)
        fd = self.key.fileno()
        folder = folder if os.path.isdir(folder) else None
        # Ray sets this to the actor's CPUs, which would give each of its processes a thread for all of them.
        env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"} | variables
        self.process = Process([*command, f"--keys=/dev/fd/{fd}"], pass_fds=[fd], cwd=folder, env=env)

    def keep_running(self):
        return self.process.keep_running()

    def stop(self):
        self.process.stop()


def watch(learner, servers, actors):
    """Until the learner ends, or can get no further."""
    asked, lost = {actor.keep_running.remote(): index for index, actor in enumerate(actors)}, set()
    while learner.process.poll() is None:
        for server in servers:
            if (status := server.keep_running()) is not None:
                sys.exit(f"Error: Redis or a broker keeps ending, with status {status}. The cause is above.")
        for answer in ray.wait(list(asked), num_returns=len(asked), timeout=0)[0] if asked else ():
            index = asked.pop(answer)
            if (status := ray.get(answer)) is None:
                asked[actors[index].keep_running.remote()] = index
                continue
            lost.add(index)
            print(f"Giving up on actor {index}: its workers keep ending, with status {status}.", file=sys.stderr)
            if lost.issuperset(range(index % len(WORKERS), ACTORS, len(WORKERS))):
                sys.exit("Error: A learner has no workers left. The cause is in the actors' output.")
        time.sleep(0.5)
    return learner.process.returncode


def main():
    ray.init(address="auto")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(130))
    host = ray.util.get_node_ip_address()
    redis, keys = "--redis=" + (REDIS or f"rediss://{host}:{PORT}"), f"--keys={KEYS}"
    commands = [["redis-server", KEYS / "redis.conf", "--dir", KEYS, "--bind", host, "--tls-port", str(PORT)]]
    commands = [] if REDIS else commands
    for rank, broker in enumerate(BROKERS):
        commands.append([*broker, redis, keys, f"--bind={host}:{PORT + 1 + 2 * rank}"])
    variables = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    given = (KEYS / "worker.key").read_bytes(), os.getcwd(), variables
    with contextlib.ExitStack() as stack:

        def keep(command):
            stack.callback((process := Process(command)).stop)
            return process

        servers = [keep(command) for command in commands]
        actors = [Worker.remote([*WORKERS[index % len(WORKERS)], redis], *given) for index in range(ACTORS)]
        if actors:
            stack.callback(lambda: ray.wait([actor.stop.remote() for actor in actors], num_returns=ACTORS, timeout=30))
        return watch(keep([*LEARNER, redis, keys, f"--out={OUT}"]), servers, actors)


if __name__ == "__main__":
    sys.exit(main())
