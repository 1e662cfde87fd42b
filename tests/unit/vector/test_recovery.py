"""What a vector env does when it loses an env."""

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics

import rollmq
from rollmq.learner.stepping import call_log
from rollmq.schemas.wire.messages import Broker
from support.envs.stepped import Curriculum, Drift, IgnoresSeed, OwnGenerator, Unrepeatable, raising_once
from support.vector import exactly, fleet_of, replace_workers

ACTION = np.array([1])


@pytest.fixture(autouse=True)
def short_logs(monkeypatch):
    monkeypatch.setattr(call_log, "CHECKED_STEPS", 20)
    monkeypatch.setattr(call_log, "MAX_LOG_STEPS", 200)
    monkeypatch.setattr(call_log, "MAX_LASTING_CALLS", 10)


def steps(envs, count):
    return exactly([envs.step(ACTION) for _ in range(count)])


def side_by_side(env, **settings):
    pair = (
        rollmq.VectorEnv(env, envs=1, **settings),
        SyncVectorEnv([env], autoreset_mode=settings.get("autoreset_mode", "NextStep")),
    )
    for envs in pair:
        envs.reset(seed=3)
    return pair


def test_the_log_is_bounded_and_what_was_set_long_ago_is_restored():
    ours, theirs = side_by_side(Drift)
    for envs in (ours, theirs):
        envs.reset(options={"wind": 0.3})
        envs.set_attr("gain", 0.5)
        envs.call("strengthen", 0.25)
        for _ in range(60):
            envs.call("action_masks")
            steps(envs, 10)
    replace_workers(ours)
    (log,) = fleet_of(ours).coordinator.order_tracker.dispatcher.logs
    assert all(sum(len(one.entries) for one in plan.replay.episodes) < 50 for plan in log.plans())
    assert all(len(plan.replay.prelude) == 14 for plan in log.plans())
    assert steps(ours, 30) == steps(theirs, 30) and ours.get_attr("gain") == (0.75,) and not ours.inexact_reasons


def test_an_env_that_was_never_seeded_is_restored():
    with rollmq.VectorEnv(Drift, envs=1) as envs:
        envs.reset()
        steps(envs, 3)
        before = envs.np_random[0].bit_generator.state
        replace_workers(envs)
        assert envs.np_random[0].bit_generator.state == before and not envs.inexact_reasons


@pytest.mark.parametrize(("env", "seed", "doubted"), [(Drift, None, False), (Drift, 0, False), (IgnoresSeed, 0, True)])
def test_a_generator_without_a_seed_is_reported_only_if_the_caller_gave_one(env, seed, doubted):
    with rollmq.VectorEnv(env, envs=1) as envs:
        fleet_of(envs).watch = True
        replace_workers(envs)
        envs.reset(seed=seed)
        steps(envs, 9)
        for _ in range(9):
            fleet_of(envs).tick()
        assert ["which `reset` does not seed" in reason for reason in envs.inexact_reasons] == [True] * doubted


@pytest.mark.parametrize("env", [OwnGenerator, Curriculum])
def test_an_env_with_more_state_than_np_random_is_replayed_from_its_start(env):
    ours, theirs = side_by_side(env)
    assert steps(ours, 150) == steps(theirs, 150)
    replace_workers(ours)
    assert steps(ours, 30) == steps(theirs, 30) and not ours.inexact_reasons
    if env is Curriculum:
        assert ours.get_attr("episodes") == theirs.get_attr("episodes")


def test_a_counter_that_replay_has_set_back_is_reported():
    ours, _ = side_by_side(Curriculum)
    steps(ours, 300)
    replace_workers(ours)
    steps(ours, 1)
    assert "the env counts self.episodes across its episodes" in ours.inexact_reasons[0]


def test_calls_that_the_log_has_dropped_are_reported():
    ours, _ = side_by_side(Drift)
    for _ in range(30):
        ours.call("strengthen", 0.0)
        steps(ours, 10)
    replace_workers(ours)
    steps(ours, 1)
    assert "only the last calls of strengthen were repeated" in ours.inexact_reasons[0]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize(
    ("env", "settings", "count", "reason"),
    [
        (Unrepeatable, {}, 1, "not deterministic"),
        (OwnGenerator, {}, 300, "not from `np_random` alone"),
        (Drift, {"no_replay": True}, 1, "replay is off"),
    ],
)
def test_an_episode_that_cannot_be_restored_is_truncated_aloud(env, settings, count, reason, mode, caplog):
    with rollmq.VectorEnv(env, envs=1, autoreset_mode=mode, **settings) as envs:
        first = envs.reset(seed=3)[0]
        envs.set_attr("gain", 0.5)
        steps(envs, count)
        envs.reset()
        last = envs.step(ACTION)[0]
        replace_workers(envs)
        assert envs.get_attr("gain") == (0.5,)
        obs, reward, terminated, truncated, info = envs.step(ACTION)
        assert (reward, terminated, truncated) == (0, False, True)
        if mode == "SameStep":
            final, info = info["final_obs"][0]["place"], info["final_info"]
        else:
            final, obs = obs["place"][0], envs.step(ACTION)[0]
        assert (final == last["place"][0]).all() and (obs["place"] != first["place"]).all()
        assert envs.step(ACTION)[4]["t"] == 1
        assert reason in info["rollmq_restarted"][0] and reason in envs.inexact_reasons[0]
        assert reason in caplog.messages[0] and "no longer bit-exact" in caplog.messages[0]


def test_an_episode_that_outgrows_the_log_is_given_up(monkeypatch):
    monkeypatch.setattr(call_log, "MAX_LOG_STEPS", 2)
    with rollmq.VectorEnv(Drift, envs=1) as envs:
        envs.reset(seed=3)
        steps(envs, 3)
        replace_workers(envs)
        assert "replay log passed 2 steps" in envs.step(ACTION)[4]["rollmq_restarted"][0]


def test_an_env_that_raises_once_is_built_again():
    ours, theirs = rollmq.VectorEnv(raising_once(), envs=1), SyncVectorEnv([Drift])
    assert exactly(ours.reset(seed=1)) == exactly(theirs.reset(seed=1)) and steps(ours, 40) == steps(theirs, 40)
    assert "at step 20, raised OSError in step: the simulator hung up. It is built again" in fleet_of(ours).notices[0]


def test_an_exception_that_comes_back_stops_the_run():
    ours, _ = side_by_side(Drift)
    with pytest.raises(rollmq.EnvError, match=r"at step 1, raised ValueError in step: no such action: 7 \(failure 3"):
        ours.step(np.array([7]))


def test_a_worker_that_joins_takes_its_share():
    with rollmq.VectorEnv(Drift, envs=4, seed=0) as envs:
        fleet = fleet_of(envs)
        envs.reset()
        name = fleet.join()
        for _ in range(9):
            fleet.tick()
            envs.step(np.ones(4, int))
        assert fleet.workers[name].session.server.steps and not envs.inexact_reasons


@pytest.mark.parametrize(("env", "proven"), [(OwnGenerator, False), (Drift, True)])
def test_past_its_seed_an_env_is_moved_only_once_a_replay_has_shown_that_to_be_exact(env, proven):
    with rollmq.VectorEnv(env, envs=2, seed=0) as envs:
        fleet = fleet_of(envs)
        envs.reset()
        for step in range(300):
            envs.step(np.ones(2, int))
            if step == 250 and proven:
                replace_workers(envs)
        name = fleet.join()
        for _ in range(9):
            fleet.tick()
            envs.step(np.ones(2, int))
        assert bool(fleet.workers[name].session.server.steps) == proven and not envs.inexact_reasons


def test_an_older_worker_and_an_older_broker_are_refused():
    with rollmq.VectorEnv(Drift, envs=2) as envs:
        fleet = fleet_of(envs)
        fleet.join(step_protocol=0)
        fleet.broker = Broker("old front", "old back")
        for _ in range(9):
            fleet.tick()
        assert "cannot take a vector env's actions" in str(fleet.exits[0])
        assert sum("Refused the broker at old front: it has no relay" in one for one in fleet.notices) == 1


class Tally(Drift):
    """Its source shows no counter, and its steps do not yet depend on one."""

    def step(self, action):
        self.total = getattr(self, "total", 0) + 1
        return super().step(action)


@pytest.mark.parametrize(("count", "restored"), [(150, True), (300, False)])
def test_any_counter_is_restored_by_a_longer_replay_or_is_named(count, restored):
    ours, theirs = side_by_side(lambda: RecordEpisodeStatistics(Tally()))
    for envs in (ours, theirs):
        steps(envs, count)
    replace_workers(ours)
    assert (ours.get_attr("total") == theirs.get_attr("total")) == restored
    assert ["counts self.total across" in reason for reason in ours.inexact_reasons] == [True] * (not restored)
