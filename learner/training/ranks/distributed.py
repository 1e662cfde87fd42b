"""What a group of several ranks does through torch.distributed."""

import contextlib
import datetime
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, distributed, nn

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class _LossPassThrough(nn.Module):
    """DistributedDataParallel wants one forward for each backward, and an algorithm may call its networks at will."""

    def __init__(self, weights: list[Any]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)
        self.idle = nn.Parameter(weights[0].new_zeros(()))  # or torch warns that it looked for unused ones in vain

    def forward(self, loss: Tensor) -> Tensor:
        return loss


@contextlib.contextmanager
def joined(size: int, device: str, seconds: float, insecure: bool) -> Iterator[None]:
    """A program that has a process group keeps it."""
    if distributed.is_initialized():
        yield
        return
    if os.environ.get("LOCAL_WORLD_SIZE") == str(size):
        # Or they would listen on the network. Clusters often name its interface in every job's variables.
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            if not (insecure and variable in os.environ):
                os.environ[variable] = LOOPBACK
    backend = "cpu:gloo,cuda:nccl" if device.startswith("cuda") else "gloo"
    distributed.init_process_group(backend, timeout=datetime.timedelta(seconds=seconds))
    try:
        yield
    finally:
        distributed.destroy_process_group()


def is_lost_peer(error: RuntimeError) -> bool:
    return isinstance(error, distributed.DistError) or "gloo" in str(error).lower()


def averaging(weights: list[Any]) -> nn.Module:
    return nn.parallel.DistributedDataParallel(_LossPassThrough(weights), find_unused_parameters=True)


def gather_bytes(own: bytes, ranks: int) -> list[memoryview]:
    def from_all(tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(ranks)]
        distributed.all_gather(parts, tensor)
        return parts

    data = torch.frombuffer(bytearray(own), dtype=torch.uint8)
    sizes = [int(size) for size in from_all(torch.tensor([len(data)]))]
    padded = from_all(nn.functional.pad(data, (0, max(sizes) - len(data))))
    return [part.numpy().data[:size] for part, size in zip(padded, sizes, strict=True)]


def broadcast_buffers(module: nn.Module) -> None:
    for buffer in module.buffers():
        distributed.broadcast(buffer, 0)
