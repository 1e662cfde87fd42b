"""The learner's processes under torchrun. Each has its own slots, and all take the same gradient steps."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from rollmq.schemas.errors import Error


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @contextlib.contextmanager
    def joined(self, device: str, seconds: float, insecure: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.size > 1:
                with self.guarded():
                    stack.enter_context(_distributed().joined(self.size, device, seconds, insecure))
            yield

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if self.size == 1 or not _distributed().is_lost_peer(error):
                raise
            raise Error(
                f"Rank {self.rank} lost touch with another, whose own log has the cause. Start all again with --resume."
            ) from error

    def averaging(self, weights: list[Any]) -> Any:
        """Passing a loss through this module makes `backward` average the gradients over the ranks."""
        return _distributed().averaging(weights) if self.size > 1 else None

    def gather(self, value: Any) -> list[Any]:
        """Each rank's plain data, by rank. torch's own function for objects would unpickle what a peer sent."""
        if self.size == 1:
            return [value]
        with self.guarded():
            return [*map(msgspec.msgpack.decode, _distributed().gather_bytes(msgspec.msgpack.encode(value), self.size))]

    def broadcast_buffers(self, module: Any) -> None:
        """Copies the first rank's state that has no gradient, such as batch normalisation's."""
        if self.size > 1:
            _distributed().broadcast_buffers(module)


def _distributed() -> Any:
    return importlib.import_module("rollmq.learner.training.ranks.distributed")  # late, as one rank may need no torch


SINGLE_PROCESS = ProcessGroup()


def local_device(name: str) -> str:
    """Under torchrun, `cuda` is a GPU of its own for each rank of a machine, and for that rank's own workers."""
    return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" and launched_ranks() > 1 else name


def launched_ranks() -> int:
    """How many processes torchrun has started."""
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if size.isdecimal() and os.environ.get("RANK", "").isdecimal() else 1
