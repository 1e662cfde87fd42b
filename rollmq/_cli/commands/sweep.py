"""`rollmq sweep`: training runs over a search space, with a table of their scores at the end."""

import contextlib
import logging
import shlex
import sys
from pathlib import Path
from typing import Any

from rollmq._cli import display
from rollmq._cli.interrupts import ignore_interrupts
from rollmq._config.loading import convert, gather
from rollmq._config.per_command_settings import SweepSettings
from rollmq._config.saved import changes_since
from rollmq._imports import import_late
from rollmq._sweep import run_process
from rollmq._sweep.checks import Checked, check_plan
from rollmq._sweep.fleet.shared_fleet import SharedFleet
from rollmq._sweep.folder import BEST, SweepFolder, read_sweep
from rollmq._sweep.planning import make_plan, refuse_changes, settings_of_this_start
from rollmq._sweep.records import Plan, Trial, ranked
from rollmq._sweep.space import show
from rollmq.brokers.control.redis_url import redact
from rollmq.brokers.system import refuse_on_windows
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.settings import flag
from rollmq.workers.supervision.process_tree import allowed_cpus

log = logging.getLogger("rollmq")

_SUPERLATIVES = {"max": "highest", "min": "lowest"}


def sweep(env: str | None, keywords: dict[str, Any], as_json: bool) -> None:
    refuse_on_windows("A sweep", "Start it on Linux or in WSL. Workers on Windows can then join it.")
    given = gather(SweepSettings, keywords)
    if not given.get("out"):
        raise UsageError("Name the sweep's folder, with --out DIR.")
    if given.get("prometheus") and given.get("parallel", 1) > 1:
        raise UsageError("Trials that run side by side cannot share one port. Leave out --prometheus or --parallel.")
    import_late("rollmq._sweep.search")
    with contextlib.closing(SweepFolder(Path(given["out"]).expanduser(), given.get("resume", False))) as folder:
        checked, trials = _prepare(env, given, folder)
        try:
            _run_trials(checked, trials, given, folder)
        except KeyboardInterrupt:
            print(f"The sweep has stopped. Continue with: {_resume_command(given, folder.path)}", file=sys.stderr)
            raise
        _report(checked.plan, trials, folder, as_json)


def _prepare(env: str | None, given: dict[str, Any], folder: SweepFolder) -> tuple[Checked, list[Trial]]:
    stored, trials = read_sweep(folder.path) if folder.holds_sweep else (None, [])
    checked = check_plan(make_plan(env, given, stored), settings_of_this_start(given))
    plan = checked.plan
    if stored:
        refuse_changes(stored, plan)
    elif given.get("resume"):
        log.warning("%s holds no sweep yet, so this one starts from the beginning", folder.path)
    if plan.trials < len(trials):
        raise UsageError(f"This sweep already has {len(trials)} trials. --trials counts them all, so raise it.")
    for warning in checked.warnings:
        log.warning("%s", warning)
    earlier = next((trial for trial in trials if trial.runs), None)
    if earlier and plan.env and (changed := changes_since(folder.run(earlier, plan.seeds[0]), plan.env)):
        log.warning("%s changed after trial %d, so scores may not be comparable", ", ".join(changed), earlier.number)
    folder.save(plan, trials)
    return checked, trials


def _run_trials(checked: Checked, trials: list[Trial], given: dict[str, Any], folder: SweepFolder) -> None:
    from rollmq._sweep.scheduler import Lanes, Scheduler  # it needs Optuna

    plan, of_this_start = checked.plan, settings_of_this_start(given)
    left = plan.trials - sum(trial.state != "unfinished" for trial in trials)
    if not left:
        return
    settings = SweepSettings(**convert(SweepSettings, plan.base | of_this_start))
    count = min(given.get("parallel", 1), left)
    if plan.env and count > 1:
        of_this_start.setdefault("workers", max(allowed_cpus() // count, 1))
    lanes = Lanes(count, of_this_start, settings.wait)
    log.info("A run's score is its last %s, and the %s is best", plan.metric, _SUPERLATIVES[plan.direction])

    with contextlib.ExitStack() as stack:
        lock = stack.enter_context(folder.lock_for_runs())
        launcher = stack.enter_context(contextlib.closing(run_process.Launcher(plan.env, lock)))
        if settings.redis:
            fleet = SharedFleet(settings, plan.env, count, checked.most_envs, launcher.private_folder)
            stack.callback(fleet.close)
            lanes = Lanes(count, of_this_start, settings.wait, fleet.lacks, settings.run)
        stack.callback(launcher.stop_runs)  # while the fleet still serves them
        stack.callback(ignore_interrupts)
        Scheduler(plan, trials, folder, launcher, lanes).run()


def _resume_command(given: dict[str, Any], folder: Path) -> str:
    words = ["rollmq", "sweep", "--resume", "--out", str(folder)]
    for name, value in ({"parallel": given.get("parallel", False)} | settings_of_this_start(given)).items():
        if value is not False:
            words.append(flag(SweepSettings.__dataclass_fields__[name]))
            words += [] if value is True else [redact(value) if name in ("redis", "mlflow") else str(value)]
    return shlex.join(words)


def _report(plan: Plan, trials: list[Trial], folder: SweepFolder, as_json: bool) -> None:
    trials, best_file = ranked(trials, plan.direction), folder.save_best(plan, trials)
    if best_file and best_file.name != BEST:
        log.warning("%s has been edited, so it is left as it is", folder.path / BEST)
    if inexact := [str(trial.number) for trial in trials if not all(run.bit_exact for run in trial.runs)]:
        log.warning("These trials are not bit-exact, so a repeat may give other weights: %s", ", ".join(inexact))
    if as_json:
        summary = {"metric": plan.metric, "direction": plan.direction, "out": str(folder.path)}
        best = {"best_trial": trials[0].number if best_file else None, "best_config": best_file and str(best_file)}
        display.summary(summary | best | {"trials": [_as_json(trial, folder) for trial in trials]}, True)
    else:
        _print_table(plan, trials)
        if best_file:
            env = [plan.env] if plan.env else [] if plan.base.get("init_from") else ["ENV"]
            command = ["rollmq", "train", *env, "--config", str(best_file)]
            print(f"\nTrial {trials[0].number} is the best. Train with its settings: {shlex.join(command)}")
    if not best_file:
        raise Error(f"All {len(trials)} trials failed, so there are no best settings. Trial 0: {trials[0].reason}")


def _print_table(plan: Plan, trials: list[Trial]) -> None:
    has_spread = len(plan.seeds) > 1
    rows: list[list[Any]] = [["trial", "state", plan.metric, *["std"] * has_spread, *plan.space]]
    for trial in trials:
        values = [show(trial.values[name]) for name in plan.space]
        rows.append([str(trial.number), trial.state, trial.score, *[trial.std] * has_spread, *values])
    display.table(rows)


def _as_json(trial: Trial, folder: SweepFolder) -> dict[str, Any]:
    runs = [
        {key: getattr(run, key) for key in ("seed", "score", "weights_sha256", "bit_exact")}
        | {"out": str(folder.run(trial, run.seed))}
        for run in trial.runs
    ]
    own = {key: getattr(trial, key) for key in ("state", "score", "std", "values", "reason")}
    return {"trial": trial.number, **own, "config": str(folder.config(trial)), "runs": runs}
