"""A run's state at an iteration's border, and its bytes: one safetensors file with a checksum."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from rollmq.learner.sampler import Progress
from rollmq.learner.scores import Scores
from rollmq.schemas.errors import Error
from rollmq.schemas.messages import EnvSpaces

FORMAT = 1


class Damaged(Error):
    pass


class State(msgspec.Struct, frozen=True):
    spaces: EnvSpaces
    progress: Progress
    iteration: int = 0
    scores: dict[str, Scores] = {}
    discounted: dict[str, dict[str, float]] = {}
    opponents: tuple[bytes, ...] = ()  # graphs


@dataclass(frozen=True)
class Checkpoint:
    state: State
    tensors: dict[str, np.ndarray]


def sha256(tensors: Mapping[str, np.ndarray]) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(tensors.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.digest()


def seal(tensors: Mapping[str, np.ndarray]) -> bytes:
    marked = {**tensors, "format": np.array(FORMAT)}
    return safetensors.numpy.save(marked | {"sha256": np.frombuffer(sha256(marked), np.uint8)})


def unseal(data: bytes) -> dict[str, np.ndarray]:
    try:
        tensors = safetensors.numpy.load(data)
        if tensors.pop("sha256").tobytes() != sha256(tensors):
            raise Damaged("its checksum is wrong")
        if (found := int(tensors.pop("format"))) > FORMAT:
            raise Error(f"The checkpoint has format {found}, and this rollmq reads up to {FORMAT}. Upgrade it.")
        return tensors
    except (SafetensorError, KeyError, ValueError) as error:
        raise Damaged(str(error)) from None


def encode(checkpoint: Checkpoint) -> bytes:
    return seal(checkpoint.tensors | {"state": np.frombuffer(msgspec.json.encode(checkpoint.state), np.uint8)})


def decode(data: bytes) -> Checkpoint:
    tensors = unseal(data)
    try:
        return Checkpoint(msgspec.json.decode(tensors.pop("state").tobytes(), type=State), tensors)
    except (KeyError, msgspec.DecodeError) as error:
        raise Damaged(str(error)) from None
