"""`rollmq.evaluate` and `rollmq eval`: they play whole episodes with a saved or a loaded policy."""

import contextlib
import dataclasses
import logging
import math
import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from rollmq._api import startup
from rollmq._api.live_runs import resting_run, save_if_resting
from rollmq._api.loading import Origin, load, origin_of, policy_in_file
from rollmq._api.saved_policies import past_versions, restore_run, sampler_for_saved_run
from rollmq._api.video_file import video_file
from rollmq._config.evaluation import with_inherited
from rollmq._config.loading import gather_asked
from rollmq._config.per_command_settings import EvalSettings
from rollmq._config.saved import CALLABLE, changes_since, read_settings, same_code, warn_of_other_env_settings
from rollmq._config.tasks import resolve_tasks, task_schedule
from rollmq._config.unused_settings import warn_of_unused
from rollmq.learner.collection.batch_sampler import BatchSampler
from rollmq.learner.storage.tasks_file import Tasks, read_task_changes
from rollmq.learner.training.evaluation import episodes_for, evaluate_policy
from rollmq.schemas.errors import UsageError
from rollmq.schemas.fingerprint import listed
from rollmq.schemas.run_file_names import METRICS, TASKS
from rollmq.schemas.settings import TrainSettings
from rollmq.workers.envs.godot.sizing import with_game_size

log = logging.getLogger("rollmq")


class Evaluation(Mapping[str, Any]):
    """The summary of `rollmq eval`. Its entries are attributes, and items too, for names such as "episode/KEY"."""

    def __init__(self, summary: dict[str, Any]) -> None:
        self.__dict__.update(summary)

    def __getitem__(self, key: str) -> Any:
        return self.__dict__[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.__dict__)

    def __len__(self) -> int:
        return len(self.__dict__)

    def __repr__(self) -> str:
        return f"Evaluation({', '.join(f'{key}={value!r}' for key, value in self.items())})"


def evaluate(policy_or_path: Any, env: Any = None, episodes: int | None = None, **settings: Any) -> Evaluation:
    """Plays whole episodes, 20 by default. It takes the flags of `rollmq eval` as keywords.

    The policy is a run's folder, an ONNX file, or whatever `Sampler.publish` takes. One that comes from a run plays in
    that run's env, unless you give another.
    """
    if isinstance(policy := policy_or_path, str | os.PathLike):
        policy = policy_at(policy)
    return Evaluation(summary_of(policy, env, settings | {"episodes": episodes}))


def policy_at(path: str | os.PathLike) -> Any:
    """As `summary_of` takes it."""
    found = Path(path).expanduser()
    if found.suffix == ".onnx" and not found.exists():
        raise UsageError(f"There is no file {found}.")
    return policy_in_file(found) if found.is_file() else found


def summary_of(policy: Any, env: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """`policy` is a run's folder as a `Path`, or a policy itself."""
    given, asked = gather_asked(EvalSettings, keywords)
    folder = policy if isinstance(policy, Path) else None
    source = folder or origin_of(policy)
    origin = _read_origin(source) if isinstance(source, Path) else source or Origin(vars(TrainSettings()))
    if env is None and origin.env is None:
        how = f"rollmq eval {folder} path/to/file.py:factory, or in Python" if folder else "as in"
        raise UsageError(f"The policy does not know its env's name. Add it: {how} evaluate(policy, env).")
    same_env = env is None or origin.env is None or env is origin.env or _same_name(origin.env, env)
    sized = given if same_env else with_game_size(env, given)
    env, settings = origin.env if env is None else env, with_inherited(sized, origin.settings, same_env)

    schedule = task_schedule(resolve_tasks(settings.tasks), settings.seed)
    tasks = schedule.tasks_for(max(schedule.planned, default=1)) or (origin.tasks if same_env else None)
    episodes = episodes_for(given.get("episodes"), tasks)
    _check(settings, tasks, episodes, folder)
    warn_of_unused(dataclasses.replace(settings, episodes=episodes), asked)
    warn_of_other_env_settings(origin.settings, settings)
    if same_env and folder and (edited := changes_since(folder, env, settings.wrappers)):
        log.warning("The env has changed since the run was trained, in %s", listed(edited))
    if folder:
        save_if_resting(folder)
    past = _past_opponents(settings.opponent, folder)
    if past and not settings.worker_device:  # self-play keeps its copies in the form in which its workers ran them
        settings = dataclasses.replace(settings, worker_device=origin.settings["worker_device"])
    opponents = [next(reversed(past.values()))] if past else load_opponents(settings.opponent)

    with _sampler_for(policy, env, settings) as (sampler, policies):
        play = partial(evaluate_policy, sampler, episodes, not settings.stochastic, has_opponent=bool(opponents))
        sampler.publish(policies, tasks, opponents=opponents)
        summary = play()
        if folder and settings.adapt_steps:
            restore_run(folder, "--adapt-steps").adapt(sampler, settings.adapt_steps)
            summary = play() | {"return_before_adaptation": summary["mean_return"]}
        for name, copy in past.items():
            sampler.publish(opponents=[copy])
            played = summary if [copy] == opponents else play()
            summary.setdefault("opponent_returns", {})[name] = played["mean_return"]
        return summary


def _read_origin(folder: Path) -> Origin:
    stored, run = read_settings(folder), resting_run(folder)
    # External simulators may have got their spaces from an env.
    spaces_from = stored.get("spaces_from")
    env = spaces_from if isinstance(spaces_from, str) and not spaces_from.lower().endswith(".json") else stored["env"]
    if run:  # which still has any Python objects that its folder cannot keep
        return Origin(vars(run.settings), run.plan.env or env, _last_tasks(folder))
    return Origin(stored, None if env == CALLABLE else env, _last_tasks(folder))


def _same_name(trained_in: Any, env: Any) -> bool:
    return isinstance(trained_in, str) and same_code(trained_in, env)


def _check(settings: EvalSettings, tasks: Tasks | None, episodes: int, folder: Path | None) -> None:
    if tasks and episodes < len(tasks):
        raise UsageError(f"There are {len(tasks)} tasks, so some would not be played. Raise --episodes.")
    if settings.adapt_steps and not tasks:
        raise UsageError("--adapt-steps needs --tasks to adapt to.")
    if settings.adapt_steps and not folder:
        raise UsageError("`adapt_steps` needs a run's folder in place of a policy. `iteration.save` makes one.")


def load_opponents(opponent: str | None) -> list[Any] | None:
    """As `publish` takes them."""
    return [None if opponent == "random" else load(opponent)] if opponent else None


def _past_opponents(opponent: str | None, folder: Path | None) -> dict[str, Any]:
    if opponent != "past" or os.path.exists(opponent):
        return {}
    if not folder:
        raise UsageError("The past versions are in a run's folder. Evaluate that, in place of a loaded policy.")
    return past_versions(folder)


@contextlib.contextmanager
def _sampler_for(policy: Any, env: Any, settings: EvalSettings) -> Iterator[tuple[BatchSampler, Any]]:
    if settings.video and settings.redis:
        raise UsageError("--video records an env on this machine. Leave out --redis.")
    video = video_file(settings.video) if settings.video else ""
    if isinstance(policy, Path):
        with sampler_for_saved_run(policy, env, settings.for_sampler(), video) as started:
            yield started
    else:
        with startup.StartedSampler(env, settings.for_sampler(), video=video) as sampler:
            yield sampler, policy


def _last_tasks(folder: Path) -> Tasks | None:
    """Of the last iteration that ended: a later change may be one that the env would reject."""
    if not (folder / TASKS).exists():
        return None
    done = (folder / METRICS).read_bytes().count(b"\n") if (folder / METRICS).exists() else math.inf
    changes = read_task_changes(folder / TASKS, done)
    return next((change["tasks"] for change in reversed(changes) if change["iteration"] <= done), None)
