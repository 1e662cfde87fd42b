"""A handle on one env, which builds it, adapts it to its API, calls it and closes it, all where the env lives."""

import logging
import time
import traceback
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import gymnasium
from msgspec.structs import replace

from rollmq.schemas.errors import Error, SpaceError
from rollmq.schemas.wire.orders import Task
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.adapter import Adapter, EnvSpec, env_classes, layers
from rollmq.workers.envs.batched_adapter import BatchedAdapter
from rollmq.workers.envs.factory import Factory
from rollmq.workers.envs.gymnasium_adapter import GymnasiumAdapter
from rollmq.workers.envs.pettingzoo_adapter import PettingZooAdapter
from rollmq.workers.envs.vector_adapter import VectorEnvAdapter
from rollmq.workers.envs.wrapping.observations import with_changed_observations
from rollmq.workers.stepping.env_calls import EnvCalls
from rollmq.workers.supervision.watchdog import RESET, STEP
from rollmq.workers.user_code import file_modules
from rollmq.workers.user_code.lasting_state import normalisers

log = logging.getLogger("rollmq")


class EnvFailure(NamedTuple):
    """Stands in for the result of a call that failed."""

    kind: Literal["raised", "invalid", "crashed"]
    summary: str
    traceback: str = ""
    task: int | None = None
    step: int | None = None  # where it is not the step that was under way
    call: str = ""  # empty if the fault was found outside one


def failure_of(error: BaseException, call: str) -> EnvFailure:
    if isinstance(error, Error):
        return EnvFailure("invalid", f"failed in {call}: {error}", call=call)
    frames = error.__traceback__
    while frames and frames.tb_next and _is_ours(frames.tb_frame.f_globals.get("__name__", "")):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    return EnvFailure("raised", f"raised {type(error).__name__} in {call}: {error!s:.500}", text[-20_000:], call=call)


def _is_ours(module: str) -> bool:
    return module.startswith("rollmq.") and not file_modules.path_of(module)


class Verdict(NamedTuple):
    """On the envs of one process."""

    inexact_causes: tuple[str, ...] = ()
    refusal: str = ""  # why their rows would be wrong


class EnvObserver:
    """It is told of each env of a process, and may wrap its calls. This one does nothing."""

    @property
    def trial_due(self) -> bool:
        return False

    def built(self, slot: int, env: Any, calls: list[Any], replayable: bool, seconds: float) -> None:
        pass

    def closed(self, slot: int) -> None:
        pass

    def run_trial(self, tasks: Sequence[Task]) -> None:
        """It plays envs of its own, so no other may be inside a call."""

    def verdict(self) -> Verdict:
        return Verdict()


NO_OBSERVER = EnvObserver()


class EnvHandle:
    """`calls` is indexed by BUILD, RESET, STEP and ACCESS. Each takes one argument."""

    def __init__(self, factory: Factory, slot: int, spec: RunSpec, observer: EnvObserver = NO_OBSERVER) -> None:
        self.slot, self._factory, self._spec, self._observer = slot, factory, spec, observer
        self._env: Any = None
        self.calls: list[Any] = [self._build, self._reset, None, None]

    def _build(self, _: None) -> EnvSpec:
        if self._env is None:  # a lease that is only renewed keeps its env
            started = time.monotonic()
            self._env = self._factory.build(self.slot, self._spec)
            seconds = time.monotonic() - started
            self._adapter = with_changed_observations(_adapt(self._env, self._spec), self._spec, self.slot)
            self.calls[STEP] = self._adapter.step
            if self._spec.stepped:
                calls = EnvCalls(self._env, self._adapter)
                self.calls[RESET:] = calls.reset, calls.step, calls.access
            self._adapter.env_spec = self._with_code(self._adapter.env_spec, env_classes(self._env))
            replayable = self._adapter.env_spec.replayable and not self._spec.no_replay
            self._observer.built(self.slot, self._env, self.calls, replayable, seconds)
        return self._adapter.env_spec

    def _with_code(self, env_spec: EnvSpec, classes: list[type]) -> EnvSpec:
        if not self.slot:
            _warn_of_monitor(self._env)
        if not (self.slot or self._spec.stepped):
            _warn_of_habits(classes)
        code = self._factory.code
        fingerprint = code.fingerprint(classes, self._factory.arguments(self._spec))
        return replace(env_spec, fingerprint=fingerprint, normalisers=normalisers(classes), counters=code.counters)

    def _reset(self, arguments: Any) -> Any:
        return self._adapter.reset(*arguments)

    def close(self) -> bool:
        env, self._env = self._env, None
        # The env is freed now. At the exit, thousands would outlast the deadline with no sign of progress.
        self.calls[RESET:] = self._reset, None, None
        vars(self).pop("_adapter", None)
        self._observer.closed(self.slot)
        try:
            if hasattr(env, "close"):
                env.close()
        except Exception as error:
            log.warning("The env of slot %d raised %r in close", self.slot, error)
            return False
        return True


def _warn_of_monitor(env: Any) -> None:
    if any(getattr(layer, "__dict__", {}).get("results_writer") for layer in layers(env)):
        log.warning(
            "The env has a Monitor that writes a file. An env that is restored or moved starts that file anew, so "
            "episodes would be lost from it. Leave out `monitor_dir`, and use VecMonitor(envs, filename)"
        )


def _warn_of_habits(classes: list[type]) -> None:
    """Those from other libraries, which here would go wrong unnoticed."""
    if names := normalisers(classes):
        log.warning(
            "The env has %s, whose statistics differ from copy to copy, and are in neither a checkpoint nor the saved "
            "policy. Leave that out: rollmq normalises by itself, and then reports the env's own rewards",
            " and ".join(names),
        )
    if any(hasattr(kind, "action_masks") for kind in classes):
        log.warning(
            "rollmq does not call the env's `action_masks`. Unless the env does so already, return that mask as "
            'info["action_mask"], or forbidden actions will be chosen'
        )


def _adapt(env: Any, spec: RunSpec) -> Adapter:
    if type(getattr(env, "observation_space", None)).__module__.startswith("gym."):
        raise SpaceError("it is an env of the old `gym` package. Port it to Gymnasium, or wrap it with Shimmy")
    if spec.stepped and not isinstance(env, gymnasium.Env):
        raise SpaceError(f"each env of a vector env must be a gymnasium.Env, and this is a {type(env).__name__}")
    many_agents = callable(getattr(env, "action_space", None))
    if spec.agent_policies and not many_agents:
        raise SpaceError("--agent-policy needs a PettingZoo env")
    if hasattr(env, "step_envs"):
        return BatchedAdapter(env, spec)
    if isinstance(env, gymnasium.vector.VectorEnv):
        return BatchedAdapter(VectorEnvAdapter(env, spec), spec)
    if spec.instance_size > 1:
        raise SpaceError(f"--envs-per-instance needs a vector env, but the factory returned a {type(env).__name__}")
    if many_agents:
        return PettingZooAdapter(env, spec)
    if all(hasattr(env, name) for name in ("observation_space", "action_space", "reset", "step")):
        return GymnasiumAdapter(env, spec, trim_info=spec.concurrency == "processes" and not spec.stepped)
    raise SpaceError(f"the factory returned {env!r:.80}, which is neither a Gymnasium nor a PettingZoo env")
