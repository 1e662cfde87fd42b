"""A run's state between two iterations, and its bytes: one safetensors file with a checksum."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import numpy as np
import safetensors.numpy
from msgspec.structs import replace
from safetensors import SafetensorError

from rollmq.learner.collection.snapshot import SamplerProgress, SlotHistory
from rollmq.learner.training.episode_statistics import EpisodeStatistics
from rollmq.schemas.errors import Error, ProtocolError, check_format
from rollmq.schemas.spaces.description import EnvSpaces
from rollmq.schemas.wire.orders import Order, Task
from rollmq.schemas.wire.stored_tasks import decode_tasks, stored_form

FORMAT = 1
STORED_TASKS_FORMAT = 2  # of a checkpoint with large tasks, each list of which is a tensor of its own


class Damaged(Error):
    """A stored file is torn or altered."""


class TrainingState(msgspec.Struct, frozen=True):
    spaces: EnvSpaces
    progress: SamplerProgress
    iteration: int = 0
    statistics: dict[str, EpisodeStatistics] = msgspec.field(default={}, name="scores")  # by policy
    discounted: dict[str, dict[str, float]] = {}  # each agent's `discounted_returns`
    opponents: tuple[bytes, ...] = ()  # the graphs of self-play's frozen policies
    tasks_name: str = ""  # only in the file, where it stands for the large tasks of `progress`


@dataclass(frozen=True)
class Checkpoint:
    state: TrainingState
    tensors: dict[str, np.ndarray]


def sha256(tensors: Mapping[str, np.ndarray]) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(tensors.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.digest()


def save_tensors(tensors: Mapping[str, np.ndarray], format_number: int = FORMAT) -> bytes:
    """With the format's number and a checksum."""
    marked = {**tensors, "format": np.array(format_number)}
    return safetensors.numpy.save(marked | {"sha256": np.frombuffer(sha256(marked), np.uint8)})


def load_tensors(data: bytes) -> dict[str, np.ndarray]:
    try:
        tensors = safetensors.numpy.load(data)
        if tensors.pop("sha256").tobytes() != sha256(tensors):
            raise Damaged("its checksum is wrong")
        check_format("The checkpoint", int(tensors.pop("format")), STORED_TASKS_FORMAT)
        return tensors
    except (SafetensorError, KeyError, ValueError) as error:
        raise Damaged(str(error)) from None


def encode(checkpoint: Checkpoint) -> bytes:
    state, lists = _without_large_tasks(checkpoint.state)
    documents = {"state": msgspec.json.encode(state)} | {f"tasks/{name}": data for name, data in lists.items()}
    tensors = checkpoint.tensors | {name: np.frombuffer(data, np.uint8) for name, data in documents.items()}
    return save_tensors(tensors, STORED_TASKS_FORMAT if lists else FORMAT)


def decode(data: bytes) -> Checkpoint:
    tensors = load_tensors(data)
    try:
        state = msgspec.json.decode(tensors.pop("state").tobytes(), type=TrainingState)
        names = [key.removeprefix("tasks/") for key in tensors if key.startswith("tasks/sha256-")]
        lists = {name: decode_tasks(name, tensors.pop(f"tasks/{name}").tobytes()) for name in names}
        return Checkpoint(_with_tasks(state, lists) if lists else _with_indices_in_logs(state), tensors)
    except (KeyError, msgspec.DecodeError, ProtocolError) as error:
        raise Damaged(str(error)) from None


def _without_large_tasks(state: TrainingState) -> tuple[TrainingState, dict[str, bytes]]:
    progress = state.progress
    orders = Order(0, tasks=progress.tasks), progress.last, *progress.ahead
    distinct = {id(order.tasks): order.tasks for order in orders}  # most orders share one list
    large = {key: stored for key, tasks in distinct.items() if (stored := stored_form(tasks))}
    newest, last, *ahead = (
        replace(order, tasks=(), tasks_name=large[id(order.tasks)].name) if id(order.tasks) in large else order
        for order in orders
    )
    progress = replace(progress, tasks=newest.tasks, last=last, ahead=tuple(ahead))
    return replace(state, progress=progress, tasks_name=newest.tasks_name), dict(large.values())


def _with_tasks(state: TrainingState, lists: Mapping[str, tuple[Task, ...]]) -> TrainingState:
    progress = state.progress
    newest, last, *ahead = (
        replace(order, tasks=lists[order.tasks_name], tasks_name="") if order.tasks_name else order
        for order in (Order(0, tasks=progress.tasks, tasks_name=state.tasks_name), progress.last, *progress.ahead)
    )
    return replace(state, progress=replace(progress, tasks=newest.tasks, last=last, ahead=tuple(ahead)), tasks_name="")


def _with_indices_in_logs(state: TrainingState) -> TrainingState:
    """Format 1 has a copy of a large task in each reset, which can be more than any lease can carry."""
    progress = state.progress
    if not stored_form(progress.last.tasks):
        return state
    indices = {msgspec.json.encode(task): index for index, task in enumerate(progress.last.tasks)}

    def migrated(history: SlotHistory) -> SlotHistory:
        log = []
        for segment in history.log:
            # A task that is not among the last belongs to a log from before a flush, which is never replayed.
            entries = [tuple(indices.get(msgspec.json.encode(task)) for task in one.tasks) for one in segment.resets]
            resets = tuple(replace(one, tasks=tasks) for one, tasks in zip(segment.resets, entries, strict=True))
            log.append(replace(segment, resets=resets))
        return replace(history, log=tuple(log))

    histories = {slot: migrated(history) for slot, history in progress.snapshot.histories.items()}
    return replace(state, progress=replace(progress, snapshot=replace(progress.snapshot, histories=histories)))


def weights_sha256(checkpoint: Checkpoint) -> str:
    """Of the networks and their observation normalisers."""
    return sha256({key: value for key, value in checkpoint.tensors.items() if "/agent/policy." in key}).hex()
