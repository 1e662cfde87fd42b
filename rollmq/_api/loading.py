"""What a run left behind, for use without torch: its policy and its recording."""

import logging
import os
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmq._api.live_runs import bring_up_to_date, save_if_resting
from rollmq._api.loaded_policy import LoadedPolicy
from rollmq._config.saved import lacks_onnx, read_settings
from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import Error, UsageError, suggest
from rollmq.schemas.run_file_names import RECORDING, SETTINGS, policy_file
from rollmq.schemas.spaces.description import DEFAULT_POLICY
from rollmq.schemas.wire.orders import Task

log = logging.getLogger("rollmq")


@dataclass(frozen=True)
class Origin:
    """What the evaluation of a policy takes from the run that trained it."""

    settings: Mapping[str, Any]
    env: Any = None  # if it is known
    tasks: tuple[Task, ...] | None = None


# A loaded policy is public, so this is not among its attributes.
_origins: weakref.WeakKeyDictionary[LoadedPolicy, Origin | Path] = weakref.WeakKeyDictionary()


def origin_of(policy: Any) -> Origin | Path | None:
    """A path is that of the run's folder."""
    first = next(iter(policy.values()), None) if isinstance(policy, Mapping) else policy
    return _origins.get(first) if isinstance(first, LoadedPolicy) else None


def policy_from(graph: bytes, origin: Origin | Path | None, seed: int | None = None) -> LoadedPolicy:
    policy = LoadedPolicy(graph, seed)
    if origin:
        _origins[policy] = origin
    return policy


def policy_names(folder: Path) -> list[str]:
    return sorted(path.stem.removeprefix("policy-") for path in folder.glob(policy_file("*")))


def load(path: str | os.PathLike, policy: str | None = None, *, seed: int | None = None) -> LoadedPolicy:
    """From a run's folder or its ONNX file. `policy` names one of several; `seed` is for sampled actions."""
    found = Path(path).expanduser()
    bring_up_to_date(found) if found.is_dir() else save_if_resting(found.parent)
    return read_policy(path, policy, seed)


def policy_in_file(path: Path) -> LoadedPolicy | str:
    """An ONNX file as `publish` takes it. One that rollmq did not write has no spaces, and so stays a path."""
    try:
        return load(path)
    except Error:
        if (path.parent / SETTINGS).is_file() and path.match("policy*.onnx"):  # a run's own, which is damaged
            raise
        return str(path)


def read_policy(path: str | os.PathLike, policy: str | None = None, seed: int | None = None) -> LoadedPolicy:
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
    is_the_runs = (file.parent / SETTINGS).is_file() and file.name in (policy_file(), policy_file(policy))
    try:
        return policy_from(file.read_bytes(), file.parent.absolute() if is_the_runs else None, seed)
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

    return recording.read(recording_files(path, policy))


def episodes(path: str | os.PathLike, policy: str | None = None) -> Iterator[Batch]:
    """The whole episodes of a recording, each as a batch of one agent's rows. It takes what `read` takes."""
    from rollmq.learner.storage.episodes import survey, whole_episodes

    return whole_episodes(survey(recording_files(path, policy)))


def recording_files(path: str | os.PathLike, policy: str | None) -> list[Path]:
    from rollmq.learner.storage import recording

    folder = Path(path).expanduser()
    if policy and folder.is_file() and policy != folder.absolute().parent.name:
        log.warning("Ignoring policy=%r: %s is one file, which is read whole", policy, path)
    return recording.files_of(folder / RECORDING if (folder / SETTINGS).exists() else folder, policy)
