"""For the tests of the compiled kernels."""

import importlib
import os

import pytest


def kernels_or_skip():
    """In CI, where there is a compiler, a failed build must not go unnoticed."""
    name = "rollmq.native._kernels"
    return importlib.import_module(name) if os.environ.get("CI") else pytest.importorskip(name)
