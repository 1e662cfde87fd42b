"""The `rollmq` command. Its options are made from the settings, and it imports nothing heavy until one runs."""

import contextlib
import dataclasses
import gc
import inspect
import json
import re
import signal
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

import rollmq
from rollmq import _display, _settings
from rollmq.schemas.errors import Error, UsageError

app = typer.Typer(
    help="Reproducible reinforcement-learning sampling from many simulators.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_OUTSIDE = ("external", "spaces_from", "batch_steps", "listen", "rllink", "episode_timeout")
ENV_HELP = "A Gymnasium id, package.module:factory or path/to/file.py:factory."
Env = Annotated[str, typer.Argument(metavar="ENV", help=ENV_HELP)]
OptionalEnv = Annotated[str | None, typer.Argument(metavar="[ENV]", help=ENV_HELP)]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The run's folder.")]
LiveFolder = Annotated[Path | None, typer.Argument(metavar="[DIR]", help="The run's folder, in place of --redis.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the summary as JSON, on the last line.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"rollmq {version('rollmq')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the release.")] = False,
) -> None:
    pass


def command(kind: type, name: str | None = None, only: Collection[str] = ()) -> Callable[[Callable[..., None]], None]:
    """Gives a command an option for each setting. Those that were given reach it as its first argument."""
    fields = [field for field in dataclasses.fields(kind) if not only or field.name in only]
    fields.sort(key=lambda field: _panel(field) is not None)

    def register(function: Callable[..., None]) -> None:
        def run(config: str | None, **values: Any) -> None:
            given = {field.name: _parse(field, values.pop(field.name)) for field in fields} | {"config": config}
            if re.match(r"\w+://[^/]*:[^/]+@|.*[?&]password=", given.get("redis") or ""):
                print(
                    "Warning: any user can read a command line. Put the password in ROLLMQ_REDIS_PASSWORD.",
                    file=sys.stderr,
                )
            function({name: value for name, value in given.items() if value is not None}, **values)

        config = Annotated[str | None, typer.Option("--config", metavar="FILE.toml", help="Settings; flags win.")]
        own = list(inspect.signature(function).parameters.values())[1:]
        options = [*(_option(field, len(fields) > 10) for field in fields), _keyword("config", config, None)]
        run.__signature__ = inspect.Signature([*own, *options])  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *options)}
        app.command(name or function.__name__, help=function.__doc__)(run)

    return register


def _keyword(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _panel(field: dataclasses.Field) -> str | None:
    if field.name in _OUTSIDE:
        return "Outside simulators"
    fleet = ("redis", "run", "keys", "wait", "heartbeat", "compress", "ranks", "insecure", "no_replay", "reseed_steps")
    if field.name in fleet or field.name.endswith("_timeout"):
        return "Fleet and recovery"
    return None


def _repeats(field: dataclasses.Field) -> bool:
    return field.default in ((), dataclasses.MISSING)


def _option(field: dataclasses.Field, panels: bool) -> inspect.Parameter:
    shown = not _repeats(field) and field.default is not None and field.type is not bool
    help = field.metadata["help"] + (f" Default: {field.default}." if shown else "")
    metavar = None if field.type is bool else field.metadata["metavar"]
    option = typer.Option(
        _settings.flag(field), metavar=metavar, help=help, rich_help_panel=_panel(field) if panels else None
    )
    if field.type is bool:
        return _keyword(field.name, Annotated[bool, option], False)
    return _keyword(field.name, Annotated[list[str] | None if _repeats(field) else str | None, option], None)


def _parse(field: dataclasses.Field, value: Any) -> Any:
    if value is False or value is None or value == []:
        return None
    if field.default is not dataclasses.MISSING:
        return value.replace("_", "") if isinstance(value, str) and field.metadata["metavar"] == "N" else value
    result = {}
    for pair in value:
        key, equals, text = pair.partition("=")
        if not key or not equals:
            raise UsageError(f"{_settings.flag(field)} takes {field.metadata['metavar']}, not {pair!r}.")
        result[key] = text if field.name == "agent_policies" else _value(text)
    return result


def _value(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return text


@command(_settings.TrainSettings)
def train(given: dict[str, Any], env: OptionalEnv = None, as_json: AsJson = False) -> None:
    """Train a policy. ENV may be left out with --resume or --spaces-from."""
    run = rollmq._import("_training").Run(env, given)
    run.on_stop = _ignore_interrupts
    gc.freeze()
    try:
        with _display.progress() as show, contextlib.closing(run.iterations()) as iterations:
            for iteration in iterations:
                if not run.settings.rank:
                    show(run.share_done, iteration.metrics)
    except KeyboardInterrupt:
        if run.saved and not run.settings.rank:
            print(f"Saved a checkpoint. Continue with: {run.resume_command}", file=sys.stderr)
        raise
    if not run.settings.rank:
        _display.summary(dataclasses.asdict(run.result()), as_json)


@command(_settings.SampleSettings)
def sample(given: dict[str, Any], env: OptionalEnv = None, as_json: AsJson = False) -> None:
    """Collect steps without training, report the rate, and with --out keep them as Parquet."""
    playing = rollmq._import("_playing")
    gc.freeze()  # what has been imported stays, so collections need not walk it
    with _display.progress() as show:
        summary = playing.sample(env, given, show)
    _display.summary(summary, as_json)


@command(_settings.EvalSettings, "eval")
def evaluate(
    given: dict[str, Any],
    folder: Folder,
    env: OptionalEnv = None,
    as_json: AsJson = False,
) -> None:
    """Play whole episodes with a run's policy, by default in the env that it was trained in."""
    _display.summary(rollmq._import("_playing").evaluate(folder, env, given), as_json)


_CHECKED = ("env_args", "seed", "max_episode_steps", "envs_per_instance", "agent_policies", "no_replay", "step_timeout")


@command(_settings.Iterating, only=(*_CHECKED, "tasks"))
def check(given: dict[str, Any], env: Env, as_json: AsJson = False) -> None:
    """Find out whether an env keeps to its spaces, replays exactly and closes, and how fast it is."""
    findings = rollmq._import("_check").check(env, given)
    if as_json:
        _display.summary(
            {finding.name: {"passed": finding.passed, "detail": finding.detail} for finding in findings}, True
        )
    else:
        for name, passed, detail in findings:
            print(f"{name:<8}{ {True: 'ok', False: 'FAILED', None: ''}[passed]:<8}{detail}")
    if any(finding.passed is False for finding in findings):
        raise typer.Exit(1)


@command(_settings.WorkerSettings)
def worker(given: dict[str, Any], env: Env) -> None:
    """Step envs for a run, and for later runs of the same name."""
    rollmq._import("_fleet").run_workers(env, given)


@command(_settings.GatewaySettings)
def gateway(given: dict[str, Any]) -> None:
    """Give a run that has --external a further place for simulators to connect."""
    rollmq._import("_fleet").run_gateway(given)


@command(_settings.ServeSettings)
def serve(given: dict[str, Any], folder: Folder) -> None:
    """Put a run's policy behind an HTTP JSON API."""
    rollmq._import("_serving").serve(folder, given)


@app.command()
def export(
    folder: Folder,
    out: Annotated[Path | None, typer.Option(metavar="FILE.onnx", help="Where to write it.")] = None,
    policy: Annotated[str | None, typer.Option(metavar="NAME", help="Which, in a run that has several.")] = None,
    masks: Annotated[bool, typer.Option("--masks", help="Give it an input for an action mask.")] = False,
) -> None:
    """Write one ONNX file that maps raw observations to actions."""
    print(rollmq._import("_exporting").export(folder, out, policy, masks))


@command(_settings.BrokerSettings)
def broker(given: dict[str, Any]) -> None:
    """Pass fragments from workers to the learner."""
    rollmq._import("_fleet").run_broker(given)


@command(_settings.Address)
def status(given: dict[str, Any], folder: LiveFolder = None, as_json: AsJson = False) -> None:
    """Show a live run, or all runs in a Redis."""
    runs = rollmq._import("_fleet").status(folder, given)
    _display.summary(runs, True) if as_json else _display.statuses(runs)


@command(_settings.Fleet, only=("redis", "run", "keys", "wait"))
def tasks(
    given: dict[str, Any],
    file: Annotated[Path, typer.Argument(metavar="FILE.json", help="A list of tasks.")],
    folder: LiveFolder = None,
) -> None:
    """Change a live run's tasks, from its next iteration on."""
    new = rollmq._import("_tasks").read_tasks(file)
    iteration = rollmq._import("_fleet").send_tasks(new, folder, given)
    print(f"The run has the new tasks from iteration {iteration} on.")


@command(_settings.DashboardSettings)
def dashboard(given: dict[str, Any], folder: LiveFolder = None) -> None:
    """Show a run's fleet and learning curves on a live web page."""
    rollmq._import("_dashboard").serve(folder, given)


@app.command()
def plot(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="The runs' folders.")],
    out: Annotated[Path, typer.Option(metavar="FILE.png|.svg", help="Where to write it.")] = Path("plot.png"),
    metric: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Repeatable. Default: mean_return.")] = None,
) -> None:
    """Compare runs in a picture. Those that differ only in their seed get one line and a band."""
    print(rollmq._import("_plotting").plot(folders, metric or ["mean_return"], out))


@app.command()
def keygen(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the keys are kept.")] = Path("keys"),
    add: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Make a further worker's key.")] = None,
    revoke: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Stop admitting a worker's key.")] = None,
) -> None:
    """Make the keys of a fleet: a file for each role, and Redis's certificate and users."""
    print(*rollmq._import("_keygen").keygen(folder, add or [], revoke or []), sep="\n")


_UNDEPLOYED = {*_OUTSIDE, *_settings.NOT_DEPLOYED, *_settings.SET_BY_DEPLOY}


@command(_settings.DeploySettings, only=_settings.DeploySettings.__dataclass_fields__.keys() - _UNDEPLOYED)
def deploy(
    given: dict[str, Any],
    engine: Annotated[str, typer.Argument(metavar="ENGINE", help="compose, kubernetes, slurm or ray.")],
    env: Env,
) -> None:
    """Write the file with which an engine starts a whole run. It takes most flags of `train`."""
    print(*rollmq._import("_deploying").deploy(engine, env, given), sep="\n")


def _ignore_interrupts() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


def _interrupt(*_: Any) -> NoReturn:
    _ignore_interrupts()  # all that follows is saving and closing, which have deadlines
    raise KeyboardInterrupt


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup stays in force
            signal.signal(number, _interrupt)
    _display.show_notices()
    sys.path.append("")  # so that `module:name` is found in the working directory
    try:
        app()
    except Error as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
