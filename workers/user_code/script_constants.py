"""Constants of the user's modules that a script has changed, as in `my_env.REWARD = 2`. Workers import them afresh."""

import ast
import contextlib
import functools
import importlib
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rollmq.workers.user_code.source_files import SourceFiles, read

_MUTATORS = {"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}


def changed_constants(files: SourceFiles) -> dict[str, Any]:
    """By "module:NAME" or "module:Class.NAME". A constant is set once, to a literal, in all of these files."""
    loaded = files.loaded_modules()
    if not loaded:
        return {}
    writes = sum((_writes(read(path).tree) for path in files.paths), Counter())
    changed = {}
    for module, path in loaded.items():
        for names, literal in _literals(read(path).tree.body, ()):
            value = sys.modules[module]
            for name in names:
                value = getattr(value, name, literal)
            if writes[names[-1]] == 1 and _differs(value, literal):
                changed[f"{module}:{'.'.join(names)}"] = value
    return changed


def set_constants(constants: dict[str, Any]) -> None:
    for where, value in constants.items():
        module, _, names = where.partition(":")
        *classes, name = names.split(".")
        setattr(functools.reduce(getattr, classes, importlib.import_module(module)), name, value)


def _differs(value: Any, literal: Any) -> bool:
    if type(value) is not type(literal):  # an enum or a named tuple replaces the values in its class
        return type(value).__module__ in ("builtins", "numpy") and not hasattr(value, "__get__")
    with contextlib.suppress(ValueError):  # it holds an array now
        return bool(value != literal)
    return True


def _literals(body: list[ast.stmt], classes: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for statement in body:
        if isinstance(statement, ast.ClassDef):
            yield from _literals(statement.body, (*classes, statement.name))
        elif isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            if isinstance(target, ast.Name) and not target.id.startswith("__"):
                with contextlib.suppress(ValueError, TypeError):
                    yield (*classes, target.id), ast.literal_eval(statement.value)


@functools.lru_cache(256)
def _writes(tree: ast.Module) -> Counter[str]:
    """How often the file assigns to each name, or changes what it holds."""
    written: Counter[str] = Counter()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in _MUTATORS:
            node = node.value
        elif not isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            continue
        while isinstance(node, ast.Subscript):
            node = node.value
        written[getattr(node, "id", None) or getattr(node, "attr", "")] += 1
    return written
