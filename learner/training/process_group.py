"""The learner's processes under torchrun. Each has its own slots, and all take the same gradient steps."""

import contextlib
import datetime
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch import Tensor, distributed, nn

from rollmq.schemas.errors import Error


class _LossPassThrough(nn.Module):
    """DistributedDataParallel wants one forward for each backward, and an algorithm may call its networks at will."""

    def __init__(self, weights: list[Any]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)
        self.idle = nn.Parameter(weights[0].new_zeros(()))  # or torch warns that it looked for unused ones in vain

    def forward(self, loss: Tensor) -> Tensor:
        return loss


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @contextlib.contextmanager
    def joined(self, device: str, seconds: float) -> Iterator[None]:
        """A program that has a process group keeps it."""
        ours = self.size > 1 and not distributed.is_initialized()
        if ours and os.environ.get("LOCAL_WORLD_SIZE") == str(self.size):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # or gloo would listen on the network
        with self.guarded():
            if ours:
                backend = "cpu:gloo,cuda:nccl" if device.startswith("cuda") else "gloo"
                distributed.init_process_group(backend, timeout=datetime.timedelta(seconds=seconds))
        try:
            yield
        finally:
            if ours:
                distributed.destroy_process_group()

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if self.size == 1 or not (isinstance(error, distributed.DistError) or "gloo" in str(error).lower()):
                raise
            raise Error(
                f"Rank {self.rank} lost touch with another, whose own log has the cause. Start all again with --resume."
            ) from error

    def averaging(self, weights: list[Any]) -> nn.Module | None:
        """Passing a loss through it makes `backward` average the gradients over the ranks."""
        if self.size == 1:
            return None
        return nn.parallel.DistributedDataParallel(_LossPassThrough(weights), find_unused_parameters=True)

    def gather(self, value: Any) -> list[Any]:
        """Each rank's plain data, by rank. torch's own function for objects would unpickle what a peer sent."""
        if self.size == 1:
            return [value]
        data = torch.frombuffer(bytearray(msgspec.msgpack.encode(value)), dtype=torch.uint8)
        sizes = [int(size) for size in self._all(torch.tensor([len(data)]))]
        padded = self._all(nn.functional.pad(data, (0, max(sizes) - len(data))))
        return [msgspec.msgpack.decode(part.numpy().data[:size]) for part, size in zip(padded, sizes, strict=True)]

    def _all(self, tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        with self.guarded():
            distributed.all_gather(parts, tensor)
        return parts

    def broadcast_buffers(self, module: nn.Module) -> None:
        """Copies the first rank's state that has no gradient, such as batch normalisation's."""
        for buffer in module.buffers() if self.size > 1 else ():
            distributed.broadcast(buffer, 0)


SINGLE_PROCESS = ProcessGroup()


def launched_ranks() -> int:
    """How many processes torchrun has started."""
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if size.isdecimal() and os.environ.get("RANK", "").isdecimal() else 1
