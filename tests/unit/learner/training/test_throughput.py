"""The mean speed, the present speed and the time left."""

import pytest

from rollmq.learner.training.throughput import Throughput


class Run:
    def __init__(self):
        self.now, self.steps = 0.0, 0
        self.speed = Throughput(lambda: self.now)

    def iterate(self, count, seconds):
        for _ in range(count):
            self.now, self.steps = self.now + seconds, self.steps + 100
            self.speed.mark(self.steps, self.steps - 100, self.steps / 1e6)
        return self.speed.present()


@pytest.mark.parametrize("seconds", [0.01, 0.5, 60])
def test_the_present_speed_follows_a_slowdown_and_the_mean_does_not(seconds):
    run = Run()
    assert run.iterate(1, 99)["present_steps_per_second"] is None
    assert run.iterate(2000, seconds)["present_steps_per_second"] == pytest.approx(100 / seconds)
    slow = run.iterate(int(1.1 / seconds) + 1, 10 * seconds)
    assert slow["present_steps_per_second"] == pytest.approx(10 / seconds)
    assert slow["seconds_left"] == pytest.approx((1e6 - run.steps) * seconds / 10)
    assert run.speed.value == pytest.approx((run.steps - 100) / (run.now - 99))
    assert len(run.speed._recent) < 120


def test_the_speed_holds_during_an_iteration_and_falls_once_that_is_overdue():
    run = Run()
    before = run.iterate(5, 60)
    run.now += 59
    assert run.speed.present() == before | {"seconds_left": pytest.approx(before["seconds_left"] - 59)}
    run.now += 541
    assert run.speed.present()["present_steps_per_second"] == pytest.approx(100 / 600)
