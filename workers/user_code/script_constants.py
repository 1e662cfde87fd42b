"""What a script has changed in the user's modules, as in `my_env.REWARD = 2`. Workers import those modules afresh."""

import ast
import contextlib
import dataclasses
import enum
import functools
import importlib
import sys
from collections import Counter
from collections.abc import Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from rollmq.workers.user_code.source_files import SourceFiles, read
from rollmq.workers.user_code.value_hash import value_hash

_MUTATORS = {"add", "append", "clear", "extend", "fill", "insert", "pop", "remove", "setdefault", "update"}
# Calling these again has no effect, and gives the same value.
_CONSTRUCTORS = (dict, float, int, list, set, tuple, SimpleNamespace, np.array, np.full, np.ones, np.zeros, np.float32)


def changed_constants(files: SourceFiles) -> dict[str, Any]:
    """By "module:NAME" or "module:Class.NAME". A constant is a name that these files set once, to plain data."""
    modules, changed = files.loaded_modules(), {}
    modules.pop("__main__", None)
    writes = sum((_writes(read(path).tree) for path in files.paths if modules), Counter[str]())
    for name, path in modules.items():
        module = sys.modules[name]
        for prefix, owner, body in _scopes("", module, read(path).tree.body):
            for key, expression in _assignments(body):
                if writes[key] == 1 and key in vars(owner) and _differs(vars(owner)[key], expression, module):
                    changed[f"{name}:{prefix}{key}"] = vars(owner)[key]
            for key, value in vars(owner).items():
                if isinstance(value, FunctionType | type) and value.__module__ == "__main__":
                    changed[f"{name}:{prefix}{key}"] = value
    return changed


def set_constants(constants: dict[str, Any]) -> None:
    for where, value in constants.items():
        module, _, names = where.partition(":")
        *classes, name = names.split(".")
        setattr(functools.reduce(getattr, classes, importlib.import_module(module)), name, value)


def _scopes(prefix: str, owner: Any, body: list[ast.stmt]) -> Iterator[tuple[str, Any, list[ast.stmt]]]:
    """A module and its classes. An enum or a named tuple replaces the values in its class, and is left out."""
    yield prefix, owner, body
    for statement in body:
        if not (isinstance(statement, ast.ClassDef) and isinstance(kind := vars(owner).get(statement.name), type)):
            continue
        if not (issubclass(kind, enum.Enum | tuple) or "__slots__" in vars(kind)):
            yield from _scopes(f"{prefix}{statement.name}.", kind, statement.body)


def _assignments(body: list[ast.stmt]) -> Iterator[tuple[str, ast.expr]]:
    for statement in body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            if isinstance(target, ast.Name) and not target.id.startswith("__"):
                yield target.id, statement.value


def _differs(value: Any, expression: ast.expr, module: ModuleType) -> bool:
    """False for an expression that is not plain data, or cannot be worked out again."""

    def evaluate(node: ast.expr) -> Any:
        return eval(compile(ast.Expression(node), "", "eval"), dict(vars(module)))

    with contextlib.suppress(Exception):
        for node in reversed(list(ast.walk(expression))):  # inner calls are checked before any is made
            if isinstance(node, ast.Lambda | ast.Subscript | ast.comprehension):
                return False
            if isinstance(node, ast.Call) and not _is_constructor(evaluate(node.func)):
                return False
        return value_hash(value, set(), whole_paths=True) != value_hash(evaluate(expression), set(), whole_paths=True)
    return False


def _is_constructor(called: Any) -> bool:
    if not dataclasses.is_dataclass(called):
        return called in _CONSTRUCTORS
    factories = {field.default_factory for field in dataclasses.fields(called)} - {dataclasses.MISSING}
    return not hasattr(called, "__post_init__") and all(map(_is_constructor, factories))


@functools.lru_cache(256)
def _writes(tree: ast.Module) -> Counter[str]:
    """How often the file assigns to each global or class attribute, or changes what it holds.

    A function that only assigns its argument to a global is there for scripts to call, and does not count.
    """
    written: Counter[str] = Counter()

    def visit(node: ast.AST, outer_names: set[str] | None, parameters: set[str]) -> None:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            outer_names = {name for one in ast.walk(node) if isinstance(one, ast.Global) for name in one.names}
            parameters = {one.arg for one in ast.walk(node.args) if isinstance(one, ast.arg)}
            parameters = set() if "self" in parameters else parameters
        if (
            isinstance(node, ast.Assign)
            and hasattr(node.targets[0], "id")
            and getattr(node.value, "id", "") in parameters
        ):
            return
        is_store = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        if isinstance(node, ast.Name):
            written[node.id] += is_store and (outer_names is None or node.id in outer_names)
        elif is_store or (isinstance(node, ast.Attribute) and node.attr in _MUTATORS):
            own_attribute = is_store and getattr(getattr(node, "value", None), "id", "") == "self"
            names = (getattr(one, "id", "") or getattr(one, "attr", "") for one in _chain(node))
            written.update(() if own_attribute else names)
        for child in ast.iter_child_nodes(node):
            visit(child, outer_names, parameters)

    visit(tree, None, set())
    return written


def _chain(node: ast.AST) -> Iterator[ast.AST]:
    """Each part of `a.b[0].c`."""
    yield node
    if isinstance(node, ast.Attribute | ast.Subscript):
        yield from _chain(node.value)
