"""`rollmq export --minari`: a recording's whole episodes as a Minari dataset."""

import dataclasses
import logging
from pathlib import Path

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rollmq._api.loading import recording_files
from rollmq._config.saved import read_settings
from rollmq._imports import check_installed
from rollmq.learner.storage import minari_dataset
from rollmq.learner.storage.episodes import survey
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.run_file_names import SETTINGS
from rollmq.schemas.spaces.description import EnvSpaces
from rollmq.schemas.spaces.gymnasium_spaces import describe_both, format_spaces
from rollmq.schemas.spaces.sequences import SequenceLayout
from rollmq.workers.envs.factory import resolve

log = logging.getLogger("rollmq")

# With any of these, the env of a Gymnasium id is not the one that was recorded.
_CHANGE_THE_ENV = ("env_args", "wrappers", "drop_obs", "tasks")


def export_minari(folder: Path, dataset_id: str, policy: str | None, env: str | None) -> Path:
    check_installed("h5py", "PIL")  # which Minari imports late
    try:
        out = minari_dataset.free_folder(dataset_id)
        found = survey(recording_files(folder, policy))
        spec = _named_env(env, found.layouts) if env is not None else _env_of_run(folder.expanduser())
        episodes, steps = minari_dataset.write_dataset(dataset_id, found, spec)
    except OSError as error:
        raise Error(f"Cannot write the dataset: {error}. Make room, or set MINARI_DATASETS_PATH.") from None
    named = f"Its env is {spec.id}" if spec else "It names no env, which `recover_environment` needs: see --env"
    log.info("%s", f"The dataset has {episodes:,} episodes with {steps:,} steps. {named}")
    return out


def _named_env(name: str, recorded: PolicyLayouts) -> EnvSpec:
    if not isinstance(spec := resolve(name, {}).source, EnvSpec) or not _is_plain_data(spec):
        raise UsageError(f"--env takes a Gymnasium id whose entry point and arguments are plain data, not {name}.")
    limits = [part.space.limit for part in recorded.obs.parts if isinstance(part, SequenceLayout)]
    try:
        with gymnasium.make(spec) as env:
            own = describe_both(env.observation_space, env.action_space, max(limits, default=1))
    except Exception as error:  # the env's code may raise anything
        raise UsageError(f"Cannot build {name} to compare its spaces: {error!r}") from None
    if own != recorded.spaces:
        theirs, ours = (format_spaces(EnvSpaces({"": pair})) for pair in (own, recorded.spaces))
        raise UsageError(f"The recording is not of {name}, which has {theirs}. The recording has {ours}.")
    return spec


def _env_of_run(folder: Path) -> EnvSpec | None:
    """Only if the id and the time limit say all about it. The recording of `sample` does not know its env."""
    if not (folder / SETTINGS).is_file():
        return None
    stored = read_settings(folder)
    if any(stored[name] for name in _CHANGE_THE_ENV) or stored["frame_stack"] > 1 or stored["envs_per_instance"] > 1:
        return None
    if not (spec := gymnasium.registry.get(stored["env"])) or not _is_plain_data(spec):
        return None
    return dataclasses.replace(spec, max_episode_steps=stored["max_episode_steps"] or spec.max_episode_steps)


def _is_plain_data(spec: EnvSpec) -> bool:
    """Minari keeps it as JSON."""
    try:
        return bool(spec.to_json())
    except (TypeError, ValueError):
        return False
