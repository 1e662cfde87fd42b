"""Makes torch choose CUDA kernels that repeat their bits, and finds out where it has none."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.backends import cudnn
from torch.utils import deterministic

_NO_SUCH_KERNEL = re.compile(
    r"(.*?) (?:does not have a deterministic implementation|defaults to a non-deterministic algorithm)"
    r"|Deterministic behavior was enabled.*uses (CuBLAS)"
)
_shown: set[tuple[str, str, int]] = set()


@contextlib.contextmanager
def deterministic_kernels(lacking: set[str]) -> Iterator[None]:
    """Adds the operations that ran without such a kernel to `lacking`. The host program gets its settings back."""
    mode, always = torch.get_deterministic_debug_mode(), torch.is_warn_always_enabled()
    benchmark, fill = cudnn.benchmark, deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.set_deterministic_debug_mode(mode or "warn")
    torch.set_warn_always(True)  # or a process would hear of some operations only once
    cudnn.benchmark = False  # which chooses a convolution's kernel by timing it
    deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        with _noting(lacking):
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        torch.set_warn_always(always)
        cudnn.benchmark, deterministic.fill_uninitialized_memory = benchmark, fill  # type: ignore[attr-defined]


@contextlib.contextmanager
def _noting(lacking: set[str]) -> Iterator[None]:
    show = warnings.showwarning

    def note(message: Any, category: type[Warning], filename: str, lineno: int, *more: Any, **named: Any) -> None:
        if found := _NO_SUCH_KERNEL.match(str(message)):
            lacking.add(found[1] or found[2])
        elif (key := (str(message), filename, lineno)) not in _shown:  # Python forgets when its filters change
            _shown.add(key)
            show(message, category, filename, lineno, *more, **named)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _NO_SUCH_KERNEL.pattern)
        warnings.showwarning = note
        yield
