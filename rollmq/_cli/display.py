"""What the command line shows. Progress and notices go to stderr, results to stdout."""

import contextlib
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from rollmq.learner.training.throughput import Throughput

PLAIN_SECONDS = 2.0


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


@contextlib.contextmanager
def progress() -> Iterator[Callable[[float, dict[str, Any]], None]]:
    """A bar on a terminal; otherwise a plain line now and then."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    bar = Progress(BarColumn(), TextColumn("{task.description}"), console=Console(stderr=True), redirect_stdout=False)
    task, throughput, printed = bar.add_task("starting", total=1), Throughput(), -math.inf

    def show(share: float, metrics: dict[str, Any]) -> None:
        nonlocal printed
        now = time.monotonic()
        throughput.mark(metrics["steps"], 0, share)
        if share < 1 and now - printed < (0.1 if sys.stderr.isatty() else PLAIN_SECONDS):
            return
        present = throughput.present()
        speed, clock = present["present_steps_per_second"], _clock(0 if share >= 1 else present["seconds_left"])
        rate = _number(metrics["steps_per_second"] if speed is None else speed)
        steps, score = _number(metrics["steps"]), _number(metrics["mean_return"])
        if not math.isnan(success := metrics.get("success_rate", math.nan)):
            score += f"  success {success:.0%}"
        line, printed = f"{min(share, 1):4.0%}  {steps} steps  {rate} steps/s  return {score}  {clock} left", now
        bar.update(task, completed=share, description=line)
        if not sys.stderr.isatty():
            print(line, file=sys.stderr, flush=True)

    with bar if sys.stderr.isatty() else contextlib.nullcontext():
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
            lines.append(f"  {math.floor(100 * done)}% done, {_number(speed)} steps/s at present, {left} left")
        lines += [f"  {run['limit_words']}"] * bool(run["limit"])
        lines += [f"  waiting for {run['waiting_for']}"] * bool(run["waiting_for"])
        lines.append(f"  brokers: {', '.join(run['brokers']) or 'none'}")
        lines.append(f"  slots: {run['slots']}, of which {run['slots_without_worker']} have no worker")
        lines += _restores(run.get("restores", []), run.get("restoring", 0))
        lines += _table(run["workers"], "worker", "slots") + _table(run["gateways"], "gateway", "ports")
        lines += _clients(run.get("clients", []), run.get("clients_omitted", 0))
        for line in lines:  # a worker chooses its own name, which must not steer the terminal
            print("".join(character if character.isprintable() else "?" for character in line))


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
