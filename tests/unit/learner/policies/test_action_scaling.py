"""Where the built-in policies start in a Box, and what becomes of weights from before they were scaled."""

import functools
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import rollmq
from rollmq._cli.commands.export import export
from rollmq.learner.algorithms import ActorOnlyPolicy, a2c, impala, maml, ppo, sac
from support.envs.ranges import Locked, Thermostat
from support.memory_fleet import MemorySampler
from support.paths import FIXTURES
from support.training import saved_weights, trainer

OBS, WARM, HUGE = Thermostat.observation_space, Thermostat.action_space, np.finfo(np.float32).max
ACTOR_ONLY = functools.partial(ActorOnlyPolicy, hidden=(8,), activation="relu", recurrent=None)


def params_of(policy):
    state = [torch.zeros(1, policy.state_size)] if getattr(policy, "state_size", 0) else []
    output = policy(torch.zeros(1, 1), *state)
    return (output if isinstance(output, torch.Tensor) else output[0])[0].detach()


@pytest.mark.parametrize("build", [rollmq.Policy, functools.partial(rollmq.Policy, recurrent="lstm"), ACTOR_ONLY])
@pytest.mark.parametrize(
    ("low", "high", "dtype", "mean", "std"),
    [
        (15, 30, np.float32, 22.5, 3.75),
        (-0.01, 0.01, np.float64, 0, 0.01),
        (-1, 1, np.float32, 0, 1),
        (0, 255, np.uint8, 127.5, 63.75),
        (0, 1e9, np.float32, 5e8, 2.5e8),
        (7, 7, np.float32, 7, 1),
        (0, np.inf, np.float32, 1, 1),
        (100, HUGE, np.float32, 150, 25),
        (-np.inf, -100, np.float32, -150, 25),
        (-5, np.inf, np.float32, 0, 1),
        (-HUGE, HUGE, np.float32, 0, 1),
        (-1e20, 1e20, np.float32, 0, 1),
        (np.finfo(float).min, np.finfo(float).max, np.float64, 0, 1),
        (-(2**31), 2**31 - 1, np.int32, 0, 1),
    ],
)
def test_a_policy_starts_within_the_box_with_a_spread_to_match(build, low, high, dtype, mean, std):
    params = params_of(build(OBS, spaces.Tuple([spaces.Discrete(2), spaces.Box(low, high, (1,), dtype)])))
    assert [*params[:2], (params[2] - mean) / std, params[3].exp() / std] == pytest.approx([0, 0, 0, 1], abs=0.01)


@pytest.mark.parametrize("worker_device", [None, "cpu"])
@pytest.mark.parametrize("algorithm", [ppo, a2c, impala, sac, maml])
def test_every_algorithm_samples_around_the_middle_in_the_envs_units(algorithm, worker_device):
    run = trainer(Thermostat, algorithm, sampling={"worker_device": worker_device}, hidden=(16,))
    run.sampler.publish(run.agents["default"].policy)
    actions = run.sampler.collect(run.sampler.request(256))["default"]["action"]
    assert abs(actions.mean() - 22.5) < 1 and 3 < actions.std() < 5.5


def test_ppo_finds_the_best_temperature():
    rollmq.train(Thermostat, envs=8, horizon=32, iterations=30, out="run")
    assert rollmq.load("run").act([0.0]) == pytest.approx([25.5], abs=0.2)


@pytest.mark.parametrize("worker_device", [None, "cpu"])
@pytest.mark.parametrize(("algo", "chosen"), [("sac", {}), ("ppo", {"scale_actions": False})])
def test_the_run_decides_on_the_scale_of_a_policy_from_ones_own_factory(algo, chosen, worker_device):
    def nested(*both):
        return torch.nn.Sequential(rollmq.Policy(*both, hidden=(16,)))

    settings = {"envs": 4, "horizon": 16, "iterations": 1, "record": True, "worker_device": worker_device}
    rollmq.train(Thermostat, algo=algo, policy=nested, set=chosen, out="run", **settings)
    assert abs(next(rollmq.read("run"))["action"].mean() - (22.5 if algo == "sac" else 0)) < 2


def test_weights_keep_their_meaning_in_any_policy_that_loads_them(caplog):
    old, new, policy = rollmq.Policy(OBS, WARM, scale_actions=False), rollmq.Policy(OBS, WARM), rollmq.Policy(OBS, WARM)
    assert old.state_dict().keys() == dict(old.named_parameters()).keys()  # as in the first release
    for source in (old, new):
        policy.load_state_dict(source.state_dict())
        assert torch.equal(params_of(policy), params_of(source))
    policy.load_state_dict(dict(new.named_parameters()))
    policy.load_state_dict({k: v for k, v in old.state_dict().items() if k.startswith("critic")}, strict=False)
    assert torch.equal(params_of(policy), params_of(new)) and not caplog.text
    policy.load_state_dict(dict(old.state_dict().items()))
    assert torch.equal(params_of(policy), params_of(old)) and "no longer scales" in caplog.text


def test_a_run_from_before_actions_were_scaled_goes_on_without():
    shutil.copytree(FIXTURES / "run-1-box", "run")
    rollmq.train(Thermostat, out="run", resume=True, iterations=2, record=True)
    assert abs(list(rollmq.read("run"))[-1]["action"].mean()) < 1
    assert not any("env_units" in name for name in saved_weights("run"))


def test_maml_says_that_it_scales_anyway(caplog):
    chosen = {"scale_actions": False, "hidden": [4]}
    rollmq.train(Thermostat, algo="maml", tasks=[{}], envs=4, iterations=1, set=chosen, out="run")
    assert "MAML scales" in caplog.text and rollmq.load("run").act([0.0]) == pytest.approx([22.5], abs=2)


@pytest.mark.parametrize("algo", ["sac", "ppo", "a2c", "impala", "maml"])
def test_a_locked_entry_keeps_its_value(algo):
    more = {"sac": {"set": {"warmup": 16, "hidden": [8], "minibatch": 8}}, "maml": {"tasks": [{}]}}.get(algo, {})
    rollmq.train(Locked, algo=algo, envs=4, horizon=8, iterations=2, record=True, out="run", **more)
    session = onnxruntime.InferenceSession(export(Path("run"), None, None))
    exported = session.run(None, {"obs": np.ones((1, 1), np.float32)})[0][0]
    assert exported[1:].tolist() == rollmq.load("run").act([1.0], deterministic=False)[1:].tolist() == [0, 5]
    for batch in rollmq.read("run"):
        assert np.isfinite(batch["logp"]).all() and (algo != "sac" or (batch["action"][:, 1:] == [0, 5]).all())


def test_random_play_keeps_locked_entries_and_reaches_a_far_half_line():
    batch = MemorySampler(Locked, envs=4).collect(steps=64)
    assert (batch["action"][:, 1:] == [0, 5]).all() and batch["logp"] == pytest.approx(-np.log(2))
    far = type("Far", (Thermostat,), {"action_space": spaces.Box(100, np.inf, (1,))})
    batch = MemorySampler(far, envs=4).collect(steps=64)
    wanted = torch.distributions.Normal(150.0, 25.0).log_prob(torch.from_numpy(batch["action"][:, 0]))
    assert (batch["action"] > 100).mean() > 0.9 and batch["logp"] == pytest.approx(wanted.numpy(), abs=1e-4)
