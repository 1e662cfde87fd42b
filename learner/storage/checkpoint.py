"""A run's state between two iterations, and its bytes: one safetensors file with a checksum."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from rollmq.learner.collection.snapshot import SamplerProgress
from rollmq.learner.training.episode_statistics import EpisodeStatistics
from rollmq.schemas.errors import Error
from rollmq.schemas.spaces.description import EnvSpaces

FORMAT = 1


class Damaged(Error):
    """A stored file is torn or altered."""


class TrainingState(msgspec.Struct, frozen=True):
    spaces: EnvSpaces
    progress: SamplerProgress
    iteration: int = 0
    statistics: dict[str, EpisodeStatistics] = msgspec.field(default={}, name="scores")  # by policy
    discounted: dict[str, dict[str, float]] = {}  # each agent's `discounted_returns`
    opponents: tuple[bytes, ...] = ()  # the graphs of self-play's frozen policies


@dataclass(frozen=True)
class Checkpoint:
    state: TrainingState
    tensors: dict[str, np.ndarray]


def sha256(tensors: Mapping[str, np.ndarray]) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(tensors.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.digest()


def save_tensors(tensors: Mapping[str, np.ndarray]) -> bytes:
    """With the format's number and a checksum."""
    marked = {**tensors, "format": np.array(FORMAT)}
    return safetensors.numpy.save(marked | {"sha256": np.frombuffer(sha256(marked), np.uint8)})


def load_tensors(data: bytes) -> dict[str, np.ndarray]:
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
    return save_tensors(checkpoint.tensors | {"state": np.frombuffer(msgspec.json.encode(checkpoint.state), np.uint8)})


def decode(data: bytes) -> Checkpoint:
    tensors = load_tensors(data)
    try:
        return Checkpoint(msgspec.json.decode(tensors.pop("state").tobytes(), type=TrainingState), tensors)
    except (KeyError, msgspec.DecodeError) as error:
        raise Damaged(str(error)) from None


def weights_sha256(checkpoint: Checkpoint) -> str:
    """Of the networks and their observation normalisers."""
    return sha256({key: value for key, value in checkpoint.tensors.items() if "/agent/policy." in key}).hex()
