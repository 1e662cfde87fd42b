"""Leases, credit, heartbeats and bad workers."""

import numpy as np
import pytest
from gymnasium import spaces

import rollmq
from rollmq.learner.collection.coordinator import Coordinator
from rollmq.learner.collection.fleet.membership import LearnerIdentity
from rollmq.learner.collection.fleet.status import waiting
from rollmq.learner.collection.snapshot import SamplerProgress, initial_snapshot
from rollmq.schemas.settings import SamplingSettings
from rollmq.schemas.wire import data_messages, messages
from rollmq.schemas.wire.orders import Order
from rollmq.workers import outbox
from support.envs.single_agent import Counter, counter
from support.memory_fleet import MemorySampler, fingerprint, settle


@pytest.mark.parametrize(
    ("stranger", "message"),
    [
        (counter(action_space=spaces.Discrete(3)), r"spaces differ.*Discrete\(3\).*the run has.*Discrete\(2\)"),
        (lambda: 1 / 0, "(?s)raised ZeroDivisionError in build.*Traceback"),
        (counter(step=lambda self, action: 1 / 0), "raised ZeroDivisionError in step"),
    ],
)
def test_a_bad_worker_is_told_so_and_the_run_goes_on(stranger, message):
    sampler, calm = MemorySampler(Counter, envs=4), MemorySampler(Counter, envs=4)
    for round_ in range(3):
        assert fingerprint(sampler.collect(8)) == fingerprint(calm.collect(8))
        if round_ == 0:
            sampler.fleet.join(stranger)
        settle(sampler, 30)
    with pytest.raises(rollmq.Error, match=message):
        raise sampler.fleet.exits[0]


@pytest.mark.parametrize(
    ("settings", "flag"), [({}, None), ({"frame_stack": 2}, "--frame-stack"), ({"recycle_steps": 9}, "--recycle-steps")]
)
def test_a_worker_of_the_first_release_is_refused_if_it_would_ignore_a_setting(settings, flag):
    sampler = MemorySampler(Counter, envs=2, **settings)
    sampler.fleet.join(spec_revision=0)
    settle(sampler, 30)
    refusals = [str(error).partition("too old to know ")[2] for error in sampler.fleet.exits]
    assert refusals == ([f"{flag}. Upgrade it"] if flag else [])


def test_a_worker_that_sends_malformed_rows_is_refused(monkeypatch):
    sampler, encode = MemorySampler(Counter, envs=4, workers=2), data_messages.encode

    def damage(message, *rest):
        frames = encode(message, *rest)
        return [frames[0], b"junk", frames[2]] if message.worker == "w1" else frames

    monkeypatch.setattr(data_messages, "encode", damage)
    assert sampler.collect(8)["t"].tolist() == [0, 1] * 4
    assert "malformed data message" in str(sampler.fleet.exits[0])


def test_a_worker_that_was_paused_cannot_write_with_its_old_lease():
    sampler = MemorySampler(counter(lambda self: np.float32([1])), envs=1)
    sampler.collect(1)
    fleet, held = sampler.fleet, []
    accept, fleet.coordinator.accept = fleet.coordinator.accept, lambda frames, now: held.append(frames)
    with pytest.raises(TimeoutError):
        sampler.collect(1, timeout=0.4)
    fleet.coordinator.leases.grant(0, fleet.coordinator.membership.workers["w0"])
    accept(held[0], fleet.now)
    assert fleet.coordinator.membership.workers["w0"].received == 2
    assert fleet.coordinator.order_tracker.histories[0].position.step == 1


def test_a_worker_stops_when_its_credit_is_spent(monkeypatch):
    monkeypatch.setattr(outbox, "CREDIT_BYTES", 10_000)
    sampler = MemorySampler(Counter, envs=1)
    sampler.fleet.coordinator.accept = lambda frames, now: None
    with pytest.raises(TimeoutError):
        sampler._sampler.collect(sampler._sampler.request(100), timeout=3, ahead=50)
    assert 100 <= sampler.fleet.workers["w0"].session.source.steps <= 200


@pytest.mark.parametrize(
    ("size", "timeout", "heartbeat"), [(10, 10, 0.4), (500, 10, 2), (1000, 10, 2.5), (1000, 1, 0.4)]
)
def test_a_large_fleet_repeats_itself_less_often_but_within_its_deadline(size, timeout, heartbeat):
    settings = SamplingSettings(envs=size, worker_timeout=timeout)
    coordinator = Coordinator(LearnerIdentity("i"), settings, SamplerProgress(initial_snapshot(settings.spec())), None)
    for name in map(str, range(size)):
        coordinator.receive(messages.Report("i", messages.Identity(name, "host", 1), 1, 0, 0, 0, {}), 0.0)
    run_state, sampler = coordinator.tick(0.0)[-1], MemorySampler(Counter, envs=1)
    assert run_state.heartbeat == heartbeat
    sampler.collect(1)
    (session := sampler.fleet.workers["w0"].session).run_state = run_state
    assert [bool(session.report(1000 + share * heartbeat)) for share in (0, 0.9, 1.1)] == [True, False, True]


def test_a_wait_names_the_worker_that_has_gone_silent_before_its_leases_end():
    (sampler := MemorySampler(Counter, envs=2)).collect(2)
    coordinator = sampler.fleet.coordinator
    coordinator.settings, (worker,) = SamplingSettings(worker_timeout=10), coordinator.membership.workers.values()
    assert "silent" not in waiting(coordinator, {}, worker.heard_at + 1).what
    assert f"{worker.label}, which has been silent for 5 s" in waiting(coordinator, {}, worker.heard_at + 5).what


def test_a_wait_for_episodes_blames_no_step_that_has_just_begun():
    (sampler := MemorySampler(Counter, envs=2)).collect(2)
    coordinator = sampler.fleet.coordinator
    (worker,) = coordinator.membership.workers.values()
    coordinator.issue(Order(9, 1, episodes=2))
    for slot, seconds, words in (
        (0, 0.01, "episodes of slot 0, 1 to end. If they can go on for ever, give --max-episode-steps"),
        (0, 2, "which is in step (2 s so far)"),
        (messages.LOADING, 2, "which is loading the policy (2 s so far)"),
    ):
        worker.busy = messages.Busy(worker.identity.name, slot, "step", seconds)
        assert words in waiting(coordinator, {}, worker.heard_at).what
