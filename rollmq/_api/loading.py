"""What a run left behind, for use without torch: its policy and its recording."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollmq._config.saved import lacks_onnx, read_settings
from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import Error, UsageError, suggest
from rollmq.schemas.policy_file import Network, PolicyGraph
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.run_file_names import RECORDING, SETTINGS, policy_file
from rollmq.schemas.spaces.description import DEFAULT_POLICY
from rollmq.schemas.spaces.gymnasium_spaces import to_gym
from rollmq.schemas.spaces.json_values import read_value
from rollmq.workers.inference.onnx_network import OnnxNetwork
from rollmq.workers.inference.request_runner import RequestRunner

log = logging.getLogger("rollmq")


class LoadedPolicy(PolicyGraph):
    """It normalises observations as training did. `Sampler.publish` takes it too."""

    def __init__(self, data: bytes, seed: int | None = None) -> None:
        self._network = OnnxNetwork(data)
        super().__init__(data, self._network.info.spaces)
        self._layouts = PolicyLayouts(self._spaces)
        self._runner = RequestRunner(self._layouts, self._network, np.random.default_rng(seed))
        self._state: np.ndarray | None = None
        self.observation_space, self.action_space = to_gym(self._spaces.observation), to_gym(self._spaces.action)

    def reset(self) -> None:
        """Clears a recurrent policy's memory. Call it when an episode starts."""
        self._state = None

    def act(self, obs: Any, *, deterministic: bool = True, mask: Any = None) -> Any:
        """The action for one observation, or the actions for a batch of them, within the space's bounds."""
        layout, runner = self._layouts.obs, self._runner
        shape = np.shape(layout.pick(obs)[0])
        batch_shape = shape[:1] if len(shape) == len(layout.leaves[0].shape) + 1 else ()
        leaves = read_value(layout, obs, *batch_shape)
        allowed = runner.mask(leaves, mask, *batch_shape)
        leaves = leaves if batch_shape else [array[None] for array in leaves]
        kept = self._state is not None and len(self._state) == len(leaves[0])
        choice = runner.choose(leaves, allowed, self._state if kept else None, deterministic)
        actions, samples, self._state = self._layouts.env_action, choice.actions, choice.next_state
        return actions.nest(actions.for_env(samples)) if batch_shape else actions.each_for_env(samples)[0]


def network_of(policy: LoadedPolicy) -> Network:
    """A loaded policy is public, so this is not among its attributes."""
    return policy._network  # noqa: SLF001


def policy_names(folder: Path) -> list[str]:
    return sorted(path.stem.removeprefix("policy-") for path in folder.glob(policy_file("*")))


def load(path: str | os.PathLike, policy: str | None = None, *, seed: int | None = None) -> LoadedPolicy:
    """From a run's folder or its ONNX file. `policy` names one of several; `seed` is for sampled actions."""
    file = Path(path).expanduser()
    if file.is_dir():
        if (names := policy_names(file)) and policy not in names:
            raise UsageError(f"{path} has a policy for each kind of agent, so name one. {suggest(policy or '', names)}")
        file /= policy_file(policy if names else None)
    if policy and file.exists() and policy not in _names_of(file):
        log.warning("Ignoring policy=%r: %s holds one policy, which does not have that name", policy, path)
    if not file.exists() and lacks_onnx(file.parent):
        raise UsageError(
            f"The policy of {file.parent} does not export to ONNX, so only `eval` and `sample` can run it."
        )
    try:
        return LoadedPolicy(file.read_bytes(), seed)
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}. Give the folder that was --out in training.") from None
    except Error as error:
        raise Error(f"{file}: {error}") from None


def _names_of(file: Path) -> set[str]:
    """A run's only policy is in policy.onnx, even if --agent-policy gave it a name."""
    if file.name != policy_file():
        return {file.stem.removeprefix("policy-")}
    try:
        return {DEFAULT_POLICY, *read_settings(file.parent)["agent_policies"].values()}
    except Error:  # a policy loads without them
        return {DEFAULT_POLICY}


def read(path: str | os.PathLike, policy: str | None = None) -> Iterator[Batch]:
    """The batches of a recording: its folder, one of its files, or a run's folder. `policy` names one of several."""
    from rollmq.learner.storage import recording

    folder = Path(path).expanduser()
    if policy and folder.is_file() and policy != folder.absolute().parent.name:
        log.warning("Ignoring policy=%r: %s is one file, which is read whole", policy, path)
    return recording.read(folder / RECORDING if (folder / SETTINGS).exists() else folder, policy)
