"""Reads an FMU's file: whether it can run here, and what variables it has. It loads none of the FMU's code."""

import builtins
import difflib
import io
import math
import zipfile
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import fmpy
import numpy as np

from rollmq.schemas.errors import UsageError, suggest
from rollmq.schemas.fingerprint import listed

_UNBOUNDED = 1e30  # exporters write the largest float for "no bound"
_REALS = ("Real", "Float32", "Float64")
_DEFAULTS = {"start_time": "startTime", "stop_time": "stopTime", "step_size": "stepSize", "tolerance": "tolerance"}


@dataclass(frozen=True)
class Variable:
    name: str
    reference: int
    type: str  # as in the names of FMI's getters and setters, such as Real or UInt8
    kind: builtins.type | None  # float, int, bool or str. None for binaries and clocks
    causality: str
    shape: tuple[int, ...]
    low: float  # infinite where the model declares none
    high: float
    items: frozenset[int]  # the values of an enumeration
    takes_start: bool
    takes_actions: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def checked(self, value: Any) -> list[Any]:
        """The elements of a value that a user gives. One value stands for all those of an array."""
        array = np.array(value, dtype=object)
        if array.shape not in ((), self.shape):
            wanted = f"the shape {self.shape}" if self.shape else "a single value"
            raise UsageError(f"{self.name} takes {wanted}, not {value!r:.80}.")
        return [self._checked_element(one) for one in np.broadcast_to(array, self.shape).flat]

    def _checked_element(self, value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        if self.kind is str and isinstance(value, str):
            return value
        if self.kind is bool and value in (False, True):
            return bool(value)
        is_number = type(value) in (int, float) and abs(value) < 1e308
        if not (is_number and (self.kind is float or (self.kind is int and value == int(value)))):
            wanted = {float: "a finite number", int: "an integer", bool: "true or false", str: "text"}
            raise UsageError(f"{self.name} takes {wanted.get(self.kind or type, 'no value')}, not {value!r:.80}.")
        low, high = self.low, self.high
        if self.kind is int:  # ctypes would wrap a larger one round
            limits = np.iinfo("int32" if self.type == "Integer" else self.type.lower())
            low, high = max(low, limits.min), min(high, limits.max)
        if not low <= value <= high:
            raise UsageError(f"the model keeps {self.name} between {low:g} and {high:g}, so it cannot be {value}.")
        if self.items and value not in self.items:
            raise UsageError(f"{self.name} is one of {sorted(self.items)}, so it cannot be {value}.")
        return float(value) if self.kind is float else int(value)


@dataclass(frozen=True)
class Model:
    name: str  # of its file
    archive: bytes = field(repr=False)  # read once, so that all envs of a process run what was fingerprinted
    variables: dict[str, Variable] = field(repr=False)
    is_fmi2: bool
    guid: str
    identifier: str  # the name of its binary
    one_per_process: bool
    defaults: dict[str, float]  # of its default experiment, under the names of our arguments

    def variable(self, name: str) -> Variable:
        if name in self.variables:
            return self.variables[name]
        close = [one for one in self.variables if name.lower() in (one.lower(), one.lower().rpartition(".")[2])]
        if close := close or difflib.get_close_matches(name, self.variables, n=1):
            advice = f"Did you mean {close[0]!r}?"
        else:  # a model may have many thousands
            advice = suggest(name, self.variables) if len(self.variables) <= 20 else "`fmpy info` lists some."
        raise UsageError(f"{self.name} has no variable {name!r:.200}. {advice}")

    def names(self, causality: str) -> list[str]:
        """Without aliases."""
        first_names: dict[tuple[str, int], str] = {}
        for one in self.variables.values():
            if one.causality == causality:
                first_names.setdefault((one.type, one.reference), one.name)
        return list(first_names.values())


def read_model(path: Path) -> Model:
    try:
        archive = path.read_bytes()
    except OSError as error:
        raise UsageError(
            f"Cannot read {path.absolute()}: {error.strerror}. Correct the path, or put the FMU there."
        ) from None
    try:
        # Many exporters break the schema in ways that do no harm.
        description = fmpy.read_model_description(io.BytesIO(archive), validate=False)
        files = zipfile.ZipFile(io.BytesIO(archive)).namelist()
        is_fmi2 = description.fmiVersion == "2.0"
        variables = {one.name: _variable(one, is_fmi2) for one in description.modelVariables}
        suggested = {ours: getattr(description.defaultExperiment, theirs, None) for ours, theirs in _DEFAULTS.items()}
        defaults = {name: float(value) for name, value in suggested.items() if value is not None}
        defaults = {name: value for name, value in defaults.items() if value > 0 or name.endswith("_time")}
    except Exception as error:  # FMPy raises this very class
        raise UsageError(f"{path} is not an FMU that FMPy can read: {error}. Export it again.") from None
    if description.fmiVersion == "1.0":
        raise UsageError(f"{path.name} is for FMI 1.0. Export it again for FMI 2 or 3.")
    if not (interface := description.coSimulation):
        kind = "model exchange, and so has no solver" if description.modelExchange else "scheduled execution"
        raise UsageError(f"{path.name} is only for {kind}. Export it again for co-simulation.")
    _check_binary(path, files, fmpy.platform if is_fmi2 else fmpy.platform_tuple, interface.modelIdentifier)
    only_one = interface.canBeInstantiatedOnlyOncePerProcess
    return Model(
        path.name, archive, variables, is_fmi2, description.guid, interface.modelIdentifier, only_one, defaults
    )


def _check_binary(path: Path, files: list[str], platform: str, identifier: str) -> None:
    wanted = f"binaries/{platform}/{identifier}{fmpy.sharedLibraryExtension}"
    if wanted not in files:
        folders = (PurePosixPath(file).parts for file in files if file.startswith("binaries/"))
        others = sorted({parts[1] for parts in folders if len(parts) > 2} - {platform})
        has_sources = any(file.startswith("sources/") and file.endswith(".c") for file in files)
        raise UsageError(
            f"{path.name} has no binary for this machine ({wanted}){f', only for {listed(others)}' * bool(others)}. "
            f"Export it again for {platform}{', or build its sources with `fmpy compile`' * has_sources}."
        )


def _variable(found: Any, is_fmi2: bool) -> Variable:
    name = ("Integer" if is_fmi2 else "Int64") if found.type == "Enumeration" else found.type
    kind = float if name in _REALS else int if "Int" in name else {"Boolean": bool, "String": str}.get(name)
    items = frozenset(int(item.value) for item in getattr(found.declaredType, "items", ()))
    unbounded = (0, 1) if kind is bool else (min(items), max(items)) if items else (-math.inf, math.inf)
    is_input, is_parameter = found.causality == "input", found.causality == "parameter"
    is_fixed = found.variability == "constant" or found.causality == "structuralParameter"
    return Variable(
        found.name,
        found.valueReference,
        name,
        kind,
        found.causality,
        found.shape or (),
        _bound(found, "min", unbounded[0]),
        _bound(found, "max", unbounded[1]),
        items,
        takes_start=is_input or (found.initial in ("exact", "approx") and not is_fixed),
        takes_actions=is_input or (is_parameter and found.variability == "tunable"),
    )


def _bound(found: Any, side: str, default: float) -> float:
    text = getattr(found, side) or getattr(found.declaredType, side, None)
    return float(text) if text and abs(float(text)) < _UNBOUNDED else default
