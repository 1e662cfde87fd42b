"""What the body of an `iterate` loop can do, and `evaluate` and `load_module`."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch

import rollmq
from rollmq._api.loaded_policy import network_of
from rollmq.schemas.run_file_names import LOCK
from support.envs.multi_agent import SPECIES, two_species
from support.envs.single_agent import Counter
from support.paths import FIXTURES
from support.training import metrics

SMALL = {"envs": 2, "horizon": 32, "iterations": 3, "out": "run", "set": {"epochs": 2, "normalise_obs": True}}
OBS = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)


def params(policy):
    return network_of(policy)([OBS])[0]


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_every_way_to_the_weights_gives_this_iterations(engine, caplog):
    seen = []
    for number, iteration in enumerate(rollmq.iterate("CartPole-v1", engine=engine, **SMALL)):
        seen.append(params(iteration.policy))
        iteration.save(f"kept/{number}")
        if number == 0:
            assert (params(rollmq.load(iteration.out)) == seen[-1]).all()
        elif number == 1:
            assert (params(rollmq.load("run/policy.onnx")) == seen[-1]).all()
        else:
            assert np.allclose(rollmq.load_module("run")(torch.tensor(OBS))[0].detach(), seen[-1], atol=1e-6)
    assert not caplog.messages and not np.allclose(seen[0], seen[1]) and not np.allclose(seen[1], seen[2])
    assert (params(rollmq.load("run")) == seen[2]).all() and (params(rollmq.load("kept/0")) == seen[0]).all()
    assert np.allclose(rollmq.load_module("kept/0")(torch.tensor(OBS))[0].detach(), seen[0], atol=1e-6)


def test_evaluating_in_the_loop_gives_the_runs_own_score_and_changes_nothing():
    calm = rollmq.train("CartPole-v1", **SMALL | {"out": "calm"})
    for iteration in rollmq.iterate("CartPole-v1", eval_every=1, eval_episodes=3, **SMALL):
        for policy in (iteration.out, iteration.policy):
            assert rollmq.evaluate(policy, episodes=3).mean_return == iteration.metrics["eval/mean_return"]
    assert rollmq.train(out="run", resume=True).weights_sha256 == calm.weights_sha256


def test_a_folder_that_another_process_trains_in_is_said_to_be_behind(caplog, run_cli):
    rollmq.train("CartPole-v1", **SMALL)
    Path("run", LOCK).touch()
    rollmq.load("run")
    rollmq.load_module("run")
    assert caplog.text.count("weights of its last checkpoint") == 2
    assert run_cli("eval", "run", "--episodes", 1).err.count("weights of its last checkpoint") == 1


def test_an_iteration_that_is_over_gives_no_newer_weights():
    first, _, last = rollmq.iterate("CartPole-v1", **SMALL)
    for use in (lambda: first.policy, lambda: first.save("kept"), lambda: first.log({"a": 1})):
        with pytest.raises(rollmq.UsageError, match="gone on since iteration 1"):
            use()
    assert (params(last.policy) == params(rollmq.load("run"))).all()
    with pytest.raises(rollmq.UsageError, match="would be overwritten"):
        last.save("run")
    with pytest.raises(rollmq.UsageError, match="has ended"):
        last.log({"a": 1})


def test_logged_numbers_join_their_line_and_survive_a_resume():
    for iteration in rollmq.iterate("CartPole-v1", **SMALL):
        iteration.log({"mine": 123456.789, "tensor": torch.tensor([0.5]), "nan": math.nan})
        iteration.log({"mine": np.int64(iteration.metrics["iteration"])})
        assert metrics("run")[-1]["mine"] == iteration.metrics["mine"]
        for bad in ({"steps": 1}, {"a": "text"}, {"a": np.zeros(2)}, {1: 1}, {"": 1}, 5):
            with pytest.raises(rollmq.UsageError):
                iteration.log(bad)
    rollmq.train(out="run", resume=True, iterations=4)
    assert [line.get("mine") for line in metrics("run")] == [1, 2, 3, None]
    assert (metrics("run")[0]["tensor"], metrics("run")[0]["nan"]) == (0.5, None)


def test_a_policy_knows_its_env_and_its_settings():
    for iteration in rollmq.iterate(Counter, env_args={"length": 7}, frame_stack=2, envs=1, iterations=1, out="run"):
        assert rollmq.evaluate(iteration.policy).mean_return == rollmq.evaluate("run").mean_return == 7
    with pytest.raises(rollmq.UsageError, match="does not know its env"):
        rollmq.evaluate("run")
    result = rollmq.evaluate(rollmq.load("run"), Counter, 3, env_args={"length": 2})
    assert dict(result) == {"episodes": 3, "mean_return": 2, "std_return": 0, "mean_length": 2}
    assert rollmq.evaluate(rollmq.load_module("run"), Counter, frame_stack=2).mean_return == 4


def test_several_policies_come_by_name():
    options = {"envs": 2, "horizon": 8, "iterations": 1, "out": "run", "agent_policies": SPECIES}
    for iteration in rollmq.iterate(two_species, **options):
        assert rollmq.evaluate(iteration.policy, episodes=2).policy_returns.keys() == iteration.policy.keys()
    assert isinstance(rollmq.load_module("run", "birds"), torch.nn.Module)
    with pytest.raises(rollmq.UsageError, match="name one"):
        rollmq.load_module("run")


def test_a_module_of_the_first_release_acts_as_its_policy_does():
    module, policy = rollmq.load_module(FIXTURES / "run-1-box"), rollmq.load(FIXTURES / "run-1-box")
    obs = np.stack([policy.observation_space.sample() for _ in range(5)])
    assert np.allclose(module(torch.tensor(obs))[0].detach(), network_of(policy)([obs])[0], atol=1e-6)


def test_a_callables_module_needs_its_factory():
    def factory(observation_space, action_space):
        return rollmq.Policy(observation_space, action_space, hidden=[3])

    rollmq.train(Counter, policy=factory, envs=1, horizon=4, iterations=1, out="run")
    with pytest.raises(rollmq.UsageError, match="as `factory`"):
        rollmq.load_module("run")
    assert rollmq.load_module("run", factory=factory).module.actor.head.in_features == 3
