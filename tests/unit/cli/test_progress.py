"""The line that shows a run's progress."""

import sys

from rich.progress import Progress

from rollmq._cli import display
from rollmq.learner.training.throughput import Throughput

METRICS = {"steps": 100, "steps_per_second": 5.0, "mean_return": 1.0, "success_rate": 0.996}


def test_the_start_is_not_taken_for_the_speed_and_nothing_is_rounded_up_to_all(capsys):
    throughput = Throughput()
    throughput.mark(100, 0, 0.996)
    with display.progress() as show:
        show(0.996, METRICS, throughput)
        show(1.0, METRICS, throughput)
    assert capsys.readouterr().err.splitlines() == [
        " 99%  100 steps  - steps/s  return 1  success 99%  -:-- left",
        "100%  100 steps  5 steps/s  return 1  success 99%  0:00 left",
    ]


def test_the_bars_speed_falls_while_an_iteration_is_overdue(monkeypatch):
    now, bars = 0.0, []
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(Progress, "start", lambda bar: bars.append(bar))
    throughput = Throughput(lambda: now)
    with display.progress() as show:
        for now in (1.0, 2.0):
            throughput.mark(100 * int(now), 0, now / 10)
            show(now / 10, METRICS, throughput)
        (bar,) = bars
        assert " 100 steps/s" in bar.columns[-1](bar.tasks[0]).plain
        now = 12.0
        assert " 10 steps/s" in bar.columns[-1](bar.tasks[0]).plain
