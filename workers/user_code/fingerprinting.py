"""Takes the fingerprint of a run's code: the learner from the files alone, and a worker also from what it imports."""

import itertools
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium
from msgspec.structs import replace

from rollmq.schemas.env_arguments import data_arguments
from rollmq.schemas.fingerprint import Fingerprint
from rollmq.schemas.wire.wrapper_calls import parse_wrapper
from rollmq.workers.envs.fmu.naming import PREFIX, fmu_path
from rollmq.workers.envs.godot import naming as godot
from rollmq.workers.user_code.generator_use import GLOBAL_GENERATORS
from rollmq.workers.user_code.lasting_state import lasting_counters
from rollmq.workers.user_code.script_constants import changed_constants
from rollmq.workers.user_code.source_files import MAX_FILES, SourceFiles, library_version, read
from rollmq.workers.user_code.state_snapshot import take_snapshot
from rollmq.workers.user_code.value_hash import is_importable, short_name, value_hash

# The keys of `Fingerprint.values`, as messages show them.
ARGUMENTS, OBJECTS = "the env's arguments", "the objects among the env's arguments"
REGISTRATION, FACTORY, CONSTANTS = "the id's registration", "the script's factory", "the constants that the script set"
SYSTEM = "the operating system, whose sin and exp may give the env other bits"
# Simulators import these for windows, plots, videos and their own plumbing, so their versions cannot change a step.
_NO_EFFECT = {
    *("_cffi_backend", "absl", "cffi", "cycler", "dateutil", "glfw", "imageio", "kiwisolver", "matplotlib"),
    *("packaging", "pkg_resources", "pycparser", "pyparsing", "setuptools", "six", "tqdm", "typing_extensions"),
}


def learner_fingerprint(
    env: Any, arguments: dict[str, Any], objects: dict[str, Any], own_code: list, wrappers: Sequence[str] = ()
) -> Fingerprint:
    """`arguments` are the env's encoded ones, `objects` those left out, and `own_code` the algorithm and the policy."""
    learner_files, in_script = SourceFiles(), dict[str, str]()
    for code in filter(None, own_code):
        name, hashed = _add_code(learner_files, code)
        in_script |= {name: hashed} if hashed else {}
    fingerprint = Fingerprint(learner_files=learner_files.hashes | in_script)
    if env is None:
        return fingerprint
    files = SourceFiles()
    data = data_arguments(arguments, objects)
    values = {ARGUMENTS: _arguments_hash(data), OBJECTS: _add_value(files, dict(sorted(objects.items())))}
    fingerprint = fingerprint.merged(add_env(files, env, wrappers))
    values[CONSTANTS] = value_hash(changed_constants(files), set())
    return fingerprint.merged(Fingerprint(values=values))


class LoadedCode:
    """The code of the env in this process. Make it before the env is imported."""

    def __init__(self) -> None:
        self.files = SourceFiles()
        self.at_start = take_snapshot(GLOBAL_GENERATORS, ())  # to tell what importing and building the env draw
        self.counters: tuple[str, ...] = ()  # that the env keeps across its episodes
        self._known_modules, self._lock = set(sys.modules), threading.Lock()
        self._fingerprint, self._described = Fingerprint(), set[type]()

    def add_env(self, env: Any, local: bool, wrappers: Sequence[str] = ()) -> None:
        """A `local` worker has its env from the learner, so only what it loads from files can differ."""
        own = add_env(self.files, env, wrappers)
        if not local:
            self._fingerprint = replace(own, values=own.values | {CONSTANTS: value_hash({}, set())})
        self._add_new_modules()

    def fingerprint(self, classes: list[type], arguments: Mapping[str, Any]) -> Fingerprint:
        """Once an env of these classes has been built."""
        with self._lock:
            if len(sys.modules) != len(self._known_modules) or not self._described.issuperset(classes):
                self._described.update(classes)
                for module in dict.fromkeys(base.__module__ for kind in classes for base in kind.__mro__):
                    self.files.add_module(module)
                self._add_new_modules()
                libraries = sorted({"gymnasium", "numpy", *self.files.libraries}.intersection(sys.modules) - _NO_EFFECT)
                found = Fingerprint(
                    files=self.files.hashes,
                    versions={name: version for name in libraries if (version := library_version(name))},
                    values={ARGUMENTS: _arguments_hash(arguments), SYSTEM: sys.platform},
                )
                self._fingerprint, self.counters = (
                    self._fingerprint.merged(found),
                    lasting_counters(classes, self.files),
                )
            return self._fingerprint

    def _add_new_modules(self) -> None:
        """These include what `importlib` loaded, which no import statement shows."""
        loaded = list(sys.modules)
        for name in loaded:
            if name not in self._known_modules:
                self.files.add_module(name)
        self._known_modules = set(loaded)


def add_env(files: SourceFiles, env: Any, wrappers: Sequence[str] = ()) -> Fingerprint:
    """Adds the files that ENV and its wrappers lead to, and returns its fingerprint so far."""
    fingerprint = _add_unwrapped(files, env)
    for call in map(parse_wrapper, wrappers):
        if call.source:
            files.add(call.source)
    return replace(fingerprint, files=dict(files.hashes))


def _add_unwrapped(files: SourceFiles, env: Any) -> Fingerprint:
    if path := fmu_path(env):
        files.add_binary(path, path.name)
        return Fingerprint(f"{PREFIX}{path.name}", dict(files.hashes))
    if path := godot.game_path(env):
        for name, file in itertools.islice(godot.game_files(path).items(), MAX_FILES):
            files.add_binary(file, name)
        return Fingerprint(f"{godot.PREFIX}{Path(os.path.abspath(path)).stem}", dict(files.hashes))
    if godot.editor_port(env) is not None:
        return Fingerprint(env)
    source, _, name = env.rpartition(":") if isinstance(env, str) else ("", "", "")
    if isinstance(env, str) and not (source and name.isidentifier()):
        return _add_id(files, source, name)
    name, hashed = _add_code(files, env)
    if not hashed:
        return Fingerprint(name, dict(files.hashes))
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    own_file = {script.name: read(script).hash} if script.is_file() else {}
    return Fingerprint(name, dict(files.hashes), own_file, values={FACTORY: hashed})


def _add_id(files: SourceFiles, source: str, name: str) -> Fingerprint:
    values = {}
    if source:
        files.add(source)
    # Until its module is imported, the id may mean something else here.
    if (found := gymnasium.registry.get(name)) and (not source or source.removesuffix(".py") in sys.modules):
        if isinstance(found.entry_point, str):
            files.add_module(found.entry_point.partition(":")[0])
        wrappers = [vars(wrapper) for wrapper in found.additional_wrappers]
        values[REGISTRATION] = _add_value(files, (found.entry_point, found.kwargs, found.max_episode_steps, wrappers))
    return Fingerprint(name, dict(files.hashes), values=values)


def _add_code(files: SourceFiles, code: Any) -> tuple[str, str]:
    """Takes a name or a callable. Returns its short name, and its hash if it is in no file that can be imported."""
    if isinstance(code, str):
        source, name = code.rsplit(":", 1) if ":" in code else (code, "")
        if name or "." in source:  # and not a built-in algorithm
            files.add(source)
        return f"{Path(source).stem if source.endswith('.py') else source.rpartition('.')[2]}:{name}", ""
    if is_importable(code):
        files.add(code.__module__)
        return short_name(code), ""
    return short_name(code), _add_value(files, code)


def _arguments_hash(arguments: Mapping[str, Any]) -> str:
    return value_hash(sorted(arguments.items()), set())


def _add_value(files: SourceFiles, value: Any) -> str:
    modules: set[str] = set()
    hashed = value_hash(value, modules)
    for module in sorted(modules):
        files.add_module(module)
    return hashed
