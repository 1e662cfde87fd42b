"""Following a run's metrics as they are written."""

import json
from pathlib import Path

import numpy as np
import pytest

from rollmq._monitor import curves as reading
from rollmq._monitor.curves import Curves, last_line, scalars
from rollmq._monitor.thinning import smoothed, thinned


def read(curves):
    return {name: list(map(tuple, curve.tolist())) for name, curve in curves.read().items()}


def test_curves_follow_a_file_that_grows_and_is_trimmed():
    curves, file = Curves(Path()), Path("metrics.jsonl")
    assert read(curves) == {}
    lines = [json.dumps({"steps": n, "a": 2 * n, "b": None, "task_returns": [n]}) + "\n" for n in (1, 2, 3)]
    file.write_text("".join(lines)[:-5])
    assert read(curves) == {"a": [(1, 2), (2, 4)], "task_returns/0": [(1, 1), (2, 2)]}
    file.write_text(lines[0] + lines[1].replace("4", "5") + lines[2])
    assert read(curves)["a"] == [(1, 2), (2, 5), (3, 6)]


def test_a_rewritten_last_line_replaces_its_points_and_no_earlier_line_is_read_again():
    curves, file = Curves(Path()), Path("metrics.jsonl")
    first, second = '{"steps":1,"a":1,"eval/a":5}\n', '{"steps":2,"a":2}\n'
    file.write_text(first + second + '{"steps":3,"a":3,"mine":1}\n')
    assert read(curves)["mine"] == [(3, 1)]
    file.write_text("?" * len(first) + second + '{"steps":3,"a":3,"mine":null,"more":2}\n{"steps":4,"eval/a":6}\n')
    assert read(curves) == {"a": [(1, 1), (2, 2), (3, 3)], "eval/a": [(1, 5), (4, 6)], "more": [(3, 2)]}


@pytest.mark.parametrize("bad", [b"torn", b"\xff", b"[1]", b"{}", b'{"steps":"1"}', b'{"steps":null}', b"[" * 10**5])
def test_a_damaged_line_costs_no_other(bad):
    curves, file = Curves(Path()), Path("metrics.jsonl")
    file.write_bytes(b'{"steps":1,"a":1}\n' + bad + b"\n")
    assert read(curves) == read(curves) == {"a": [(1, 1)]} and last_line(Path()) == {"steps": 1, "a": 1}
    assert curves.damage == "Line 2 of metrics.jsonl is damaged, and is left out."
    file.write_bytes(file.read_bytes() + b'{"steps":3,"a":3}\n')
    assert read(curves) == {"a": [(1, 1), (3, 3)]} and curves.damage.startswith("Line 2 ")
    file.write_bytes(b'{"steps":1,"a":1}\n{"steps":3,"a":3}\n')
    assert read(curves) == {"a": [(1, 1), (3, 3)]} and not curves.damage


def test_columns_hold_what_each_line_holds(monkeypatch):
    monkeypatch.setattr(reading, "CHUNK_BYTES", 300)
    values = [1, 2.5, None, "text", True, [3, None, 4], {"b": 5, "c": {"d": [6]}}, 10**400, []]
    rng, wanted = np.random.default_rng(0), {}
    lines = [
        {"steps": n, "slot_shares": [1]} | {key: values[rng.integers(9)] for key in "ab"[: n % 3]} for n in range(200)
    ]
    Path("metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    for line in lines:
        for name, value in scalars(line).items():
            wanted.setdefault(name, []).append((line["steps"], value))
    del wanted["steps"]
    assert read(Curves(Path())) == wanted and "b/c/d/0" in wanted


def test_a_line_that_grows_while_it_is_read_is_not_damaged(monkeypatch):
    curves, file = Curves(Path()), Path("metrics.jsonl")
    file.write_text('{"steps":1,"a":1}\n{"steps":2,"a":1}\n')

    def rewrite_and_add(lines):
        file.write_text('{"steps":1,"a":1}\n{"steps":2,"a":1,"mine":2}\n')
        return Curves._add(curves, lines)

    monkeypatch.setattr(curves, "_add", rewrite_and_add)
    assert read(curves)["a"] == [(1, 1), (2, 1)] and not curves.damage
    assert read(curves) == {"a": [(1, 1), (2, 1)], "mine": [(2, 2)]}


def test_thinning_keeps_spikes_and_leaves_history_in_place():
    curve = np.array([np.arange(1, 6001) * 100, np.random.default_rng(0).normal(size=6000)]).T
    curve[[123, 2001], 1] = 50, -50
    shown = [set(map(tuple, thinned(curve[:length], 300))) for length in (3100, 3101, 4000, 6000)]
    assert all(len(points) <= 300 and {(12_400, 50), (200_200, -50)} < points for points in shown)
    early = [{point for point in points if point[0] < 300_000} for points in shown]
    assert early[0] == early[1] == early[2] > early[3]
    assert np.array_equal(thinned(curve, 300, 1000.5, 2000.5), curve[9:21])
    assert np.array_equal(thinned(curve[::-1], 300), thinned(curve, 300))


@pytest.mark.parametrize("window", [0.5, 2, 9, 1000])
def test_smoothing_is_the_mean_of_the_last_values_also_after_a_huge_spike(window):
    values = np.random.default_rng(0).uniform(size=50)
    values[5], width = 1e300, {0.5: 1, 2: 2, 9: 8, 1000: 512}[window]
    wanted = [values[max(index + 1 - width, 0) : index + 1].mean() for index in range(50)]
    assert smoothed(np.array([range(50), values]).T, window)[:, 1] == pytest.approx(wanted)
