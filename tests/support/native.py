"""For the tests of the compiled kernels."""

import importlib
import os

import pytest

from rollmq.native import kernels_version

ENGINES = ["torch", *["native"] * bool(kernels_version() or os.environ.get("CI"))]


def kernels_or_skip():
    """In CI, where there is a compiler, a failed build must not go unnoticed."""
    name = "rollmq.native._kernels"
    return importlib.import_module(name) if os.environ.get("CI") else pytest.importorskip(name)
