"""What a worker process is told at its start, over a pipe from its parent."""

import dataclasses
import importlib.util
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import cloudpickle
import msgspec

from rollmq.brokers.security.credentials import Credentials
from rollmq.schemas.env_arguments import encode_arguments, left_out
from rollmq.schemas.errors import EnvError, Error, Timeout, UsageError
from rollmq.schemas.spaces.description import EnvSpaces

if TYPE_CHECKING:
    from rollmq.schemas.policy_file import Network
    from rollmq.workers.envs.factory import Factory

# A plug-in, named as a user's code is, because it needs torch to build the learner's own modules.
DESERIALISER = "rollmq.learner.export.torch_serialisation:TorchDeserialiser"
FATAL = 70  # the exit status of a worker that would fail again; its crash report says why. 3 is Windows' abort
DONE = 4  # and of one that has no more work to wait for
RELOAD = 5  # and of one that a fresh process must replace, so that the env's code is loaded again


class EnvSource(msgspec.Struct, frozen=True):
    """The env that a worker's command line names, or else the set-up of the program that started a local run."""

    path: list[str]
    name: str = ""
    overrides: dict[str, Any] = {}  # the worker's own --env-arg, encoded
    setup: bytes = b""
    video: str = ""
    wrappers: tuple[str, ...] = ()  # the worker's own --wrapper

    def factory(self) -> "Factory":
        # A supervisor has no use for Gymnasium.
        from rollmq.workers.envs.factory import resolve
        from rollmq.workers.user_code import script_setup
        from rollmq.workers.user_code.fingerprinting import LoadedCode

        sys.path[:], code = self.path, LoadedCode()
        env, objects = script_setup.restore(self.setup) if self.setup else (self.name, {})
        found = resolve(env, self.overrides, code, local=bool(self.setup), wrappers=self.wrappers)
        return dataclasses.replace(found, objects=objects, video=self.video)


def named_env_source(env: str, overrides: dict[str, Any], wrappers: tuple[str, ...] = ()) -> EnvSource:
    return EnvSource(_import_path(), env, encode_arguments(overrides), wrappers=wrappers)


def env_source(
    env: str | Callable[..., Any], env_args: dict[str, Any] | None = None, wrappers: tuple[str, ...] = ()
) -> EnvSource:
    """For the workers of the program that calls it."""
    from rollmq.workers.user_code import script_setup

    check_env_type(env)
    return EnvSource(
        _import_path(), setup=script_setup.capture(env, left_out(env_args or {}), wrappers), wrappers=wrappers
    )


def check_env_type(env: Any) -> None:
    if not (isinstance(env, str) or callable(env)):
        raise UsageError(f"Pass the env's id or a function that builds it, not a {type(env).__name__}.")


def _import_path() -> list[str]:
    return [*sys.path, ""]  # so that `module:factory` is found in the working directory


class PolicySource(msgspec.Struct, frozen=True):
    """The factory of the user's own module, if there is one, for a run whose workers use torch."""

    name: str = ""
    pickled: bytes = b""

    def deserialiser(self, device: str) -> Callable[[bytes], "Network"]:
        from rollmq.workers.user_code.importing import find_callable, find_policy_factory

        if not importlib.util.find_spec("torch"):
            raise Error("The run has --worker-device, so this worker needs torch. Install all of rollmq.")
        factory = find_policy_factory(cloudpickle.loads(self.pickled) if self.pickled else self.name or None)
        return find_callable(DESERIALISER)(device, factory)


def policy_source(factory: str | Callable[..., Any] | None) -> PolicySource:
    if factory is None or isinstance(factory, str):
        return PolicySource(factory or "")
    from rollmq.workers.user_code.script_setup import pickled_factory

    return PolicySource(pickled=pickled_factory(factory, "policy"))


class GatewayPorts(msgspec.Struct, frozen=True):
    """What makes a worker a gateway. Its parent holds the ports, so they stay open across a restart."""

    fds: tuple[int, int]  # of the native port and of RLlink's; -1 for one that is closed
    addresses: tuple[str, ...]
    spaces: EnvSpaces | None = None  # without them, those of the launch's env, or else the run's
    tls: tuple[str, str] | None = None  # the files of the native port's certificate and key
    insecure: bool = False


class Launch(msgspec.Struct, frozen=True, kw_only=True):
    env: EnvSource | None
    redis: str
    run: str
    max_slots: int | None = None
    parent: str = ""  # the incarnation of a local run, which is the only one that this worker serves
    wait: float = float("inf")
    low_priority: bool = False  # it runs beside the learner's update, which must not be slowed
    gateway_ports: GatewayPorts | None = None
    keys: Credentials | None = None
    policy: PolicySource = PolicySource()
    drain: float = 2.0  # the seconds after SIGTERM in which to finish an env call and deliver
    learner_address: str = ""  # where a local run takes replies to its requests, with no broker between
    # The supervisor fills in the rest.
    policy_cache: str = ""  # a folder that the workers of one machine share
    pair: str = ""  # as in `Identity`
    evaluates: bool = False  # it is the second process of its pair
    journal_prefix: str = ""  # of the files in which it writes down the calls of envs that have crashed a worker
    restarts: int = 0
    name: str = ""
    watchdog_fd: int = -1
    crash_report_fd: int = -1


_ERRORS: dict[str, type[Error]] = {kind.__name__: kind for kind in (UsageError, EnvError, Timeout)}


def crash_report(error: Error) -> bytes:
    return f"{type(error).__name__}\n{error}".encode()


def error_from_crash_report(report: str) -> Error:
    kind, _, message = report.partition("\n")
    return _ERRORS.get(kind, Error)(message)
