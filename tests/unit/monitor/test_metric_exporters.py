"""TensorBoard and Prometheus, given evaluations and values that are added to an iteration."""

from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rollmq._monitor.metric_exporters import _PrometheusCollector, tensorboard

CALLS = [
    {"iteration": 1, "steps": 10, "mean_return": 1.0, "task_returns": [1.0, 2.0], "eval/mean_return": 5.0},
    {"iteration": 1, "steps": 10, "mine": 7.0, "workers": 8.0},
    {"iteration": 2, "steps": 20, "mean_return": 2.0, "task_returns": [3.0], "success_rate": None},
    {"iteration": 2, "steps": 20, "other": 9.0},
]


def test_tensorboard_has_one_point_for_each_value():
    with tensorboard(Path(), 0) as write:
        for metrics in CALLS:
            write(metrics)
    events = EventAccumulator("tensorboard").Reload()
    found = {name: [(one.step, one.value) for one in events.Scalars(name)] for name in events.Tags()["scalars"]}
    assert found["iteration"] == found["mean_return"] == [(10, 1), (20, 2)]
    assert (found["eval/mean_return"], found["other"]) == ([(10, 5)], [(20, 9)])


def test_prometheus_has_the_last_line_and_the_newest_of_what_comes_now_and_then():
    collector = _PrometheusCollector("run", dict)
    for metrics in CALLS:
        collector.note(metrics)
    found = {one.labels.get("name", one.name): one.value for family in collector.collect() for one in family.samples}
    expected = {"rollmq_mean_return": 2, "rollmq_mine": 7, "rollmq_other": 9, "eval/mean_return": 5}
    assert found.items() >= (expected | {"workers": 8, "rollmq_workers": 0}).items() and "task_returns/1" not in found
