"""A package whose submodules are users' files, each named by its path, so that any process can import one by name.

It serves files whose own name is taken, such as `random.py`, or a second `env.py`.
"""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

__path__: list[str] = []


def module_name(path: Path) -> str:
    return f"{__name__}.{bytes(path).hex()}"


def path_of(module: str) -> Path | None:
    package, _, name = module.rpartition(".")
    return Path(os.fsdecode(bytes.fromhex(name))) if package == __name__ else None


class _Finder:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, path) if (path := path_of(name)) else None


sys.meta_path.append(_Finder())
