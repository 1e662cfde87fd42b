"""A run's policies, for `sample` and `eval`: its ONNX files, or for workers that run torch its checkpoint's modules."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollmq._api import startup
from rollmq._api.live_runs import bring_up_to_date
from rollmq._api.loading import policy_in_file, policy_names, read_policy
from rollmq._config.saved import lacks_onnx, read_settings
from rollmq._imports import import_late
from rollmq.learner.collection.batch_sampler import BatchSampler
from rollmq.schemas.errors import UsageError
from rollmq.schemas.policy_file import PolicyGraph
from rollmq.schemas.settings import SamplingSettings


@contextlib.contextmanager
def sampler_for_saved_run(
    folder: Path, env: Any, settings: SamplingSettings, video: str = ""
) -> Iterator[tuple[BatchSampler, Any]]:
    """Yields a sampler whose workers can run the policies, and the policies as `publish` takes them."""
    if folder.is_file():
        policy = policy_in_file(folder)
        with startup.StartedSampler(env, settings, video=video) as sampler:
            yield sampler, policy
        return
    bring_up_to_date(folder)
    if lacks_onnx(folder):
        settings = dataclasses.replace(settings, worker_device=settings.worker_device or "cpu")
    if settings.worker_device:
        restored = restore_run(folder, "--worker-device")
        factory, arguments = restored.settings.policy, restored.settings.policy_args
        with startup.StartedSampler(env, settings, make_policy=factory, policy_args=arguments, video=video) as sampler:
            yield sampler, restored.policies(sampler)
    else:
        policies = {name: read_policy(folder, name) for name in policy_names(folder)} or read_policy(folder)
        with startup.StartedSampler(env, settings, video=video) as sampler:
            yield sampler, policies


def past_versions(folder: Path) -> dict[str, PolicyGraph]:
    """Self-play's frozen copies, oldest first, each named for the iteration after which it was made."""
    every = read_settings(folder).get("self_play")
    state = import_late("rollmq.learner.storage.run_folder").read_weights(folder, "--opponent past").state
    if not (every and state.opponents):
        raise UsageError(f"--opponent past needs a run that has trained with --self-play, and {folder} is none.")
    iterations = range(0, state.iteration, every)[-len(state.opponents) :]
    (spaces,) = state.spaces.policies.values()
    return {
        f"iteration {at}": PolicyGraph(graph, spaces) for at, graph in zip(iterations, state.opponents, strict=True)
    }


def restore_run(folder: Path, needed_by: str) -> Any:
    return import_late("rollmq._api.restored_run").RestoredRun(folder, needed_by)  # it needs torch
