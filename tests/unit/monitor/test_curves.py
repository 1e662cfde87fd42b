"""Following a run's metrics as they are written."""

import json
from pathlib import Path

import pytest

import rollmq
from rollmq._monitor.curves import Curves


def test_curves_follow_a_file_that_grows_and_is_trimmed():
    curves, file = Curves(Path()), Path("metrics.jsonl")
    assert curves.read() == {}
    lines = [json.dumps({"steps": n, "a": 2 * n, "b": None, "task_returns": [n]}) + "\n" for n in (1, 2, 3)]
    file.write_text("".join(lines)[:-5])
    assert curves.read() == {"a": [(1, 2), (2, 4)], "task_returns/0": [(1, 1), (2, 2)]}
    file.write_text(lines[0] + lines[1].replace("4", "5") + lines[2])
    assert curves.read()["a"] == [(1, 2), (2, 5), (3, 6)]
    file.write_text(lines[0] + "torn\n")
    with pytest.raises(rollmq.Error, match=r"Line 2 of metrics\.jsonl is damaged"):
        curves.read()
