"""A wrapper as text, such as `envs.py:Noisy(scale=0.1)`: reading it, writing it and comparing it. Nothing is run."""

import ast
import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rollmq.schemas.errors import UsageError

MAX_LENGTH = 10_000
_FORMS = "Write one wrapper as NAME, FILE.py:NAME or module:NAME, with any arguments as in NAME(KEY=VALUE, ...)."


@dataclass(frozen=True)
class WrapperCall:
    source: str  # a file or a module; empty for one of Gymnasium's own
    name: str
    literals: tuple[tuple[str, str], ...]  # each keyword with its value in one spelling, sorted

    @property
    def in_file(self) -> bool:
        return self.source.endswith(".py")

    def arguments(self) -> dict[str, Any]:
        return {key: ast.literal_eval(literal) for key, literal in self.literals}

    def __str__(self) -> str:
        listed = ", ".join(f"{key}={literal}" for key, literal in self.literals)
        return f"{self.source}:".removeprefix(":") + self.name + (f"({listed})" if listed else "")


def parse_wrapper(text: str) -> WrapperCall:
    if len(text) > MAX_LENGTH:
        raise UsageError(f"--wrapper {text:.40}... has over {MAX_LENGTH:,} characters. Put its data in a file.")
    if not (found := _source_and_call(text)):
        raise UsageError(f"Cannot read --wrapper {text!r:.200}. {_FORMS}")
    source, name, call = found
    keywords = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    if call.args or len(keywords) != len(call.keywords):
        raise UsageError(f"--wrapper {text:.200}: name each argument once, as in {name}(KEY=VALUE, ...).")
    literals = tuple((key, _literal(keywords[key], f"--wrapper {name}: {key}")) for key in sorted(keywords))
    return WrapperCall("" if source == "gymnasium.wrappers" else source, name, literals)


def split_wrappers(text: str) -> list[str]:
    """At the commas that are outside any call."""
    pieces: list[str] = []
    for part in text.split(",") if len(text) <= MAX_LENGTH else [text]:
        if pieces and not _source_and_call(pieces[-1]):
            pieces[-1] += f",{part}"
        else:
            pieces.append(part)
    return pieces


def with_absolute_paths(wrappers: Sequence[str]) -> list[str]:
    """For a run's folder, which is used from anywhere."""
    return [
        str(replace(call, source=str(Path(call.source).expanduser().absolute())) if call.in_file else call)
        for call in map(parse_wrapper, wrappers)
    ]


def same_wrappers(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    """A file counts by its name, as each machine may keep it elsewhere. Fingerprints compare what it holds."""
    try:
        return len(ours) == len(theirs) and all(map(_same, map(parse_wrapper, ours), map(parse_wrapper, theirs)))
    except UsageError:
        return False


def wrapper_words(wrappers: Sequence[str]) -> list[str]:
    return [word for text in wrappers for word in ("--wrapper", text)]


def wrapper_flags(wrappers: Sequence[str]) -> str:
    """As one would type them in a shell."""
    return shlex.join(wrapper_words(wrappers))


def _same(one: WrapperCall, other: WrapperCall) -> bool:
    if one.in_file or other.in_file:
        one, other = (replace(call, source=_module_name(call)) for call in (one, other))
    return one == other


def _module_name(call: WrapperCall) -> str:
    return Path(call.source).stem if call.in_file else call.source.rpartition(".")[2]


def _source_and_call(text: str) -> tuple[str, str, ast.Call] | None:
    """Both a path and an argument may hold colons and brackets, so each place where a name could start is tried."""
    for start in re.finditer(r"(?:^|:)\s*(?=\w+\s*(\(|$))", text):
        try:
            node = ast.parse(text[start.end() :].strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
        call, source = node if isinstance(node, ast.Call) else ast.Call(node, [], []), text[: start.start()].strip()
        is_source = not source or source.endswith(".py") or all(map(str.isidentifier, source.split(".")))
        if isinstance(call.func, ast.Name) and is_source:
            return source, call.func.id, call
    return None


class _Infinity(ast.NodeTransformer):
    """Bounds are often infinite, and Python has no literal for that."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(math.inf) if node.id == "inf" else node


def _literal(node: ast.expr, whose: str) -> str:
    try:
        ast.literal_eval(node := _Infinity().visit(node))
        return ast.unparse(node)
    except (ValueError, TypeError, RecursionError):
        raise UsageError(
            f"{whose} must be a Python literal: a number, text in quotes, True, False, None, or a list, tuple or dict "
            "of these. To pass anything else, write a function that wraps the env, and name it as FILE.py:NAME."
        ) from None
