"""Hashes Python values that have no file of their own, such as a function that a script defines, with all they use."""

import contextlib
import dis
import functools
import hashlib
import itertools
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from rollmq.schemas.fingerprint import outer_variables

MAX_DEPTH = 40
MAX_PARTS = 200_000
_CLASS_PLUMBING = {"__dict__", "__doc__", "__firstlineno__", "__module__", "__slotnames__", "__weakref__", "_abc_impl"}


def is_importable(code: Any) -> bool:
    """Whether another process finds this function or class by its name."""
    module = getattr(code, "__module__", None)
    with contextlib.suppress(AttributeError, LookupError):
        found = functools.reduce(getattr, code.__qualname__.split("."), sys.modules[module or ""])
        return found is code and module != "__main__"
    return False


def short_name(code: Any) -> str:
    """As in "env:make", so that it is the same for a file in any folder and for a module in any package."""
    if not hasattr(code, "__qualname__"):
        return f"{short_name(getattr(code, 'func', type(code)))}(...)"
    module = getattr(code, "__module__", None) or ""
    path = Path(getattr(sys.modules.get(module), "__file__", None) or "__init__")
    stem = path.stem if path.suffix == ".py" and path.stem != "__init__" else module.rpartition(".")[2]
    return f"{stem}:{code.__qualname__}"


def value_hash(value: Any, modules: set[str], whole_paths: bool = False) -> str:
    """It is the same in every process and folder. The modules that the value refers to are added to `modules`."""
    parts_left, enclosing = MAX_PARTS, set[int]()

    def visit(value: Any) -> bytes:
        nonlocal parts_left
        parts_left -= 1
        if isinstance(value, str | Path):
            value = os.path.basename(value) if os.path.isabs(value) and not whole_paths else str(value)
        if (data := _as_bytes(value, modules)) is not None:
            return hashlib.sha256(data).digest()
        if parts_left < 0 or id(value) in enclosing or len(enclosing) >= MAX_DEPTH:
            return b""
        enclosing.add(id(value))
        hashes = [visit(part) for part in _parts(value)]
        enclosing.remove(id(value))
        ordered = sorted(hashes) if isinstance(value, set | frozenset) else hashes
        return hashlib.sha256(type(value).__name__.encode() + b"".join(ordered)).digest()

    return visit(value).hex()[:32]


def _as_bytes(value: Any, modules: set[str]) -> bytes | None:
    """For a value that has no parts."""
    if isinstance(value, bytes):
        return value
    if value is None or isinstance(value, str | int | float | complex):
        return ascii(value).encode()
    if isinstance(value, ModuleType):
        modules.add(value.__name__)
        return value.__name__.encode()
    if is_importable(value):
        modules.add(value.__module__)
        return short_name(value).encode()
    return None


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, CodeType):  # without its file and its line numbers
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, _used_values(value)]
    if isinstance(value, type):
        return [value.__bases__, {name: part for name, part in vars(value).items() if name not in _CLASS_PLUMBING}]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    try:
        if hasattr(value, "detach"):  # torch pickles a tensor with its address
            return [value.detach().cpu().numpy()]
        recipe = value.__reduce_ex__(4)
        return [recipe] if isinstance(recipe, str) else [list(x) if isinstance(x, Iterator) else x for x in recipe]
    except Exception:  # a lock or a socket, which holds nothing to compare
        return []


def _used_values(function: FunctionType) -> dict[str, Any]:
    """Of a variable that is used only as in `args.size`, its other attributes, such as `args.steps`, do not count."""
    used, attributes = {}, _attributes_read(function.__code__)
    for name, value in outer_variables(function):
        if isinstance(value, ModuleType | type) or None in attributes.get(name, {None}):
            used[name] = value
        else:
            used |= {f"{name}.{key}": getattr(value, key, None) for key in sorted(map(str, attributes[name]))}
    return used


def _attributes_read(code: CodeType) -> dict[str, set[str | None]]:
    """For each outer variable. None stands for any other use."""
    found: dict[str, set[str | None]] = defaultdict(set)
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME"):
            found[step.argval].add(following.argval if following.opname in ("LOAD_ATTR", "LOAD_METHOD") else None)
    for inner in code.co_consts:
        for name, keys in (_attributes_read(inner) if isinstance(inner, CodeType) else {}).items():
            found[name] |= keys
    return found
