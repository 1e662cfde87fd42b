"""One run as the command lines of its parts, which every platform starts in its own way."""

import re
import zlib
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rollmq.brokers.control.redis_url import SENTINEL_PASSWORD
from rollmq.brokers.security.credentials import PASSWORD
from rollmq.brokers.security.listeners import TOKEN, parse_address

REDIS_PORT, BROKER_PORT = 6379, 5555
GRACE_SECONDS = 60  # for a worker to drain, and for the learner to save
HEARTBEAT = "/tmp/heartbeat"
ALIVE = ["sh", "-c", f"find {HEARTBEAT} -mmin -1 | grep -q ."]
REDIS_IMAGE = "redis:7.2"

Role = Literal["redis", "broker", "worker", "learner"]


class Part(NamedTuple):
    """A service. Each of the learner's ranks has a broker and workers of its own."""

    role: Role
    rank: int | None = None

    @property
    def name(self) -> str:
        return self.role if self.rank is None else f"{self.role}-{self.rank}"


class Resources(NamedTuple):
    cpus: int
    memory: int  # MiB
    gpus: int = 0


@dataclass(frozen=True)
class DeploymentSpec:
    env: str | None  # none if only external simulators make steps
    flags: tuple[str, ...]  # of `rollmq train`, without those that say where it runs
    worker_flags: tuple[str, ...]  # those that name code, which a worker takes from nobody else
    run: str
    keys: str  # their folder
    redis: str | None  # the URL of the user's own
    listeners: dict[str, str]  # for external simulators: an address by its flag's name, `listen` or `rllink`
    tls_files: dict[str, str]  # the gateway's: a path by its flag's name, `tls-cert` or `tls-key`
    ranks: int
    workers: int  # of all ranks together
    procs: int
    memory: int  # MiB for each worker process
    threads: int
    gpu: bool
    worker_gpu: bool
    worker_image: str
    learner_image: str

    @property
    def name(self) -> str:
        """Fit for DNS and for a path. Two runs' names never become one."""
        slug = re.sub(r"[^a-z0-9]+", "-", self.run.lower())[:30].strip("-")
        return f"rollmq-{slug}" if slug == self.run else f"rollmq-{slug}-{zlib.crc32(self.run.encode()):08x}"

    @property
    def parts(self) -> list[Part]:
        redis = [] if self.redis else [Part("redis")]
        return [*redis, *self.parts_of("broker"), *self.parts_of("worker"), Part("learner")]

    def parts_of(self, role: Literal["broker", "worker"]) -> list[Part]:
        if role == "worker" and not self.workers:
            return []
        return [Part(role, rank) for rank in range(self.ranks)] if self.ranks > 1 else [Part(role)]

    def words(self, part: Part) -> list[str]:
        """A part's command, up to the flags that depend on the platform."""
        env = [self.env] if self.env else []
        own = {
            "broker": ["broker"],
            "worker": ["worker", *env, *self.worker_flags, f"--procs={self.procs}"],
            "learner": ["train", *env, *self.flags, "--workers=0", "--resume", "--json"],
        }
        torchrun = ["torchrun", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={self.ranks}", "-m", "--"]
        launcher = torchrun if part.role == "learner" and self.ranks > 1 else []
        run = self.run if part.rank is None else f"{self.run}/{part.rank}"
        return [*launcher, "rollmq", *own[part.role], f"--run={run}", "--connect-timeout=300"]

    def on_host(self, part: Part) -> list[str]:
        """The same outside a container, where a gateway listens at the very address that the user gave."""
        gateway = self.listeners | self.tls_files if part.role == "learner" else {}
        return [*self.words(part), *(f"--{name}={value}" for name, value in gateway.items())]

    def in_container(self, part: Part, host_prefix: str = "") -> list[str]:
        """A part's whole command, if hosts are named as their parts. Both platforms write a literal $ as $$."""
        if part.role == "redis":
            return ["redis-server", "/keys/redis.conf", "--dir", "/keys"]
        listeners = [f"--{name}=0.0.0.0:{port}" for name, port in self.client_ports.items()]
        listeners += [f"--{name}=/keys/{name}.pem" for name in self.tls_files]
        own = {
            "broker": [f"--bind=0.0.0.0:{BROKER_PORT}", f"--advertise={host_prefix}{part.name}:{BROKER_PORT}"],
            "worker": [f"--heartbeat={HEARTBEAT}"],
            "learner": [f"--heartbeat={HEARTBEAT}", f"--out=/runs/{self.name}", *listeners],
        }
        redis = self.redis or f"rediss://{host_prefix}redis:{REDIS_PORT}"
        words = [*self.words(part), f"--redis={redis}", f"--keys=/keys/{part.role}.key", *own[part.role]]
        return [word.replace("$", "$$") for word in words]

    @property
    def client_ports(self) -> dict[str, int]:
        return {name: parse_address(address, f"--{name}")[1] for name, address in self.listeners.items()}

    def secret_files(self, role: Role) -> dict[str, str]:
        """The path of each, by its name in a container's /keys."""
        names = ["redis.conf", "redis.pem"] if role == "redis" else [f"{role}.key"]
        tls = {f"{name}.pem": path for name, path in self.tls_files.items() if role == "learner"}
        return {name: f"{self.keys}/{name}" for name in names} | tls

    def secret_variables(self, role: Role) -> list[str]:
        """Those that it takes from the environment in which the user starts the run."""
        wanted = {
            PASSWORD: self.redis,
            SENTINEL_PASSWORD: "+sentinel://" in (self.redis or ""),
            TOKEN: role == "learner" and "listen" in self.listeners,
        }
        return [name for name, needed in wanted.items() if needed and role != "redis"]

    def image(self, role: Role) -> str:
        return {"redis": REDIS_IMAGE, "learner": self.learner_image}.get(role, self.worker_image)

    def resources(self, role: Role) -> Resources:
        if role == "worker":
            return Resources(self.procs, 128 + self.procs * self.memory, int(self.worker_gpu))
        if role == "learner":
            cpus = self.ranks * (self.threads + 1) + bool(self.listeners)
            return Resources(cpus, self.ranks * 8192, self.ranks * self.gpu)
        return Resources(1, 2048)
