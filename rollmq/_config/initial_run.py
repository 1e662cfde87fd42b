"""--init-from: the settings that a new run takes from the run whose weights it starts with."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

from rollmq._config.algorithm_lookup import own_hyperparameters
from rollmq._config.evaluation import OF_THE_ENV, OF_THE_POLICY
from rollmq._config.loading import convert
from rollmq._config.saved import CALLABLE, same_code
from rollmq.learner.storage.initial_weights import InitialWeights
from rollmq.learner.storage.run_folder import read_weights
from rollmq.schemas.errors import UsageError
from rollmq.schemas.settings import TrainSettings
from rollmq.workers.inference.loading import load_network

log = logging.getLogger("rollmq")

NETWORK_SETTINGS = ("hidden", "activation", "recurrent", "normalise_obs", "scale_actions")
_OFF_POLICY = ("dqn", "sac")


def with_source(env: Any, given: dict[str, Any], source: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The env and the settings that were given, over those that the source's weights depend on."""
    names, where = [*OF_THE_POLICY, "algo"], given["init_from"]
    if same_code(source["policy"], given.get("policy", source["policy"])):
        names += ["policy", "policy_args"]
    if env is None and source["env"] and not (given.get("redis") or given.get("spaces_from")):
        env, names = source["env"], [*names, *OF_THE_ENV, "envs", "eval_envs"]  # those two decide what `eval` plays
    inherited = convert(TrainSettings, {name: source[name] for name in names})
    merged = inherited | given
    for name in {"env_args", "policy_args"}.intersection(names):
        merged[name] = inherited[name] | given.get(name, {})
    merged["set"] = {key: source["set"][key] for key in NETWORK_SETTINGS if key in source["set"]} | own_hyperparameters(
        given
    )

    for name, value in {"env": env, "algo": merged["algo"], "policy": merged.get("policy")}.items():
        if isinstance(value, str) and value == CALLABLE:
            raise UsageError(
                f"The {name} of {where} was a Python callable, which its folder cannot name. Pass it again."
            )
    old, new = source["algo"], merged["algo"]
    if old != new and (old in _OFF_POLICY or new in _OFF_POLICY):
        raise UsageError(
            f"{where} was trained with {old}, whose network is not that of {new}. Only on-policy algorithms can take "
            "up each other's weights. Leave out --algo."
        )
    return env, merged


def refuse_other_network(source: dict[str, Any], hyperparameters: Any, where: str) -> None:
    chosen = json.loads(json.dumps(dataclasses.asdict(hyperparameters)))
    for key in NETWORK_SETTINGS:
        if chosen.get(key) != (stored := source["set"].get(key, chosen.get(key))):
            raise UsageError(
                f"The network comes from {where}, which has {key}={stored} and not {chosen.get(key)}. "
                f"Leave out --set {key}."
            )


def warn_of_other_training(source: dict[str, Any], settings: TrainSettings) -> None:
    """A fine-tuning often changes these on purpose, so they are not inherited."""
    for name in ("self_play", "tasks"):
        if source[name] and not getattr(settings, name):
            flag = f"--{name.replace('_', '-')}"
            log.warning("%s was trained with %s, which this run gets only if you pass it", settings.init_from, flag)


def initial_weights(folder: str | None) -> InitialWeights | None:
    return InitialWeights(Path(folder), read_weights(Path(folder), "--init-from"), load_network) if folder else None
