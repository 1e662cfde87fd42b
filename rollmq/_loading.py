"""What a run left behind, for use without torch: its policy and its recording."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import Error, UsageError, suggest
from rollmq.schemas.graphs import Graph, Network
from rollmq.schemas.heads import mask_width
from rollmq.schemas.rows import Layouts
from rollmq.schemas.runs import RECORDING, SETTINGS, policy_file
from rollmq.schemas.spaces import SpaceError, to_gym
from rollmq.workers.actions import Actions, epsilon_greedy
from rollmq.workers.table import MASK, flat_mask


class LoadedPolicy(Graph):
    """It normalises observations as training did. `Sampler.publish` takes it too."""

    def __init__(self, data: bytes, seed: int | None = None) -> None:
        self._network = Network(data)
        super().__init__(data, self._network.info.spaces)
        self._layouts = Layouts(self._spaces)
        self._actions = Actions(self._layouts)
        self._rng = np.random.default_rng(seed)
        self._state: np.ndarray | None = None
        self.observation_space, self.action_space = to_gym(self._spaces.observation), to_gym(self._spaces.action)

    def reset(self) -> None:
        """Clears a recurrent policy's memory. Call it when an episode starts."""
        self._state = None

    def act(self, obs: Any, *, deterministic: bool = True, mask: Any = None) -> Any:
        """The action for one observation, or the actions for a batch of them, within the space's bounds."""
        layout = self._layouts.obs
        shape = np.shape(layout.pick(obs)[0])
        lead = shape[:1] if len(shape) == len(layout.leaves[0].shape) + 1 else ()
        leaves = [array if lead else array[None] for array in layout.flatten(obs, *lead)]
        count, width = len(leaves[0]), self._network.info.state
        for leaf, array in zip(layout.leaves, leaves, strict=True):
            if not np.isfinite(array).all():
                raise SpaceError(f"{leaf.name} holds NaN or infinity")
            if mask is None and leaf.path == (MASK,) and mask_width(self._layouts.action):
                mask = array if lead else array[0]
        if width and (self._state is None or len(self._state) != count):
            self._state = np.zeros((count, width), np.float32)
        params, *state = self._network([*leaves, self._state])  # type: ignore[list-item]
        self._state = state[0] if state else None
        if mask is not None:
            allowed = flat_mask(mask, mask_width(self._layouts.action), *lead).reshape(count, -1)
            if self._actions.blocked(allowed).any():
                raise SpaceError("the action mask allows no action")
            params = np.where(allowed, params, -np.inf)
        if (info := self._network.info).epsilon is not None:
            params = epsilon_greedy(params, 0.0 if deterministic else info.epsilon)
        uniforms = self._rng.uniform(1e-300, 1, params.shape)
        noise = np.zeros(params.shape) if deterministic else self._actions.noise(uniforms)
        actions = self._actions.for_env(self._actions.sample(params, noise, info.squash))
        return self._layouts.env_action.nest(actions) if lead else self._actions.one_by_one(actions)[0]


def policy_names(folder: Path) -> list[str]:
    return sorted(path.stem.removeprefix("policy-") for path in folder.glob(policy_file("*")))


def load(path: str | os.PathLike, policy: str | None = None, *, seed: int | None = None) -> LoadedPolicy:
    """From a run's folder or its ONNX file. `policy` names one of several; `seed` is for sampled actions."""
    file = Path(path).expanduser()
    if file.is_dir():
        if (names := policy_names(file)) and policy not in names:
            raise UsageError(f"{path} has a policy for each kind of agent, so name one. {suggest(policy or '', names)}")
        file /= policy_file(policy if names else None)
    try:
        return LoadedPolicy(file.read_bytes(), seed)
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}. Give the folder that was --out in training.") from None
    except Error as error:
        raise Error(f"{file}: {error}") from None


def load_all(path: str) -> Any:
    """As `Sampler.publish` takes them."""
    return {name: load(path, name) for name in policy_names(Path(path).expanduser())} or load(path)


def read(path: str | os.PathLike, policy: str | None = None) -> Iterator[Batch]:
    """The batches of a recording: its folder, one of its files, or a run's folder. `policy` names one of several."""
    from rollmq.learner import recording  # Parquet is slow to import

    folder = Path(path).expanduser()
    return recording.read(folder / RECORDING if (folder / SETTINGS).exists() else folder, policy)
