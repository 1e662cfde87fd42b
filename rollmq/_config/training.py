"""From the arguments of `train` to everything that its run needs, checked before anything starts."""

import itertools
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmq._config.algorithm_lookup import own_hyperparameters, preset_notice, trainer_config, with_preset
from rollmq._config.loading import check_env, gather, with_mode
from rollmq._config.saved import read_settings, refuse_changes, to_store, with_stored
from rollmq._config.tasks import resolve_tasks, task_schedule
from rollmq._config.unused_settings import Facts, unused_names, warn_of_unused
from rollmq.learner.training.ranks.process_group import launched_ranks
from rollmq.learner.training.tasks.schedule import TaskSchedule
from rollmq.learner.training.trainer_config import TrainerConfig
from rollmq.schemas.errors import UsageError
from rollmq.schemas.run_file_names import SETTINGS
from rollmq.schemas.settings import TrainSettings
from rollmq.workers.supervision.launch_spec import check_env_type

log = logging.getLogger("rollmq")


@dataclass(frozen=True)
class ResolvedTraining:
    env: Any
    config: TrainerConfig
    schedule: TaskSchedule
    stored_settings: dict[str, Any]  # for settings.json
    out: Path | None  # this rank's folder, if one was named

    def choose_folder(self) -> Path:
        if self.out:
            return self.out
        env = re.sub(r"[^\w-]+", "-", self.env.rpartition(":")[2]) if isinstance(self.env, str) else "run"
        algo = Path(self.stored_settings["algo"]).stem.strip("<>")
        paths = (Path("runs") / f"{env}-{algo}-{number}" for number in itertools.count(1))
        return next(path for path in paths if not path.exists())


def resolve_training(env: Any, keywords: dict[str, Any]) -> ResolvedTraining:
    asked = given = _given_settings(keywords)
    out = _folder_of_rank(given)
    stored = read_settings(out) if out and given.get("resume") and (out / SETTINGS).exists() else None
    if stored:
        env, given = with_stored(env, given, stored)
    else:
        given = with_mode(with_preset(env, given))
        if given.get("resume"):
            log.warning("%s holds no run yet, so this one starts from the beginning", out)
    if env is not None:
        check_env_type(env)
    settings = TrainSettings(**given)
    check_env(env, settings)
    settings.spec()  # which checks what workers need
    config = trainer_config(settings, own_hyperparameters(asked))
    stored_settings = to_store(env, config.settings, config.hyperparameters)
    if stored:
        refuse_changes(stored, stored_settings)
    schedule = task_schedule(settings.tasks, settings.seed)
    if not settings.rank:
        _tell_what_is_in_force(env, config, asked, is_new=not stored)
    return ResolvedTraining(env, config, schedule, stored_settings, out)


def _tell_what_is_in_force(env: Any, config: TrainerConfig, asked: dict[str, Any], is_new: bool) -> None:
    settings, facts = config.settings, Facts(whole_episodes=config.whole_episodes)
    if is_new:
        replaced = {*asked, *unused_names(settings, facts), *["steps"] * bool(settings.iterations)}
        log.info("%s", preset_notice(env, config, replaced))
    warn_of_unused(settings, asked, facts)


def _given_settings(keywords: dict[str, Any]) -> dict[str, Any]:
    given = gather(TrainSettings, keywords)
    if "tasks" in given:
        given["tasks"] = resolve_tasks(given["tasks"])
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
