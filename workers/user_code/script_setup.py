"""What the program that starts a run has set up for its env, as that reaches the run's own workers by their pipe."""

import contextlib
import functools
import importlib
import logging
import sys
import warnings
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration

from rollmq.schemas.errors import UsageError
from rollmq.workers.user_code.fingerprinting import add_env
from rollmq.workers.user_code.script_constants import changed_constants, set_constants
from rollmq.workers.user_code.source_files import SourceFiles
from rollmq.workers.user_code.value_hash import is_importable

log = logging.getLogger("rollmq")


class _Setup(NamedTuple):
    constants: dict[str, Any]
    modules: list[str]  # the user's own that may register ids, which must not undo the script's registrations later
    pickled: bytes  # the env, its arguments and the registry together, so that they share their globals


def capture(env: Any, objects: dict[str, Any], wrappers: tuple[str, ...] = ()) -> bytes:
    """`objects` are the env's arguments that are not data."""
    files, registry = SourceFiles(), dict(gymnasium.registry)
    add_env(files, env, wrappers)
    constants = changed_constants(files)
    for name, value in constants.items():
        pickled(value, name, "Change it inside the env's factory.")
        log.warning(
            "Workers get %s = %.80r, as this program has it, and not the value in its file. If you have edited the "
            "file since it was imported, import it again",
            name.replace(":", "."),
            value,
        )
    try:
        together = cloudpickle.dumps((env, objects, registry))
    except Exception:
        together = _picklable_parts(env, objects, registry)
    return cloudpickle.dumps(_Setup(constants, _registering_modules(env, registry), together))


def restore(data: bytes) -> tuple[Any, dict[str, Any]]:
    """In a worker. Returns the env and the objects among its arguments."""
    setup = cloudpickle.loads(data)
    warnings.filterwarnings("ignore", ".*Overriding environment")  # when a library registers its ids here too
    _send_by_value_to_subprocesses()
    set_constants(setup.constants)
    for module in setup.modules:
        with contextlib.suppress(Exception):  # if the env needs it, building the env says what is wrong
            importlib.import_module(module)
    env, objects, registry = cloudpickle.loads(setup.pickled)
    gymnasium.registry.update(registry)
    return env, objects


def pickled(value: Any, what: str, advice: str) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise UsageError(f"{what} cannot be sent to a worker: {error}. {advice}") from None


def pickled_factory(factory: Any, whose: str) -> bytes:
    advice = "Open sockets and files inside the factory, or name it as path/to/file.py:factory."
    return pickled(factory, f"The {whose}'s factory", advice)


def _picklable_parts(env: Any, objects: dict[str, Any], registry: dict[str, Registration]) -> bytes:
    """Names what cannot travel. An id that cannot is an error only once it is used."""
    pickled_factory(env, "env")
    for name, value in objects.items():
        pickled(value, f"env_args[{name!r}]", "Make it inside the env's factory.")
    for name, registration in registry.items():
        try:
            pickled(registration, f"The registration of {name}", "Register a function that makes what it needs.")
        except UsageError as error:
            if isinstance(env, str) and env.rpartition(":")[2] == name:
                raise
            registry[name] = Registration(name, functools.partial(_refuse, str(error)))
    return cloudpickle.dumps((env, objects, registry))


def _refuse(message: str, **_: Any) -> NoReturn:
    raise UsageError(message)


def _registering_modules(env: Any, registry: dict[str, Registration]) -> list[str]:
    named = {one.entry_point.partition(":")[0] for one in registry.values() if isinstance(one.entry_point, str)}
    files = SourceFiles()
    for module in named.intersection(sys.modules):
        files.add_module(module)
    own = {module for module in named if module.partition(".")[0] not in {*files.libraries, "__main__"}}
    source = env.rpartition(":")[0].removesuffix(".py") if isinstance(env, str) else ""
    return sorted({*own, source}.intersection(sys.modules) - {"__main__"})


def _send_by_value_to_subprocesses() -> None:
    """An env's own pool pickles a function by its name, which for one from the script means nothing there."""
    ForkingPickler.reducer_override = _reduce_by_value  # type: ignore[method-assign]


def _reduce_by_value(_: Any, value: Any) -> Any:
    if isinstance(value, FunctionType | type) and not is_importable(value) and value.__module__ != "builtins":
        return _load_by_value, (cloudpickle.dumps(value),)
    return NotImplemented


def _load_by_value(data: bytes) -> Any:
    _send_by_value_to_subprocesses()  # for the results
    return cloudpickle.loads(data)
