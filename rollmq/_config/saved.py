"""The settings that a run's folder keeps, and what a resumed run may change."""

import dataclasses
import json
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from rollmq._config.loading import convert
from rollmq.learner.storage.file_io import read_bytes
from rollmq.schemas.env_arguments import encode_arguments
from rollmq.schemas.errors import Error, UsageError, check_format
from rollmq.schemas.fingerprint import Fingerprint, differing
from rollmq.schemas.json_checks import as_json
from rollmq.schemas.run_file_names import BEST, FINGERPRINT, SETTINGS, SETTINGS_FORMAT, SNAPSHOTS, policy_file
from rollmq.schemas.settings import EnvSettings, TrainSettings, flag
from rollmq.schemas.spaces.description import DEFAULT_MAX_ITEMS
from rollmq.schemas.wire.wrapper_calls import parse_wrapper, same_wrappers, with_absolute_paths, wrapper_flags
from rollmq.workers.envs.fmu.naming import PREFIX, fmu_path
from rollmq.workers.envs.godot import naming as godot

log = logging.getLogger("rollmq")

# They belong to one start on one machine, and the URL may hold a password.
NOT_STORED = ("redis", "keys", "heartbeat", "prometheus", "workers", "out", "resume", "insecure", "allow_other_code")
NAMES_CODE = ("algo", "policy", "tasks", "spaces_from")
_MADE_BY = {
    BEST: "A run makes it at its first evaluation, with --eval-every.",
    SNAPSHOTS: "A run makes snapshots with --keep-every, and names each for the exact number of its steps.",
}
CALLABLE = "<callable>"  # stands for code that has no name
# What runs had before these settings were stored.
_LATER_SETTINGS = {"engine": "torch", "frame_stack": 1, "policy_args": {}, "eval_envs": None, "eval_opponent": None}
_LATER_SETTINGS |= {"wrappers": [], "drop_obs": [], "critic_only": [], "episode_keys": [], "eval_tasks": None}
_LATER_SETTINGS |= {"init_from": None, "recycle_steps": 0, "max_items": DEFAULT_MAX_ITEMS, "client_wait": 0.0}


def code_name(code: Any) -> Any:
    """How an env, an algorithm, a policy or a task function is written down."""
    if callable(code) or isinstance(code, ModuleType):
        return CALLABLE
    if path := fmu_path(code):
        return f"{PREFIX}{path.absolute()}"
    if path := godot.game_path(code):
        return f"{godot.PREFIX}{os.path.abspath(path)}"
    if isinstance(code, str) and code.lower().endswith((".py", ".json")):
        return str(Path(code).expanduser().absolute())
    if isinstance(code, str) and (parts := code.rpartition(":"))[0].endswith(".py"):
        return f"{Path(parts[0]).expanduser().absolute()}:{parts[2]}"
    return code


def importable_name(env: Any) -> str:
    """The ENV that gives this env in another process, or nothing. Importing a script would run it."""
    if not callable(env):
        return code_name(env) or ""
    module, name = sys.modules.get(getattr(env, "__module__", "")), getattr(env, "__qualname__", "")
    if not module or module.__name__ == "__main__" or getattr(module, name, None) is not env:
        return ""
    is_one_file = "." not in module.__name__ and not hasattr(module, "__path__")
    file = str(getattr(module, "__file__", ""))
    return f"{file if is_one_file and file.endswith('.py') else module.__name__}:{name}"


def same_code(stored: Any, given: Any) -> bool:
    """A project may have moved, so a file counts by its name."""
    names = [Path(name).name if _names_a_file(name) else name for name in (stored, code_name(given))]
    return names[0] == names[1]


def _names_a_file(code: Any) -> bool:
    is_python = isinstance(code, str) and (".py:" in code or code.endswith(".py"))
    return is_python or bool(fmu_path(code) or godot.game_path(code))


def read_settings(folder: Path) -> dict[str, Any]:
    if not (folder / SETTINGS).is_file():
        problem = f"it has no {SETTINGS}" if folder.exists() else "it does not exist"
        advice = _MADE_BY.get(folder.parent.name) or _MADE_BY.get(folder.name)
        raise UsageError(f"{folder} holds no run: {problem}. {advice or 'Give the folder that was --out in training.'}")
    try:
        stored = json.loads(read_bytes(folder / SETTINGS, 64 << 20))
        check_format(folder, found := stored.pop("format"), SETTINGS_FORMAT)
        if found < 2:
            stored["set"]["scale_actions"] = False  # those runs began without it
        stored = _LATER_SETTINGS | stored
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Error(f"{folder / SETTINGS} is damaged: {error!r}") from None
    return stored


def read_fingerprint(folder: Path) -> Fingerprint | None:
    if not (folder / FINGERPRINT).is_file():
        return None
    try:
        return msgspec.json.decode(read_bytes(folder / FINGERPRINT, 64 << 20), type=Fingerprint)
    except msgspec.DecodeError as error:
        raise Error(f"{folder / FINGERPRINT} is damaged: {error}. Remove it.") from None


def changes_since(folder: Path, env: Any, wrappers: Sequence[str] = ()) -> list[str]:
    """The env's source files, and the set-up of a script, that differ from the run's, as far as its folder tells."""
    from rollmq.workers.user_code import fingerprinting  # other commands need no Gymnasium

    if not (stored := read_fingerprint(folder)):
        return []
    now, of_script = (
        fingerprinting.learner_fingerprint(env, {}, {}, [], wrappers),
        (fingerprinting.CONSTANTS, fingerprinting.REGISTRATION),
    )
    return differing(stored.files, now.files) + [
        key for key in differing(stored.values, now.values) if key in of_script
    ]


def warn_of_other_env_settings(stored: Mapping[str, Any], settings: EnvSettings) -> None:
    """An env that the command names gets no settings from the run, and a --wrapper replaces all of the run's."""
    left_out = [
        f"--env-arg {key}={json.dumps(value, default=repr):.200}"
        for key, value in stored["env_args"].items()
        if key not in settings.env_args
    ]
    if stored["max_episode_steps"] and not settings.max_episode_steps:
        left_out.append(f"--max-episode-steps {stored['max_episode_steps']}")
    given = {parse_wrapper(text).name for text in settings.wrappers}
    if missing := [text for text in stored["wrappers"] if parse_wrapper(text).name not in given]:
        left_out.append(wrapper_flags(missing))
    if left_out:
        log.warning("The policy was trained with %s, which this env gets only if you pass it", " ".join(left_out))


def lacks_onnx(folder: Path) -> bool:
    """Whether it holds a run whose workers use torch, with a policy that does not export."""
    if not (folder / SETTINGS).exists() or not (stored := read_settings(folder)).get("worker_device"):
        return False
    names = set(stored["agent_policies"].values())
    return not all((folder / policy_file(name)).exists() for name in (names if len(names) > 1 else [None]))


def to_store(env: Any, settings: TrainSettings, hyperparameters: Any) -> dict[str, Any]:
    values = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    values |= {name: code_name(values[name]) for name in NAMES_CODE}
    values["env_args"] = encode_arguments(settings.env_args)
    values["wrappers"] = with_absolute_paths(settings.wrappers)
    for name in ("tls_cert", "tls_key"):
        values[name] = values[name] and str(Path(values[name]).expanduser().absolute())
    values["set"] = dataclasses.asdict(hyperparameters)
    return json.loads(json.dumps({"env": code_name(env)} | {k: v for k, v in values.items() if k not in NOT_STORED}))


def refuse_changes(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    changes = [] if same_code(stored["env"], wanted["env"]) else [("ENV", stored["env"], wanted["env"])]
    for field in dataclasses.fields(TrainSettings):
        name = field.name
        if name == "set":
            old = stored[name]
            changes += [(f"--set {k}", old[k], v) for k, v in wanted[name].items() if k in old and old[k] != v]
        elif name == "wrappers" and same_wrappers(stored[name], wanted[name]):
            continue
        elif name == "threads" and stored["engine"] == "native":
            continue  # its bits do not depend on them
        elif field.metadata["fixed"] and name in stored and not same_code(stored[name], wanted[name]):
            changes.append((flag(field), stored[name], wanted[name]))
    if changes:
        listed = "; ".join(
            f"{name} was {'unset' if old is None else repr(old):.100} and is now {new!r:.100}"
            for name, old, new in changes
        )
        raise UsageError(f"A resumed run cannot change these settings: {listed}. Leave them out, or start a new run.")


def with_stored(env: Any, given: dict[str, Any], stored: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The env and the settings of a resumed run: those that were given, over those that were stored."""
    merged = convert(TrainSettings, {name: value for name, value in stored.items() if name != "env"}) | given
    if same_code(stored["algo"], merged["algo"]):
        merged["set"] = stored["set"] | {key.replace("-", "_"): value for key, value in given.get("set", {}).items()}
    else:
        merged["set"] = {}
    if _were_converted(stored["env_args"], merged["env_args"]):
        if encode_arguments(merged["env_args"]) != stored["env_args"]:
            log.warning("This run began with plain lists and numbers in `env_args`, so its env still gets those")
        merged["env_args"] = stored["env_args"]
    if merged["engine"] == "auto":
        merged["engine"] = stored["engine"]
    if "steps" in given:
        merged["iterations"] = None
    env = stored["env"] if env is None else env
    for name, value in {"env": env, **{name: merged.get(name) for name in NAMES_CODE}}.items():
        if isinstance(value, str) and value == CALLABLE:
            raise UsageError(f"This run's {name} was a Python callable. Resume it from Python, and pass that again.")
    return env, merged


def _were_converted(stored: dict[str, Any], given: dict[str, Any]) -> bool:
    """Runs of format 1 gave their env lists for tuples and arrays, and go on as they began."""
    try:
        return as_json(given, "env_args") == stored
    except UsageError:
        return False
