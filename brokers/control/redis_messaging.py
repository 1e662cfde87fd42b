"""Sending and receiving control messages through Redis: the learner's side, and everybody else's.

The learner owns every key. Each expires unless it is renewed and holds only the newest message, so Redis
stays small whoever stalls, and an emptied Redis is whole again as soon as everybody has repeated themselves.
"""

import contextlib
import time
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from rollmq.brokers.control.redis_connection import client, translated_errors
from rollmq.brokers.control.redis_keys import ALL_STATUS, Keys, run_of
from rollmq.schemas.errors import Error, ProtocolError
from rollmq.schemas.wire import messages
from rollmq.schemas.wire.messages import (
    Assignment,
    Broker,
    Busy,
    Death,
    Identity,
    NewTasks,
    Report,
    RunState,
    ToLearner,
    ToWorker,
)
from rollmq.schemas.wire.sweep_messages import Offer, Shares

LOCK_MS = 3000
KEEP_MS = 60_000

# One script, so that a learner that has lost the lock writes nothing. KEYS: lock, reports, then one per write.
# ARGV: incarnation, whether to take the reports, then a verb and a value per write.
_EXCHANGE = f"""
local owner = redis.call('GET', KEYS[1])
if owner and owner ~= ARGV[1] then return {{'taken'}} end
redis.call('SET', KEYS[1], ARGV[1], 'PX', {LOCK_MS})
for i = 3, #KEYS do
    local verb, value = ARGV[2 * i - 3], ARGV[2 * i - 2]
    if verb == 'post' then redis.call('XADD', KEYS[i], 'MAXLEN', 1, '*', 'message', value) end
    if verb == 'set' then redis.call('SET', KEYS[i], value) end
    local found = redis.call('PEXPIRE', KEYS[i], verb == 'drop' and 0 or {KEEP_MS})
    if verb == 'keep' and found == 0 then owner = false end
end
local reply = {{}}
if ARGV[2] == '1' then
    reply = redis.call('HVALS', KEYS[2])
    redis.call('DEL', KEYS[2])
end
table.insert(reply, 1, owner and 'held' or 'new')
return reply
"""

# Writes only while a learner lives, so that a waiting fleet leaves no key. The lock is not among the KEYS, for which
# Redis would demand the right to write.
_REPORT = f"""
if redis.call('EXISTS', ARGV[1]) == 0 then return 0 end
redis.call('HSET', KEYS[1], ARGV[2], ARGV[3])
return redis.call('PEXPIRE', KEYS[1], {KEEP_MS})
"""


class LearnerControl:
    def __init__(self, url: str, run: str, incarnation: str) -> None:
        self._redis: Any = client(url)
        self._keys = Keys(run)
        self._incarnation = incarnation
        self._stored: set[str] = set()

    def claim(self) -> None:
        """Takes the run's name. A holder that renews its lock is alive; a dead one's lock runs out."""
        lock, left = self._keys.key("learner"), LOCK_MS + 1
        with translated_errors():
            while not self._redis.set(lock, self._incarnation, nx=True, px=LOCK_MS):
                left, before = self._redis.pttl(lock), left
                if left > before or left == -1:
                    raise self._taken()
                time.sleep(0.05)
            self._delete(but=lock)

    def exchange(
        self, outgoing: Iterable[ToWorker], policies: Mapping[str, bytes], status: Any = None, *, read: bool
    ) -> list[bytes]:
        """Makes Redis hold exactly these policies, posts the messages, and returns the reports since the last read."""
        key = self._keys.key
        writes = [(key("policy", name), "drop", b"") for name in self._stored - policies.keys()]
        for name, graph in policies.items():
            writes.append((key("policy", name), *(("keep", b"") if name in self._stored else ("set", graph))))
        for message in outgoing:
            target = key("plan", message.worker) if isinstance(message, Assignment) else key("board")
            writes.append((target, "post", messages.encode(message)))
        if status is not None:
            writes.append((key("status"), "set", msgspec.json.encode(status)))
        held, reports = self._write(writes, read)
        # The lock or a policy was gone, so Redis was emptied or evicts keys: the next exchange stores them again.
        self._stored = set(policies) if held else set()
        return reports

    def _write(self, writes: list[tuple[str, str, bytes]], read: bool) -> tuple[bool, list[bytes]]:
        names = [self._keys.key("learner"), self._keys.key("reports"), *(write[0] for write in writes)]
        values = [part for write in writes for part in write[1:]]
        with translated_errors():
            state, *reports = self._redis.eval(_EXCHANGE, len(names), *names, self._incarnation, int(read), *values)
        if state == b"taken":
            raise self._taken()
        return state == b"held", reports

    def close(self) -> None:
        with self._redis, translated_errors():
            lock = self._keys.key("learner")
            if self._redis.get(lock) in (None, self._incarnation.encode()):
                self._redis.delete(lock)  # first, so that nobody reports once the keys are deleted
                self._delete(but=lock)

    def _delete(self, but: str) -> None:
        for name in self._redis.scan_iter(self._keys.pattern, count=1000):
            if name != but.encode():
                self._redis.delete(name)

    def _taken(self) -> Error:
        return Error(
            f"Another learner is running {self._keys.run!r} on this Redis. Stop it, or choose another name with --run."
        )


class SweepControl(LearnerControl):
    """A sweep holds the run's name, so that the fleet's brokers and machines report to it."""

    def share(self, shares: Shares) -> list[Broker | Offer]:
        """Publishes the shares, and returns what has been reported since the last call."""
        _, reports = self._write([(self._keys.key("shares"), "set", msgspec.json.encode(shares))], read=True)
        heard: list[Broker | Offer] = []
        for data in reports:
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                heard.append(msgspec.json.decode(data, type=Offer))
                continue
            with contextlib.suppress(ProtocolError):
                if isinstance(message := messages.decode(data), Broker):
                    heard.append(message)
        return heard


class FleetControl:
    """For workers, supervisors and brokers."""

    def __init__(self, url: str, run: str, timeout: float = 5.0) -> None:
        self._redis: Any = client(url, timeout)
        self._keys = Keys(run)
        self._seen: dict[bytes, bytes] = {}

    def report(self, message: ToLearner) -> bool:
        """Whether a learner was there to take it."""
        match message:
            case Report(worker=Identity(name=sender)) | Broker(front=sender) | NewTasks(request=sender):
                pass
            case Busy(worker=sender) | Death(worker=sender):
                pass
        return self._report(f"{type(message).__name__}:{sender}", messages.encode(message))

    def offer(self, offer: Offer) -> None:
        self._report(f"Offer:{offer.name}", msgspec.json.encode(offer))

    def _report(self, field: str, data: bytes) -> bool:
        keys = self._keys.key("reports"), self._keys.key("learner")
        with translated_errors():
            return bool(self._redis.eval(_REPORT, 1, *keys, field, data))

    def holder(self) -> str | None:
        """The incarnation of the learner, or of the sweep, that has the run's name."""
        with translated_errors():
            found = self._redis.get(self._keys.key("learner"))
        return found and found.decode(errors="replace")

    def shares(self) -> Shares | None:
        """None unless a sweep has the run's name, or had it until it was killed."""
        with translated_errors():
            data = self._redis.get(self._keys.key("shares"))
        try:
            return data and msgspec.json.decode(data, type=Shares)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise ProtocolError(f"the sweep's shares are malformed: {error}") from None

    def read(self, worker: str | None, wait: float = 0.0) -> list[ToWorker]:
        """The run state and then the worker's assignment, where they have changed."""
        names = [self._keys.key("board"), *([self._keys.key("plan", worker)] if worker else [])]
        cursors = {name: self._seen.get(name.encode(), b"0") for name in names}
        with translated_errors():
            streams = self._redis.xread(cursors, block=int(wait * 1000) or None)
        result = []
        for name, entries in streams or ():
            self._seen[name], fields = entries[-1]
            message = messages.decode(fields.get(b"message", b""))
            if not isinstance(message, RunState | Assignment):
                raise ProtocolError(f"{name.decode()} holds a {type(message).__name__}")
            result.append(message)
        return result

    def reread(self) -> None:
        """A restarted Redis may number its entries below those already seen."""
        self._seen.clear()

    def policy(self, name: str) -> bytes | None:
        with translated_errors():
            return self._redis.get(self._keys.key("policy", name))

    def close(self) -> None:
        self._redis.close()


def statuses(url: str, run: str | None) -> dict[str, Any]:
    """What each live run's learner last said of itself."""
    connection: Any = client(url)
    with connection, translated_errors():
        runs = [run] if run else sorted(run_of(key.decode()) for key in connection.scan_iter(ALL_STATUS, count=1000))
        found = {name: connection.mget(Keys(name).key("learner"), Keys(name).key("status")) for name in runs}
    return {name: msgspec.json.decode(status) for name, (alive, status) in found.items() if alive and status}
