"""The commands and their arguments. Nothing heavy is imported until one of them runs."""

import gc
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from rollmq._cli import display
from rollmq._cli.interrupts import handle_interrupts
from rollmq._cli.options import SectionedCommand, with_settings
from rollmq._config.per_command_settings import (
    NOT_SWEPT,
    SET_BY_DEPLOY,
    BrokerSettings,
    DashboardSettings,
    DeploySettings,
    EvalSettings,
    GatewaySettings,
    SampleSettings,
    ServeSettings,
    SweepSettings,
    WorkerSettings,
)
from rollmq._imports import import_late
from rollmq.brokers.system import prepare_output
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.settings import ConnectionSettings, FleetSettings, RunSettings, TrainSettings

app = typer.Typer(
    help="Reproducible reinforcement-learning sampling from many simulators.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
command = partial(app.command, cls=SectionedCommand)

ENV_HELP = "A Gymnasium id, package.module:factory, path/to/file.py:factory, fmu:path/to/model.fmu or godot:PATH."
Env = Annotated[str, typer.Argument(metavar="ENV", help=ENV_HELP)]
OptionalEnv = Annotated[str | None, typer.Argument(metavar="ENV", help=ENV_HELP)]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The run's folder.")]
LiveFolder = Annotated[Path | None, typer.Argument(metavar="DIR", help="The run's folder, in place of --redis.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the summary as JSON, on the last line.")]


def _implementation(module: str) -> Any:
    return import_late(f"rollmq._cli.commands.{module}")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"rollmq {version('rollmq')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    pass


@command()
@with_settings(TrainSettings)
def train(given: dict[str, Any], env: OptionalEnv = None, as_json: AsJson = False) -> None:
    """Train a policy.

    ENV may be left out with --resume, with --spaces-from, or when a fleet at --redis runs the env.
    """
    _implementation("train").train(env, given, as_json)


@command()
@with_settings(SweepSettings, only=SweepSettings.__dataclass_fields__.keys() - NOT_SWEPT)
def sweep(given: dict[str, Any], env: OptionalEnv = None, as_json: AsJson = False) -> None:
    """Search for the best settings.

    Each trial is a run of `rollmq train` with these flags, and with values from --space.
    """
    _implementation("sweep").sweep(env, given, as_json)


@command()
@with_settings(SampleSettings)
def sample(given: dict[str, Any], env: OptionalEnv = None, as_json: AsJson = False) -> None:
    """Collect steps without training.

    It reports the speed, and with --out it keeps the rows as Parquet.
    """
    implementation = _implementation("sample")
    gc.freeze()  # what has been imported stays, so collections need not walk it
    with display.progress() as show:
        summary = implementation.sample(env, given, show)
    display.summary(summary, as_json)


@command("eval")
@with_settings(EvalSettings)
def evaluate(
    given: dict[str, Any],
    folder: Folder,
    env: OptionalEnv = None,
    as_json: AsJson = False,
) -> None:
    """Play whole episodes with a run's policy.

    Without ENV, it plays in the env that the policy was trained in.
    """
    display.summary(_implementation("evaluate").evaluate(folder, env, given), as_json)


_CHECKED = ("env_args", "seed", "max_episode_steps", "envs_per_instance", "agent_policies", "no_replay", "step_timeout")


@command()
@with_settings(
    RunSettings,
    only=(*_CHECKED, "env_concurrency", "tasks", "wrappers", "frame_stack", "drop_obs", "max_items", "reseed_steps"),
)
def check(given: dict[str, Any], env: Env, as_json: AsJson = False) -> None:
    """Test an env before you train on it.

    It finds out whether the env keeps to its spaces, replays exactly and closes, and how fast it is.
    """
    findings = _implementation("check").check(env, given)
    if as_json:
        display.summary(
            {finding.name: {"passed": finding.passed, "detail": finding.detail} for finding in findings}, True
        )
    else:
        for name, passed, detail in findings:
            print(f"{name:<8}{ {True: 'ok', False: 'FAILED', None: ''}[passed]:<8}{detail}")
    if any(finding.passed is False for finding in findings):
        raise typer.Exit(1)


@command()
@with_settings(FleetSettings, only=("env_args", "wrappers"))
def replay(
    given: dict[str, Any],
    path: Annotated[Path, typer.Argument(metavar="FILE.json|DIR", help="A crash file, or a run that has --record.")],
    env: OptionalEnv = None,
    slot: Annotated[int | None, typer.Option(metavar="S", help="With DIR, the slot that played the episode.")] = None,
    episode: Annotated[int | None, typer.Option(metavar="E", help="With DIR, the episode's number.")] = None,
    video: Annotated[str | None, typer.Option(metavar="FILE.mp4|.gif", help="Film the episode.")] = None,
    pdb: Annotated[bool, typer.Option("--pdb", help="Open the debugger at the failure.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Replay an env that may have side effects.")] = False,
) -> None:
    """Repeat an env's crash, or a recorded episode.

    The env runs in the foreground. A crash file from elsewhere needs ENV, as it may not choose the code to run.
    """
    asked = {"env": env, "video": video, "pdb": pdb, "yes": yes}
    raise typer.Exit(import_late("rollmq._replay.command").replay(path, slot, episode, asked, given))


@command()
@with_settings(WorkerSettings)
def worker(given: dict[str, Any], env: Env) -> None:
    """Step envs for a run on another machine.

    When the run ends, the workers wait for a later run of the same name.
    """
    _implementation("fleet").run_workers(env, given)


@command()
@with_settings(GatewaySettings)
def gateway(given: dict[str, Any]) -> None:
    """Accept external simulators for a run.

    A run with --external has one gateway of its own. This command adds another.
    """
    _implementation("fleet").run_gateway(given)


@command()
@with_settings(ServeSettings)
def serve(given: dict[str, Any], folder: Folder) -> None:
    """Put a run's policy behind an HTTP JSON API."""
    import_late("rollmq._serve.server").serve(folder, given)


@command()
def export(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The run's folder, or with --minari a recording.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE.onnx", help="The file to write.")] = None,
    policy: Annotated[
        str | None, typer.Option(metavar="NAME", help="The policy to write, in a run that has several.")
    ] = None,
    masks: Annotated[bool, typer.Option("--masks", help="Give the file an input for an action mask.")] = False,
    minari: Annotated[
        str | None, typer.Option(metavar="DATASET_ID", help="Write the recorded episodes as a Minari dataset.")
    ] = None,
    env: Annotated[
        str | None, typer.Option(metavar="ID", help="With --minari, the Gymnasium id that the dataset names.")
    ] = None,
) -> None:
    """Write a policy as ONNX, or a recording for Minari.

    The ONNX file maps raw observations to actions, and needs nothing of rollmq.
    """
    if minari is None:
        if env is not None:
            raise UsageError("--env names the env of a Minari dataset. Add --minari, or leave it out.")
        print(_implementation("export").export(folder, out, policy, masks))
    elif out or masks:
        raise UsageError("--out and --masks are for ONNX files. MINARI_DATASETS_PATH says where a dataset goes.")
    else:
        print(_implementation("export_minari").export_minari(folder, minari, policy, env))


@command()
@with_settings(BrokerSettings)
def broker(given: dict[str, Any]) -> None:
    """Pass rows from workers to the learner."""
    _implementation("fleet").run_broker(given)


@command()
@with_settings(ConnectionSettings)
def status(given: dict[str, Any], folder: LiveFolder = None, as_json: AsJson = False) -> None:
    """Show a live run, or all runs in a Redis."""
    runs = import_late("rollmq._monitor.live_run").status(folder, given)
    display.summary(runs, True) if as_json else display.statuses(runs)


@command()
@with_settings(FleetSettings, only=("redis", "run", "keys", "wait"))
def tasks(
    given: dict[str, Any],
    file: Annotated[Path, typer.Argument(metavar="FILE.json", help="A list of tasks.")],
    folder: LiveFolder = None,
) -> None:
    """Change a live run's tasks.

    The new tasks hold from its next iteration on.
    """
    new = import_late("rollmq.learner.storage.tasks_file").read_tasks(file)
    iteration = import_late("rollmq._monitor.live_run").send_tasks(new, folder, given)
    print(f"The run has the new tasks from iteration {iteration} on.")


@command()
@with_settings(DashboardSettings)
def dashboard(
    given: dict[str, Any],
    folders: Annotated[
        list[Path] | None,
        typer.Argument(metavar="DIR...", help="Runs, sweeps or folders of runs, in place of --redis."),
    ] = None,
) -> None:
    """Show and compare runs on a live web page."""
    import_late("rollmq._monitor.dashboard").serve(folders or [], given)


@command()
def plot(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR", help="The runs' folders.")],
    out: Annotated[Path, typer.Option(metavar="FILE.png|.svg", help="The file to write.")] = Path("plot.png"),
    metric: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A metric to draw. Repeat the flag for more. "
            "Default: mean_return, and any evaluations and success rates.",
        ),
    ] = None,
) -> None:
    """Draw the learning curves of runs.

    Runs that differ only in their seed get one line and a band.
    """
    print(import_late("rollmq._monitor.plot").plot(folders, metric or [], out))


@command()
def keygen(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the keys are kept.")] = Path("keys"),
    add: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Make a key for another worker.")] = None,
    revoke: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Stop admitting a worker's key.")] = None,
    upgrade: Annotated[bool, typer.Option("--upgrade", help="Hold each key of an old set to its name.")] = False,
    host: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A name for the servers' certificate.")] = None,
) -> None:
    """Make the keys that protect a fleet.

    It writes a key file for each role, Redis's certificate and users, and a certificate for --tls-cert.
    """
    print(*_implementation("keygen").keygen(folder, add or [], revoke or [], upgrade, host or []), sep="\n")


@command()
@with_settings(DeploySettings, only=DeploySettings.__dataclass_fields__.keys() - set(SET_BY_DEPLOY))
def deploy(
    given: dict[str, Any],
    platform: Annotated[str, typer.Argument(metavar="PLATFORM", help="compose, kubernetes, slurm or ray.")],
    env: OptionalEnv = None,
) -> None:
    """Write the file that starts a run on a cluster.

    It takes most flags of `rollmq train`.
    """
    print(*_implementation("deploy").deploy(platform, env, given), sep="\n")


def main() -> None:
    handle_interrupts()
    prepare_output()
    display.show_notices()
    sys.path.append("")  # so that `module:name` is found in the working directory
    try:
        app(windows_expand_args=False)  # or click would expand *, ~ and $NAME in patterns and values
    except Error as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
