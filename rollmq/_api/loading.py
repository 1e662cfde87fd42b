"""What a run left behind, for use without torch: its policy and its recording."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from rollmq._api.loaded_policy import LoadedPolicy
from rollmq._config.saved import lacks_onnx, read_settings
from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import Error, UsageError, suggest
from rollmq.schemas.run_file_names import RECORDING, SETTINGS, policy_file
from rollmq.schemas.spaces.description import DEFAULT_POLICY

log = logging.getLogger("rollmq")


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
