"""From keywords, flags and a TOML file to checked settings."""

import dataclasses
import logging
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from rollmq._config.per_command_settings import (
    DashboardSettings,
    DeploySettings,
    SamplerSettings,
    SampleSettings,
    ServeSettings,
)
from rollmq._config.wrappers import check_wrapping, wrapper_texts
from rollmq.learner.storage.file_io import read_bytes
from rollmq.schemas.env_arguments import LEFT_OUT, encode_arguments
from rollmq.schemas.errors import UsageError, suggest
from rollmq.schemas.settings import SamplingSettings, TrainSettings, flag

log = logging.getLogger("rollmq")

MAX_CONFIG_BYTES = 1 << 20


def with_mode(given: dict[str, Any]) -> dict[str, Any]:
    """External simulators stream, unless --lag 0 is asked for."""
    return {"stream": True} | given if given.get("external") and "lag" not in given else given


class Gathered(NamedTuple):
    given: dict[str, Any]
    asked: frozenset[str]  # those of `given` that are meant for this command, and not just in a training run's file


def gather(kind: type, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that were given, checked: those of the file `config`, and over them the keywords."""
    return gather_asked(kind, keywords).given


def gather_asked(kind: type, keywords: Mapping[str, Any]) -> Gathered:
    keywords = {name: value for name, value in keywords.items() if value is not None}
    config = keywords.pop("config", None)
    written = read_toml(Path(config)) if config else {}
    skipped = _skipped_keys(kind, written)
    result = convert(kind, {key: value for key, value in written.items() if key not in skipped}, f"{config}: ")
    # A training run's file serves the other commands too, which then say nothing of what only training uses.
    shared = (
        skipped and kind is not DeploySettings and all(_plain(key) in setting_names(TrainSettings) for key in written)
    )
    if skipped and not shared:
        log.warning("Ignoring %s in %s: that is for `rollmq train`", ", ".join(skipped), config)
    elif kind is SamplerSettings and "tasks" in skipped:
        log.warning("Ignoring tasks in %s: a Sampler gets its tasks from `publish`", config)
    direct = convert(kind, keywords)
    asked = frozenset(direct if shared else result | direct)
    for name, value in direct.items():
        result[name] = result.get(name, {}) | value if isinstance(value, dict) and name != "tasks" else value
    return Gathered(result, asked)


def _skipped_keys(kind: type, written: Mapping[str, Any]) -> list[str]:
    """Those that are for `train`. Its `out`, `policy` and `listen` mean something else to other commands."""
    foreign = setting_names(TrainSettings).keys() - setting_names(kind).keys()
    if kind in (ServeSettings, DashboardSettings) and "external" in written:
        foreign |= {"listen", "tls_cert", "tls_key"}
    if kind is ServeSettings and any(_plain(key) in foreign for key in written):
        foreign |= {"insecure"}
    if kind is DeploySettings:
        foreign |= {"out"}
    if kind is SampleSettings and any(_plain(key) in foreign for key in written):
        foreign |= {"out", "policy"}
    return [key for key in written if _plain(key) in foreign]


def _plain(key: str) -> str:
    return key.replace("-", "_")


def setting_names(kind: type) -> dict[str, str]:
    """Each field by its own name, and by its flag's."""
    fields = dataclasses.fields(kind)
    return {name: field.name for field in fields for name in (field.name, flag(field)[2:].replace("-", "_"))}


def convert(kind: type, given: Mapping[str, Any], where: str = "") -> dict[str, Any]:
    fields = {field.name: field for field in dataclasses.fields(kind)}
    names = setting_names(kind)
    result = {}
    for key, value in given.items():
        if (name := names.get(str(key).replace("-", "_"))) is None:
            raise UsageError(f"{where}Unknown setting {key!r}. {_advice(str(key), fields)}")
        if name in result:
            raise UsageError(f"{where}The setting {name!r} is given twice, in two spellings. Remove one.")
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        value = value.item() if getattr(value, "shape", None) == () else value
        if name == "wrappers":
            value = wrapper_texts(value)
        elif str(fields[name].type).startswith("tuple") and isinstance(value, str | int):
            value = [part.strip() for part in value.split(",")] if isinstance(value, str) else [value]
        try:
            result[name] = (
                value if fields[name].type is Any else msgspec.convert(value, fields[name].type, strict=False)
            )
        except msgspec.ValidationError as error:
            raise UsageError(f"{where}{key} cannot be {value!r:.80}: {_wanted(fields[name], error)}.") from None
        if name == "policy_args":
            result[name] = _encoded_policy_args(result[name])
    return result


def _encoded_policy_args(arguments: dict[str, Any]) -> dict[str, Any]:
    """So that a tuple is still a tuple after a resume, and in a worker."""
    encoded = encode_arguments(arguments)
    for key in (key for key, data in encoded.items() if data == LEFT_OUT):
        raise UsageError(
            f"policy_args[{key!r}] is {arguments[key]!r:.80}, which cannot be stored with the run. Pass data, such as "
            f"a name, or else policy=functools.partial(factory, {key}=...)."
        )
    return encoded


def _advice(key: str, fields: Mapping[str, Any]) -> str:
    if "set" in fields and key in ("lr", "gamma", "epochs", "minibatch", "clip", "ent_coef", "gae_lambda", "hidden"):
        return f"It is the algorithm's: write --set {key}=..., set={{{key!r}: ...}}, or put it under [set]."
    return suggest(key, fields)


def _wanted(field: dataclasses.Field, error: Exception) -> str:
    if choices := re.search(r"Literal\[(.*?)\]", str(field.type)):
        return f"choose from {choices[1]}"
    return str(error).replace("`", "").replace("Expected", "expected")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_bytes(path, MAX_CONFIG_BYTES).decode("utf-8-sig"))
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text, which TOML requires. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None


def check_changes(settings: SamplingSettings) -> None:
    """The settings that change the env, or the user's policy, must have something to change."""
    check_wrapping(settings)
    if isinstance(settings, TrainSettings) and settings.policy_args and settings.policy is None:
        raise UsageError(
            "--policy-arg is for the factory that --policy names. Add --policy FILE.py:FACTORY, or shape the built-in "
            "network with --set, as in --set hidden=256,256."
        )


def check_env(env: Any, settings: SamplingSettings) -> None:
    """A run needs exactly one source of its spaces: an env, a fleet that has one, or `spaces_from`."""
    check_changes(settings)
    if settings.spaces_from is not None:
        if env is not None:
            raise UsageError(
                "The spaces are ENV's, whose workers run beside the clients. Leave out one of it and --spaces-from."
            )
    elif env is None and (settings.workers or not settings.redis):
        if settings.external:
            raise UsageError("Say what external simulators observe and do, with --spaces-from ENV or FILE.json.")
        raise UsageError("Name the env, such as CartPole-v1, or the --redis URL of a fleet that runs it.")
