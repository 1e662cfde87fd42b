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


def test_a_rewritten_last_line_replaces_its_points_and_no_earlier_line_is_read_again():
    curves, file = Curves(Path()), Path("metrics.jsonl")
    first, second = '{"steps":1,"a":1,"eval/a":5}\n', '{"steps":2,"a":2}\n'
    file.write_text(first + second + '{"steps":3,"a":3,"mine":1}\n')
    assert curves.read()["mine"] == [(3, 1)]
    file.write_text("?" * len(first) + second + '{"steps":3,"a":3,"mine":null,"more":2}\n{"steps":4,"eval/a":6}\n')
    assert curves.read() == {"a": [(1, 1), (2, 2), (3, 3)], "eval/a": [(1, 5), (4, 6)], "more": [(3, 2)]}


def test_a_line_that_grows_while_it_is_read_is_not_damaged(monkeypatch):
    curves, file = Curves(Path()), Path("metrics.jsonl")
    file.write_text('{"steps":1,"a":1}\n')

    def rewrite_and_add(line):
        file.write_text('{"steps":1,"a":1,"mine":2}\n')
        return Curves._add(curves, line)

    monkeypatch.setattr(curves, "_add", rewrite_and_add)
    assert curves.read() == {"a": [(1, 1)], "mine": [(1, 2)]}
