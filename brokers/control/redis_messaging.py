"""Sending and receiving control messages through Redis: the learner's side, and everybody else's.

The learner owns every key. Each expires unless it is renewed and holds only the newest message, so Redis
stays small whoever stalls, and an emptied Redis is whole again as soon as everybody has repeated themselves.
"""

import contextlib
import itertools
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import msgspec
from redis.exceptions import NoPermissionError

from rollmq.brokers.control.redis_connection import Connection, RedisDown, RedisRefusal
from rollmq.brokers.control.redis_keys import ALL_STATUS, Keys, run_of
from rollmq.brokers.control.redis_policies import StoredPolicies, Write, read_policy
from rollmq.brokers.security.senders import SHARED, user_of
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
UPLOAD_SECONDS = 0.25  # of chunks in one exchange, so that the fleet is heard in between
RECONNECT_SECONDS = 15.0  # without a learner, which may have gone to a new primary that the old one does not follow

# One script, so that a learner that has lost the lock writes nothing. KEYS: lock, reports, senders, and one
# per write.
# ARGV: incarnation, whether to take the reports, then a verb and a value per write.
# It returns nothing without the lock, and otherwise the keys that are gone, and each sender with its reports.
# Any worker can add to the senders, so a name counts only if it cannot lead to another key than that user's hash.
# They are emptied rather than deleted, because no worker may set their expiry.
_EXCHANGE = f"""
local owner = redis.call('GET', KEYS[1])
if owner and owner ~= ARGV[1] then return false end
redis.call('SET', KEYS[1], ARGV[1], 'PX', {LOCK_MS})
local gone, reports = {{}}, {{}}
for i = 4, #KEYS do
    local verb, value = ARGV[2 * i - 5], ARGV[2 * i - 4]
    if verb == 'post' then redis.call('XADD', KEYS[i], 'MAXLEN', 1, '*', 'message', value) end
    if verb == 'set' then redis.call('SET', KEYS[i], value) end
    if verb == '1' then redis.call('DEL', KEYS[i]) end
    if verb == '1' or (tonumber(verb) and redis.call('EXISTS', KEYS[i]) == 1) then
        redis.call('XADD', KEYS[i], '0-' .. verb, 'chunk', value)
    end
    local found = redis.call('PEXPIRE', KEYS[i], verb == 'drop' and 0 or {KEEP_MS})
    if found == 0 and verb ~= 'drop' then table.insert(gone, KEYS[i]) end
end
local function take(sender, key)
    table.insert(reports, {{sender, redis.call('HVALS', key)}})
    redis.call('DEL', key)
end
if ARGV[2] == '1' then
    take('{SHARED}', KEYS[2])
    if redis.call('EXISTS', KEYS[3]) == 1 then
        for _, sender in ipairs(redis.call('SMEMBERS', KEYS[3])) do
            if string.find(sender, '^[%w%%._~-]+$') then take(sender, KEYS[2] .. ':' .. sender) end
        end
        redis.call('DEL', KEYS[3])
        redis.call('SADD', KEYS[3], '')
        redis.call('PEXPIRE', KEYS[3], {KEEP_MS})
    end
end
return {{gone, reports}}
"""

# Writes only while a learner lives, so that a waiting fleet leaves no key. The lock is not among the KEYS, for which
# Redis would demand the right to write. ARGV: lock, field, message, and for a hash of its own the senders and its user.
_REPORT = f"""
if redis.call('EXISTS', ARGV[1]) == 0 then return 0 end
redis.call('HSET', KEYS[1], ARGV[2], ARGV[3])
if ARGV[4] then redis.call('SADD', ARGV[4], ARGV[5]) end
return redis.call('PEXPIRE', KEYS[1], {KEEP_MS})
"""


class Received(NamedTuple):
    sender: str  # the user for whom Redis vouches, or SHARED
    data: bytes


class LearnerControl:
    def __init__(self, url: str, run: str, incarnation: str) -> None:
        self._connection, self._keys, self._incarnation = Connection(url), Keys(run), incarnation
        self.policies = StoredPolicies(self._keys)

    def claim(self, seconds: float = 0.0) -> None:
        """Takes the run's name. For so many seconds it tries again while Redis does not serve, as on a lossy link."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                return self._claim()
            except RedisDown as error:
                if time.monotonic() >= deadline or isinstance(error, RedisRefusal):
                    raise
            time.sleep(0.2)

    def _claim(self) -> None:
        """A holder that renews its lock is alive; a dead one's lock runs out."""
        lock, left = self._keys.key("learner"), LOCK_MS + 1
        with self._connection.use() as redis:
            while not redis.set(lock, self._incarnation, nx=True, px=LOCK_MS):
                left, before = redis.pttl(lock), left
                if left > before or left == -1:
                    raise self._taken()
                time.sleep(0.05)
            self._delete(redis, but=lock)

    def exchange(
        self,
        outgoing: Iterable[ToWorker],
        policies: Mapping[str, bytes],
        status: Any = None,
        *,
        read: bool,
        whole: bool = False,
    ) -> list[Received]:
        """Stores these policies and no others, posts the messages, and returns the reports since the last read.

        A large policy may take several exchanges, unless it is to be stored `whole`.
        """
        key, deadline = self._keys.key, time.monotonic() + UPLOAD_SECONDS
        for chunk in () if whole else self.policies.next_chunks(policies):
            self._write([chunk], read=False)
            if time.monotonic() > deadline:
                break
        writes = self.policies.writes(policies, whole)
        for message in outgoing:
            target = key("plan", message.worker) if isinstance(message, Assignment) else key("board")
            writes.append(Write(target, "post", messages.encode(message)))
        if status is not None:
            writes.append(Write(key("status"), "set", msgspec.json.encode(status)))
        return self._write(writes, read)

    def _write(self, writes: list[Write], read: bool) -> list[Received]:
        names = [*map(self._keys.key, ("learner", "reports", "senders")), *(write.key for write in writes)]
        values = [part for write in writes for part in write[1:]]
        try:
            with self._connection.use() as redis:
                reply = redis.eval(_EXCHANGE, len(names), *names, self._incarnation, int(read), *values)
        except Error:
            self.policies.failed()
            raise
        if not reply:
            raise self._taken()
        gone, reports = reply
        self.policies.lost(gone)
        return [Received(unquote(sender.decode()), data) for sender, sent in reports for data in sent]

    def close(self) -> None:
        with contextlib.closing(self._connection), self._connection.use() as redis:
            lock = self._keys.key("learner")
            if redis.get(lock) in (None, self._incarnation.encode()):
                redis.delete(lock)  # first, so that nobody reports once the keys are deleted
                self._delete(redis, but=lock)

    def _delete(self, redis: Any, but: str) -> None:
        names = (name for name in redis.scan_iter(self._keys.pattern, count=1000) if name != but.encode())
        while some := list(itertools.islice(names, 1000)):
            redis.delete(*some)

    def _taken(self) -> Error:
        return Error(
            f"Another learner is running {self._keys.run!r} on this Redis. Stop it, or choose another name with --run."
        )


class SweepControl(LearnerControl):
    """A sweep holds the run's name, so that the fleet's brokers and machines report to it."""

    def share(self, shares: Shares) -> list[tuple[str, Broker | Offer]]:
        """Publishes the shares, and returns what has been reported since the last call, and by which sender."""
        reports = self._write([Write(self._keys.key("shares"), "set", msgspec.json.encode(shares))], read=True)
        heard: list[tuple[str, Broker | Offer]] = []
        for sender, data in reports:
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                heard.append((sender, msgspec.json.decode(data, type=Offer)))
                continue
            with contextlib.suppress(ProtocolError):
                if isinstance(message := messages.decode(data), Broker):
                    heard.append((sender, message))
        return heard


class FleetControl:
    """For workers, supervisors and brokers."""

    def __init__(self, url: str, run: str, timeout: float = 5.0) -> None:
        self._connection, self._keys = Connection(url, timeout), Keys(run)
        self._user, self._has_own_hash = user_of(url), False
        self._seen: dict[bytes, bytes] = {}
        self._reconnect_at = time.monotonic() + RECONNECT_SECONDS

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
        """Redis's configuration decides whether users share a hash, and may change when Redis is restarted."""
        with self._connection.use() as redis:
            try:
                taken = self._write_report(redis, field, data)
            except NoPermissionError:
                if not self._user:
                    raise
                self._has_own_hash = not self._has_own_hash
                taken = self._write_report(redis, field, data)
        self._note_learner(taken)
        return taken

    def _write_report(self, redis: Any, field: str, data: bytes) -> bool:
        key = self._keys.key
        target = key("reports", self._user) if self._has_own_hash else key("reports")
        listing = (key("senders"), quote(self._user, safe="")) if self._has_own_hash else ()
        return bool(redis.eval(_REPORT, 1, target, key("learner"), field, data, *listing))

    def _note_learner(self, is_there: bool) -> None:
        now = time.monotonic()
        if not is_there and now >= self._reconnect_at:
            self._connection.close()
        if is_there or now >= self._reconnect_at:
            self._reconnect_at = now + RECONNECT_SECONDS

    def holder(self) -> str | None:
        """The incarnation of the learner, or of the sweep, that has the run's name."""
        with self._connection.use() as redis:
            found = redis.get(self._keys.key("learner"))
        self._note_learner(bool(found))
        return found and found.decode(errors="replace")

    def shares(self) -> Shares | None:
        """None unless a sweep has the run's name, or had it until it was killed."""
        with self._connection.use() as redis:
            data = redis.get(self._keys.key("shares"))
        try:
            return data and msgspec.json.decode(data, type=Shares)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise ProtocolError(f"the sweep's shares are malformed: {error}") from None

    def read(self, worker: str | None, wait: float = 0.0) -> list[ToWorker]:
        """The run state and then the worker's assignment, where they have changed."""
        names = [self._keys.key("board"), *([self._keys.key("plan", worker)] if worker else [])]
        cursors = {name: self._seen.get(name.encode(), b"0") for name in names}
        with self._connection.use() as redis:
            streams = redis.xread(cursors, block=int(wait * 1000) or None)
        self._note_learner(bool(streams))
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
        def chunks_after(count: int) -> list[Any]:
            streams = redis.xread({self._keys.key("chunks", name): f"0-{count}"}, count=4)
            found = {number: fields.get(b"chunk") for _, entries in streams or () for number, fields in entries}
            return list(itertools.takewhile(bool, (found.get(b"0-%d" % n) for n in itertools.count(count + 1))))

        with self._connection.use() as redis:
            return read_policy(redis.get(self._keys.key("policy", name)), chunks_after)

    def close(self) -> None:
        self._connection.close()


def statuses(url: str, run: str | None) -> dict[str, Any]:
    """What each live run's learner last said of itself."""
    with contextlib.closing(Connection(url)) as connection, connection.use() as redis:
        runs = [run] if run else sorted(run_of(key.decode()) for key in redis.scan_iter(ALL_STATUS, count=1000))
        found = {name: redis.mget(Keys(name).key("learner"), Keys(name).key("status")) for name in runs}
    return {name: msgspec.json.decode(status) for name, (alive, status) in found.items() if alive and status}
