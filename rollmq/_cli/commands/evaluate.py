"""`rollmq eval`: plays whole episodes with a run's policy."""

import dataclasses
import logging
import math
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from rollmq._api.loading import load
from rollmq._api.saved_policies import restore_run, sampler_for_saved_run, warn_of_other_env_settings
from rollmq._config.loading import convert, gather_asked
from rollmq._config.per_command_settings import EvalSettings
from rollmq._config.saved import CALLABLE, changes_since, read_settings, same_code
from rollmq._config.tasks import resolve_tasks, task_schedule
from rollmq._config.unused_settings import warn_of_unused
from rollmq._imports import import_late
from rollmq.learner.storage.tasks_file import Tasks, read_task_changes
from rollmq.learner.training.evaluation import evaluate_policy
from rollmq.schemas.errors import UsageError
from rollmq.schemas.fingerprint import listed
from rollmq.schemas.run_file_names import METRICS, TASKS

log = logging.getLogger("rollmq")

_OF_THE_POLICY = ("agent_policies", "frame_stack", "drop_obs", "critic_only")
_OF_THE_ENV = (
    *("env_args", "wrappers", "episode_keys", "max_episode_steps"),
    *("envs_per_instance", "env_concurrency", "no_replay", "step_timeout"),
)


def evaluate(folder: Path, env: str | None, keywords: dict[str, Any]) -> dict[str, Any]:
    stored, (given, asked) = read_settings(folder), gather_asked(EvalSettings, keywords)
    trained_in = _env_of(stored)
    if env is None and trained_in is None:
        raise UsageError(f"The run does not know its env's name. Add it: rollmq eval {folder} path/to/file.py:factory")
    same_env = env is None or trained_in is None or same_code(trained_in, env)
    settings = _with_inherited(given, stored, same_env)

    schedule = task_schedule(resolve_tasks(settings.tasks), settings.seed)
    tasks = schedule.tasks_for(max(schedule.planned, default=1)) or (_last_tasks(folder) if same_env else None)
    episodes = settings.episodes
    if tasks and "episodes" not in given:  # so that each task is played equally often
        episodes = math.ceil(episodes / len(tasks)) * len(tasks)
    if tasks and episodes < len(tasks):
        raise UsageError(f"There are {len(tasks)} tasks, so some would not be played. Raise --episodes.")
    if settings.adapt_steps and not tasks:
        raise UsageError("--adapt-steps needs --tasks to adapt to.")
    warn_of_unused(dataclasses.replace(settings, episodes=episodes), asked)
    if not same_env:
        warn_of_other_env_settings(stored, settings)
    elif edited := changes_since(folder, env or trained_in):
        log.warning("The env has changed since the run was trained, in %s", listed(edited))
    video = _video_file(settings) if settings.video else ""
    opponents = [None if settings.opponent == "random" else load(settings.opponent)] if settings.opponent else None

    with sampler_for_saved_run(folder, env or trained_in, settings.for_sampler(), video) as (sampler, policies):
        sampler.publish(policies, tasks, opponents=opponents)
        play = partial(evaluate_policy, sampler, episodes, not settings.stochastic, has_opponent=bool(opponents))
        if not settings.adapt_steps:
            return play()
        before = play()["mean_return"]
        restore_run(folder, "--adapt-steps").adapt(sampler, settings.adapt_steps)
        return play() | {"return_before_adaptation": before}


def _env_of(stored: dict[str, Any]) -> str | None:
    """The env that a run was trained in, or that gave its external simulators their spaces, if it has a name."""
    spaces_from = stored.get("spaces_from")
    env = spaces_from if isinstance(spaces_from, str) and not spaces_from.lower().endswith(".json") else stored["env"]
    return None if env == CALLABLE else env


def _with_inherited(given: dict[str, Any], stored: dict[str, Any], same_env: bool) -> EvalSettings:
    """The settings that were given, over those of the run that describe its env."""
    names = (*_OF_THE_POLICY, *_OF_THE_ENV) if same_env else _OF_THE_POLICY
    inherited = convert(EvalSettings, {name: stored[name] for name in names})
    env_args = inherited.get("env_args", {}) | given.get("env_args", {})
    settings = EvalSettings(**inherited | given | {"env_args": env_args})
    if "envs" in given:
        return settings
    instances = max(min(stored["envs"], settings.episodes) // settings.envs_per_instance, 1)
    return dataclasses.replace(settings, envs=instances * settings.envs_per_instance)


def _video_file(settings: EvalSettings) -> str:
    path = Path(settings.video or "").expanduser().absolute()
    if path.suffix.lower() not in (".mp4", ".gif") or path.is_dir():
        raise UsageError(f"--video takes a file that ends in .mp4 or .gif, not {settings.video}.")
    if settings.redis:
        raise UsageError("--video records an env on this machine. Leave out --redis.")
    import_late("imageio_ffmpeg")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another --video.") from None
    return str(path)


def _last_tasks(folder: Path) -> Tasks | None:
    """Of the last iteration that ended: a later change may be one that the env would reject."""
    if not (folder / TASKS).exists():
        return None
    done = (folder / METRICS).read_bytes().count(b"\n") if (folder / METRICS).exists() else math.inf
    return next((c["tasks"] for c in reversed(read_task_changes(folder / TASKS)) if c["iteration"] <= done), None)
