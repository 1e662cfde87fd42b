"""The native engine's updates against those of the torch engine, on seeded networks and spaces."""

import copy
import shutil
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollmq
from rollmq.learner.algorithms import (
    Agent,
    Context,
    a2c,
    estimate_advantages,
    evaluate_actions,
    impala,
    ppo,
    standardise,
)
from support.envs.single_agent import NESTED, Counter, counter
from support.memory_fleet import MemorySampler
from support.native import kernels_or_skip
from support.paths import FIXTURES
from support.training import untimed_metrics

kernels_or_skip()

from rollmq.learner.native.descent import Descent  # noqa: E402
from rollmq.learner.native.updates import UPDATES  # noqa: E402

ACTIONS = {
    "Discrete": spaces.Discrete(3, start=-1),
    "masked": spaces.MultiDiscrete([2, 11]),
    "Box": spaces.Box(np.float32([15, -1, 0]), np.float32([30, 1, 0])),
    "MultiBinary": spaces.MultiBinary(3),
    "nested": NESTED,
}
OBSERVATIONS = spaces.Dict(place=spaces.Box(-9, 9, (5,), np.float32), kind=spaces.Discrete(3))


def batch_and_agent(algorithm, action, seed, **given):
    """The batch comes from older weights, so that ratios are clipped and importance weights matter."""
    rng = np.random.default_rng(seed)

    def observe(env):
        return {"place": env.np_random.standard_normal(5, np.float32), "kind": env.np_random.integers(3)}

    def step(env, chosen):
        obs, _, terminated, *_ = Counter.step(env, chosen)
        mask = [1, 1, 1, *env.np_random.integers(2, size=10)]
        return obs, env.np_random.normal(), terminated, False, {"action_mask": mask} if action == "masked" else {}

    torch.manual_seed(seed)
    network = {"hidden": tuple(rng.integers(1, 40, seed % 4).tolist()), "activation": ("tanh", "relu")[seed % 2]}
    policy = rollmq.Policy(OBSERVATIONS, ACTIONS[action], **network)
    sampler = MemorySampler(counter(observe, step, OBSERVATIONS, ACTIONS[action]), envs=1, seed=seed)
    sampler.publish(policy)
    batch = sampler.collect(int(rng.integers(70, 150)))
    with torch.no_grad():
        for weight in policy.parameters():
            weight += 0.1 * torch.randn_like(weight)
    settings = algorithm.Settings(**network, ent_coef=0.1, **given)
    return batch, lambda: Agent(copy.deepcopy(policy), batch._layouts, algorithm.ALGORITHM, settings)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("action", ACTIONS)
def test_the_gradient_is_autograds(action, seed):
    batch, new_agent = batch_and_agent(ppo, action, seed)
    data = estimate_advantages(agent := new_agent(), batch)
    minibatch = np.random.default_rng(seed).permutation(len(batch))[:67]
    rows, logp, entropy, value = evaluate_actions(agent, data, minibatch)
    ratio = (logp - data.logp[rows]).exp()
    policy_loss = ppo.clipped_loss(ratio, standardise(data.advantage[rows]), 0.05)
    value_loss = (value - data.target[rows]).square().mean()
    expected = torch.autograd.grad(policy_loss + 0.5 * value_loss - 0.1 * entropy, agent.weights)

    metrics = (descent := Descent(agent, data, clip=0.05)).step(minibatch)
    assert metrics[:3] == pytest.approx((policy_loss.item(), value_loss.item(), entropy.item()), abs=1e-4)
    assert 0 < metrics.clip_fraction == pytest.approx(((ratio - 1).abs() > 0.05).float().mean().item())
    for found, wanted in zip(descent._layout.unpack(descent.gradient), expected, strict=True):
        np.testing.assert_allclose(found, wanted, 1e-3, 2e-5)


@pytest.mark.parametrize("lagged", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "given"), [(ppo, {"epochs": 2, "minibatch": 40}), (a2c, {}), (impala, {"minibatch": 40})]
)
def test_two_updates_leave_torchs_weights_optimiser_and_metrics(algorithm, given, lagged):
    batch, new_agent = batch_and_agent(algorithm, "nested", 2, **given)
    results = []
    for update in (algorithm.update, UPDATES[algorithm.__name__.rpartition(".")[2]]):
        agent, context = new_agent(), Context(0.25, np.random.default_rng(0), 0, None, lagged)
        metrics = [update(agent, batch, agent.settings, context) for _ in range(2)]
        results.append((metrics, agent.weights, [agent.optimiser.state[weight] for weight in agent.weights]))
    assert [list(metrics) for metrics in results[0][0]] == [list(metrics) for metrics in results[1][0]]
    torch.testing.assert_close(*results, rtol=2e-3, atol=2e-5)


@pytest.mark.parametrize("algo", ["ppo", "a2c"])
def test_a_native_run_keeps_its_engine_and_its_bits_when_it_is_resumed(algo):
    settings = {"algo": algo, "envs": 2, "horizon": 16, "iterations": 4}
    whole = rollmq.train("Pendulum-v1", engine="native", out="whole", **settings)
    for iteration in rollmq.iterate("Pendulum-v1", engine="native", out="parts", **settings):
        if iteration.metrics["iteration"] == 2:
            break
    with pytest.raises(rollmq.UsageError, match="--engine was 'native'"):
        rollmq.train(resume=True, out="parts", engine="torch")
    assert rollmq.train(resume=True, out="parts").weights_sha256 == whole.weights_sha256
    assert untimed_metrics("parts") == untimed_metrics("whole")
    assert rollmq.train("Pendulum-v1", **settings).weights_sha256 != whole.weights_sha256


def test_a_run_from_before_there_were_engines_stays_on_torch():
    shutil.copytree(FIXTURES / "run-2", "run")
    with pytest.raises(rollmq.UsageError, match="--engine was 'torch'"):
        rollmq.train(resume=True, out="run", engine="native")


def test_a_loss_that_is_not_finite_is_not_published():
    with pytest.raises(rollmq.Error, match="these weights were not published"):
        rollmq.train("Pendulum-v1", engine="native", envs=2, horizon=16, iterations=3, set={"lr": 1e30})


FRAMES = spaces.Box(0, 255, (36, 36), np.uint8)


@pytest.mark.parametrize(
    ("env", "settings", "reason"),
    [
        ("CartPole-v1", {"algo": "dqn"}, "only the algorithms ppo, a2c, impala"),
        ("CartPole-v1", {"policy": rollmq.Policy}, "without --policy"),
        ("CartPole-v1", {"set": {"recurrent": "gru"}}, "only MLPs"),
        (counter(observation_space=FRAMES), {}, "only MLPs"),
        ("CartPole-v1", {"set": {"hidden": [1] * 70}}, "fewer than 64 layers"),
    ],
)
def test_what_the_engine_lacks_is_named(env, settings, reason):
    with pytest.raises(rollmq.UsageError, match=f"{reason}.*--engine torch"):
        rollmq.train(env, engine="native", **settings)


def test_an_install_without_a_compiler_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "rollmq.native._kernels", None)
    with pytest.raises(rollmq.UsageError, match="Install rollmq again with a C compiler"):
        rollmq.train("CartPole-v1", engine="native")
