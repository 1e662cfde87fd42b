"""Writes a recording's whole episodes as a Minari dataset, which appears whole or not at all."""

import os
import tempfile
from pathlib import Path
from typing import Any

import minari
import numpy as np
from gymnasium import spaces as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import batch_space
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_dataset import parse_dataset_id
from minari.dataset.minari_storage import MinariStorage
from minari.namespace import create_namespace, list_local_namespaces
from minari.storage import get_dataset_path

from rollmq.learner.storage.episodes import Survey, whole_episodes
from rollmq.schemas.batch import Batch, rows_of
from rollmq.schemas.errors import UsageError
from rollmq.schemas.rows import MASK, NEXT_MASK
from rollmq.schemas.spaces.gymnasium_spaces import to_gym
from rollmq.schemas.spaces.sequences import ITEMS, PRESENT, BoundedSequence


def free_folder(dataset_id: str) -> Path:
    """Where Minari looks for a dataset of this id."""
    try:
        parse_dataset_id(dataset_id)
    except (ValueError, TypeError):  # the second is Minari's answer to an id without a version
        raise UsageError(f"--minari takes an id like cartpole/random-v0, and not {dataset_id!r}.") from None
    if any((get_dataset_path() / outer / "data").is_dir() for outer in Path(dataset_id).parents[:-1]):
        raise UsageError(f"{dataset_id} would lie within another dataset. Choose another namespace.")
    if os.path.lexists(folder := get_dataset_path(dataset_id)):
        raise UsageError(f"{folder} exists. Raise the id's version, or remove it with `minari delete {dataset_id}`.")
    return folder


def write_dataset(dataset_id: str, found: Survey, env: EnvSpec | None) -> tuple[int, int]:
    """Returns the numbers of episodes and steps."""
    folder, spaces = free_folder(dataset_id), found.layouts.spaces
    obs, action = _storable(to_gym(spaces.observation)), _storable(to_gym(spaces.action))
    with tempfile.TemporaryDirectory(".partial", ".", get_dataset_path()) as hidden:  # which Minari does not list
        (partial := Path(hidden, "dataset").absolute()).mkdir()  # Minari cannot write to a relative path
        storage = MinariStorage.new(partial / "data", obs, action, env, "hdf5", jpeg_encoding=False)
        storage.update_metadata({"dataset_id": dataset_id, "minari_version": minari.__version__})
        storage.update_episodes(_buffer(episode, found, obs, action) for episode in whole_episodes(found))
        if not (counts := (storage.total_episodes, storage.total_steps))[0]:
            raise UsageError(
                "The recording has no whole episode. Record more steps, or end episodes with --max-episode-steps."
            )
        if (namespace := parse_dataset_id(dataset_id)[0]) and namespace not in list_local_namespaces():
            create_namespace(namespace)
        partial.rename(folder)  # which fails if another dataset has come there meanwhile
    return counts


def _storable(space: gym.Space) -> gym.Space:
    """Minari has no Sequence, so one is padded as in a batch."""
    if isinstance(space, BoundedSequence):
        items = batch_space(_storable(space.feature_space), space.max_items)
        return gym.Dict([(PRESENT, gym.MultiBinary(space.max_items)), (ITEMS, items)])
    if isinstance(space, gym.Tuple):
        return gym.Tuple(map(_storable, space.spaces))
    if isinstance(space, gym.Dict):
        for key in space.spaces:
            if not isinstance(key, str) or "/" in key or key in ("", "."):
                raise UsageError(f"Minari cannot store the key {key!r}. Rename it in a --wrapper, and record again.")
        return gym.Dict([(key, _storable(part)) for key, part in space.spaces.items()])
    return space


def _values(space: gym.Space, values: Any) -> Any:
    """A batch's column in the form that Minari stores."""
    if isinstance(space, gym.Dict):
        return {key: _values(part, values[key]) for key, part in space.spaces.items()}
    if isinstance(space, gym.Tuple):  # the texts of a sequence are one array, and Gymnasium makes a Tuple of them
        return tuple(map(_values, space.spaces, values if isinstance(values, tuple) else values.T))
    return values.tolist() if isinstance(space, gym.Text) else values.astype(space.dtype, copy=False)


def _buffer(episode: Batch, found: Survey, obs_space: gym.Space, action_space: gym.Space) -> EpisodeBuffer:
    rows, layouts = rows_of(episode), found.layouts
    obs = [np.concatenate([each, final[-1:]]) for each, final in zip(rows.obs, rows.next_obs, strict=True)]
    return EpisodeBuffer(
        observations=_values(obs_space, layouts.obs.readable(obs)),
        actions=_values(action_space, layouts.action.nest(layouts.env_action.for_env(rows.action))),
        rewards=episode["reward"],
        terminations=episode["terminated"],
        truncations=episode["truncated"],
        infos=_infos(episode, found),
    )


def _infos(episode: Batch, found: Survey) -> dict[str, Any]:
    """Like the observations, each has an entry for the reset and one for each step."""
    infos: dict[str, Any] = {}
    for key in found.layouts.info_keys:
        infos[key] = np.insert(episode[key], 0, np.nan, axis=0)
    if found.has_masks:
        infos[MASK] = np.concatenate([episode[MASK], episode[NEXT_MASK][-1:]])
    if found.has_tasks:
        infos["task"] = np.full(len(episode) + 1, episode["task"][0])
    if found.layouts.multi_agent:
        infos["agent"] = [str(episode["agent"][0])] * (len(episode) + 1)
    return infos
