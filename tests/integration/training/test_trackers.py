"""Trackers in their real processes: W&B in its offline mode, and stand-ins that fail or stall."""

import json
import re
import struct
import sys
from pathlib import Path

import pytest

import rollmq
from rollmq._monitor.trackers import link, messages
from rollmq._monitor.trackers.tracking import trackers
from rollmq.schemas.settings import TrainSettings
from support.training import metrics

BLOCK, HEADER = 32768, 7  # of the LevelDB log format, in which W&B keeps an offline run


def wandb_records(folder):
    """The records of the one offline run in a folder, by their kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
    data, at, parts, found = file.read_bytes(), HEADER, b"", {}
    while at < len(data):
        if (left := -at % BLOCK) < HEADER:
            at += left
        _, size, kind = struct.unpack_from("<IHB", data, at)
        parts, at = parts + data[at + HEADER : at + HEADER + size], at + HEADER + size
        if kind in (1, 4):  # a whole record, or its last part
            record, parts = Record.FromString(parts), b""
            name = record.WhichOneof("record_type")
            found.setdefault(name, []).append(getattr(record, name))
    return found


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb_holds_the_settings_and_metrics_of_a_run_and_of_its_resume(monkeypatch, caplog, capfd):
    monkeypatch.setenv("WANDB_CACHE_DIR", str(Path("cache").absolute()))
    monkeypatch.setenv("WANDB_RUN_ID", "theusersown")
    monkeypatch.setenv("WANDB_SERVICE", "the user's own")
    rollmq.train("CartPole-v1", wandb="demo", out="run", envs=2, horizon=32, iterations=2, workers=1)
    first = wandb_records("run")
    run, config = first["run"][0], values(first["run"][0].config.update)
    assert (run.project, run.display_name, config["env"], config["horizon"]) == ("demo", "run", "CartPole-v1", 32)
    for row, line in zip(first["history"], metrics("run"), strict=True):
        assert row.step.num == line["steps"] and values(row.item).items() >= line.items()
    assert first["exit"][0].exit_code == 0 and not {"environment", "stats"} & first.keys()
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert all(text.startswith("Waiting ") for text in warnings), warnings  # which only says that the machine is slow
    assert not capfd.readouterr().out

    monkeypatch.setenv("WANDB_DIR", "elsewhere")
    with pytest.raises(KeyboardInterrupt), trackers(TrainSettings(wandb="demo"), Path("run"), resumed=True) as observe:
        observe({"iteration": 2, "steps": 128, "a": 0})  # as after a crash
        observe({"iteration": 3, "steps": 192, "a": 1, "b": float("nan"), "_step": 7})
        observe({"iteration": 3, "steps": 192, "eval/mean_return": 2})
        raise KeyboardInterrupt
    second = wandb_records("elsewhere")
    assert second["run"][0].run_id == run.run_id != "theusersown" and second["run"][0].resume
    (row,) = second["history"]
    assert row.step.num == 192 and values(row.item).items() >= {"a": 1, "eval/mean_return": 2}.items()
    assert [value for name, value in values(row.item).items() if name.startswith("step-")] == [7]
    assert second["exit"][0].exit_code == 255


@pytest.mark.fresh_interpreter
@pytest.mark.parametrize(
    ("program", "seconds", "expected"),
    [
        (
            "import time; time.sleep(600)",
            0,
            "taken no metrics.*not keep up.*did not finish within.*between steps 1 and 2,000",
        ),
        (
            """print('{"taken": 1}\\nno login for hunter2 at http://me:other@host'); exit(3)""",
            60,
            r"no login for \*\*\* at http://\*\*\*@host.*exited with status 3.*between steps 2 and 2,000",
        ),
    ],
    ids=["stalls", "dies"],
)
def test_a_tracker_that_takes_nothing_holds_nothing_up(program, seconds, expected, monkeypatch, caplog):
    monkeypatch.setattr(link, "python_command", lambda _: [sys.executable, "-S", "-c", f"from sys import *; {program}"])
    monkeypatch.setattr(link, "MAX_QUEUED", 10)
    monkeypatch.setattr(link, "STALL_SECONDS", seconds)
    monkeypatch.setattr(messages, "END_SECONDS", seconds)
    Path("settings.json").write_text('{"format": 2}')
    with trackers(TrainSettings(mlflow="http://me:hunter2@127.0.0.1:1"), Path(), resumed=False) as observe:
        for steps in range(1, 2001):  # more than a pipe holds
            observe({"iteration": steps, "steps": steps})
    assert re.search(expected, caplog.text, re.S)
