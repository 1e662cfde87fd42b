"""One run as four command lines, which every platform starts in its own way."""

import re
import zlib
from dataclasses import dataclass

REDIS_PORT, BROKER_PORT = 6379, 5555
GRACE_SECONDS = 60  # for a worker to drain, and for the learner to save
HEARTBEAT = "/tmp/heartbeat"
ALIVE = ["sh", "-c", f"find {HEARTBEAT} -mmin -1 | grep -q ."]
REDIS_IMAGE = "redis:7.2"


@dataclass(frozen=True)
class DeploymentSpec:
    env: str
    flags: tuple[str, ...]  # of `rollmq train`, without those that say where it runs
    run: str
    keys: str  # their folder
    workers: int
    procs: int
    memory: int  # MiB for each worker process
    threads: int
    gpu: bool
    worker_image: str
    learner_image: str
    wrappers: tuple[str, ...] = ()  # which workers must name too

    @property
    def name(self) -> str:
        """Fit for DNS and for a path. Two runs' names never become one."""
        slug = re.sub(r"[^a-z0-9]+", "-", self.run.lower())[:30].strip("-")
        return f"rollmq-{slug}" if slug == self.run else f"rollmq-{slug}-{zlib.crc32(self.run.encode()):08x}"

    def words(self, role: str) -> list[str]:
        """A role's command, up to the flags that depend on the platform."""
        own = {
            "broker": ["broker"],
            "worker": ["worker", self.env, *(f"--wrapper={text}" for text in self.wrappers), f"--procs={self.procs}"],
            "learner": ["train", self.env, *self.flags, "--workers=0", "--resume", "--json"],
        }
        return ["rollmq", *own[role], f"--run={self.run}", "--connect-timeout=300"]

    def in_containers(self, redis: str, broker: str) -> dict[str, list[str]]:
        """Each role's whole command, given the two hosts' names. Both platforms write a literal $ as $$."""
        own = {
            "broker": [f"--bind=0.0.0.0:{BROKER_PORT}", f"--advertise={broker}:{BROKER_PORT}"],
            "worker": [f"--heartbeat={HEARTBEAT}"],
            "learner": [f"--heartbeat={HEARTBEAT}", f"--out=/runs/{self.name}"],
        }
        commands = {"redis": ["redis-server", "/keys/redis.conf", "--dir", "/keys"]} | {
            role: [*self.words(role), f"--redis=rediss://{redis}:{REDIS_PORT}", f"--keys=/keys/{role}.key", *flags]
            for role, flags in own.items()
        }
        return {role: [word.replace("$", "$$") for word in words] for role, words in commands.items()}

    def image(self, role: str) -> str:
        return {"redis": REDIS_IMAGE, "learner": self.learner_image}.get(role, self.worker_image)

    def limits(self, role: str) -> tuple[int, int]:
        """CPUs and MiB."""
        own = {"worker": (self.procs, 128 + self.procs * self.memory), "learner": (self.threads + 1, 8192)}
        return own.get(role, (1, 2048))


def secret_files(role: str) -> list[str]:
    return ["redis.conf", "redis.pem"] if role == "redis" else [f"{role}.key"]
