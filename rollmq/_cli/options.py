"""Makes a command's options from a dataclass of settings, and lays out its help."""

import contextlib
import dataclasses
import inspect
import json
import re
import sys
from collections.abc import Callable, Collection
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from rollmq._config.per_command_settings import EXTERNAL_SETTINGS
from rollmq.schemas.errors import UsageError
from rollmq.schemas.settings import flag

# The headings of a long help page. Settings that are under none of these come first.
_SECTIONS = {
    "Sweep": ("space", "trials", "parallel", "seeds", "metric", "direction", "prune"),
    "Envs": (
        "envs",
        "env_args",
        "max_episode_steps",
        "envs_per_instance",
        "env_concurrency",
        "agent_policies",
        "info_keys",
        "episode_keys",
        "wrappers",
        "frame_stack",
        "drop_obs",
        "critic_only",
        "max_items",
    ),
    "Evaluation": ("eval_every", "eval_episodes", "eval_envs", "eval_tasks", "eval_opponent", "stop_at", "keep_every"),
    "Monitoring": ("tensorboard", "wandb", "mlflow", "prometheus"),
    "Sampling": (
        "workers",
        "horizon",
        "lag",
        "stream",
        "max_lag",
        "episodes_per_iteration",
        "flush_every_iteration",
        "worker_device",
    ),
    "Fleet": (
        "redis",
        "run",
        "keys",
        "insecure",
        "wait",
        "connect_timeout",
        "heartbeat",
        "compress",
        "allow_other_code",
        "ranks",
    ),
    "Recovery": ("checkpoint_seconds", "step_timeout", "worker_timeout", "no_replay", "reseed_steps", "recycle_steps"),
    "External simulators": EXTERNAL_SETTINGS,
}
_NEARLY_JSON = re.compile(
    r"true|false|none|null|[-+]?(inf|nan|\d*\.\d+|\d+\.|\d+(_\d+)+)|[(\[{].*[)\]}]", re.IGNORECASE
)
_COUNTS = ("N", "STEPS")
_LONG_HELP = 12  # options


class SectionedCommand(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Newer releases of typer put a required argument in braces, which elsewhere mean a choice."""
        return [re.sub(r"[{}]", "", piece) for piece in super().collect_usage_pieces(ctx)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Plain text, because typer's tables cut the names of flags at 80 columns."""
        parameters = self.get_params(ctx)
        section_of = {name: title for title, names in _SECTIONS.items() for name in names}
        records: dict[str, list[Any]] = {title: [] for title in ("Arguments", "Options", *_SECTIONS)}
        for parameter in parameters:
            title = section_of.get(parameter.name or "", "Options") if len(parameters) > _LONG_HELP else "Options"
            if record := parameter.get_help_record(ctx):
                if parameter.param_type_name == "argument":
                    title, record = "Arguments", (record[0].partition(" ")[0], record[1])  # without its Python type
                records[title].append(record)
        for title, rows in records.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows, col_max=24)


def with_settings(kind: type, only: Collection[str] = ()) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command an option for each setting. Those that were given reach it as its first argument."""
    fields = [field for field in dataclasses.fields(kind) if not only or field.name in only]

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        def run(config: str | None, **values: Any) -> None:
            given = {field.name: _parse(field, values.pop(field.name)) for field in fields} | {"config": config}
            _warn_of_password(given.get("redis") or "")
            function({name: value for name, value in given.items() if value is not None}, **values)

        help = "Read settings from this file. Flags win over it."
        config = Annotated[str | None, typer.Option("--config", metavar="FILE.toml", help=help)]
        own = list(inspect.signature(function).parameters.values())[1:]
        parameters = [*own, *map(_option, fields), _keyword("config", config, None)]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        run.__name__, run.__doc__ = function.__name__, function.__doc__
        return run

    return decorate


def _warn_of_password(url: str) -> None:
    if re.match(r"\w+://[^/]*:[^/]+@|.*[?&]password=", url):
        print("Warning: any user can read a command line. Put the password in ROLLMQ_REDIS_PASSWORD.", file=sys.stderr)


def _keyword(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _option(field: dataclasses.Field) -> inspect.Parameter:
    """Values stay text here, so that flags, keywords and TOML are all checked in one place."""
    help = field.metadata["help"]
    if field.type is bool:
        return _keyword(field.name, Annotated[bool, typer.Option(flag(field), help=help)], False)
    repeatable = field.default in ((), dataclasses.MISSING)
    if repeatable:
        help += " Repeat the flag for more."
    elif field.default is not None:
        help += f" Default: {field.default}."
    option = typer.Option(flag(field), metavar=field.metadata["metavar"], help=help)
    return _keyword(field.name, Annotated[list[str] | None if repeatable else str | None, option], None)


def _parse(field: dataclasses.Field, value: Any) -> Any:
    """None for an option that was not given."""
    if value is False or value is None or value == []:
        return None
    if field.default is not dataclasses.MISSING:
        return value.replace("_", "") if isinstance(value, str) and field.metadata["metavar"] in _COUNTS else value
    result = {}
    for pair in value:
        key, equals, text = pair.partition("=")
        if not key or not equals:
            raise UsageError(f"{flag(field)} takes {field.metadata['metavar']}, not {pair!r}.")
        result[key] = text if field.name == "agent_policies" else _json_or_text(text, f"{flag(field)} {key}")
    return result


def _json_or_text(text: str, name: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    if name.startswith(("--env-arg", "--policy-arg")) and _NEARLY_JSON.fullmatch(text):
        taker = "env" if name.startswith("--env-arg") else "policy"
        print(f"Warning: {name} is not JSON, so the {taker} gets the text {text!r}.", file=sys.stderr)
    return text
