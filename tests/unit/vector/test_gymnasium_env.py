"""`rollmq.VectorEnv` beside Gymnasium's `SyncVectorEnv`."""

import copy
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError, ResetNeeded
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import FilterObservation

import rollmq
from rollmq.learner.stepping import call_log
from support.envs.stepped import Drift, LockInInfo
from support.envs.varying import Traffic
from support.memory_fleet import Faults
from support.vector import exactly, fleet_of, replace_workers


def play(envs, steps):
    """Everything that a caller can see, of a run that uses the whole interface."""
    rng, seen = np.random.default_rng(0), [envs.reset(seed=5, options={"wind": 0.1})]
    for step in range(steps):
        seen.append(result := envs.step(rng.integers(3, size=3)))
        ended = result[2] | result[3]
        if envs.metadata["autoreset_mode"].value == "Disabled" and ended.any():
            seen.append(envs.reset(options={"reset_mask": ended}))
        if step % 97 == 3:
            envs.set_attr("gain", rng.random(3).tolist())
        if step % 61 == 9:
            seen.append((envs.call("strengthen", 0.1, times=2), envs.get_attr("gain"), envs.render()))
        if step == 400:
            seen.append(envs.reset(seed=[None, 8, None], options={"wind": -0.2}))
    return exactly([*seen, envs.np_random_seed, [one.bit_generator.state for one in envs.np_random]])


@pytest.mark.parametrize(("mode", "steps"), [("NextStep", 2000), ("SameStep", 500), ("Disabled", 500)])
def test_it_equals_the_sync_vector_env_while_workers_die_and_messages_are_lost(mode, steps, monkeypatch):
    monkeypatch.setattr(call_log, "CHECKED_STEPS", 30)
    with rollmq.VectorEnv(Drift, envs=3, workers=2, autoreset_mode=mode) as envs:
        fleet = fleet_of(envs)
        fleet.faults = Faults(drop=0.01, repeat=0.05, delay=0.005, crash=0.02, pause=0.005, join=0.005, shuffle=1)
        assert play(envs, steps) == play(SyncVectorEnv([Drift] * 3, autoreset_mode=mode), steps)
        assert fleet.crashes >= 2 and not envs.inexact_reasons


def test_it_has_the_spaces_and_steps_of_a_registered_env():
    theirs = gymnasium.make_vec("Pendulum-v1", 2, "sync", max_episode_steps=3)
    with rollmq.VectorEnv("Pendulum-v1", envs=2, max_episode_steps=3, seed=4) as envs:
        for name in ("observation_space", "action_space", "single_observation_space", "metadata", "render_mode"):
            assert getattr(envs, name) == getattr(theirs, name)
        assert envs.get_attr("action_space") == theirs.get_attr("action_space")
        assert exactly(envs.reset()) == exactly(theirs.reset(seed=4))  # only the first reset gets the keyword's seed
        for action in np.linspace(-1, 1, 20).reshape(10, 2, 1):
            assert exactly(envs.step(action)) == exactly(theirs.step(action))
        assert exactly(envs.reset()) == exactly(theirs.reset())


@pytest.mark.parametrize("space", [Discrete(99), Dict(b=Box(0, 1), a=Tuple([Discrete(99)]))])
def test_an_action_space_that_the_env_has_seeded_gives_the_same_samples(space):
    def seeded():
        env = Drift()
        env.action_space = copy.deepcopy(space)
        env.action_space.seed(7)
        return env

    with rollmq.VectorEnv(seeded, envs=2) as envs:
        theirs = SyncVectorEnv([seeded] * 2)
        for name in ("action_space", "single_action_space"):
            assert exactly(getattr(envs, name).sample()) == exactly(getattr(theirs, name).sample())


def test_a_list_has_a_function_for_each_env():
    with rollmq.VectorEnv([partial(Drift, "rgb_array"), partial(Drift, None)]) as envs:
        assert envs.get_attr("render_mode") == ("rgb_array", None)
    with pytest.raises(rollmq.UsageError, match="The list has 1 envs"):
        rollmq.VectorEnv([Drift], envs=2)


def test_the_final_observation_survives_an_env_that_reuses_its_array():
    with rollmq.VectorEnv(Drift, envs=3, autoreset_mode="SameStep", env_args={"reuses": True}) as envs:
        assert play(envs, 30) == play(SyncVectorEnv([Drift] * 3, autoreset_mode="SameStep"), 30)


def test_wrappers_and_stacks_apply():
    with rollmq.VectorEnv(Drift, envs=1, drop_obs="phase", frame_stack=2, wrappers="ClipReward(max_reward=-9)") as envs:
        first = envs.reset(seed=0, options={"wind": 0.5})[0]["place"]
        obs, reward, *_ = envs.step(np.array([1]))
        assert list(obs) == ["place"] and (obs["place"][0, 0] == first[0, 1]).all()
        assert reward == -9 and envs.get_attr("wind") == (0.5,)


@pytest.mark.parametrize("dropped", [(), ("draw",)])
def test_texts_and_sequences_arrive_as_the_env_gives_them(dropped):
    def kept():
        env = Traffic()
        return FilterObservation(env, [key for key in env.observation_space if key not in dropped])

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return tuple(map(plain, value)) if isinstance(value, tuple) else np.asarray(value).tolist()

    theirs = SyncVectorEnv([kept] * 2)
    with rollmq.VectorEnv(Traffic, envs=2, drop_obs=dropped) as envs:
        assert envs.observation_space["points"] == theirs.observation_space["points"]
        same = plain if dropped else exactly  # dropping a key also casts the rest to their spaces' types
        assert same(envs.reset(seed=1)) == same(theirs.reset(seed=1))
        for step in range(30):
            assert same(envs.step(np.array([0, 1]))) == same(theirs.step(np.array([0, 1])))
            if step == 12:
                replace_workers(envs)
        assert not envs.inexact_reasons


def test_the_halves_come_in_pairs_and_a_wait_can_be_taken_up_again():
    with rollmq.VectorEnv(Drift, envs=2, worker_timeout=60) as envs:
        with pytest.raises(ResetNeeded):
            envs.step(np.array([0, 0]))
        envs.reset(seed=0)
        with pytest.raises(NoAsyncCallError):
            envs.step_wait()
        fleet = fleet_of(envs)
        fleet.paused["w0"] = fleet.now + 1
        envs.step_async(np.array([0, 2]))
        with pytest.raises(AlreadyPendingCallError):
            envs.call("render")
        with pytest.raises(TimeoutError):
            envs.step_wait(timeout=0.2)
        assert envs.step_wait()[4]["t"].tolist() == [1, 1]
    with pytest.raises(ClosedEnvironmentError):
        envs.reset()


def test_what_is_not_data_is_named(caplog):
    with rollmq.VectorEnv(LockInInfo, envs=2) as envs:
        with pytest.raises(rollmq.UsageError, match=r"The options cannot be sent to a worker: <built-in function len"):
            envs.reset(options={"f": len})
        with pytest.raises(rollmq.UsageError, match=r"`lock` of the env of slot 0 failed: <unlocked .* not plain data"):
            envs.get_attr("lock")
        with pytest.raises(rollmq.UsageError, match="stays in the process"):
            copy.deepcopy(envs)
        envs.reset()
        for _ in range(2):
            assert set(envs.step(np.array([1, 1]))[4]["more"]) == {"side", "_side", "pair", "_pair"}
    (message,) = caplog.messages
    assert message.startswith("info['more']['lock'] is left out, because a lock is not plain data")


@pytest.mark.parametrize("name", ["_place", "__class__", "unwrapped.gain", "set_wrapper_attr", ""])
def test_only_public_attributes_can_be_reached(name, monkeypatch):
    with rollmq.VectorEnv(Drift, envs=1) as envs:
        with pytest.raises(rollmq.UsageError, match="public attributes"):
            envs.call(name)
        monkeypatch.setattr("rollmq._vector.sub_envs.reached_attribute", lambda *_: "")  # the worker checks too
        with pytest.raises(rollmq.UsageError, match=r"slot 0 failed: .* public attributes"):
            envs.set_attr(name, 1)
        with pytest.raises(rollmq.UsageError, match=r"slot 0 failed: .* public attributes"):
            envs.call("get_wrapper_attr", name)


def test_an_exception_in_a_call_keeps_its_type_and_the_env_goes_on():
    with rollmq.VectorEnv(Drift, envs=2) as envs:
        with pytest.raises(AttributeError, match="gian") as caught:
            envs.get_attr("gian")
        assert isinstance(caught.value, rollmq.EnvError) and caught.value.slot == 0
        with pytest.raises(TypeError, match=r"self\.gain \+ by"):
            envs.call("strengthen", "much")
        assert envs.get_attr("gain") == (1.0, 1.0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"autoreset_mode": "same"}, "'SameStep'"),
        ({"envs_per_instance": 2}, "one Gymnasium env"),
        ({"external": True}, "step by themselves"),
        ({"num_envs": 2}, "Did you mean 'envs'"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, words):
    with pytest.raises(rollmq.UsageError, match=words):
        rollmq.VectorEnv(Drift, **settings)


def test_a_setting_of_sampling_is_warned_of(caplog):
    rollmq.VectorEnv(Drift, envs=1, horizon=3).close()
    assert caplog.messages[0].startswith("Ignoring --horizon: a vector env makes no batches")


def test_only_gymnasium_envs_are_taken():
    with pytest.raises(rollmq.EnvError, match=r"must be a gymnasium\.Env, and this is a SyncVectorEnv"):
        rollmq.VectorEnv(lambda: SyncVectorEnv([Drift]), envs=1)
