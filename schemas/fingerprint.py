"""A fingerprint of the code that an env runs. It holds names, versions and hashes, and never the code."""

import contextlib
import dis
import functools
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from msgspec import Struct, structs

_TABLES = ("files", "script", "versions", "values", "learner_files")


class Fingerprint(Struct, frozen=True, omit_defaults=True):
    """No process sees all of a run's code, so two fingerprints are compared in the entries that both have."""

    name: str = ""  # a Gymnasium id, or module:factory without folders and packages
    files: dict[str, str] = {}  # the hashes of the user's own source files
    script: dict[str, str] = {}  # that of the program which defines the factory, for workers that import the same file
    versions: dict[str, str] = {}  # of the installed packages that the env imports
    values: dict[str, str] = {}  # the hashes of what else shapes the env, such as its registration
    learner_files: dict[str, str] = {}  # those of the user's algorithm and policy

    def merged(self, newer: "Fingerprint") -> "Fingerprint":
        tables = {name: getattr(self, name) | getattr(newer, name) for name in _TABLES}
        return structs.replace(self, name=newer.name or self.name, **tables)


def differing(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    return sorted(key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key])


def other_differences(ours: Fingerprint, theirs: Fingerprint) -> list[str]:
    """In words, those that are not in the name or in a file."""
    versions = [
        f"the version of {name} ({theirs.versions[name]} in place of {ours.versions[name]})"
        for name in differing(ours.versions, theirs.versions)
    ]
    return differing(ours.values, theirs.values) + versions


def listed(names: list[str]) -> str:
    """For messages."""
    shown = ", ".join(f"{name:.200}" for name in names[:5])
    return shown + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def outer_variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The variables of enclosing functions, and the globals, that a function uses."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not assigned yet
            yield name, cell.cell_contents
    for name in _global_names(function.__code__):
        if name in function.__globals__:
            yield name, function.__globals__[name]


@functools.lru_cache(1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname.endswith(("_GLOBAL", "LOAD_NAME"))]
    names += [name for inner in code.co_consts if isinstance(inner, CodeType) for name in _global_names(inner)]
    return tuple(dict.fromkeys(names))
