"""Slow clients beside quick ones, in memory and on a simulated clock."""

import contextlib

import pytest

import rollmq
from support.memory_gateways import TICK, MemoryRun

STRICT = {"stream": False, "max_lag": 0}


class Simulator:
    def __init__(self, run, name, seconds, per_tick=1):
        self.run, self.client, self.seconds, self.per_tick = run, run.client(name=name), seconds, per_tick
        self.episode, self.steps, self.due = self.client.start_episode(), 0, 0.0

    def go_on(self):
        with contextlib.suppress(rollmq.Timeout):
            for _ in range(self.per_tick * (self.run.now >= self.due)):
                self.client.get_action(self.episode, [self.seconds, self.steps])
                self.steps, self.due = self.steps + 1, self.run.now + self.seconds


def race(run, seconds, slow_seconds, slow=8):
    simulators = [Simulator(run, "quick", 0, 6)] + [Simulator(run, f"slow {i}", slow_seconds) for i in range(slow)]
    for index, simulator in enumerate(simulators):
        simulator.due = run.now + 3 * TICK * index
    for _ in range(round(seconds / TICK)):
        for simulator in simulators:
            simulator.go_on()
        run.tick()
    return {client["name"]: client for client in run.coordinator.clients.status()["clients"]}


@pytest.mark.parametrize(("settings", "step", "seconds"), [(STRICT, 0.5, 12), ({"max_lag": 2}, 2.5, 25)])
def test_each_slow_client_contributes_and_the_learner_still_runs(settings, step, seconds):
    run = MemoryRun(12, **settings)
    clients = race(run, seconds, step)
    assert len(clients) == 9 and all(client["used"] for client in clients.values())
    assert len(run.batches) > 0.2 * seconds / TICK / 2 and max(map(len, run.batches)) <= 2 * 12 + 6
    assert all((batch["version"] > version - run.max_lag).all() for version, batch in enumerate(run.batches))
    in_batches = sum(map(len, run.batches))
    assert in_batches <= sum(client["used"] for client in clients.values()) <= in_batches + 30


@pytest.mark.parametrize("client_wait", [0, 0.1])
def test_a_client_that_is_too_slow_to_wait_for_is_named_with_the_reason(client_wait):
    run = MemoryRun(4, client_wait=client_wait, **STRICT)
    slow = race(run, 4, 0.5, slow=1)["slow 0"]
    assert slow["used"] == 0 and slow["dropped"] >= 5 and "longer than" in slow["reason"]
    (notice,) = [str(one) for one in run.coordinator.notices if "Few or none" in str(one)]
    assert "'slow 0' (0 of 4)" in notice and "--client-wait" in notice and "quick" not in notice


@pytest.mark.parametrize("settings", [STRICT, {"max_lag": 2}])
def test_paced_clients_lose_no_step(settings):
    run = MemoryRun(16, pace_clients=True, **settings)
    clients = race(run, 5, 0.5, slow=2)
    assert all(client["used"] >= 4 and not client["dropped"] for client in clients.values()), clients


def test_a_client_that_outruns_the_learner_is_paced_only_on_request():
    for pace in (False, True):
        run = MemoryRun(8, max_lag=1, pace_clients=pace)
        quick = Simulator(run, "quick", 0, 200)
        for _ in range(10):
            quick.go_on()
            run.tick()
        (status,) = run.coordinator.clients.status()["clients"]
        assert (quick.steps < 2000, not status["dropped"], "--pace-clients" not in status["reason"]) == (pace,) * 3


def test_a_quick_client_does_not_crowd_out_another_whose_rows_come_later():
    run = MemoryRun(128)
    quick, other = Simulator(run, "quick", 0, 1000), Simulator(run, "other", 1e-9, 10)
    quick.go_on()
    run.tick(2)
    other.go_on()
    run.tick(4)
    assert sum(int((batch["obs"][:, 0] > 0).sum()) for batch in run.batches) == 9
