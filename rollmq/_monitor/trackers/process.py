"""A tracker's process. It reads the learner's messages from stdin, and hands them to the tracker's library."""

import fcntl
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import msgspec

from rollmq._monitor.trackers.messages import END_SECONDS, TRACKING, End, Point, Reply, Start, Status
from rollmq._monitor.trackers.mlflow_run import MlflowRun
from rollmq._monitor.trackers.wandb_run import WandbRun
from rollmq.workers.supervision.process_tree import TAG, process_tree


class TrackedRun(Protocol):
    def log(self, points: Sequence[Point]) -> None: ...
    def end(self, status: Status) -> None: ...


_RUNS: dict[str, Callable[[Start, Callable[[Reply], None]], TrackedRun]] = {"wandb": WandbRun, "mlflow": MlflowRun}


def relay(batches: Iterable[Sequence[Point | End]], run: TrackedRun, reply: Callable[[Reply], None]) -> None:
    status: Status = "failed"  # if the learner dies without a word
    for batch in batches:
        if points := [message for message in batch if isinstance(message, Point)]:
            try:
                run.log(points)
                reply(Reply(taken=len(points)))
            except Exception as error:  # the next ones may get through
                reply(Reply(refused=len(points), warning=f"Cannot send metrics. {_describe(error)}"))
        if isinstance(batch[-1], End):
            status = batch[-1].status
            break
    run.end(status)


def _batches(learner_pid: int) -> Iterator[list[Point | End]]:
    """All that has come since the last one, so that a slow tracker gets fewer and larger requests."""
    decoder, rest = msgspec.json.Decoder(Point | End), b""
    while True:
        if not select.select([0], [], [], 1)[0]:
            if os.getppid() != learner_pid:  # a process that it forked keeps the pipe open
                return
            continue
        if not (data := os.read(0, 1 << 20)):
            return
        *lines, rest = (rest + data).split(b"\n")
        if lines:
            yield [decoder.decode(line) for line in lines]


def _reply(reply: Reply) -> None:
    os.write(1, b"\n" + msgspec.json.encode(reply) + b"\n")  # the library may have left a line open


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def _end_after(learner_pid: int) -> None:
    """A learner that was killed cannot end a process that has stalled."""
    while os.getppid() == learner_pid:
        time.sleep(1)
    time.sleep(END_SECONDS)
    for process in process_tree(os.environ[TAG]):
        if process.pid != os.getpid():
            process.kill()
    os._exit(1)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals all of a job, and the learner has more to say
    with open(0, "rb", buffering=0, closefd=False) as stdin:
        start = msgspec.json.decode(stdin.readline(), type=Start)
    threading.Thread(target=_end_after, args=[start.learner_pid], daemon=True).start()
    try:
        with (Path(start.folder) / TRACKING).open("rb+") as lock:
            # The process of a learner that was killed may still be at work on this run. Each tracker locks a byte.
            fcntl.lockf(lock, fcntl.LOCK_EX, 1, list(_RUNS).index(start.tracker))
            relay(_batches(start.learner_pid), _RUNS[start.tracker](start, _reply), _reply)
    except Exception as error:
        _reply(Reply(warning=_describe(error)))
        raise SystemExit(1) from None
    _reply(Reply(ended=True))


if __name__ == "__main__":
    main()
