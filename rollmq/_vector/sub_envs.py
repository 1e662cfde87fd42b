"""The envs on the workers, as both kinds of vector env see them: Python values go in and come out."""

import builtins
import logging
import multiprocessing
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NoReturn

import gymnasium
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from rollmq._api import startup
from rollmq._config.loading import gather_asked
from rollmq._config.per_command_settings import VectorSettings
from rollmq._config.unused_settings import Facts, warn_of_unused
from rollmq.learner.stepping.dispatcher import Operation
from rollmq.schemas.errors import EnvError, SpaceError, Timeout, UsageError
from rollmq.schemas.spaces.gymnasium_spaces import to_gym
from rollmq.schemas.wire import plain_values
from rollmq.schemas.wire.step_messages import Access, Answer, Kind, Outcome, reached_attribute
from rollmq.workers.envs.factory import build_from_list

log = logging.getLogger("rollmq")

# What an env raises in a call of its own methods keeps its type too, so that `except AttributeError` works.
_KEPT_TYPES = (
    *("AssertionError", "AttributeError", "IndexError", "KeyError", "NotImplementedError", "RuntimeError"),
    *("TypeError", "ValueError"),
)
_ONLY_READ = ("get_wrapper_attr", "has_wrapper_attr", "render")  # so their calls are not logged
_OF_OTHER_LIBRARIES = {
    **dict.fromkeys(("start_method", "context", "daemon"), "Leave it out: rollmq starts its own workers."),
    **dict.fromkeys(("shared_memory", "copy"), "Leave it out: each step returns new arrays."),
    "render_mode": 'Pass it to the envs, as in env_args={"render_mode": "rgb_array"}.',
}
_ONE_PROCESS = "A vector env stays in the process that made it. Make another one in the other process."


class SubEnvs:
    def __init__(self, env: Any, keywords: dict[str, Any]) -> None:
        for name in sorted(keywords.keys() & _OF_OTHER_LIBRARIES.keys()):
            raise UsageError(f"rollmq's vector envs take no `{name}`. {_OF_OTHER_LIBRARIES[name]}")
        makers = env if isinstance(env, list | tuple) else None
        given, asked = gather_asked(VectorSettings, keywords if makers is None else _with_count(makers, keywords))
        settings = VectorSettings(**given)
        if makers:
            env = _one_factory(makers) if settings.redis else partial(build_from_list, tuple(makers))
        warn_of_unused(settings, asked & given.keys(), Facts(has_env=env is not None))
        self.count, self._pid = settings.envs, os.getpid()
        self._first_seed = given.get("seed")
        self._fresh = set(range(self.count))  # the envs that have had no reset
        self._started = startup.StartedSampler(env, settings)
        assert self._started.stepper
        self._stepper = self._started.stepper
        try:
            (spaces,) = self._started.sampler.spaces.policies.values()
            self.observation_space = to_gym(spaces.observation)
            self.render_mode = self.access("get", "render_mode", range(self.count))[0]  # all are built by then
            self.action_space = self.access("get", "action_space", [0])[0]  # with any seed that the env gave it
            self.metadata = self._metadata()
        except BaseException:
            self.close()
            raise

    def _metadata(self) -> dict[str, Any]:
        try:
            return dict(self.access("get", "metadata", [0])[0])
        except UsageError as error:
            log.warning("The vector env lacks its envs' metadata. %s", error)
            return {}

    @property
    def inexact_reasons(self) -> tuple[str, ...]:
        return self._stepper.inexact_reasons

    def close(self) -> None:
        self._started.close()

    def __reduce__(self) -> NoReturn:
        raise UsageError(_ONE_PROCESS)

    # Resets and steps.

    def reset_call(self, slot: int, seed: Any = None, options: Any = None) -> tuple[Kind, bytes]:
        if seed is None and slot in self._fresh and self._first_seed is not None:
            seed = self._first_seed + slot
        if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
            raise UsageError(f"A seed is a whole number from 0 up, or None, and not {seed!r:.80}.")
        return "reset", _encoded((None if seed is None else int(seed), options), "The options")

    def step_call(self, slot: int, action: Any, autoreset: bool) -> tuple[Kind, bytes]:
        if slot in self._fresh:
            raise usage_error(gymnasium.error.ResetNeeded, "Call `reset` before `step`.")
        return "autostep" if autoreset else "step", _encoded(action, "The action")

    def begin(self, calls: Mapping[int, tuple[Kind, bytes]]) -> None:
        self._begin(Operation(calls))
        if self._fresh:
            self._fresh -= calls.keys()

    def _begin(self, operation: Operation) -> None:
        if os.getpid() != self._pid:
            raise UsageError(_ONE_PROCESS)
        self._stepper.begin(operation)

    def finish(self, timeout: float | None = None) -> dict[int, Answer]:
        try:
            return self._stepper.finish(timeout)
        except Timeout as error:
            raise _error_of_type(multiprocessing.TimeoutError, Timeout)(str(error)) from None  # as AsyncVectorEnv's

    def observation(self, outcome: Outcome) -> Any:
        if not outcome.bare:
            return plain_values.decode(outcome.obs)
        space = self.observation_space
        return np.frombuffer(bytearray(outcome.obs), space.dtype).reshape(space.shape or ())

    def batch(self, outcomes: Sequence[Outcome]) -> Any:
        """Their observations, in new arrays."""
        space = self.observation_space
        if all(outcome.bare for outcome in outcomes):
            data = bytearray().join([outcome.obs for outcome in outcomes])
            return np.frombuffer(data, space.dtype).reshape(len(outcomes), *space.shape or ())
        empty: Any = create_empty_array(space, len(outcomes))
        return concatenate(space, list(map(self.observation, outcomes)), empty)

    # Attributes and methods.

    def access(self, access: Access, name: str, slots: Sequence[int], args: tuple = (), kwargs: Any = None) -> list:
        if len(set(slots)) < len(slots):  # an env that is named twice is called twice
            return [self.access(access, name, [slot], args, kwargs)[0] for slot in slots]
        self.begin_access(access, name, dict.fromkeys(slots, (args, kwargs or {})))
        return self.finish_access(name, slots)

    def begin_access(self, access: Access, name: str, arguments: Mapping[int, tuple[tuple, dict]]) -> None:
        args = next(iter(arguments.values()))[0] if arguments and access in ("call", "method") else ()
        attribute, sets = reached_attribute(name, args), access.startswith("set") or name == "set_wrapper_attr"
        distinct = {id(pair): pair for pair in arguments.values()}
        data = {key: _encoded((access, name, *pair), f"The value for {name!r}") for key, pair in distinct.items()}
        calls: dict[int, tuple[Kind, bytes]] = {slot: ("access", data[id(pair)]) for slot, pair in arguments.items()}
        self._begin(Operation(calls, "" if name in _ONLY_READ else attribute, sets))

    def finish_access(self, name: str, slots: Sequence[int]) -> list[Any]:
        answers = self.finish()
        for slot in slots:
            if raised := answers[slot].raised:
                summary, _, traceback = answers[slot].remark.partition("\n")
                message = f"`{name}` of the env of slot {slot} {summary}"
                if raised == "UsageError":
                    raise UsageError(f"{message}. Give the env a method that returns plain data.")
                kind = _error_of_type(getattr(builtins, raised), EnvError) if raised in _KEPT_TYPES else EnvError
                raise kind(message, slot, traceback=traceback)
        return [plain_values.decode(answers[slot].value) for slot in slots]


def info_of(outcome: Outcome) -> dict[str, Any]:
    return plain_values.decode(outcome.info) if outcome.info else {}


def usage_error(also: Any, message: str, **attributes: Any) -> Exception:
    """One that is also of the type which Gymnasium raises in this case."""
    error = _error_of_type(also, UsageError)(message)
    vars(error).update(attributes)
    return error


@cache
def _error_of_type(theirs: type[Exception], ours: type[Exception]) -> Any:
    members = {"__module__": "rollmq", "__str__": Exception.__str__}
    if ours is UsageError:
        members["__init__"] = lambda self, message: Exception.__init__(self, message)
    return type(theirs.__name__, (ours, theirs), members)


def _encoded(value: Any, what: str) -> bytes:
    try:
        return plain_values.encode(value)
    except SpaceError as error:
        raise UsageError(f"{what} cannot be sent to a worker: {error}.") from None


def _with_count(makers: Sequence[Callable[[], Any]], keywords: dict[str, Any]) -> dict[str, Any]:
    if not makers or not all(map(callable, makers)):
        raise UsageError("A list of envs has a function for each env, which builds it, such as `lambda: MyEnv()`.")
    if keywords.get("envs") not in (None, len(makers)):
        raise UsageError(f"The list has {len(makers)} envs, and `envs` is {keywords['envs']}. Leave out `envs`.")
    return keywords | {"envs": len(makers)}


def _one_factory(makers: Sequence[Callable[[], Any]]) -> Callable[[], Any]:
    if any(maker is not makers[0] for maker in makers):
        raise UsageError(
            "A fleet's workers build the env that their own command line names, so they cannot use a list of different "
            "functions. Write one factory that takes `slot`, name it to the workers, and pass `envs=N` here."
        )
    return makers[0]
