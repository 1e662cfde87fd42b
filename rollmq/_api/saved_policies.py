"""A run's policies, for `sample` and `eval`: its ONNX files, or for workers that run torch its checkpoint's modules."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollmq._api import startup
from rollmq._api.loading import load, policy_names
from rollmq._config.saved import lacks_onnx
from rollmq._imports import import_late
from rollmq.learner.collection.batch_sampler import BatchSampler
from rollmq.schemas.settings import EnvSettings, SamplingSettings

log = logging.getLogger("rollmq")


@contextlib.contextmanager
def sampler_for_saved_run(
    folder: Path, env: Any, settings: SamplingSettings, video: str = ""
) -> Iterator[tuple[BatchSampler, Any]]:
    """Yields a sampler whose workers can run the policies, and the policies as `publish` takes them."""
    if lacks_onnx(folder):
        settings = dataclasses.replace(settings, worker_device=settings.worker_device or "cpu")
    if settings.worker_device:
        restored = restore_run(folder, "--worker-device")
        with startup.StartedSampler(env, settings, make_policy=restored.settings.policy, video=video) as sampler:
            yield sampler, restored.policies(sampler)
    else:
        policies = {name: load(folder, name) for name in policy_names(folder)} or load(folder)
        with startup.StartedSampler(env, settings, video=video) as sampler:
            yield sampler, policies


def warn_of_other_env_settings(stored: dict[str, Any], settings: EnvSettings) -> None:
    """For a policy that acts in an env which the command names, and which so gets no settings from the run."""
    left_out = [
        f"--env-arg {key}={json.dumps(value):.40}"
        for key, value in stored["env_args"].items()
        if key not in settings.env_args
    ]
    if stored["max_episode_steps"] and not settings.max_episode_steps:
        left_out.append(f"--max-episode-steps {stored['max_episode_steps']}")
    if left_out:
        log.warning("The policy was trained with %s, which this env gets only if you pass it", " ".join(left_out))


def restore_run(folder: Path, needed_by: str) -> Any:
    return import_late("rollmq._api.restored_run").RestoredRun(folder, needed_by)  # it needs torch
