from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rollmq
from rollmq._serve.policies import Question, Served
from rollmq.schemas.wire import plain_values
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.factory import resolve
from rollmq.workers.envs.handle import EnvHandle
from rollmq.workers.supervision.watchdog import BUILD, RESET
from support.envs.batched import Counter, Masked, Reusing, vector
from support.envs.kinds import ENV_KINDS
from support.envs.multi_agent import tictactoe
from support.envs.single_agent import counter
from support.memory_fleet import STORM, MemorySampler, fingerprint

VECTOR = {"envs_per_instance": 2}
KINDS = ENV_KINDS | {
    "reusing": (Reusing, {}),
    "next step": (vector(wrap=True), VECTOR),
    "same step": (vector("SameStep", env=Reusing), VECTOR),
    "cut short": (vector(), VECTOR | {"max_episode_steps": 3}),
}


class Mission(Counter):
    observation_space = spaces.Dict({"seen": Counter.observation_space, "mission": spaces.OneOf([spaces.Text(9)])})

    def show(self, action):
        return {"seen": super().show(action), "mission": "go"}


@pytest.mark.parametrize("kind", KINDS)
def test_a_stack_holds_the_last_observations_of_its_own_episode(kind):
    env, settings = KINDS[kind]
    plain, stacked = (MemorySampler(env, envs=2, frame_stack=count, **settings).collect(60) for count in (1, 3))
    assert (plain["t"] == 0).sum() > 4 and stacked["t"].tolist() == plain["t"].tolist()
    for row, t in enumerate(plain["t"]):
        seen = [plain["obs"][row - min(back, t)] for back in (2, 1, 0)]
        np.testing.assert_array_equal(stacked["obs"][row], seen)
        np.testing.assert_array_equal(stacked["next_obs"][row], [*seen[1:], plain["next_obs"][row]])


@pytest.mark.parametrize("kind", ENV_KINDS)
def test_stacks_recover_exactly(kind):
    env, settings = ENV_KINDS[kind]
    settings = settings | {"envs": 4, "frame_stack": 3, "reseed_steps": 12}
    calm, stormy = MemorySampler(env, **settings), MemorySampler(env, 2, STORM, **settings)
    for _ in range(6):
        assert fingerprint(stormy.collect(28)) == fingerprint(calm.collect(28))
    assert stormy.fleet.crashes and not stormy.inexact_reasons


@pytest.mark.parametrize("env", ["CartPole-v1", "Blackjack-v1"])
def test_the_rows_are_those_of_gymnasiums_wrapper(env):
    ours = MemorySampler(env, envs=2, frame_stack=3).collect(40)
    theirs = MemorySampler(env, envs=2, wrappers=("FrameStackObservation(stack_size=3)",)).collect(40)
    assert fingerprint(ours) == fingerprint(theirs)


def test_labels_stay_labels_and_the_mask_is_not_stacked():
    parts = {"a": spaces.Discrete(3, start=1), "b": spaces.MultiDiscrete([2, 5]), "c": spaces.MultiBinary(2)}
    env = counter(lambda self: {"a": 1, "b": [0, 4], "c": [1, 0]}, observation_space=spaces.Dict(parts))
    assert dict(MemorySampler(env, envs=1, frame_stack=2).observation_space) == {
        "a": spaces.MultiDiscrete([3, 3], start=[1, 1]),
        "b": spaces.MultiDiscrete([[2, 5], [2, 5]]),
        "c": spaces.MultiBinary([2, 2]),
    }
    batch = MemorySampler(partial(Masked, in_obs=True), envs=1, frame_stack=2).collect(12)
    assert batch["obs"]["action_mask"].shape == (12, 3) and (batch["action"] == batch["t"] % 3).all()


@pytest.mark.parametrize(("shape", "channels"), [((40, 48), 4), ((40, 48, 3), 12), ((3, 40, 48), 12)])
def test_the_frames_of_an_image_are_the_cnns_channels(shape, channels):
    env = counter(lambda self: np.zeros(shape, np.uint8), observation_space=spaces.Box(0, 255, shape, np.uint8))
    sampler = MemorySampler(env, envs=1, frame_stack=4)
    modules = rollmq.Policy(sampler.observation_space, sampler.action_space).modules()
    image = next(module for module in modules if hasattr(module, "channels"))
    assert (image.channels, image.rows, image.columns) == (channels, 40, 48)


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
def test_a_dropped_key_may_be_of_any_kind(mode):
    make, settings = (partial(vector, mode), VECTOR) if mode else (lambda env: env, {})
    dropped = MemorySampler(make(env=Mission), envs=2, drop_obs=("mission",), **settings).collect(30)
    plain = MemorySampler(make(env=Counter), envs=2, **settings).collect(30)
    assert list(dropped["obs"]) == ["seen"] and fingerprint(dropped) == fingerprint(plain)


def test_each_agent_loses_the_key_and_keeps_its_mask():
    stacked = MemorySampler(tictactoe, envs=1, frame_stack=2).collect(20)
    assert stacked["obs"]["observation"].shape[1:] == (2, 3, 3, 2)
    dropped = MemorySampler(tictactoe, envs=1, drop_obs=("observation",)).collect(20)
    assert list(dropped["obs"]) == ["action_mask"] and dropped["action"].tolist() == stacked["action"].tolist()


def test_a_dropped_value_does_not_leave_the_envs_process():
    env = counter(lambda self: {"seen": np.zeros(4), "mission": object()}, observation_space=Mission.observation_space)
    handle = EnvHandle(resolve(env, {}), 0, RunSpec(slots=1, drop_obs=("mission",), concurrency="processes"))
    handle.calls[BUILD](None)
    obs, _ = plain_values.decode(plain_values.encode(handle.calls[RESET](([0], [1], [None]))))
    assert list(obs) == ["seen"]


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Mission, {}, "--drop-obs"),
        (Mission, {"drop_obs": "misson"}, "no such key. Did you mean 'mission'"),
        (Mission, {"drop_obs": "mission,seen"}, "leaves nothing to observe"),
        (Mission, {"drop_obs": "seen", "critic_only": "seen"}, "hides that key from the critic too"),
        (Counter, {"drop_obs": "seen"}, "needs a Dict observation, and this env's is a Box"),
        (counter(observation_space=spaces.Box(0, 1, (5000,))), {"frame_stack": 1000}, "Lower --frame-stack"),
    ],
)
def test_what_cannot_work_is_refused(env, settings, message):
    with pytest.raises(rollmq.Error, match=message):
        rollmq.Sampler(env, envs=1, **settings).collect(1)


def test_a_trained_policy_takes_a_stack(tmp_path, run_cli):
    rollmq.train("CartPole-v1", frame_stack=3, envs=2, horizon=4, iterations=1, out=tmp_path / "run")
    policy, env = rollmq.load(tmp_path / "run"), gymnasium.make("CartPole-v1")
    assert policy.act(gymnasium.wrappers.FrameStackObservation(env, 3).reset()[0]) in (0, 1)
    with pytest.raises(rollmq.Error, match=r"\(3, 4\)\. .*--frame-stack 3.* oldest first"):
        policy.act(env.reset()[0])
    with pytest.raises(rollmq.Error, match="--frame-stack 3"):
        Served(tmp_path / "run/policy.onnx", np.random.default_rng(0)).answer(Question([0, 0, 0, 0]))
    run_cli("eval", tmp_path / "run", "--episodes=1")
    run_cli("sample", "CartPole-v1", "--policy", tmp_path / "run", "--steps=4", "--envs=1", "--horizon=4")
