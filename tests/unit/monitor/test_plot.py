"""`rollmq plot`."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import imageio.v2 as imageio
import pytest

import rollmq
from rollmq._monitor import plot
from support.paths import FIXTURES


def test_a_band_is_over_the_runs_that_reach_each_step():
    steps, mean, low, high = plot.band([[(0, 0), (2, 4)], [(1, 0), (3, 8)]])
    assert [x.tolist() for x in (steps, mean, low, high)] == [[0, 1, 2, 3], [0, 1, 4, 8], [0, 0, 4, 8], [0, 2, 4, 8]]


def test_plot_joins_seeds_and_names_what_else_differs(run_cli):
    for name, seed, change in (("a", 0, {}), ("b", 1, {}), ("c", 0, {"lag": 1}), ("d", 0, {"env": "_$x^$<b>"})):
        file = shutil.copytree(FIXTURES / "run-1", Path(name)) / "settings.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"seed": seed, "lag": 0} | change))
    run_cli("plot", *"abcd", "--out", "new/p.svg", "--metric", "mean_q", "--metric", "value_loss")
    texts = {node.text for node in ElementTree.parse("new/p.svg").iter()}
    assert {
        "CartPole-v1, dqn, lag=0 (2 runs)",
        "CartPole-v1, dqn, lag=1",
        "_$x^$<b>, dqn",
        "mean_q",
        "value_loss",
    } <= texts
    assert imageio.imread(plot.plot([Path("a")], ["mean_q"], Path("p.PNG"))).shape[:2] == (540, 960)
    for folder, metric, out, message in (
        ("a", "mean_p", "p.png", "mean_q"),
        ("a", "lr", "p.doc", "svg"),
        ("new", "lr", "p.png", "no run"),
    ):
        with pytest.raises(rollmq.UsageError, match=message):
            plot.plot([Path(folder)], [metric], Path(out))


def test_a_run_that_lacks_the_metric_is_named(caplog):
    for name in "ab":
        shutil.copytree(FIXTURES / "run-1", name)
    Path("b/metrics.jsonl").write_text("")
    plot.plot([Path("a"), Path("b")], ["mean_q"], Path("p.svg"))
    assert "mean_q leaves out b," in caplog.text


def test_evaluations_and_success_rates_are_drawn_by_default_where_runs_have_them():
    for name, evaluated in (("a", (2, 4)), ("b", (3,))):
        shutil.copytree(FIXTURES / "run-1", name)
        lines = [{"steps": n, "mean_return": n, "success_rate": None if n < 2 else 0.5} for n in range(1, 6)]
        lines = [line | ({"eval/mean_return": 9} if line["steps"] in evaluated else {}) for line in lines]
        Path(name, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    plot.plot([Path("a"), Path("b")], [], Path("p.svg"))
    texts = {node.text for node in ElementTree.parse("p.svg").iter()}
    assert {"mean_return", "eval/mean_return", "success_rate"} <= texts and "eval/success_rate" not in texts
