"""All that a program may rely on. A release may add to tests/fixtures/surface.txt, and never take from it."""

import dataclasses
import inspect

import gymnasium
import torch
import typer
from stable_baselines3.common.vec_env import VecEnv

import rollmq
from rollmq._api.loaded_policy import LoadedPolicy
from rollmq._cli.app import app
from rollmq._config.algorithm_lookup import BUILT_IN_ALGORITHMS, find_algorithm
from rollmq._config.per_command_settings import SamplerSettings
from rollmq.learner import algorithms
from rollmq.learner.training.iteration import Iteration
from rollmq.learner.training.loop import Result
from rollmq.schemas import settings
from support.paths import FIXTURES, ROOT


def parameters(name, function):
    for place, one in enumerate(inspect.signature(function).parameters.values()):
        where = f"at {place}" if one.kind is one.POSITIONAL_OR_KEYWORD else one.kind.description
        yield f"{name}({one.name}) {where}" + ("" if one.default is one.empty else f" = {one.default!r}")


def python_surface():
    returned = {"Iteration": Iteration, "LoadedPolicy": LoadedPolicy, "Result": Result}
    offered = {name: getattr(rollmq, name) for name in (*rollmq.__all__, "SB3VecEnv")}
    yield from (f"algorithms.{name}" for name in algorithms.__all__)
    for name in algorithms.__all__:
        if inspect.isfunction(function := getattr(algorithms, name)):
            yield from parameters(f"algorithms.{name}", function)
    for name, value in (offered | returned).items():
        yield name
        if name not in (*returned, "Batch") and not name.endswith(("Error", "Timeout")):  # users make none of those
            yield from parameters(name, value)
        if inspect.isclass(value):
            theirs = torch.nn.Module, gymnasium.vector.VectorEnv, VecEnv, OSError, Exception
            base = next((base for base in theirs if issubclass(value, base)), object)
            for attribute in {*dir(value), *getattr(value, "__dataclass_fields__", ())} - set(dir(base)):
                if not attribute.startswith("_"):
                    yield f"{name}.{attribute}"
                    if inspect.isfunction(function := getattr(value, attribute, None)):
                        yield from (
                            line for line in parameters(f"{name}.{attribute}", function) if "(self)" not in line
                        )


def settings_surface():
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"rollmq {name} {word}" for option in command.params for word in option.opts if "--" in word)
    kinds = {"train": settings.TrainSettings, "Sampler": SamplerSettings}
    for name, kind in (kinds | {name: find_algorithm(name).settings for name in BUILT_IN_ALGORITHMS}).items():
        yield from (f"{name}: {key} = {value!r}" for key, value in dataclasses.asdict(kind()).items())


def test_the_public_surface_is_the_listed_one():
    listed = set((FIXTURES / "surface.txt").read_text().splitlines())
    found = {*python_surface(), *settings_surface()}
    assert not listed - found, "these were offered, and programs may use them"
    assert not found - listed, "list these, or make them private"


def test_the_reference_has_every_public_name():
    text = (ROOT / "docs/reference/python-api.md").read_text()
    assert not [name for name in rollmq.__all__ if f"`{name}" not in text]
