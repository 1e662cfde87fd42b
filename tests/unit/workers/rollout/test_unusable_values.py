"""A value outside its space stops the run, and its env is not stepped again."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rollmq
from support.envs.single_agent import Counter
from support.memory_fleet import MemorySampler

BOX = spaces.Box(-1, 1, (2,), np.float32)
CASES = {
    "Discrete": (spaces.Discrete(3), 0, 7, "7 in obs, whose space allows only 0 to 2"),
    "a start": (spaces.Discrete(3, start=1), 1, 0, "0 in obs, whose space allows only 1 to 3"),
    "MultiDiscrete": (spaces.MultiDiscrete([2, 5]), np.array([0, 0]), np.array([1, 5]), r"5 in obs\[1\]"),
    "MultiBinary": (spaces.MultiBinary(2), np.int8([0, 1]), np.int8([2, 1]), r"2 in obs\[0\]"),
    "a key": (spaces.Dict(cell=spaces.Discrete(3)), {"cell": 0}, {"cell": -1}, r"-1 in obs\['cell'\]"),
    "NaN": (BOX, np.float32([0, 0]), np.float32([0, np.nan]), "NaN or infinity in obs"),
    "infinity": (BOX, np.float32([0, 0]), np.float64([1e300, 0]), "NaN or infinity in obs"),
}
MODES = {"the fast path": {}, "the loop": {"info_keys": ("x",)}, "a vector env": {"envs_per_instance": 2}}


def sampler(space, good, bad, steps, length=100, **settings):
    class Env(Counter):
        observation_space = space

        def observe(self):
            steps.append(self.t)
            return bad if self.t == 3 else good

    def make(num_envs):
        return Env(length) if num_envs == 1 else gym.vector.SyncVectorEnv([lambda: Env(length)] * num_envs)

    return MemorySampler(make, envs=settings.get("envs_per_instance", 1), **settings)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("length", [100, 3], ids=["within an episode", "at its end"])
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize(("space", "good", "bad", "message"), CASES.values(), ids=CASES)
def test_it_is_named_with_its_slot_and_step(space, good, bad, message, mode, length):
    with pytest.raises(rollmq.EnvError, match=f"slot 0 .* at step 3, returned {message}"):
        sampler(space, good, bad, steps := [], length, **mode).collect(256)
    assert sorted(steps) == sorted([0, 1, 2, 3] * mode.get("envs_per_instance", 1))


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_a_box_may_leave_its_bounds_by_any_finite_amount(mode):
    batch = sampler(BOX, np.float32([0, 0]), np.float32([3e38, -5]), [], 3, **mode).collect(24)
    assert batch["next_obs"][batch["t"] == 2].min() == -5 and batch["terminated"].sum() == 8
