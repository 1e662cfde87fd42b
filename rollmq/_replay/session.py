"""What the replay of a crash and that of an episode share: the env, its checks, the video and the debugger."""

import contextlib
import dataclasses
import faulthandler
import math
import pdb
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from msgspec.structs import replace

from rollmq._api.video_file import video_file
from rollmq._imports import import_late
from rollmq._replay.options import Options
from rollmq.schemas.env_arguments import LEFT_OUT, encode_arguments
from rollmq.schemas.errors import UsageError, printable, sentence
from rollmq.schemas.fingerprint import Fingerprint, differing, listed, other_differences
from rollmq.schemas.spaces.description import EnvSpaces
from rollmq.schemas.spaces.gymnasium_spaces import format_spaces
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.adapter import EnvSpec
from rollmq.workers.envs.factory import Factory, resolve
from rollmq.workers.envs.handle import EnvFailure
from rollmq.workers.foreground_replay import Filming, ForegroundEnv
from rollmq.workers.supervision.watchdog import BUILD
from rollmq.workers.user_code import file_modules

# The debugger's first stop is to be in the env, and not on the way there.
_NOT_THE_ENV = ("gymnasium.core", "gymnasium.envs.registration", "gymnasium.utils.*", "gymnasium.wrappers.*", "copy")


class Quit(BaseException):
    """The user has left the debugger."""


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def require_yes(replayable: bool, spec: RunSpec, options: Options) -> None:
    if not (options.yes or (replayable and not spec.no_replay)):
        why = "The run had --no-replay" if spec.no_replay else "The env has `replayable = False`"
        raise UsageError(f"{why}, and a replay repeats any side effects of its steps. If that is safe, add --yes.")


def build(
    env: ForegroundEnv, fingerprint: Fingerprint | None, spaces: EnvSpaces | None, options: Options
) -> EnvSpec | EnvFailure:
    """Builds the env, and compares it with the run's."""
    built = env.call(BUILD)
    if not isinstance(built, EnvFailure):
        require_yes(built.replayable, env.spec, options)
        _check_env(built, fingerprint, spaces)
    elif built.kind == "invalid":  # a fault of the command or of the install
        raise UsageError(printable(sentence(f"The env {built.summary}")))
    return built


def _check_env(now: EnvSpec, fingerprint: Fingerprint | None, spaces: EnvSpaces | None) -> None:
    """Other code is only named, because trying a fix is what a replay is for."""
    if spaces and now.spaces != spaces:
        ours, theirs = format_spaces(now.spaces), printable(format_spaces(spaces))
        raise UsageError(f"This env has {ours}, but the run's had {theirs}. Name the run's env.")
    then, code = fingerprint or Fingerprint(), now.fingerprint
    if changes := differing(then.files | then.script, code.files) + other_differences(then, code):
        say(f"This env differs from the run's in {listed(changes)}.")
    if lasting := [*now.normalisers, *(f"self.{name}" for name in now.counters)]:
        say(f"A replay begins at a seeded reset, so it lacks what earlier episodes left in {listed(lasting)}.")


class Deadline:
    """A call that hangs ends the process with its stack. Setting the timer starts a thread, so it is done seldom."""

    def __init__(self, seconds: float, file: IO[str] | None) -> None:
        self._seconds, self._file, self._set_at = min(seconds, 1e6), file, -math.inf

    def renew(self) -> None:
        if (now := time.monotonic()) - self._set_at >= 1:
            self._set_at = now
            faulthandler.dump_traceback_later(self._seconds + 1, exit=True, file=self._file or sys.__stderr__ or 2)

    def suspend(self) -> None:
        """Until the env's next call, for work that is not the env's."""
        self._set_at = -math.inf
        faulthandler.cancel_dump_traceback_later()


class Camera(Filming):
    def __init__(self, env: ForegroundEnv, path: str, deadline: Deadline) -> None:
        self._env, self.path, self.deadline = env, path, deadline
        self._video: Any = None
        self.frames = 0

    def add_frame(self) -> None:
        if self.path:
            self.deadline.suspend()
            self._video = self._video or import_late("rollmq.workers.envs.video_recorder").Video(
                self._env.env, self.path
            )
            self._video.add_frame(self.sub_env)
            self.frames += 1

    def close(self) -> None:
        if self._video:
            self._video.close()
            say(f"Wrote {self.frames:,} frames to {self.path}.")


@contextlib.contextmanager
def opened(
    name: str, wrappers: Sequence[str], slot: int, spec: RunSpec, options: Options
) -> Iterator[tuple[ForegroundEnv, Camera]]:
    """Imports the env's code. The env is built by its first call, and is closed at the end."""
    video = video_file(options.video) if options.video else ""
    if not faulthandler.is_enabled():
        faulthandler.enable()
    spec, factory = _without_unsaved_arguments(spec, options), _import_env(name, wrappers, options)
    env = ForegroundEnv(dataclasses.replace(factory, renders=bool(video)), slot, spec)
    deadline = Deadline(spec.step_timeout, options.stack_file)
    if not options.pdb:
        env.before_call = deadline.renew
    with contextlib.ExitStack() as stack:
        stack.callback(env.close_env)
        camera = stack.enter_context(contextlib.closing(Camera(env, video, deadline)))
        stack.callback(deadline.suspend)
        try:
            yield env, camera
        except KeyboardInterrupt:
            traceback.print_exc()  # which shows where an env hangs
            raise
        if video and not camera.frames:
            say("No video was written, because the replay ended before the episode's first frame.")


def _without_unsaved_arguments(spec: RunSpec, options: Options) -> RunSpec:
    """Those that are not data, such as a function. An ENV of the user's own may make them itself."""
    unsaved = [name for name, data in spec.env_args.items() if data == LEFT_OUT and name not in options.env_args]
    if unsaved and not options.env:
        raise UsageError(
            printable(
                f"The run could not save the env's argument {listed(unsaved)}, which is not data or is too large. Add "
                f"--env-arg {unsaved[0]:.200}=VALUE, or give a FILE.py:FACTORY that makes it after the path."
            )
        )
    if unsaved:
        say(f"The env is built without the argument {listed(unsaved)}, which the run could not save.")
    return replace(spec, env_args={name: data for name, data in spec.env_args.items() if name not in unsaved})


def _import_env(name: str, wrappers: Sequence[str], options: Options) -> Factory:
    try:
        return resolve(name, encode_arguments(options.env_args), local=False, wrappers=wrappers)
    except UsageError as error:
        if options.env:
            raise
        raise UsageError(
            f"{error}\nIf the env has moved, or only the run's script registered it, name it after the path, as "
            "FILE.py:FACTORY. --wrapper does the same for wrappers."
        ) from None


class _Debugger(pdb.Pdb):
    def is_skipped_module(self, module_name: str | None) -> bool:
        """Only until the first stop, so that one can then step into anything."""
        if not self.skip or not module_name or file_modules.path_of(module_name):
            return False
        return module_name.startswith("rollmq.") or super().is_skipped_module(module_name)

    def interaction(self, *arguments: Any) -> None:
        self.skip = None
        super().interaction(*arguments)


def call_in_debugger(call: Callable[[Any], Any], argument: Any) -> Any:
    say("This is the call that failed in the run. The debugger stops at its start.")
    if (result := _Debugger(skip=_NOT_THE_ENV).runcall(call, argument)) is None:
        raise Quit
    return result


def show_failure(env: ForegroundEnv, failure: EnvFailure, verdict: str, options: Options) -> None:
    """The env's exception is the last line, as if its own program had run it."""
    say(verdict)
    if failure.traceback:
        say(failure.traceback.rstrip())
    if options.pdb and env.error:
        pdb.post_mortem(env.error.__traceback__)
