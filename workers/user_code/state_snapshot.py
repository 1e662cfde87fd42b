"""A snapshot of the values that some modules and objects hold. Two of them show which variables have changed."""

import contextlib
import ctypes
import functools
import gc
import itertools
import logging
import random
import sys
import zlib
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from rollmq.schemas.fingerprint import outer_variables
from rollmq.workers.user_code.value_hash import is_importable

MAX_VALUES = 4000
MAX_DEPTH = 10
MAX_ITEMS = 1000  # of a container that holds more than plain values
MAX_PLAIN_ITEMS = 100_000
MAX_HASHED_BYTES = 4 << 20  # a larger array is only summed, which is ten times quicker
MAX_SUMMED_BYTES = 64 << 20
_PLAIN = {type(None), bool, int, float, str, bytes}
_CODE = (ModuleType, type, FunctionType, MethodType, classmethod, staticmethod, functools.partial)
_SEQUENCES = (list, tuple, deque, set, frozenset)


class Place(NamedTuple):
    root: str
    variable: str  # as messages name it
    path: str = ""  # within the variable


class _Contents(NamedTuple):
    length: int
    hash: int


@dataclass
class StateSnapshot:
    roots: set[str] = field(default_factory=set)
    values: dict[Place, Any] = field(default_factory=dict)
    generators: dict[Place, Any] = field(default_factory=dict)  # the state of each random number generator
    unseeded: set[Place] = field(default_factory=set)  # those that the system has seeded, and that were drawn from
    torch_seed: int | None = None
    native: set[str] = field(default_factory=set)  # the variables that hold compiled code, whose state is hidden
    opaque: set[Place] = field(default_factory=set)  # iterators and compiled objects, which change unseen
    objects: dict[int, tuple[Place, Any]] = field(default_factory=dict)  # those that can change, by their id

    def add(self, roots: Mapping[str, Any], modules: Collection[str]) -> None:
        """It looks into the classes and functions of `modules` only, and into the objects of any class."""
        self.roots.update(roots)
        queue = deque((Place(name, name), value, 0) for name, value in roots.items())
        for _ in range(MAX_VALUES):
            if not queue:
                break
            place, value, depth = queue.popleft()
            with contextlib.suppress(Exception):  # any object may be here, and another thread may be changing it
                if value is None or isinstance(value, int | str | bytes | float | np.generic):
                    self.values[place] = value if value == value else "NaN"
                elif id(value) in self.objects or (depth and not _is_watched(value, modules)):
                    self.values[place] = hex(id(value))
                else:
                    self.objects[id(value)] = place, value
                    if not _record(self, place, value) and depth < MAX_DEPTH and len(queue) < MAX_VALUES:
                        queue += [(inner, part, depth + 1) for inner, part in _parts(place, value)]

    def changes_since(self, before: "StateSnapshot") -> dict[str, bool]:
        """Each variable that has changed, and whether it has only grown, as a counter, a log or a cache does."""
        grown: dict[str, bool] = {}
        for place, value in self.values.items():
            if place.root in before.roots and (old := before.values.get(place, _ABSENT)) != value:
                grown[place.variable] = grown.get(place.variable, True) and _has_grown(old, value)
        return grown

    def generators_used_since(self, before: "StateSnapshot") -> list[Place]:
        known = (place for place in self.generators if place.root in before.roots)
        return [place for place in known if self.generators[place] != before.generators.get(place)]


_ABSENT = object()


def _has_grown(old: Any, new: Any) -> bool:
    if type(old) is type(new) is _Contents:
        return new.length > old.length
    return old is _ABSENT or (type(old) is type(new) and type(old) in (int, float) and new > old)


def take_snapshot(roots: Mapping[str, Any], modules: Collection[str]) -> StateSnapshot:
    snapshot = StateSnapshot()
    snapshot.add(roots, modules)
    return snapshot


def objects_in_common(first: Any, second: Any) -> dict[str, Any]:
    """Those that both hold, by the attribute through which the first reaches them."""
    ours, theirs = (take_snapshot({"": one}, ()).objects for one in (first, second))
    common: dict[str, Any] = {}
    for place, value in (ours[key] for key in ours if key in theirs):
        if not isinstance(value, _CODE) and not any(f"{place.path}/".startswith(f"{path}/") for path in common):
            common[place.path] = value
    return {attribute_name(path): value for path, value in common.items()}


def attribute_name(path: str) -> str:
    """For messages about a place within an env, whichever wrappers it has."""
    names = [part.lstrip("_") for part in path.split("/") if part not in ("", "env")]
    return f"its {'.'.join(names)}" if names else "the env object itself"


def _record(snapshot: StateSnapshot, place: Place, value: Any) -> bool:
    """True for a value that has no parts."""
    if isinstance(value, np.ndarray | bytearray):
        snapshot.values[place] = _array_hash(np.asarray(value))
    elif isinstance(value, (dict, *_SEQUENCES)):
        items = list(itertools.islice(value.values() if isinstance(value, dict) else value, MAX_PLAIN_ITEMS))
        plain = _PLAIN.issuperset(map(type, items))
        snapshot.values[place] = _Contents(len(value), hash(tuple(items)) if plain else 0)
        return plain
    elif isinstance(value, itertools.count):
        snapshot.values[place] = repr(value)
    elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        _record_generator(snapshot, place, value)
    elif isinstance(value, ctypes.CDLL) or (isinstance(value, ModuleType) and _has_global_simulation(value)):
        snapshot.native.add(place.variable)
    else:
        if not isinstance(value, _CODE):
            snapshot.values[place] = hex(id(value))
        if _is_compiled(type(value)) or (isinstance(value, Iterator) and not hasattr(value, "write")):  # no log file
            snapshot.opaque.add(place)
        return isinstance(value, logging.Logger)
    return True


def _array_hash(array: np.ndarray) -> str:
    if array.nbytes <= MAX_HASHED_BYTES:
        return hex(zlib.crc32(array.tobytes()))
    if not array.flags.forc or array.dtype.hasobject:
        return _array_hash(array.flat[:: array.size // 10_000 + 1])
    data = array.ravel("K").view(np.uint8)[: min(array.nbytes // 8 * 8, MAX_SUMMED_BYTES)]
    return hex(data.view(np.uint64).sum())


def _record_generator(snapshot: StateSnapshot, place: Place, generator: Any) -> None:
    if isinstance(generator, np.random.Generator):
        bits: Any = generator.bit_generator
        snapshot.generators[place] = state = str(bits.state)
        # The system gives 128 bits of entropy, and people give far smaller seeds.
        entropy = getattr(bits.seed_seq, "entropy", None)
        if isinstance(entropy, int) and entropy >> 96 and state != str(type(bits)(bits.seed_seq).state):
            snapshot.unseeded.add(place)
    elif isinstance(generator, np.random.RandomState):
        words = generator.get_state(legacy=False)["state"]
        snapshot.generators[place] = (*words["key"].tolist(), words["pos"])
    elif not isinstance(generator, random.SystemRandom):
        snapshot.generators[place] = generator.getstate()[1]


def _has_slots_or_fields(kind: type) -> bool:
    """Those of a compiled class too, such as the one in which pandas keeps its arrays."""
    package = kind.__module__.partition(".")[0]
    has_more_than_a_dict = not kind.__dictoffset__ or kind.__basicsize__ > StateSnapshot.__basicsize__
    return has_more_than_a_dict and package not in sys.stdlib_module_names and package != "numpy"


def _is_compiled(kind: type) -> bool:
    """Whether its objects keep state that Python cannot see, as MuJoCo's data and a database's connection do."""
    package = kind.__module__.partition(".")[0]
    if package in sys.stdlib_module_names or package in ("numpy", "pandas", "torch") or hasattr(kind, "__members__"):
        return package in ("mmap", "sqlite3")
    return type(kind).__name__ == "pybind11_type" or not (kind.__dictoffset__ or hasattr(kind, "__slots__"))


def _has_global_simulation(module: ModuleType) -> bool:
    """PyBullet has one, and so may an extension that the user has compiled."""
    file = vars(module).get("__file__") or ""
    installed = any(folder in file for folder in ("site-packages", "dist-packages", "lib-dynload"))
    return module.__name__ == "pybullet" or (file.endswith((".so", ".pyd")) and not installed)


def _is_watched(value: Any, modules: Collection[str]) -> bool:
    if isinstance(value, ModuleType):
        return _has_global_simulation(value)  # any other is a root if it is watched
    return not isinstance(value, type | FunctionType) or value.__module__ in modules


def _parts(place: Place, value: Any) -> Iterator[tuple[Place, Any]]:
    root, variable, path = place
    if isinstance(value, dict):
        items: Any = itertools.islice(value.items(), MAX_ITEMS)
    elif isinstance(value, _SEQUENCES):
        items = enumerate(itertools.islice(value, MAX_ITEMS))
    else:
        items = _attributes(value)
    for key, part in list(items):
        if isinstance(value, _CODE) and not path:
            yield Place(root, f"{variable}.{key}"), part
        else:
            yield Place(root, variable, f"{path}/{key!s:.100}"), part


def _attributes(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, FunctionType):
        yield "defaults", value.__defaults__
        yield from (value.__kwdefaults__ or {}).items()
        if value.__closure__ or not is_importable(value):  # one from a script has globals of its own
            yield from outer_variables(value)
    elif isinstance(value, functools.partial):
        yield from (("func", value.func), ("args", value.args), *value.keywords.items())
    elif isinstance(value, MethodType | classmethod | staticmethod):
        yield from (("func", value.__func__), ("self", getattr(value, "__self__", None)))
    elif hasattr(type(value), "cache_info") or _has_slots_or_fields(type(value)):  # a cache may hold a singleton
        own_dict = getattr(value, "__dict__", None)
        yield from enumerate(part for part in gc.get_referents(value) if part is not own_dict)
    for name, part in list(getattr(value, "__dict__", {}).items()):
        if not name.startswith(("__", "_abc_")) or isinstance(part, FunctionType):
            yield name, part
