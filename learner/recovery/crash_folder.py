"""Writes crash files, and keeps only the newest."""

import contextlib
import os
import re
import secrets
import shlex
from pathlib import Path

from msgspec.structs import replace

from rollmq.learner.recovery import crash_file
from rollmq.learner.recovery.crash_file import Crash
from rollmq.learner.storage.file_io import replace_file
from rollmq.schemas.errors import Error
from rollmq.schemas.run_file_names import CRASHES
from rollmq.schemas.wire.wrapper_calls import with_absolute_paths, wrapper_words

MAX_FILES = 20
UNNAMED_ENV = "FILE.py:FACTORY"
_KEY_BYTES = 32
_NAME = re.compile(r"(\d+-)?(eval-)?slot-\d+-(after-)?step-\d+\.json")


def _state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "rollmq")


def signing_key(create: bool = False) -> bytes:
    """Empty if there is none, as in a container without a home."""
    path = _state_folder() / "crash-files.key"
    with contextlib.suppress(OSError):
        if create and path.is_absolute() and not path.exists():
            replace_file(path, secrets.token_bytes(_KEY_BYTES), private=True)
        if path.is_absolute() and len(key := path.read_bytes()) == _KEY_BYTES:
            return key
    return b""


def replay_command(path: Path | str, crash: Crash, signed: bool) -> str:
    """Without a signature, it names all the code that is to be imported."""
    words = [] if signed and crash.env else [crash.env or UNNAMED_ENV]
    return shlex.join(["rollmq", "replay", str(path), *words, *wrapper_words(() if signed else crash.spec.wrappers)])


class CrashFolder:
    def __init__(self, env: str, run_folder: Path | None, evaluation: bool = False) -> None:
        """A program without a run's folder shares one with the user's others."""
        self._env, self._path = env, ((run_folder or _state_folder()) / CRASHES).absolute()
        self._prefix = ("" if run_folder else f"{os.getpid()}-") + "eval-" * evaluation
        self._incomplete: dict[int, Path] = {}  # by slot

    def save(self, crash: Crash) -> str:
        """Returns the command that replays it. A failure that comes again at the same step replaces its file."""
        spec = replace(crash.spec, wrappers=tuple(with_absolute_paths(crash.spec.wrappers)))
        crash, key = replace(crash, env=self._env, spec=spec), signing_key(create=True)
        if len(data := crash_file.encode(crash, key)) > crash_file.MAX_FILE_BYTES:
            raise Error(f"it would take {len(data):,} bytes, and the limit is {crash_file.MAX_FILE_BYTES:,}")
        when = "step" if crash.complete else "after-step"
        path = self._path / f"{self._prefix}slot-{crash.slot}-{when}-{crash.step}.json"
        try:
            replace_file(path, data)
        except OSError as error:
            raise Error(f"{self._path} cannot be written: {error.strerror}") from None
        with contextlib.suppress(OSError):  # another program may be removing the same files
            self._remove_older(crash, path)
        return replay_command(path, crash, signed=bool(key))

    def _remove_older(self, crash: Crash, new: Path) -> None:
        if not crash.complete:
            self._incomplete[crash.slot] = new
        elif superseded := self._incomplete.pop(crash.slot, None):
            superseded.unlink(missing_ok=True)
        others = [path for path in self._path.iterdir() if _NAME.fullmatch(path.name) and path != new]
        for path in sorted(others, key=lambda path: path.stat().st_mtime_ns, reverse=True)[MAX_FILES - 1 :]:
            path.unlink(missing_ok=True)
