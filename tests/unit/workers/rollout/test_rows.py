"""What ends up in a batch's rows, on the fast path and in the general loop alike."""

import functools

import numpy as np
import pyarrow as pa
import pytest
import torch
from gymnasium import spaces

import rollmq
from support.envs.single_agent import NESTED, Counter, Echo, counter
from support.memory_fleet import Faults, MemorySampler


@pytest.fixture(params=["fast path", "loop"])
def sampler(request):
    return functools.partial(MemorySampler, faults=Faults(shuffle=float(request.param == "loop")))


def test_rows_are_by_slot_and_time_and_keep_the_final_observation(sampler):
    sampling = sampler(Counter, envs=2, workers=2)
    batch, second = sampling.collect(12), sampling.collect(4)
    assert batch["slot"].tolist() == [0] * 6 + [1] * 6
    assert batch["episode"].tolist() == [0, 0, 0, 0, 1, 1] * 2
    assert batch["t"].tolist() == batch["obs"][:, 0].tolist() == [0, 1, 2, 3, 0, 1] * 2
    assert batch["next_obs"][:, 0].tolist() == [1, 2, 3, 4, 1, 2] * 2
    assert batch["terminated"].tolist() == [0, 0, 0, 1, 0, 0] * 2 and not batch["truncated"].any()
    assert batch["logp"] == pytest.approx(np.log(0.5))
    assert second["t"].tolist() == [2, 3] * 2 and second["next_obs"][:, 0].tolist() == [3, 4] * 2
    assert sampling.collect(2)["episode"].tolist() == [2, 2]


def test_a_time_limit_truncates(sampler):
    batch = sampler(Counter, envs=1, max_episode_steps=3).collect(6)
    assert batch["truncated"].tolist() == [0, 0, 1] * 2 and not batch["terminated"].any()
    assert batch["next_obs"][:, 0].tolist() == [1, 2, 3] * 2


def test_max_episode_steps_can_raise_a_registered_limit():
    batch = MemorySampler("Pendulum-v1", envs=1, max_episode_steps=210).collect(210)
    assert np.flatnonzero(batch["truncated"]).tolist() == [209]


def test_an_array_that_the_env_reuses_is_copied(sampler):
    shared = np.zeros(1, np.float32)

    def observe(self):
        shared[0] = self.t + self.np_random.random()
        return shared

    batch = sampler(counter(observe), envs=3).collect(18)
    assert np.floor(batch["obs"][:, 0]).tolist() == [0, 1, 2, 3, 0, 1] * 3
    assert len(set(batch["obs"][:, 0])) == 18


@pytest.mark.parametrize("observe", [lambda self: np.array([self.t], np.float64), lambda self: [self.t]])
def test_other_types_are_cast(sampler, observe):
    obs = sampler(counter(observe), envs=1).collect(4)["obs"]
    assert obs.dtype == np.float32 and obs.tolist() == [[0], [1], [2], [3]]


@pytest.mark.parametrize("reward", [2, np.float32(2), np.int8(2), np.array([2.0]), torch.tensor(2.0)])
def test_rewards_of_any_numeric_type(sampler, reward):
    make = counter(step=lambda self, action: (self.observe(), reward, np.False_, 0, {}))
    assert sampler(make, envs=1).collect(3)["reward"].tolist() == [2, 2, 2]


def _rewarding(value):
    return counter(step=lambda self, a: (*Counter.step(self, a)[:1], value if self.t == 3 else 0.0, False, False, {}))


_DICT = spaces.Dict({"arm": spaces.Box(0, 9, (2,))})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (counter(lambda s: np.zeros(2 if s.t == 3 else 1, np.float32)), r"step 3.*obs has shape \(2,\).*\(1,\)"),
        (counter(lambda s: {"arm": np.zeros(3)}, observation_space=_DICT), r"obs\['arm'\] has shape \(3,\).*\(2,\)"),
        (counter(lambda s: {}, observation_space=_DICT), r"obs\['arm'\] is in the space but missing"),
        (counter(lambda s: 1.5, observation_space=spaces.Discrete(3)), "holds 1.5"),
        (counter(lambda s: None), "must hold numbers"),
        (counter(lambda s: np.float32([np.nan if s.t == 3 else 0])), r"slot 0 .*step 3.*NaN or infinity in obs"),
        (counter(lambda s: np.float32([np.inf if s.t == 4 else 0])), r"slot 0 .*step 4.*NaN or infinity in obs"),
        (_rewarding(float("nan")), r"slot 0 .*step 3.*reward is nan"),
        (_rewarding(1e300), r"slot 0 .*step 3.*reward is 1e\+300"),
        (_rewarding([1, 2]), "reward must be a single number"),
        (counter(step=lambda self, action: (self.observe(), 0.0, False, {})), "`step` must return"),
        (lambda: 5, "neither a Gymnasium nor a PettingZoo env"),
    ],
)
def test_bad_values_are_named(sampler, make, message):
    with pytest.raises(rollmq.EnvError, match=message) as caught:
        sampler(make, envs=1).collect(8)
    assert (caught.value.slot, caught.value.host) == (0, "here")


def test_images_stay_uint8(sampler):
    space = spaces.Box(0, 255, (40, 36, 3), np.uint8)
    sampling = sampler(counter(lambda self: np.full(space.shape, self.t, np.uint8), observation_space=space), envs=2)
    sampling.publish(rollmq.Policy(space, sampling.action_space))
    batch = sampling.collect(8)
    assert batch["obs"].dtype == batch["next_obs"].dtype == np.uint8
    assert batch["obs"][:, 7, 7, 1].tolist() == [0, 1, 2, 3] * 2
    assert batch.table["obs"].type == pa.fixed_shape_tensor(pa.uint8(), space.shape)
    assert batch.to_torch()["obs"].dtype == torch.uint8


def test_an_order_larger_than_a_data_message_arrives_whole():
    space = spaces.Box(0, 255, (1 << 20,), np.uint8)
    make = counter(lambda self: np.full(space.shape, self.t, np.uint8), observation_space=space, length=99)
    sampling = MemorySampler(make, envs=2)
    batch = sampling.collect(80)
    assert batch["obs"][:, -1].tolist() == list(range(40)) * 2
    assert batch._rows.next_at.tolist() == [39, 79]
    assert sampling.fleet.coordinator.membership.workers["w0"].received > 5


def test_the_env_gets_a_clipped_action_and_the_row_keeps_the_sample(sampler):
    def step(self, action):
        seen = action.copy()
        action[:] = 99  # which must not reach the row either
        return seen, 0.0, False, False, {}

    bounds = spaces.Box(-0.5, 0.5, (1,), np.float32)
    sampling = sampler(counter(step=step, action_space=bounds, observation_space=bounds), envs=2)
    policy = rollmq.Policy(bounds, bounds)
    sampling.publish(policy)
    batch = sampling.collect(100)
    assert 0.5 < np.abs(batch["action"]).max() < 9
    np.testing.assert_array_equal(batch["next_obs"], batch["action"].clip(-0.5, 0.5))
    mean = policy(batch["obs"])[0][:, 0].detach()
    expected = torch.distributions.Normal(mean, 0.5).log_prob(torch.tensor(batch["action"][:, 0]))
    np.testing.assert_allclose(batch["logp"], expected, atol=1e-5)


def test_nested_spaces_both_ways(sampler):
    sampling = sampler(Echo, envs=3)
    assert sampling.observation_space == sampling.action_space == NESTED
    random = sampling.collect(60)
    assert set(random["action"]["pick"]) == {-1, 0, 1} and np.abs(random["action"]["move"]).max() <= 1
    policy = rollmq.Policy(NESTED, NESTED)
    torch.nn.init.normal_(policy.actor.head.weight, std=0.3)
    sampling.publish(policy)
    batch = sampling.collect(60)
    np.testing.assert_equal(batch["next_obs"]["more"], batch["action"]["more"])
    np.testing.assert_equal(batch["next_obs"]["deep"]["dial"], batch["action"]["deep"]["dial"].round().clip(0, 9))
    tensors = batch.to_torch()
    logp = policy.distribution(policy(tensors["obs"])[0]).log_prob(tensors["action"])
    np.testing.assert_allclose(logp.detach(), batch["logp"], atol=1e-4)
    assert batch.table["action"].to_pylist()[7]["more"]["1"] == batch["action"]["more"][1][7].tolist()
