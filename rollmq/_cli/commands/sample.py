"""`rollmq sample`: collects steps without training, and with --out records them."""

import contextlib
import dataclasses
import logging
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rollmq._api import startup
from rollmq._api.loading import policy_names
from rollmq._api.saved_policies import sampler_for_saved_run
from rollmq._cli.display import ShowProgress
from rollmq._config.loading import convert, gather_asked, with_mode
from rollmq._config.per_command_settings import SampleSettings
from rollmq._config.saved import read_settings, warn_of_other_env_settings
from rollmq._config.tasks import resolve_tasks, task_schedule
from rollmq._config.unused_settings import warn_of_unused
from rollmq.learner.collection.batch_sampler import BatchSampler
from rollmq.learner.training.episode_statistics import (
    EpisodeStatistics,
    episode_metrics,
    mean_return,
    update_statistics,
)
from rollmq.learner.training.throughput import Throughput
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.run_file_names import SETTINGS
from rollmq.schemas.spaces.critic_only import check_keys
from rollmq.schemas.wire.messages import CREDIT_BYTES
from rollmq.workers.envs.godot.sizing import with_game_size

log = logging.getLogger("rollmq")

ORDERS_AHEAD = 8
FILE_SECONDS = 5.0  # the most that a kill costs a recording
_SHAPE_OBSERVATIONS = ("frame_stack", "drop_obs", "critic_only", "max_items")


def sample(env: str | None, keywords: dict[str, Any], show: ShowProgress) -> dict[str, Any]:
    settings = _settings(env, keywords)
    schedule = task_schedule(resolve_tasks(settings.tasks), settings.seed)
    size, throughput = settings.steps_per_batch, Throughput()
    statistics: dict[str, EpisodeStatistics] = {}
    with _recording(settings.out) as record, _sampler(env, settings) as sampler:
        # The policy never changes here, so orders given ahead yield the same bytes, and no worker waits.
        batch_bytes = size * sum(layouts.obs.nbytes for layouts in sampler.layouts.values())
        most_ahead = min(ORDERS_AHEAD, CREDIT_BYTES // batch_bytes) if schedule.constant and not settings.streams else 0
        iteration = steps = rows = rows_of_ended = 0
        while steps < settings.steps:
            iteration += 1
            if tasks := schedule.tasks_for(iteration):
                sampler.publish(tasks=tasks)
            batches_left = (settings.steps - steps - 1) // size
            batches = sampler.collect(sampler.request(size), ahead=min(most_ahead, batches_left))
            steps = sampler.steps
            record(iteration, batches, sampler.progress.last.tasks)
            for name, batch in batches.items():
                statistics[name], _ = update_statistics(statistics.get(name, EpisodeStatistics()), batch)
                rows += len(batch)
                rows_of_ended += int((batch["t"][batch["terminated"] | batch["truncated"]] + 1).sum())
            summary = {
                "steps": steps,
                "steps_per_second": throughput.mark(steps, 0, steps / settings.steps),
                "mean_return": mean_return(statistics.values()),
                **episode_metrics(statistics.values()),
            }
            show(steps / settings.steps, summary, throughput)
    if 0 < 2 * rows_of_ended < rows:
        log.warning("Most steps are in episodes that did not end, so mean_return is that of the shortest. See `eval`")
    reasons = sampler.progress.inexact_reasons
    exact = not (reasons or settings.streams)
    return summary | {"bit_exact": exact, "inexact_reasons": reasons, "dropped_rows": sampler.drops.dropped_rows}


def _settings(env: str | None, keywords: dict[str, Any]) -> SampleSettings:
    given, asked = gather_asked(SampleSettings, keywords)
    settings = SampleSettings(**with_mode(with_game_size(env, given)))
    warn_of_unused(settings, asked)
    if not (settings.policy and ((folder := Path(settings.policy).expanduser()) / SETTINGS).is_file()):
        return settings
    stored = read_settings(folder)
    if settings.spaces_from is None:
        warn_of_other_env_settings(stored, settings)
    if not settings.external:  # whose clients must themselves send what the policy takes
        inherited = {name: stored[name] for name in _SHAPE_OBSERVATIONS if name not in given}
        settings = dataclasses.replace(settings, **convert(SampleSettings, inherited))
    if not settings.agent_policies and policy_names(folder):  # its policies cannot act without their mapping
        return dataclasses.replace(settings, agent_policies=stored["agent_policies"])
    return settings


@contextlib.contextmanager
def _sampler(env: str | None, settings: SampleSettings) -> Iterator[BatchSampler]:
    if settings.policy:
        with sampler_for_saved_run(Path(settings.policy).expanduser(), env, settings) as (sampler, policies):
            sampler.publish(policies)
            yield sampler
    else:
        with startup.StartedSampler(env, settings) as sampler:
            if settings.critic_only:
                check_keys([pair.observation for pair in sampler.spaces.policies.values()], settings.critic_only)
            yield sampler


@contextlib.contextmanager
def _recording(out: str | None) -> Iterator[Callable[..., None]]:
    if out is None:
        yield lambda *_: None
        return
    from rollmq.learner.storage import recording

    folder = Path(out).expanduser()
    if folder.is_file() or any(folder.glob("**/*.parquet")) or (folder / SETTINGS).exists():
        raise UsageError(f"{folder} is a file, or already holds a recording or a run. Choose another --out.")
    recorder, written = recording.Recorder(folder), time.monotonic()

    def writing(action: Callable[..., Any], *arguments: Any) -> None:
        try:
            action(*arguments)
        except OSError as error:
            raise Error(f"Cannot write to {folder}: {error.strerror}. Make room, or choose another --out.") from None

    def record(iteration: int, *batch: Any) -> None:
        nonlocal written
        writing(recorder.add, iteration, *batch)
        if time.monotonic() - written >= FILE_SECONDS:
            writing(recorder.flush, iteration)
            written = time.monotonic()

    writing(lambda: folder.mkdir(parents=True, exist_ok=True))
    try:
        yield record
    finally:
        writing(recorder.flush, sys.maxsize)
