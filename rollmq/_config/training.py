"""From the arguments of `train` to everything that its run needs, checked before anything starts."""

import itertools
import logging
import re
from functools import partial
from pathlib import Path
from typing import Any

from rollmq._config.algorithm_lookup import own_hyperparameters, preset_notice, trainer_config, with_preset
from rollmq._config.evaluation import check_evaluation, resolve_evaluation
from rollmq._config.initial_run import (
    NETWORK_SETTINGS,
    initial_weights,
    refuse_other_network,
    warn_of_other_training,
    with_source,
)
from rollmq._config.loading import check_env, gather, with_mode
from rollmq._config.saved import read_settings, refuse_changes, to_store, warn_of_other_env_settings, with_stored
from rollmq._config.tasks import resolve_tasks, task_schedule
from rollmq._config.unused_settings import Facts, unused_names, warn_of_unused
from rollmq.learner.training.loop import TrainingPlan
from rollmq.learner.training.ranks.process_group import launched_ranks
from rollmq.learner.training.trainer_config import TrainerConfig
from rollmq.schemas.errors import UsageError
from rollmq.schemas.run_file_names import SETTINGS
from rollmq.schemas.settings import TrainSettings
from rollmq.workers.envs.fmu.naming import fmu_path
from rollmq.workers.envs.godot.naming import game_path
from rollmq.workers.envs.godot.sizing import with_game_size
from rollmq.workers.supervision.launch_spec import check_env_type

log = logging.getLogger("rollmq")


def resolve_training(env: Any, keywords: dict[str, Any]) -> TrainingPlan:
    asked = given = _given_settings(keywords)
    out, source = _folder_of_rank(given), None
    stored = read_settings(out) if out and given.get("resume") and (out / SETTINGS).exists() else None
    if stored:
        env, given = with_stored(env, given, stored)
    else:
        if given.get("init_from"):
            env, given = with_source(env, given, source := read_settings(Path(given["init_from"])))
        given = with_mode(with_preset(env, with_game_size(env, given)))
        if given.get("resume"):
            log.warning("%s holds no run yet, so this one starts from the beginning", out)
    if env is not None:
        check_env_type(env)
    settings = TrainSettings(**resolve_evaluation(given))
    check_env(env, settings)
    settings.spec()  # which checks what workers need
    config = trainer_config(settings, own_hyperparameters(asked))
    stored_settings = to_store(env, config.settings, config.hyperparameters)
    if stored:
        refuse_changes(stored, stored_settings)
    if source:
        refuse_other_network(source, config.hyperparameters, given["init_from"])
    schedule = task_schedule(settings.tasks, settings.seed)
    check_evaluation(config, schedule)
    if not settings.rank:
        _tell_what_is_in_force(env, config, asked, source, is_new=not stored)
    choose_folder = partial(_new_folder, env, stored_settings["algo"]) if out is None else lambda: out
    return TrainingPlan(
        env, config, schedule, stored_settings, stored, choose_folder, partial(initial_weights, settings.init_from)
    )


def _new_folder(env: Any, algo: str) -> Path:
    env = path.absolute().stem if (path := fmu_path(env) or game_path(env)) else env
    name = re.sub(r"[^\w-]+", "-", env.rpartition(":")[2]) if isinstance(env, str) else "run"
    paths = (Path("runs") / f"{name}-{Path(algo).stem.strip('<>')}-{number}" for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def _tell_what_is_in_force(
    env: Any, config: TrainerConfig, asked: dict[str, Any], source: dict[str, Any] | None, is_new: bool
) -> None:
    settings, facts = config.settings, Facts(whole_episodes=config.whole_episodes)
    if source:
        log.info("Starting from the weights and normalisers of %s", settings.init_from)
        warn_of_other_env_settings(source, settings)
        warn_of_other_training(source, settings)
    if is_new:
        replaced = {*asked, *unused_names(settings, facts), *["steps"] * bool(settings.iterations)}
        replaced |= set(NETWORK_SETTINGS if source else ())
        log.info("%s", preset_notice(env, config, replaced))
    warn_of_unused(settings, asked, facts)


def _given_settings(keywords: dict[str, Any]) -> dict[str, Any]:
    given = gather(TrainSettings, keywords)
    if "tasks" in given:
        given["tasks"] = resolve_tasks(given["tasks"])
    if "init_from" in given:
        given["init_from"] = str(Path(given["init_from"]).expanduser().absolute())
    if "steps" in given and "iterations" in given:
        raise UsageError("Give either --steps or --iterations.")
    if given.get("resume") and "out" not in given:
        raise UsageError("--resume needs --out, the folder of the run to continue.")
    if launched_ranks() > 1 and given.setdefault("ranks", launched_ranks()) > 1 and "out" not in given:
        raise UsageError("Several ranks need to agree on the run's folder. Name it with --out.")
    return given


def _folder_of_rank(given: dict[str, Any]) -> Path | None:
    if "out" not in given:
        return None
    folder, rank = Path(given["out"]).expanduser(), TrainSettings(ranks=given.get("ranks", 1)).rank
    return folder / f"rank-{rank}" if rank else folder
