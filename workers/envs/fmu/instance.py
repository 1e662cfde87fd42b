"""One running copy of an FMU, with the same calls for FMI 2 and FMI 3."""

import collections
import contextlib
import ctypes
import functools
import io
import itertools
import logging
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import fmpy
import numpy as np
from fmpy import fmi2, fmi3
from fmpy.fmi1 import FMICallException

from rollmq.schemas.errors import UsageError
from rollmq.workers.envs.fmu.model import Model, Variable
from rollmq.workers.envs.fmu.unpacking import own_folder

log = logging.getLogger("rollmq")

WARNING, DISCARD, FATAL = 1, 2, 4  # FMI's statuses
MAX_WARNINGS = 5  # that a process passes on

_loading = threading.Lock()  # FMPy changes the working folder while it loads a binary
_only_instances: set[str] = set()  # the GUIDs of the loaded models that allow one instance in a process
_warnings = itertools.count(1)


class ModelFailure(RuntimeError):
    """The model could not do what was asked. A new instance may, unless it was `fatal`."""

    def __init__(self, message: str, fatal: bool = False) -> None:
        super().__init__(message)
        self.fatal = fatal


class _Messages(threading.local):
    def __init__(self) -> None:
        self.latest: collections.deque[str] = collections.deque(maxlen=3)


_messages = _Messages()


class Instance:
    """Each has its own copy of the binary, and so of the binary's global variables."""

    def __init__(self, model: Model) -> None:
        self._model, self._running, self._fatal = model, False, False
        with contextlib.ExitStack() as stack, _loading:
            self._reserve(stack)
            folder = stack.enter_context(own_folder())
            stack.callback(self._unload)
            self._fmu: Any = None
            try:
                fmpy.extract(io.BytesIO(model.archive), folder)
                with contextlib.chdir(os.getcwd()):  # after a failure, FMPy does not change back
                    self._fmu = (fmi2.FMU2Slave if model.is_fmi2 else fmi3.FMU3Slave)(
                        guid=model.guid,
                        modelIdentifier=model.identifier,
                        unzipDirectory=str(folder),
                    )
            except Exception as error:  # FMPy raises this very class
                raise UsageError(
                    f"cannot load the binary of {model.name}: {error}. Install what it needs, or export it again"
                ) from None
            self.close = stack.pop_all().close

    def _reserve(self, stack: contextlib.ExitStack) -> None:
        if self._model.one_per_process:
            if self._model.guid in _only_instances:
                raise UsageError(
                    f"{self._model.name} allows one instance in a process. "
                    "Give each env a process of its own, with --env-concurrency processes"
                )
            _only_instances.add(self._model.guid)
            stack.callback(_only_instances.discard, self._model.guid)

    def begin(self, values: Mapping[Variable, list[Any]], start: float, stop: float, tolerance: float | None) -> None:
        """With a new instance, because many models' own reset leaves some state behind."""
        self._free()
        fmu = self._fmu
        with self._explained():
            if self._model.is_fmi2:
                fmu.instantiate(callbacks=_fmi2_callbacks())
            else:
                fmu.instantiate(logMessage=_hear)
            self.set((one, value) for one, value in values.items() if one.causality != "input")
            if self._model.is_fmi2:
                fmu.setupExperiment(tolerance, start, stop)
                fmu.enterInitializationMode()
            else:
                fmu.enterInitializationMode(tolerance, start, stop)
            self.set((one, value) for one, value in values.items() if one.causality == "input")
            fmu.exitInitializationMode()
        self._running = True

    def set(self, values: Iterable[tuple[Variable, list[Any]]]) -> None:
        for variable, elements in values:
            getattr(self._fmu, f"set{variable.type}")([variable.reference], elements)

    def step(self, inputs: Iterable[tuple[Variable, list[Any]]], time: float, seconds: float) -> bool:
        """Returns whether the model has ended the simulation."""
        with self._explained():
            self.set(inputs)
            if not self._model.is_fmi2:
                return self._fmu.doStep(time, seconds)[1]
            try:
                self._fmu.doStep(time, seconds)
            except FMICallException as error:
                if error.status == DISCARD and self._wants_to_end():
                    return True
                raise
        return False

    def _wants_to_end(self) -> bool:
        with contextlib.suppress(FMICallException):  # a model need not answer
            return self._fmu.getBooleanStatus(fmi2.fmi2Terminated)
        return False

    def get(self, variables: Iterable[Variable]) -> dict[str, Any]:
        values = {}
        with self._explained():
            for one in variables:
                getter = getattr(self._fmu, f"get{one.type}")
                if one.shape:
                    values[one.name] = np.reshape(getter([one.reference], one.size), one.shape)
                else:
                    values[one.name] = getter([one.reference])[0]
        return values

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        if self._fatal:
            raise ModelFailure("it had a fatal error before", fatal=True)
        _messages.latest.clear()
        try:
            yield
        except Exception as error:
            self._running, self._fatal = False, getattr(error, "status", 0) == FATAL
            said = f". It said: {' '.join(_messages.latest)}" if _messages.latest else ""
            raise ModelFailure(f"{str(error).rstrip('.')}{said}".rstrip("."), self._fatal) from None

    def _free(self) -> None:
        """FMPy's own `freeInstance` would unload the binary too. After a fatal error, FMI allows no call at all."""
        fmu = self._fmu
        if fmu.component and not self._fatal:
            if self._running:
                with contextlib.suppress(FMICallException):  # its episode is over
                    fmu.terminate()
            (fmu.fmi2FreeInstance if self._model.is_fmi2 else fmu.fmi3FreeInstance)(fmu.component)
        fmu.component, self._running = None, False

    def _unload(self) -> None:
        if self._fmu and not self._fatal:
            self._free()
            self._fmu.freeLibrary()
        self._fmu = None


def _hear(*arguments: Any) -> None:
    """Takes a model's log message, in the form of either version."""
    status, _, message = arguments[-3:]
    if status >= WARNING:
        _messages.latest.append(text := (message or b"").decode(errors="replace").strip()[:300])
        if (count := next(_warnings)) <= MAX_WARNINGS:
            log.warning("The FMU says: %s%s", text, " (further messages are left out)" * (count == MAX_WARNINGS))


@functools.cache
def _fmi2_callbacks() -> Any:
    callbacks = fmi2.fmi2CallbackFunctions()
    callbacks.logger = fmi2.fmi2CallbackLoggerTYPE(_hear)
    callbacks.allocateMemory = fmi2.fmi2CallbackAllocateMemoryTYPE(fmpy.calloc)
    callbacks.freeMemory = fmi2.fmi2CallbackFreeMemoryTYPE(fmpy.free)
    with contextlib.suppress(OSError):  # it fills in a message's printf arguments, and FMPy has it only for x86
        from fmpy.logging import addLoggerProxy

        addLoggerProxy(ctypes.byref(callbacks))
    return callbacks
