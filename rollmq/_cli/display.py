"""What the command line shows. Progress and notices go to stderr, results to stdout."""

import contextlib
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from rollmq.learner.training.throughput import Throughput
from rollmq.schemas.errors import printable

PLAIN_SECONDS = 2.0

ShowProgress = Callable[[float, dict[str, Any], Throughput], None]  # with the share done and the last metrics


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr, flush=True)  # looked up now, because the bar redirects it


def show_notices() -> None:
    logger = logging.getLogger("rollmq")
    logger.addHandler(_Notices())
    logger.setLevel(logging.INFO)
    logger.propagate = False


def _number(value: Any) -> str:
    if isinstance(value, float):
        return "-" if math.isnan(value) else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if isinstance(value, list | tuple):
        return ", ".join(map(_number, value))
    if isinstance(value, dict):
        return ", ".join(f"{key} {_number(item)}" for key, item in value.items())
    return f"{value:,}" if type(value) is int else str(value)


def _clock(seconds: float | None) -> str:
    if seconds is None:
        return "-:--"
    hours, rest = divmod(int(seconds), 3600)
    return f"{hours}:{rest // 60:02d}:{rest % 60:02d}" if hours else f"{rest // 60}:{rest % 60:02d}"


def _percent(share: float) -> str:
    """100% only for all of it."""
    return f"{math.floor(100 * min(share, 1) + 1e-9)}%"


class _ProgressLine(NamedTuple):
    """The bar formats it at each refresh, so that the speed falls while an iteration is overdue."""

    share: float
    metrics: dict[str, Any]
    throughput: Throughput

    def __str__(self) -> str:
        present, is_done = self.throughput.present(), self.share >= 1
        if (speed := present["present_steps_per_second"]) is None:  # the first iteration's includes the start-up
            speed = self.metrics["steps_per_second"] if is_done else math.nan
        steps, score = _number(self.metrics["steps"]), _number(self.metrics["mean_return"])
        if not math.isnan(success := self.metrics.get("success_rate", math.nan)):
            score += f"  success {_percent(success)}"
        left = _clock(0 if is_done else present["seconds_left"])
        return f"{_percent(self.share):>4}  {steps} steps  {_number(speed)} steps/s  return {score}  {left} left"


@contextlib.contextmanager
def progress() -> Iterator[ShowProgress]:
    """A bar on a terminal; otherwise a plain line now and then."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    bar = Progress(BarColumn(), TextColumn("{task.fields[line]}"), console=Console(stderr=True), redirect_stdout=False)
    is_terminal = sys.stderr.isatty()
    task, printed = bar.add_task("", total=1, line="starting"), -math.inf

    def show(share: float, metrics: dict[str, Any], throughput: Throughput) -> None:
        nonlocal printed
        line = _ProgressLine(share, metrics, throughput)
        if is_terminal:
            bar.update(task, completed=share, line=line)
        elif share >= 1 or time.monotonic() - printed >= PLAIN_SECONDS:
            printed = time.monotonic()
            print(line, file=sys.stderr, flush=True)

    with bar if is_terminal else contextlib.nullcontext():
        yield show


def summary(values: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(msgspec.json.encode(values).decode())
        return
    rare = ("inexact_restarts", "inexact_reasons", "dropped_rows", "late_rewards", "expired_episodes")
    for key, value in values.items():
        if value or key not in rare:
            print(f"{key:<24} " + (f"\n{'':<25}".join(value) if key == "inexact_reasons" else _number(value)))


def statuses(runs: dict[str, Any]) -> None:
    for name, run in runs.items():
        figures = ("iteration", "version", "steps", "steps_per_second", "mean_return")
        lines = [
            f"run {name}: " + ", ".join(f"{key} {_number(run[key])}" for key in figures if run.get(key) is not None)
        ]
        if (speed := run.get("present_steps_per_second")) is not None:
            done, left = run["share_done"], _clock(run["seconds_left"])
            lines.append(f"  {_percent(done)} done, {_number(speed)} steps/s at present, {left} left")
        lines += [f"  {run['limit_words']}"] * bool(run["limit"])
        lines += [f"  waiting for {run['waiting_for']}"] * bool(run["waiting_for"])
        lines.append(f"  brokers: {', '.join(run['brokers']) or 'none'}")
        lines.append(f"  slots: {run['slots']}, of which {run['slots_without_worker']} have no worker")
        lines += _restores(run.get("restores", []), run.get("restoring", 0))
        lines += _table(run["workers"], "worker", "slots") + _table(run["gateways"], "gateway", "ports")
        lines += _clients(run.get("clients", []), run.get("clients_omitted", 0))
        for line in lines:  # a worker chooses its own name
            print(printable(line, keep=""))


def _restores(shown: list[dict[str, Any]], count: int) -> list[str]:
    lines = [f"  restoring slot {one['slot']}: step {one['step']:,} of {one['steps']:,}" for one in shown]
    return lines + [f"  restoring {count - len(shown):,} more"] * (0 < len(shown) < count)


def _table(processes: list[dict[str, Any]], kind: str, extra: str) -> list[str]:
    keys = ("name", "host", "pid", extra, "version", "steps", "steps_per_second", "restarts")
    rows = [[str(one[key]) if key == "pid" else _number(one[key]) for key in keys] for one in processes]
    for row, one in zip(rows, processes, strict=True):
        row.append(f"{size / 1e6:,.0f} MB" if (size := one.get("memory_bytes")) else "-")
    rows[:0] = [[kind, *keys[1:-2], "steps/s", "restarts", "memory"]] * bool(rows)
    return [f"  {line}" for line in _aligned(rows)]


def _clients(clients: list[dict[str, Any]], omitted: int) -> list[str]:
    rows = [[one["name"], *(_number(one[key]) for key in ("used", "dropped", "silent_seconds"))] for one in clients]
    lines = _aligned([["client", "used", "dropped", "silent (s)"], *rows]) if rows else []
    lines += [f"and {omitted:,} more clients, which have been silent for longer"] * bool(omitted)
    for reason in dict.fromkeys(one["reason"] for one in clients if one["reason"]):
        names = ", ".join(repr(one["name"]) for one in clients if one["reason"] == reason)
        lines.append(f"most steps of {names} are dropped, because {reason}")
    return [f"  {line}" for line in lines]


def table(rows: list[list[Any]]) -> None:
    """None stands for a value that is missing."""
    print(*_aligned([["-" if cell is None else _number(cell) for cell in row] for row in rows]), sep="\n")


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
