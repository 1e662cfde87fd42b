"""In a storm, a wait ends in time once nothing advances, and never while something does."""

import contextlib
import functools
from dataclasses import replace

import pytest

import rollmq
from rollmq.schemas.wire import messages
from rollmq.schemas.wire.messages import LOADING, Assignment, Busy
from support.envs.single_agent import counter
from support.envs.tasks import Echo, goals
from support.memory_fleet import STORM, TICK, Faults, MemorySampler, fingerprint
from support.storms import SEEDS, check_storms

WAIT, STEP_TIMEOUT, WORKER_TIMEOUT = 20, 5, 2
TASKS = goals(1, 2, map="x" * 5000, length=[2, 3, 9])


def lose(fleet, is_lost):
    post = fleet.post
    fleet.post = lambda to, data: is_lost(data) or post(to, data)


def before_each_tick(fleet, act):
    inject = fleet.inject_faults
    fleet.inject_faults = lambda: (inject(), act())


def rows_are_lost(fleet):
    lose(fleet, lambda data: isinstance(data, list))


def leases_are_lost(fleet):
    def has_leases(data):
        return isinstance(data, bytes) and isinstance(one := messages.decode(data), Assignment) and bool(one.leases)

    lose(fleet, has_leases)
    fleet.coordinator.leases.renew_all()


def tasks_cannot_be_fetched(fleet):
    before_each_tick(fleet, lambda: setattr(fleet, "graphs", {}))
    for name in list(fleet.workers):
        fleet.kill(name)
        fleet.join()


def workers_load_for_ever(fleet):
    tasks_cannot_be_fetched(fleet)
    before_each_tick(fleet, lambda: say_busy(fleet, LOADING))


def busy_workers_leave_before_they_deliver(fleet):
    def act():
        say_busy(fleet, 0)
        if fleet.rng.random() < 0.2:
            for name in list(fleet.workers):
                fleet.coordinator.membership.mark_gone(name, fleet.now)
                del fleet.workers[name]
                fleet.join()

    tasks_cannot_be_fetched(fleet)
    before_each_tick(fleet, act)


def the_broker_comes_and_goes(fleet):
    def act():
        if int(fleet.now) % 2:
            fleet.coordinator.membership.brokers.clear()

    rows_are_lost(fleet)
    before_each_tick(fleet, act)


def say_busy(fleet, slot):
    for name in fleet.workers:
        fleet.coordinator.receive(Busy(name, slot, "step", 0.1), fleet.now)


# With the seconds for which each may seem to be at work.
LASTING = {
    rows_are_lost: 0,
    leases_are_lost: 0,
    tasks_cannot_be_fetched: 0,
    workers_load_for_ever: STEP_TIMEOUT + 1,
    busy_workers_leave_before_they_deliver: 30,
    the_broker_comes_and_goes: 0,
}


def started(**options):
    sampler = MemorySampler(Echo, envs=4, wait=WAIT, step_timeout=STEP_TIMEOUT, reseed_steps=12, **options)
    sampler.publish(tasks=TASKS)
    sampler.collect(40)
    return sampler


@functools.cache
def calm_batch():
    return fingerprint(started().collect(200))


@pytest.mark.parametrize("fault", LASTING, ids=lambda fault: fault.__name__)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_wait_ends_once_nothing_advances_and_the_batch_is_whole_when_the_fault_ends(fault, seed):
    sampler = started(workers=1 + seed % 3, faults=STORM, fault_seed=seed)
    fleet, first_seen = sampler.fleet, {}

    def watch():
        """Apart from the deadline's own counts."""
        coordinator = fleet.coordinator
        replays = [(name, one.report.replayed_steps) for name, one in coordinator.membership.workers.items()]
        for mark in (sum(map(coordinator.order_tracker.delivered, range(4))), *(one for one in replays if one[1])):
            first_seen.setdefault(mark, fleet.now)

    fault(fleet)
    before_each_tick(fleet, watch)
    with pytest.raises(rollmq.Error, match=r"Gave up after .*--wait|Workers keep dying"):
        sampler.collect(200, timeout=1000)
    assert fleet.now - max(first_seen.values()) < WAIT + WORKER_TIMEOUT + LASTING[fault] + 5 * TICK + 2

    for name in ("post", "inject_faults"):
        with contextlib.suppress(AttributeError):
            delattr(fleet, name)
    fleet.coordinator.settings = replace(fleet.coordinator.settings, wait=300)  # resends have become rare by now
    # A replay that has lost many workers is given up, which the run counts.
    assert fingerprint(sampler.collect(200)) == calm_batch() or sampler.drops.inexact_restarts


@pytest.mark.parametrize("seed", range(SEEDS))
def test_steps_and_a_replay_that_advance_may_outlast_the_wait(seed):
    sampler = MemorySampler(counter(length=1000), envs=1, wait=1, faults=Faults(shuffle=1), fault_seed=seed)
    fleet = sampler.fleet
    sampler.collect(300)
    assert (killed_at := fleet.now) > 2 * (1 + WORKER_TIMEOUT)
    fleet.kill("w0")
    fleet.join()
    assert sampler.collect(1)["t"].tolist() == [300] and fleet.now - killed_at > 2 * (1 + WORKER_TIMEOUT)


def test_an_env_that_is_inside_a_call_may_outlast_the_wait():
    sampler = MemorySampler(Echo, envs=1, wait=1)
    sampler.collect(1)
    fleet = sampler.fleet
    fleet.paused["w0"] = fleet.now + 30
    before_each_tick(fleet, lambda: say_busy(fleet, 0))
    assert len(sampler.collect(1)) == 1 and fleet.now > 30 and not fleet.notices


def test_large_tasks_change_no_byte_and_are_in_no_message(monkeypatch):
    encode, sizes = messages.encode, []
    monkeypatch.setattr(messages, "encode", lambda message: sizes.append(len(data := encode(message))) or data)
    large = goals(1, 2, map="x" * 50_000, length=[2, 3, 9])
    check_storms(
        Echo, [{"tasks": large}, {"steps": 200}, {"episodes": 7}, {"tasks": large[::-1]}, *[{"steps": 80}] * 3]
    )
    assert max(sizes) < 50_000


def test_a_worker_that_cannot_fetch_tasks_is_refused_only_where_they_are_large():
    sampler = MemorySampler(Echo, envs=2, workers=0, wait=5)
    sampler.fleet.join(spec_revision=3)
    sampler.publish(tasks=goals(1))
    sampler.collect(2)
    sampler.publish(tasks=TASKS)
    with pytest.raises(rollmq.Timeout):
        sampler.collect(2)
    assert "too old to fetch the run's tasks" in str(sampler.fleet.exits[0])
