"""The format of a crash file, which has all that it takes to repeat an env's failure. It holds names and data only.

A file names the code of its env, and anybody can write one. So its writer signs it with a key that never leaves the
user's account, and only a file with that signature is taken at its word.
"""

import hmac
import json
from typing import Any, Literal

import msgspec
from msgspec import Struct

from rollmq.schemas.errors import UsageError
from rollmq.schemas.fingerprint import Fingerprint
from rollmq.schemas.spaces.description import EnvSpaces
from rollmq.schemas.wire.orders import SLOT_BLOCK, LogSegment, Task, Whole
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.schemas.wire.step_messages import Entry, Replay

FORMAT = 1
MAX_FILE_BYTES = 16 << 20


class Steps(Struct, frozen=True):
    """The calls of an env that rollmq steps. The seeds follow from the run's seed, the slot and the episodes."""

    last_step: Whole
    log: LogSegment
    tasks: dict[int, Task] = {}  # those that its resets give by their index


class Calls(Struct, frozen=True):
    """Those of an env of a vector env, whose caller chose the seeds."""

    replay: Replay
    last: Entry | None = None


class Crash(Struct, frozen=True, kw_only=True):
    env: str = ""  # as ENV would name it; empty if it has no name
    summary: str
    kind: Literal["raised", "invalid", "crashed"]
    slot: Whole
    step: Whole
    host: str = ""
    traceback: str = ""
    complete: bool = True  # whether the call that failed is the last one here
    replayable: bool = True
    spec: RunSpec
    fingerprint: Fingerprint = msgspec.field(default_factory=Fingerprint)
    spaces: EnvSpaces | None = None
    # With neither of these, the env is only built.
    steps: Steps | None = None
    calls: Calls | None = None


def encode(crash: Crash, key: bytes) -> bytes:
    """A line for each field. Without a key, the file has no signature."""
    fields = {"format": FORMAT} | json.loads(msgspec.json.encode(crash))
    fields |= {"signature": _signature(fields, key)} if key else {}
    lines = [f'  "{name}": {json.dumps(value, separators=(",", ":"))}' for name, value in fields.items()]
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def decode(data: bytes, key: bytes, name: str) -> tuple[Crash, bool]:
    """Also says whether the file is as this key's owner wrote it."""
    try:
        fields = msgspec.json.decode(data, type=dict[str, Any])
        if not {"format", "summary", "kind"} <= fields.keys():
            raise UsageError(f"{name} is not a crash file. Give one of those in a run's crashes/ folder.")
        if fields["format"] != FORMAT:
            raise UsageError(f"{name} has format {fields['format']!r:.20}, and this rollmq reads {FORMAT}. Upgrade it.")
        signature = str(fields.pop("signature", "")).encode(errors="replace")
        crash = msgspec.convert(fields, Crash, str_keys=True)
        _check(crash)
        return crash, bool(key) and hmac.compare_digest(signature, _signature(fields, key).encode())
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise UsageError(f"{name} is damaged, or is not a crash file: {error}") from None


def _signature(fields: dict[str, Any], key: bytes) -> str:
    return hmac.new(key, json.dumps(fields).encode(), "sha256").hexdigest()


def _check(crash: Crash) -> None:
    spec, steps = crash.spec, crash.steps
    has_slots = spec.instance_size >= 1 and crash.slot + spec.instance_size <= spec.slots <= SLOT_BLOCK
    if not (has_slots and 1 <= spec.frame_stack <= 1024 and 0 < spec.step_timeout <= 1e9):
        raise ValueError("a setting is out of its range")
    if (crash.calls and not spec.stepped) or (steps and spec.stepped):
        raise ValueError("its calls are those of another kind of run")
    if not steps:
        return
    resets = steps.log.resets
    if not (steps.log.is_seeded and len(resets[0].sub_envs) == spec.instance_size):
        raise ValueError("its steps do not begin with a seeded reset")
    if (times := [*(reset.step for reset in resets), steps.last_step]) != sorted(times):
        raise ValueError("its resets are out of order")
    for reset in resets:
        if not len(reset.sub_envs) == len(reset.episodes) == len(reset.tasks) > 0:
            raise ValueError(f"its reset at step {reset.step} is malformed")
        if max(reset.sub_envs) >= spec.instance_size or min(reset.episodes) < 0:
            raise ValueError(f"its reset at step {reset.step} is out of range")
        if any(isinstance(task, int) and task not in steps.tasks for task in reset.tasks):
            raise ValueError(f"it lacks the task of its reset at step {reset.step}")
