"""Finds state that the envs of one process share, and randomness that no seed controls, by watching their own calls.

A few of the calls get a snapshot before and after them, so an ordinary env makes no further step. Only where a variable
outside the env has changed are fresh copies tried side by side, because most such variables are harmless counters.
"""

import inspect
import itertools
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gymnasium.vector import SyncVectorEnv

from rollmq.schemas.errors import UsageError
from rollmq.schemas.fingerprint import listed
from rollmq.schemas.wire import plain_values
from rollmq.schemas.wire.orders import Task
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.adapter import env_classes, find_attribute, layers
from rollmq.workers.envs.factory import Factory
from rollmq.workers.envs.handle import EnvObserver, Verdict
from rollmq.workers.supervision.watchdog import RESET, STEP
from rollmq.workers.user_code import file_modules
from rollmq.workers.user_code.generator_use import GLOBAL_GENERATORS, GeneratorUse, add_torchs_generator
from rollmq.workers.user_code.state_snapshot import (
    StateSnapshot,
    objects_in_common,
    take_snapshot,
)

ONE_COPY_MODULES = ("libsumo",)  # a second copy of these hangs
MAX_TRIALS = 3
_DUE = {int(1.5**power) for power in range(60)}  # the calls that get snapshots, at gaps that fit no episode's length
MAX_BUILD_SECONDS = 2.0  # of an env that is built four more times for a trial
_FACTORY = "the factory"
_UNSEEN = "outside the env object"  # the suspect of a trial that no variable has called for
_WELL_BEHAVED = {"gymnasium", "pettingzoo", "rollmq", *sys.stdlib_module_names} - {"__main__"}


class Trial(NamedTuple):
    """What playing fresh copies alone and side by side has shown."""

    interfered: bool | None  # None if one copy alone did not repeat itself
    episodes_ended: bool = False


class StateWatch(EnvObserver):
    def __init__(
        self,
        factory: Factory,
        spec: RunSpec,
        try_copies: Callable[[Sequence[Task]], Trial] | None,
        always_try: bool = False,
    ) -> None:
        """With `always_try`, there is a trial even where no variable has changed, or the env is slow to build."""
        self._factory, self._spec, self._try_copies, self._always_try = factory, spec, try_copies, always_try
        self._lock = threading.RLock()
        self._envs: dict[int, tuple[Any, list[Any]]] = {}  # by slot, each with its calls
        self._slot_of: dict[int, int] = {}  # by `_identity`
        self._watched_slot: int | None = None  # whose steps get snapshots
        self._shared = self._in_one_object = self._may_try = self._built_since_look = False
        self._unseeded_by_caller = False  # that of a vector env, who then expects no particular random numbers
        self._resets = itertools.count(1)
        self._modules: set[str] = set()  # the user's own
        self._module_count = 0  # of the whole process, when those were listed
        self._classes: list[type] = []
        self._in_common: dict[str, Any] = {}  # the objects that two of the envs hold
        self._last: StateSnapshot | None = None
        self._phases: defaultdict[str, set[tuple[str, bool]]] = defaultdict(set)  # in which each variable has changed
        self._hidden = {_UNSEEN} if always_try else set()  # state that no snapshot shows
        self._generators = GeneratorUse()
        self._tried: list[set[str]] = []  # the suspects at each trial
        self._trial = Trial(None)
        self._declared: tuple[str, ...] = ()  # why the env is not exact, in its own words

    # From the envs' handles.

    def built(self, slot: int, env: Any, calls: list[Any], replayable: bool, seconds: float) -> None:
        with self._lock:
            *_, inner = layers(env)
            cause = find_attribute(env, "inexact_cause")
            self._declared = (cause,) if cause and isinstance(cause, str) else ()
            self._in_one_object |= isinstance(inner, SyncVectorEnv) and inner.num_envs > 1
            self._shared |= bool(self._envs) or self._in_one_object
            self._may_try = replayable and (seconds <= MAX_BUILD_SECONDS or self._always_try)
            for module in filter(sys.modules.__contains__, ONE_COPY_MODULES if self._shared else ()):
                raise UsageError(f"it uses {module}, which allows one simulation in a process. {self._advice}")
            if self._slot_of.setdefault(_identity(env), slot) != slot:
                raise UsageError(
                    "it is the very object that another slot has. Build the env inside the function, as in "
                    "`lambda: gymnasium.make(...)`, so that each call gives a new one"
                )
            self._envs[slot] = env, calls
            calls[RESET] = self._watched_reset(calls[RESET])
            if len(self._envs) <= 2:
                first, second = inner.envs[:2] if self._in_one_object else (next(iter(self._envs.values()))[0], env)
                if self._in_one_object or len(self._envs) == 2:
                    self._in_common = objects_in_common(first, second)
                if len(self._envs) == 2 and not _takes_slot(self._factory.source):
                    self._generators.see_second_copy(_env_snapshot(env))
                self._classes = env_classes(env)
                self._look("build")
            else:
                self._built_since_look = True  # thousands of builds must not each cost a snapshot
            self._watch_steps()

    def closed(self, slot: int) -> None:
        with self._lock:
            if held := self._envs.pop(slot, None):
                self._slot_of.pop(_identity(held[0]), None)
            self._watched_slot = None if slot == self._watched_slot else self._watched_slot
            self._watch_steps()

    def _watched_reset(self, reset: Callable[[Any], Any]) -> Callable[[Any], Any]:
        own_resets, early = itertools.count(), len(self._envs) <= 2

        def call(argument: Any) -> Any:
            first = not next(own_resets)
            if first and self._spec.stepped:
                self._unseeded_by_caller |= plain_values.decode(argument[1])[0] is None
            due = early if first else next(self._resets) in _DUE
            return self._between_snapshots("reset", reset, argument) if due else reset(argument)

        return call

    def _watch_steps(self) -> None:
        """Of one env, whose own generators are watched too."""
        if self._watched_slot in self._envs or not self._envs:
            return
        self._watched_slot, (env, calls) = next(iter(self._envs.items()))
        step, steps = calls[STEP], itertools.count(1)
        self._generators.env_as_built = _env_snapshot(env)
        self._hidden |= self._generators.env_as_built.native

        def call(action: Any) -> Any:
            if next(steps) not in _DUE:
                return step(action)
            before = _env_snapshot(env)
            result = self._between_snapshots("step", step, action)
            with self._lock:
                self._generators.see_env(before, _env_snapshot(env))
            return result

        calls[STEP] = call

    def _between_snapshots(self, phase: str, call: Callable[[Any], Any], argument: Any) -> Any:
        self._look("other calls")
        try:
            with self._generators.watching_new_ones():
                return call(argument)
        finally:
            self._look(phase)

    def _look(self, phase: str) -> None:
        with self._lock:
            phase, self._built_since_look = "build" if self._built_since_look else phase, False
            before, self._last = self._last, (now := self._snapshot())
            # Libraries hold many opaque objects that never change.
            suspicious = {*map(_module_label, self._modules), *self._in_common, _FACTORY}
            self._hidden |= now.native | {place.variable for place in now.opaque if place.root in suspicious}
            if not before:
                if phase == "build":
                    self._generators.see_first_build(self._factory.code.at_start, now, self._factory.code.files)
                return
            for variable, only_grew in now.changes_since(before).items():
                self._phases[variable].add((phase, only_grew))
            self._generators.see_process(before, now, building=phase == "build")

    def _snapshot(self) -> StateSnapshot:
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            self._modules |= self._factory.code.files.loaded_modules().keys()
        classes = {base for kind in self._classes for base in kind.__mro__ if _may_share(base.__module__)}
        modules = self._modules | {kind.__module__ for kind in classes}
        roots = dict(GLOBAL_GENERATORS)
        roots |= {
            _module_label(name): sys.modules[name] for name in sorted(modules - {"__main__"}) if name in sys.modules
        }
        roots |= {kind.__name__: kind for kind in sorted(classes, key=repr)}  # one from a script is in no module
        if callable(source := self._factory.source):
            roots[_FACTORY], modules = source, modules | {getattr(source, "__module__", "")}
        snapshot = take_snapshot(roots, modules | {"__main__"})
        snapshot.add(self._in_common, ())
        if not self._spec.worker_device:  # where building a policy draws from torch's generator
            add_torchs_generator(snapshot)
        return snapshot

    # From the pool.

    @property
    def trial_due(self) -> bool:
        if not (self._try_copies and self._shared and self._may_try and len(self._tried) < MAX_TRIALS):
            return False
        with self._lock:
            return not self._trial.interfered and not self._suspects <= set().union(*self._tried)

    def run_trial(self, tasks: Sequence[Task]) -> None:
        assert self._try_copies
        self._look("other calls")
        self._tried.append(self._suspects)
        self._trial, self._last = self._try_copies(tasks), None
        self._look("the trial")

    def verdict(self) -> Verdict:
        with self._lock:
            sharing = self._sharing() if self._shared and self._suspects and not self.trial_due else Verdict()
            of_generators = self._generators.inexact_causes(self._shared, self._flags, not self._spec.stepped)
            of_generators = () if self._unseeded_by_caller else of_generators
            return Verdict(self._declared + of_generators + sharing.inexact_causes, sharing.refusal)

    @property
    def _suspects(self) -> set[str]:
        return {*self._phases, *self._hidden}

    def _sharing(self) -> Verdict:
        """An episode's state is what steps change and a reset sets back."""
        # Simulators often count their copies, which is no ground for doubt unless a trial has found them to differ.
        changing = [name for name, phases in self._phases.items() if phases != {("build", True)}]
        changing = list(self._suspects) if self._tried else changing
        of_episodes = [
            name
            for name, phases in self._phases.items()
            if ("reset", False) in phases and any(phase == "step" for phase, _ in phases)
        ]
        interfered, episodes_ended = self._trial
        if interfered or (interfered is None and of_episodes):
            names = listed(sorted(of_episodes or self._phases or self._hidden))
            return Verdict(refusal=f"shares state with the other envs of its process ({names}). {self._advice}")
        if interfered is None and changing == [_UNSEEN]:
            return Verdict(("one copy alone did not repeat itself, so two could not be compared",))
        if interfered is None:
            return self._doubt([name for name in changing if name != _UNSEEN])
        return self._doubt([] if episodes_ended else of_episodes)  # a trial may be too short to reach a time limit

    def _doubt(self, variables: list[str]) -> Verdict:
        cause = f"the envs of a worker share {listed(sorted(variables))}, and if that affects them their rows are wrong"
        return Verdict((f"{cause}. {self._advice}",) if variables else ())

    @property
    def _flags(self) -> str:
        return "--envs-per-instance 1 and " * self._in_one_object + "--env-concurrency processes"

    @property
    def _advice(self) -> str:
        return f"Give each env a process of its own, with {self._flags}"


def _identity(env: Any) -> int:
    return id(getattr(env, "unwrapped", env))


def _env_snapshot(env: Any) -> StateSnapshot:
    return take_snapshot({"the env": env}, ())


def _takes_slot(source: Any) -> bool:
    return callable(source) and "slot" in inspect.signature(source).parameters


def _may_share(module: str) -> bool:
    return module.partition(".")[0] not in _WELL_BEHAVED or bool(file_modules.path_of(module))


def _module_label(name: str) -> str:
    return f"{path.stem}.py" if (path := file_modules.path_of(name)) else name
