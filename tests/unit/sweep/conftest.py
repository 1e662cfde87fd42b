"""A sweep whose runs only write the metrics that a test gives them."""

import functools
import json
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import typer

from rollmq.schemas.errors import Error

get_command_once = functools.cache(typer.main.get_command)  # it would take most of these tests' time


class ScriptedRun:
    """It writes a line whenever it is asked whether it has ended."""

    def __init__(self, script, settings):
        self._out, self._error, self.ended = Path(settings["out"]), None, False
        self._out.mkdir(parents=True, exist_ok=True)
        (self._out / "settings.json").write_text(json.dumps({"format": 2, "steps": 100, "iterations": None}))
        (self._out / "metrics.jsonl").write_text("")
        self._lines = ({"iteration": at, "steps": 10 * at} | script(settings, at) for at in range(1, 11))

    def has_ended(self):
        try:
            with (self._out / "metrics.jsonl").open("ab") as file:
                file.write(b"" if self.ended else msgspec.json.encode(next(self._lines)) + b"\n")
        except StopIteration:
            self.ended = True
        except Error as error:
            self.ended, self._error = True, error
        return self.ended

    def stop(self):
        self.ended, self._error = True, Error("Its process was interrupted.")

    def new_lines(self):
        return ["Using the native engine", "Ignoring --set bptt: the policy is not recurrent"]

    def result(self):
        if self._error:
            raise self._error
        return {"weights_sha256": "0" * 64, "bit_exact": True}


@pytest.fixture
def sweep(run_cli, monkeypatch):
    """`sweep(space, *flags, script=...)`. A script gives the metrics for a run's settings and iteration."""
    from rollmq._sweep import run_process, scheduler

    def run(space, *flags, script=lambda settings, at: {"mean_return": at}, status=0, env="CartPole-v1", out="out"):
        runs, started, side_by_side = [], [], [0]

        def start(settings, log):
            started.append(settings)
            runs.append(ScriptedRun(script, settings))
            side_by_side.append(sum(not run.ended for run in runs))
            return runs[-1]

        launcher = SimpleNamespace(start=start, private_folder=None, stop_runs=lambda: None, close=lambda: None)
        monkeypatch.setattr(run_process, "Launcher", lambda *_: launcher)
        if space is not None:
            Path("space.toml").write_text(space)
            flags = ("--space", "space.toml", *flags)
        result = run_cli("sweep", *[env] * bool(env), "--out", out, *flags, status=status)
        result.started, result.side_by_side = started, max(side_by_side)
        if "--json" in flags and result.out:
            result.summary = json.loads(result.out.splitlines()[-1])
            result.trials = sorted(result.summary["trials"], key=lambda trial: trial["trial"])
        return result

    monkeypatch.setattr(scheduler, "POLL_SECONDS", 0)
    monkeypatch.setattr(typer.main, "get_command", get_command_once)
    monkeypatch.setattr("os.fsync", lambda _: None)
    return run
