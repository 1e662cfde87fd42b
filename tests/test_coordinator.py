"""Leases, refusals and failures, in memory."""

import collections

import numpy as np
import pytest
from envs import Counter, Noted, counter, notes
from gymnasium import spaces
from memory import MemorySampler, fingerprint

import rollmq
from rollmq.learner.collection import progress_log
from rollmq.learner.collection.coordinator import Coordinator
from rollmq.learner.collection.fleet import placement
from rollmq.learner.collection.fleet.membership import LearnerIdentity
from rollmq.learner.collection.fleet.status import waiting
from rollmq.learner.collection.snapshot import initial_snapshot
from rollmq.schemas.settings import SamplingSettings
from rollmq.schemas.wire import data_messages, messages
from rollmq.schemas.wire.messages import Death
from rollmq.workers import outbox


def loads(sampler):
    return sorted(len(member.tokens) for member in sampler.fleet.coordinator.membership.workers.values())


def settle(sampler, ticks=10):
    for _ in range(ticks):
        sampler.fleet.tick()


def test_placement_fills_the_emptiest_within_caps():
    placed = placement.place(range(7), {"a": 3, "b": 0, "c": 0}, {"a": 9, "b": 2, "c": 9})
    assert collections.Counter(placed.values()) == {"a": 1, "b": 2, "c": 4}
    assert placement.rebalance({"a": 5, "b": 0}, {"a": 9, "b": 9}, lambda name: [1, 2, 3]) == {3: "b", 2: "b"}


def test_a_worker_that_joins_gets_its_share():
    sampler = MemorySampler(Counter, envs=6)
    sampler.collect(12)
    sampler.fleet.join()
    settle(sampler)
    assert loads(sampler) == [3, 3]


@pytest.mark.parametrize("reason", ["costly", "no replay"])
def test_healthy_slots_stay_where_a_move_would_cost_time_or_exactness(reason):
    sampler = MemorySampler(Counter, envs=4, no_replay=reason == "no replay")
    sampler.collect(8)
    settle(sampler)
    if reason == "costly":
        built = sampler.fleet.workers["w0"].session.source.leases.build_seconds
        built |= dict.fromkeys(built, 30.0)
        settle(sampler)
    sampler.fleet.join()
    settle(sampler)
    sampler.collect(4)
    assert loads(sampler) == [0, 4]


def test_slots_without_a_worker_are_counted_for_the_user():
    sampler = MemorySampler(Counter, envs=5, workers=0)
    sampler.fleet.join(max_slots=2)
    with pytest.raises(TimeoutError):
        sampler.collect(5, timeout=5)
    what, stuck = waiting(sampler.fleet.coordinator, {"worker": "HINT"}, sampler.fleet.now)
    assert stuck and "3 of 5 slots have none, and all workers are at their --max-slots. Add one with: HINT" in what
    sampler.fleet.join()
    assert sampler.collect(5)["t"].tolist() == [0] * 5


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
    assert fleet.coordinator.progress_log.histories[0].position.step == 1


def test_a_worker_stops_when_its_credit_is_spent(monkeypatch):
    monkeypatch.setattr(outbox, "CREDIT_BYTES", 10_000)
    sampler = MemorySampler(Counter, envs=1)
    sampler.fleet.coordinator.accept = lambda frames, now: None
    with pytest.raises(TimeoutError):
        sampler._sampler.collect(sampler._sampler.request(100), timeout=3, ahead=50)
    assert 100 <= sampler.fleet.workers["w0"].session.source.steps <= 200


def noted(folder, envs=2, no_replay=False, **env_args):
    return MemorySampler(Noted, envs=envs, no_replay=no_replay, env_args={"folder": str(folder), **env_args})


def test_an_env_that_raises_once_is_rebuilt_exactly(tmp_path, tmp_path_factory):
    sampler, calm = noted(tmp_path, fault="step:raise"), noted(tmp_path_factory.mktemp("calm"))
    assert [fingerprint(sampler.collect(40)) for _ in range(3)] == [fingerprint(calm.collect(40)) for _ in range(3)]
    assert len(notes(tmp_path, "built")) == 3 and len(notes(tmp_path, "closed")) == 1
    assert "slot 1 on here, at step 30, raised RuntimeError in step" in sampler.fleet.notices[0]


@pytest.mark.parametrize("call", ["build", "reset", "step"])
@pytest.mark.parametrize("no_replay", [False, True])
def test_an_env_that_keeps_raising_stops_the_run_with_its_traceback(tmp_path, call, no_replay):
    sampler = noted(tmp_path, no_replay=no_replay, fault=f"{call}:raise", times=99)
    with pytest.raises(rollmq.EnvError, match=f"raised RuntimeError in {call}") as caught:
        for _ in range(50):
            sampler.collect(40)
    assert "in misbehave" in caught.value.traceback and "the wing came off" in caught.value.traceback
    assert "rollout.py" not in caught.value.traceback


def test_an_episode_that_keeps_crashing_is_given_up():
    sampler = MemorySampler(Counter, envs=1, env_args={"length": 99})
    sampler.collect(5)
    for _ in range(3):
        (name,) = sampler.fleet.workers
        del sampler.fleet.workers[name]
        sampler.fleet.post("learner", messages.encode(Death(name, 0, "died of SIGSEGV in step")))
        sampler.fleet.join()
        settle(sampler)
    assert sampler.collect(2)["t"].tolist() == [0, 1]
    assert sampler.drops.reasons == ("slot 0 at step 5: its env failed 3 times in a row",)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"noise": True}, "its env is not deterministic (on replay, obs differed)"),
        ({"replayable": False}, "its env is not replayable"),
        ({"no_replay": True}, "replay is off (--no-replay)"),
        ({}, "its replay log passed 4 steps"),
    ],
)
def test_where_replay_cannot_be_exact_a_new_episode_starts_and_the_run_says_why(tmp_path, options, reason, monkeypatch):
    if not options:
        monkeypatch.setattr(progress_log, "MAX_LOG_STEPS", 4)
    sampler = noted(tmp_path, envs=1, **options)
    sampler.collect(5)
    sampler.fleet.kill("w0")
    name = sampler.fleet.join()
    batch = sampler.collect(3)
    assert (batch["t"].tolist(), batch["episode"].tolist()) == ([0, 1, 2], [1, 1, 1])
    assert sampler.drops.inexact_restarts == 1 and reason in sampler.drops.reasons[0]
    env = sampler.fleet.workers[name].session.source._pool.envs[0]._env
    assert env.steps == (8 if "noise" in options else 3)


@pytest.mark.parametrize("whole", [False, True])
def test_an_episode_that_is_cut_in_mid_order_is_truncated_or_dropped(whole):
    sampler = MemorySampler(Counter, envs=1, no_replay=True, env_args={"length": 200})
    wanted = {"episodes": 1} if whole else {"steps": 200}
    settle(sampler)
    rollout = sampler.fleet.workers["w0"].session.source
    run, rollout.run = rollout.run, lambda seconds, credit: run(0)
    sampler.fleet.workers["w0"].session.source.__class__ = type("Eager", (type(rollout),), {"cut_due": True})
    with pytest.raises(TimeoutError):
        sampler.collect(**wanted, timeout=0.05)
    sampler.fleet.kill("w0")
    sampler.fleet.join()
    batch = sampler.collect(**wanted)
    assert len(batch) == 200
    if whole:
        assert batch["t"].tolist() == list(range(200)) and sampler.drops.dropped_rows > 0
    else:
        (cut,) = np.flatnonzero(batch["truncated"])
        assert batch["t"][cut + 1] == 0 and batch["next_obs"][cut, 0] == cut + 1


def test_the_log_is_dropped_at_each_seeded_reset():
    sampler = MemorySampler(Counter, envs=1, reseed_steps=10)
    for _ in range(50):
        sampler.collect(5)
        assert len(sampler._sampler.progress.snapshot.histories[0].log) <= 4


@pytest.mark.parametrize(("size", "timeout", "beat"), [(10, 10, 0.4), (500, 10, 2), (1000, 10, 2.5), (1000, 1, 0.4)])
def test_a_large_fleet_repeats_itself_less_often_but_within_its_deadline(size, timeout, beat):
    settings = SamplingSettings(envs=size, worker_timeout=timeout)
    coordinator = Coordinator(LearnerIdentity("i"), settings, initial_snapshot(settings.spec()), None)
    for name in map(str, range(size)):
        coordinator.receive(messages.Report("i", messages.Identity(name, "host", 1), 1, 0, 0, 0, {}), 0.0)
    run_state, sampler = coordinator.tick(0.0)[-1], MemorySampler(Counter, envs=1)
    assert run_state.heartbeat == beat
    sampler.collect(1)
    (session := sampler.fleet.workers["w0"].session).run_state = run_state
    assert [bool(session.report(1000 + share * beat)) for share in (0, 0.9, 1.1)] == [True, False, True]


def test_a_wait_names_the_worker_that_has_gone_silent_before_its_leases_end():
    (sampler := MemorySampler(Counter, envs=2)).collect(2)
    coordinator = sampler.fleet.coordinator
    coordinator.settings, (member,) = SamplingSettings(worker_timeout=10), coordinator.membership.workers.values()
    assert "silent" not in waiting(coordinator, {}, member.heard_at + 1).what
    assert f"{member.label}, which has been silent for 5 s" in waiting(coordinator, {}, member.heard_at + 5).what
