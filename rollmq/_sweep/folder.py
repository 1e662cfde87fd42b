"""A sweep's folder. Whenever the process dies, what is in it can be resumed."""

import contextlib
import json
import logging
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec

from rollmq._sweep.config_file import to_toml
from rollmq._sweep.records import Plan, Trial, ranked
from rollmq.brokers.system import try_lock
from rollmq.learner.storage.file_io import read_bytes, replace_file
from rollmq.schemas.errors import Error, Timeout, UsageError, check_format
from rollmq.schemas.run_file_names import LOCK, SETTINGS

log = logging.getLogger("rollmq")

FORMAT = 1
STATE, BEST, CONFIGS, RUNS, LOGS = "sweep.json", "best.toml", "configs", "runs", "logs"
RUNS_LOCK = ".runs.lock"
LEFTOVER_SECONDS = 60.0


def read_sweep(path: Path) -> tuple[Plan, list[Trial]]:
    try:
        stored = json.loads(read_bytes(path / STATE, 1 << 30))
        check_format(path, stored["format"], FORMAT)
        return msgspec.convert(stored["plan"], Plan), msgspec.convert(stored["trials"], list[Trial])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise Error(f"{path / STATE} is damaged: {error}. Restore a copy, or choose another --out.") from None


class SweepFolder:
    """Holding one keeps any other sweep out of it, and any learner."""

    def __init__(self, path: Path, resume: bool) -> None:
        self.path, self._new = path, not path.exists()
        if path.exists() and not path.is_dir():
            raise UsageError(f"{path} is a file. Give --out a folder.")
        with self.writing():
            path.mkdir(parents=True, exist_ok=True)
            self._lock = (path / LOCK).open("a")
        if not try_lock(self._lock):
            self._lock.close()
            raise Error(f"Another sweep or learner is running in {path}. Stop it, or choose another --out.")
        self.holds_sweep = (path / STATE).exists()
        taken = [name for name in (SETTINGS, BEST, CONFIGS, RUNS, LOGS) if (path / name).exists()]
        if self.holds_sweep and not resume:
            self.close()
            raise UsageError(f"{path} already holds a sweep. Continue it with --resume, or choose another --out.")
        if taken and not self.holds_sweep:
            self.close()
            raise UsageError(f"{path} holds {taken[0]} but no sweep, and might be overwritten. Choose another --out.")

    def lock_for_runs(self) -> IO[str]:
        """Each run inherits this file, so it is free once those of a sweep that was killed have ended."""
        with self.writing():
            lock = (self.path / RUNS_LOCK).open("a")
        started, told = time.monotonic(), False
        while not try_lock(lock):
            if not told:
                log.info("Waiting for the runs of the last sweep in %s to end", self.path)
                told = True
            if time.monotonic() - started > LEFTOVER_SECONDS:
                lock.close()
                raise Timeout(f"A run of an earlier sweep still trains in {self.path / RUNS}. Stop it.")
            time.sleep(0.1)
        return lock

    def config(self, trial: Trial) -> Path:
        return self.path / CONFIGS / f"trial-{trial.number}.toml"

    def run(self, trial: Trial, seed: int) -> Path:
        return self.path / RUNS / f"trial-{trial.number}-seed-{seed}"

    def log(self, trial: Trial, seed: int) -> Path:
        return self.path / LOGS / f"trial-{trial.number}-seed-{seed}.log"

    def save(self, plan: Plan, trials: list[Trial]) -> None:
        stored = msgspec.to_builtins({"format": FORMAT, "plan": plan, "trials": trials})
        with self.writing():
            replace_file(self.path / STATE, json.dumps(stored, indent=2).encode() + b"\n")
            for trial in trials:
                if not self.config(trial).exists():
                    replace_file(self.config(trial), _config_text(plan, trial))

    def save_best(self, plan: Plan, trials: list[Trial]) -> Path | None:
        """Returns the file that has the best settings. It replaces only a copy of another trial's config file."""
        complete = [trial for trial in ranked(trials, plan.direction) if trial.state == "complete"]
        if not complete:
            return None
        path = self.path / BEST
        with self.writing():
            found = path.read_bytes() if path.exists() else None
            if found is not None and not any(found == self.config(trial).read_bytes() for trial in complete):
                return self.config(complete[0])
            if found != (text := self.config(complete[0]).read_bytes()):
                replace_file(path, text)
        return path

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Error(f"Cannot write to {self.path}: {error.strerror}. Make room, or choose another --out.") from None

    def close(self) -> None:
        with contextlib.suppress(OSError), self._lock:
            (self.path / LOCK).unlink()
            if self._new:
                self.path.rmdir()  # fails, as it should, unless the sweep never started


def _config_text(plan: Plan, trial: Trial) -> bytes:
    env = shlex.quote(plan.env) if plan.env and plan.env.isprintable() else "ENV"
    return (
        f"# Trial {trial.number}, for: rollmq train {env} --config FILE\n{to_toml(plan.config(trial.values))}".encode()
    )
