"""Built-in algorithms and users' files load through one interface."""

import ast
import dataclasses
import re
import shutil
import typing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from gymnasium.spaces import Discrete

import rollmq
from rollmq.learner import algorithms
from rollmq.learner.algorithms import Algorithm, ReplaySettings, SamplingNeeds, a2c
from rollmq.learner.training.algorithm_checks import algorithm_of
from support.paths import ROOT
from support.training import metrics

OFF_POLICY = {"hidden": [8], "warmup": 8, "minibatch": 4}
COPYABLE = {
    "ppo": ("CartPole-v1", {"epochs": 2}),
    "a2c": ("CartPole-v1", {}),
    "impala": ("CartPole-v1", {}),
    "dqn": ("CartPole-v1", OFF_POLICY | {"updates_per_step": 0.25}),
    "sac": ("Pendulum-v1", OFF_POLICY),
}
REFERENCE = (ROOT / "docs/reference/algorithm-api.md").read_text()
DOCUMENTED = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", REFERENCE))))


@dataclasses.dataclass
class Settings:
    lr: float = 0.1


def declare(settings=Settings, update=lambda *_: None, **parts):
    return type("Own", (), {"ALGORITHM": Algorithm(settings=settings, update=update, **parts)})


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_copy_of_a_built_in_algorithm_trains_to_the_same_weights(name):
    env, chosen = COPYABLE[name]
    copy = shutil.copy(ROOT / f"learner/algorithms/{name}.py", f"copy_of_{name}.py")
    settings = {"envs": 2, "horizon": 8, "iterations": 2, "set": chosen}
    original = rollmq.train(env, algo=name, engine="torch", out="original", **settings)
    assert rollmq.train(env, algo=copy, out="copy", **settings).weights_sha256 == original.weights_sha256
    assert Path("copy/policy.onnx").read_bytes() == Path("original/policy.onnx").read_bytes()
    assert metrics("copy")[-1]["value_loss"] > 0


@pytest.mark.parametrize("name", COPYABLE)
def test_built_in_algorithms_use_only_documented_names(name):
    nodes = list(ast.walk(ast.parse((ROOT / f"learner/algorithms/{name}.py").read_text())))
    ours = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("rollmq")]
    assert [node.module for node in ours] == ["rollmq.learner.algorithms"]
    assert {alias.name for alias in ours[0].names} <= set(algorithms.__all__)
    owners = "agent", "agent.policy", "context", "data", "actions"
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) in owners}
    assert "descend" in used and used <= DOCUMENTED


def test_the_reference_has_every_name_and_field():
    classes = Algorithm, SamplingNeeds, algorithms.Context, algorithms.ActorCriticSettings, ReplaySettings
    assert {*algorithms.__all__, *(field.name for kind in classes for field in dataclasses.fields(kind))} <= DOCUMENTED


def test_a_file_without_a_declaration_keeps_the_default_network_whatever_else_it_names():
    code = SimpleNamespace(Settings=Settings, update=lambda *_: None, network="something of its own", sampling=3)
    algorithm = algorithm_of(code, "own")
    assert type(algorithm.network(Discrete(2), Discrete(2))) is rollmq.Policy and algorithm.sampling == SamplingNeeds()
    assert algorithm.settings().hidden == (64, 64)


def test_the_settings_own_check_runs():
    @dataclasses.dataclass
    class Checked(Settings):
        def __post_init__(self):
            if self.lr > 1:
                raise ValueError("lr is above 1")

    with pytest.raises(rollmq.UsageError, match=r"--set, .*lr is above 1"):
        rollmq.train("CartPole-v1", algo=declare(Checked), set={"lr": 2})


@pytest.mark.parametrize(
    ("needs", "settings", "message"),
    [
        (SamplingNeeds(replay_buffer=True), {}, "derive from `ReplaySettings`"),
        (SamplingNeeds(episodes_per_task=2), {}, "needs --tasks"),
        (SamplingNeeds(samples_in_update=True), {"lag": 1}, "Leave out --lag"),
    ],
)
def test_a_run_that_cannot_meet_an_algorithms_needs_is_refused(needs, settings, message):
    with pytest.raises(rollmq.UsageError, match=message):
        rollmq.train("CartPole-v1", algo=declare(sampling=needs), iterations=1, **settings)


def test_an_algorithm_gets_the_episodes_that_it_declares():
    def update(agent, batch, settings, context):
        again = context.sample([agent.policy] * context.tasks)
        return {
            "first": (batch["terminated"] | batch["truncated"]).sum(),
            "again": (again["terminated"] | again["truncated"]).sum(),
        }

    algo = declare(update=update, sampling=SamplingNeeds(episodes_per_task=3, samples_in_update=True))
    rollmq.train("CartPole-v1", algo=algo, tasks=[{"low": -0.01}, {"low": -0.02}], envs=2, iterations=1, out="run")
    assert (metrics("run")[0]["first"], metrics("run")[0]["again"]) == (6, 6)


def test_sampling_in_an_update_must_be_declared():
    algo = declare(update=lambda agent, batch, settings, context: context.sample([agent.policy]))
    with pytest.raises(rollmq.UsageError, match=r"SamplingNeeds\(samples_in_update=True\)"):
        rollmq.train("CartPole-v1", algo=algo, envs=1, horizon=4, iterations=1, lag=1)


def test_a_default_counts_without_its_annotation_or_the_decorator():
    class Undecorated(algorithms.ActorCriticSettings):
        lr = 1e-5
        epochs: int = 7
        shared: typing.ClassVar[int] = 1

    @dataclasses.dataclass(slots=True)
    class Slotted:
        lr: float = 0.5
        hidden = (3,)

    chosen = dataclasses.asdict(algorithm_of(declare(Undecorated), "own").settings())
    assert (chosen["lr"], chosen["epochs"], chosen["gamma"]) == (1e-5, 7, 0.98) and "shared" not in chosen
    chosen = algorithm_of(declare(Slotted), "own").settings()
    assert (chosen.lr, chosen.hidden) == (0.5, (3,))


def test_a_function_that_the_declaration_leaves_out_is_named(caplog):
    code = declare()
    code.prepare = lambda agent, settings: None
    algorithm_of(code, "own.py")
    assert "own.py does not use its function `prepare`" in caplog.text and "optimiser" not in caplog.text


def test_metrics_are_averaged_by_their_keys():
    records = [{"a": torch.tensor(1.0), "b": torch.tensor([100.0])}, {"b": 200, "a": torch.tensor(2.0)}, {"a": 6.0}]
    assert algorithms.mean_metrics(records) == {"a": 3, "b": 150}


def test_a_metric_that_is_no_single_number_is_named():
    algo = declare(update=lambda *_: {f"fine_{index}": 0.1 for index in range(50)} | {"bad": torch.zeros(3)})
    with pytest.raises(rollmq.UsageError, match=r"'bad' has the shape \(3,\)"):
        rollmq.train("CartPole-v1", algo=algo, envs=1, horizon=4, iterations=1)


def test_an_optimiser_with_groups_in_its_own_order_resumes_exactly():
    def optimiser(weights, settings):
        half = len(weights) // 2  # the critic's layers, then the actor's
        return torch.optim.RMSprop([{"params": weights[half:], "lr": 0.01}, {"params": weights[:half]}], settings.lr)

    algo = declare(a2c.Settings, a2c.update, optimiser=optimiser)
    settings = {"algo": algo, "envs": 2, "horizon": 8, "set": {"anneal_lr": False}}
    unbroken = rollmq.train("CartPole-v1", iterations=4, **settings)
    rollmq.train("CartPole-v1", iterations=2, out="run", **settings)
    assert rollmq.train(out="run", resume=True, iterations=4, algo=algo).weights_sha256 == unbroken.weights_sha256
