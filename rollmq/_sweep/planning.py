"""From the arguments of `sweep` to its plan, and what a resumed sweep may change of it."""

import dataclasses
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from rollmq._config.loading import read_toml
from rollmq._config.per_command_settings import NOT_SWEPT, SweepSettings
from rollmq._config.saved import NOT_STORED, same_code
from rollmq._config.tasks import resolve_tasks
from rollmq._monitor.trackers.destinations import stored_uri
from rollmq._sweep.config_file import to_toml
from rollmq._sweep.records import Plan
from rollmq._sweep.space import canonical, parse_space
from rollmq.schemas.errors import UsageError
from rollmq.schemas.settings import TrainSettings, flag

_FIELDS = {field.name: field for field in dataclasses.fields(SweepSettings)}
_OF_TRAIN = TrainSettings.__dataclass_fields__.keys()
_OWN = ("seed", "seeds", "metric", "direction", "prune", "trials")  # which a plan has in place of these settings
# A resumed sweep may change these, since no score depends on them.
_MAY_CHANGE = (
    *("run", "wait", "connect_timeout", "step_timeout", "worker_timeout", "checkpoint_seconds", "env_concurrency"),
    *("compress", "record", "keep_every", "tensorboard", "wandb", "mlflow"),
)


def settings_of_this_start(given: Mapping[str, Any]) -> dict[str, Any]:
    """The folder keeps --mlflow too, but without its password."""
    return {name: given[name] for name in (*NOT_STORED, "mlflow") if name in given and name not in ("out", "resume")}


def make_plan(env: str | None, given: Mapping[str, Any], stored: Plan | None) -> Plan:
    """A resumed sweep has what was given, over what was stored. `check_plan` and `refuse_changes` come next."""
    for name in NOT_SWEPT:
        if name in given:
            raise UsageError(f"A trial is one learner with envs of its own. Leave out {flag(_FIELDS[name])}.")
    base = dict(stored.base) if stored else {}
    for name, value in given.items():
        if name == "set":
            value = {key.replace("-", "_"): item for key, item in value.items()}
        if name == "mlflow":
            value = stored_uri(value) or ""
        if name in _OF_TRAIN and name not in (*NOT_STORED, "seed"):
            base[name] = base.get(name, {}) | value if isinstance(value, dict) and name != "tasks" else value
    to_toml(base)  # which refuses what neither a config file nor the sweep's own can hold

    if "space" in given:
        space = parse_space(read_toml(Path(given["space"])), given["space"])
    elif stored:
        space = stored.space
    else:
        raise UsageError("Say what to search, with --space FILE.toml. docs/how-to/training/sweep.md has an example.")
    earlier = _own_settings(stored) if stored else {}
    own = SweepSettings(**earlier | {name: given[name] for name in _OWN if name in given})
    metric = own.metric or ("eval/mean_return" if base.get("eval_every") else "mean_return")
    seeds = tuple(range(own.seed, own.seed + own.seeds))
    env = stored.env if stored and env is None else env
    return Plan(env, base, space, metric, own.direction, seeds, own.prune, own.trials, _tasks_sha256(base))


def _own_settings(plan: Plan) -> dict[str, Any]:
    values = plan.seeds[0], len(plan.seeds), plan.metric, plan.direction, plan.prune, plan.trials
    return dict(zip(_OWN, values, strict=True))


def _tasks_sha256(base: Mapping[str, Any]) -> str:
    tasks = [resolve_tasks(base.get(name)) for name in ("tasks", "eval_tasks")]
    return hashlib.sha256(canonical(tasks).encode()).hexdigest() if any(tasks) else ""


def refuse_changes(stored: Plan, plan: Plan) -> None:
    before, after = _comparable(stored), _comparable(plan)
    changes = [] if same_code(stored.env, plan.env) or stored.env == plan.env else [f"ENV was {stored.env}"]
    for name in before | after:
        if canonical(before.get(name)) != canonical(after.get(name)):
            old, new = (canonical(one[name]) if name in one else "unset" for one in (before, after))
            changes.append(f"{name} was {old:.100} and is now {new:.100}")
    if stored.tasks_sha256 != plan.tasks_sha256 and not changes:
        changes.append("the file of its tasks has other contents")
    if changes:
        raise UsageError(
            f"A resumed sweep cannot change what its scores depend on: {'; '.join(changes)}. "
            "Undo that, or start a new sweep with another --out."
        )


def _comparable(plan: Plan) -> dict[str, Any]:
    found = {f"--{name}": value for name, value in _own_settings(plan).items() if name != "trials"}
    for name, value in plan.base.items():
        if isinstance(value, dict) and name != "tasks":
            found |= {f"{flag(_FIELDS[name])} {key}": item for key, item in value.items()}
        elif name not in _MAY_CHANGE:
            found[flag(_FIELDS[name])] = value
    for name, dimension in plan.space.items():
        found[f"{name} in the space"] = msgspec.structs.asdict(dimension)
    return found
