"""Action masks, from the observation and from `info`."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import rollmq
from support.envs.batched import Counter, Masked, vector
from support.memory_fleet import MemorySampler
from support.policies import policy_graph, sensitive_policy


@pytest.mark.parametrize(
    ("env", "size"),
    [
        (Masked, 1),
        (partial(Masked, form=list), 1),
        (partial(Masked, in_obs=True), 1),
        (vector(env=Masked), 2),
        (vector("SameStep", env=Masked, form=list), 2),
        (vector(env=Masked, in_obs=True), 2),
    ],
)
def test_only_the_allowed_action_is_executed(env, size):
    sampler = MemorySampler(env, envs=2, envs_per_instance=size)
    for policy in (None, sensitive_policy(sampler)):
        sampler.publish(policy)
        batch = sampler.collect(60)
        assert (batch["action"] == batch["t"] % 3).all() and (batch["logp"] == 0).all()
        assert (batch["action_mask"] == np.eye(3, dtype=bool)[batch["t"] % 3]).all()


@pytest.mark.parametrize("form", [np.array, list])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_sub_env_that_gives_no_mask_may_do_anything(mode, form):
    batch = MemorySampler(vector(mode, env=Masked, when=[0, 2], form=form), envs=3, envs_per_instance=3).collect(150)
    assert (batch["action_mask"].sum(1) == np.where(np.isin(batch["t"], [0, 2]), 1, 3)).all()


@pytest.mark.parametrize("size", [1, 2])
def test_multi_discrete_and_the_learner_agrees(size):
    class Pair(Counter):
        action_space = spaces.MultiDiscrete([2, 3], start=[0, 5])

        def step(self, action):
            return super().step(action[0])

        def info(self):
            return {"action_mask": (np.array([0, 1], np.int8), np.array([1, 0, 1], np.int8))}

    sampler = MemorySampler(vector(env=Pair) if size > 1 else Pair, envs=2, envs_per_instance=size)
    sampler.publish(policy := sensitive_policy(sampler))
    data = sampler.collect(200).to_torch()
    assert set(map(tuple, data["action"].tolist())) == {(1, 5), (1, 7)}
    distribution = policy.distribution(policy(data["obs"])[0], data["action_mask"])
    np.testing.assert_allclose(distribution.log_prob(data["action"]).detach(), data["logp"], atol=1e-5)
    (distribution.entropy() + distribution.log_prob(data["action"])).sum().backward()
    assert policy.actor.head.weight.grad.isfinite().all()


def test_the_column_does_not_depend_on_what_a_worker_saw_before():
    sampler = MemorySampler(partial(Masked, 9, when=[1]), envs=1)
    batches = [sampler.collect(1) for _ in range(3)]
    assert ["action_mask" in batch for batch in batches] == [True, True, False]  # the first has a next mask
    assert batches[2]["action_mask"].tolist() == [[True] * 3]


@pytest.mark.parametrize(
    ("form", "message"),
    [(np.zeros_like, "at step 2, returned an action mask that allows no action"), (np.diff, r"has shape \(2,\)")],
)
def test_a_bad_mask_is_named(form, message):
    with pytest.raises(rollmq.EnvError, match=message):
        MemorySampler(partial(Masked, 9, when=[2], form=form), envs=1).collect(5)


def test_a_loaded_policy_obeys_masks(tmp_path):
    (tmp_path / "p.onnx").write_bytes(
        policy_graph(MemorySampler(partial(Masked, in_obs=True), envs=1, engine="torch"))._data
    )
    policy = rollmq.load(tmp_path / "p.onnx")
    for action, mask in enumerate(np.eye(3, dtype=np.int8)):
        assert policy.act({"seen": np.zeros(4), "action_mask": mask}) == action
        assert policy.act({"seen": np.zeros(4), "action_mask": np.ones(3)}, mask=mask) == action


def test_a_method_for_masks_is_not_passed_over_in_silence(caplog):
    class Masked(Counter):
        def action_masks(self):
            return [True, False]

    MemorySampler(Masked, envs=2).collect(2)
    assert caplog.text.count("does not call the env's `action_masks`") == 1
