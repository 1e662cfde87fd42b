"""The settings of an evaluation. `rollmq eval` and --eval-every make them alike, and so play the same episodes."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from rollmq._config.loading import convert
from rollmq._config.per_command_settings import EvalSettings
from rollmq._config.tasks import resolve_tasks
from rollmq.learner.training.tasks.schedule import TaskSchedule
from rollmq.learner.training.trainer_config import TrainerConfig
from rollmq.schemas.errors import UsageError
from rollmq.schemas.settings import SamplingSettings, TrainSettings
from rollmq.schemas.wire.run_spec import RunSpec

log = logging.getLogger("rollmq")

OF_THE_POLICY = ("agent_policies", "frame_stack", "drop_obs", "critic_only", "max_items")
OF_THE_ENV = (
    *("env_args", "wrappers", "episode_keys", "max_episode_steps"),
    *("envs_per_instance", "env_concurrency", "no_replay", "step_timeout", "recycle_steps"),
)
_OF_THE_FLEET = ("wait", "worker_timeout", "allow_other_code", "compress", "worker_device")


@dataclass(frozen=True)
class SamplingBesideTraining(SamplingSettings):
    first_slot: int = 0

    def spec(self) -> RunSpec:
        return msgspec.structs.replace(super().spec(), first_slot=self.first_slot)


def with_inherited(given: dict[str, Any], stored: Mapping[str, Any], same_env: bool) -> EvalSettings:
    """The settings that were given, over those of the run that describe its env and its evaluations."""
    names = (*OF_THE_POLICY, *OF_THE_ENV) if same_env else OF_THE_POLICY
    inherited = convert(EvalSettings, {name: stored[name] for name in names})
    if same_env:
        inherited |= {"tasks": stored["eval_tasks"], "opponent": stored["eval_opponent"]}
    env_args = inherited.get("env_args", {}) | given.get("env_args", {})
    settings = EvalSettings(**inherited | given | {"env_args": env_args})
    if "envs" in given:
        return settings
    instances = max((stored["eval_envs"] or min(stored["envs"], settings.episodes)) // settings.envs_per_instance, 1)
    return dataclasses.replace(settings, envs=instances * settings.envs_per_instance)


def sampling_beside(training: TrainSettings) -> SamplingBesideTraining:
    given = {name: getattr(training, name) for name in _OF_THE_FLEET}
    given |= {"episodes": training.eval_episodes} if training.eval_episodes else {}
    settings = with_inherited(given, vars(training), same_env=True)
    return SamplingBesideTraining(**vars(settings.for_sampler()), first_slot=training.envs)


def resolve_evaluation(given: dict[str, Any]) -> dict[str, Any]:
    """A training run's settings, with those of evaluation in the form in which they are stored."""
    resolved = dict(given)
    if given.get("eval_tasks") is not None:
        resolved["eval_tasks"] = tasks = resolve_tasks(given["eval_tasks"])
        if not isinstance(tasks, tuple):
            raise UsageError("--eval-tasks takes a JSON file with a list, so that every evaluation has the same tasks.")
    if given.get("eval_opponent") not in (None, "random"):
        resolved["eval_opponent"] = str(Path(given["eval_opponent"]).expanduser().absolute())
    elif given.get("eval_every") and given.get("self_play"):
        resolved["eval_opponent"] = "random"  # against itself, a policy scores the same however good it is
    return resolved


def planned_steps(config: TrainerConfig) -> float:
    """Those that the run will have made at its end, as far as that is known: whole episodes have any length."""
    settings = config.settings
    if config.whole_episodes or config.algorithm.sampling.samples_in_update or settings.streams:
        return math.inf if settings.iterations else settings.steps
    batch = settings.steps_per_batch
    return (settings.iterations or math.ceil(settings.steps / batch)) * batch


def check_evaluation(config: TrainerConfig, schedule: TaskSchedule) -> None:
    settings, steps = config.settings, planned_steps(config)
    if settings.stop_at is not None and not math.isfinite(settings.stop_at):
        raise UsageError(f"--stop-at takes a number, not {settings.stop_at}. To train on, give one beyond reach.")
    if settings.stop_at is not None and not settings.eval_every:
        raise UsageError("--stop-at is compared with an evaluation's return. Add --eval-every.")
    for name in ("eval_every", "keep_every"):
        if (every := getattr(settings, name) or 0) > steps:
            log.warning("--%s is %d, and the run ends before that, at %d steps", name.replace("_", "-"), every, steps)
    if not settings.eval_every:
        return
    if settings.spaces_from is not None:
        raise UsageError(
            "--eval-every needs envs that workers can start, and with --spaces-from there are only clients. Name ENV "
            "in its place, or use --keep-every and try the snapshots in your simulator."
        )
    if (settings.eval_envs or 0) % settings.envs_per_instance:
        raise UsageError(
            f"--eval-envs ({settings.eval_envs}) must be a multiple of --envs-per-instance "
            f"({settings.envs_per_instance})."
        )
    tasks = settings.eval_tasks or settings.tasks
    if isinstance(tasks, list | tuple) and len(tasks) > (settings.eval_episodes or math.inf):
        raise UsageError(f"There are {len(tasks)} tasks, so some would not be played. Raise --eval-episodes.")
    if not (schedule.constant or settings.eval_tasks):
        log.warning("The tasks change during this run, so its evaluations cannot be compared. Give --eval-tasks")
    if settings.seed == EvalSettings.seed:
        log.warning("--seed %d is also the seed of evaluation, whose episodes training then sees", settings.seed)
