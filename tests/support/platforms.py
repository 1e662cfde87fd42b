"""The marks of tests that need another platform's program, which `./run test -m MARK` installs."""

import os
import shutil

import pytest


def _needs(mark, program):
    return [mark, pytest.mark.skipif(not (shutil.which(program) or os.environ.get("CI")), reason=f"needs {program}")]


needs_godot = _needs(pytest.mark.godot, "godot3-server")
