"""Torch devices: whether one works, and how arrays get there."""

import os

import numpy as np
import torch
from torch import Tensor

from rollmq.schemas.errors import UsageError

STAGED = ("cuda",)
STAGED_BYTES = 64 << 10  # below this, a second stream costs more than it hides
CHUNK_BYTES = 4 << 20
WITHOUT_FLOAT64 = ("mps",)


def usable_device(name: str, flag: str) -> torch.device:
    if name.startswith("cuda"):  # before cuBLAS starts: older releases of torch repeat their bits only with it
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    try:
        torch.zeros(1, device=name).cpu()
    except Exception as error:  # torch has a different error for each kind of device
        raise UsageError(f"Cannot use {flag} {name}: {str(error).splitlines()[0]:.200}. Try {flag} cpu.") from None
    return torch.device(name)


class Uploader:
    """To a GPU, arrays go through pinned memory on a stream of their own.

    While one chunk is copied the next is pinned, and the GPU goes on with what it was given earlier.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, torch.get_device_module(device)
        self._stream = self._api.Stream(device) if device.type in STAGED else None

    def __call__(self, array: np.ndarray) -> Tensor:
        source = torch.from_numpy(array)
        if source.dtype == torch.float64 and self._device.type in WITHOUT_FLOAT64:
            source = source.float()
        if self._stream is None or array.nbytes < STAGED_BYTES:
            return source.to(self._device)
        with self._api.stream(self._stream):
            target = torch.empty(source.shape, dtype=source.dtype, device=self._device)
            size = CHUNK_BYTES // source.element_size()
            for place, chunk in zip(target.view(-1).split(size), source.reshape(-1).split(size), strict=True):
                # torch keeps a pinned block from reuse until its copy has ended.
                staged = torch.empty(chunk.shape, dtype=chunk.dtype, pin_memory=target.is_cuda).copy_(chunk)
                place.copy_(staged, non_blocking=True)
        (working := self._api.current_stream(self._device)).wait_stream(self._stream)
        if target.is_cuda:
            target.record_stream(working)  # or its memory could be filled anew while kernels still read it
        return target
