"""What a worker's protocol drives in a gateway, in place of the rollout loop: it takes orders and cuts fragments."""

import gc
import socket
import sys
import threading
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from rollmq.schemas.errors import EnvError, Error
from rollmq.schemas.graphs import Network
from rollmq.schemas.messages import EnvSpaces, Extras, Failure, Fragment, Lease, Order, Page, Position, RunSpec
from rollmq.schemas.rows import MASK, Layouts
from rollmq.workers.cutting import Cut
from rollmq.workers.factories import Factory
from rollmq.workers.gateway.book import Book
from rollmq.workers.gateway.front import Front
from rollmq.workers.gateway.tray import as_columns
from rollmq.workers.host import Host, fault
from rollmq.workers.launch import Doors
from rollmq.workers.pulse import BUILD


class Outlet:
    """It outlives a learner, so that clients find its ports open."""

    building = replayable = False
    uncut_steps = 0  # `run` is given the credit before these, and compares them itself

    def __init__(self, doors: Doors, factory: Factory | None) -> None:
        self._doors, self._factory = doors, factory
        sys.setswitchinterval(0.0005)  # a cut must not keep clients from their actions
        gc.set_threshold(20_000)  # waiting rows are many objects and no garbage
        self._front = Front(*(socket.socket(fileno=fd) if fd >= 0 else None for fd in doors.fds), self._paused)  # type: ignore[call-arg, arg-type]
        self._front.on_rows, self._due = self._note_rows, threading.Event()
        self.failures: dict[int, Failure] = {}
        self.built: dict[int, float] = {}
        self.spaces: EnvSpaces | None = None
        self.order: Order | None = None
        self._book: Book | None = None
        self._lease: Lease | None = None
        self.steps = self._credit = 0

    def join(self, spec: RunSpec) -> "Outlet":
        self.spec = spec
        self.spaces = _spaces_of(self._factory, spec) if self._factory else self._doors.spaces
        return self

    def close(self) -> None:
        with self._front.lock:
            self.order = self._book = self._lease = None
            self._credit = 0
        self._front.take_up(None)

    def open(self, leases: Sequence[Lease]) -> None:
        """The lease is a block of slot numbers, with no history."""
        for lease in leases:
            self._lease, self.built = lease, {lease.token: 0.0}

    def drop(self, slots: list[int]) -> None:
        if self._lease and self._lease.slot in slots:
            self._lease = None

    @property
    def layouts(self) -> list[Layouts]:
        return self._book.layouts if self._book else []

    @property
    def working(self) -> bool:
        return bool(self._book and self._lease)

    def owes(self, order: Order) -> bool:
        return bool(order.stream and self._lease and self.spaces)

    def abandon(self) -> None:
        pass

    def begin(self, order: Order, networks: Mapping[str, Network], earlier: Sequence[Order] = ()) -> None:
        if order is self.order:
            return
        assert self.spaces
        with self._front.lock:
            self.order = order
            if self._book:
                self._book.follow(order, networks)
            else:
                self._book = Book(self.spec, self.spaces, order, networks)
                self._front.take_up(self._book)

    def run(self, seconds: float, credit: int = sys.maxsize) -> None:
        if not self._front.alive:
            raise Error("The gateway's ports have failed")
        with self._front.lock:
            was_paused, self._credit = self._paused(), credit
            self._due.clear()
            self._note_rows()
        if was_paused:
            self._front.wake()
        if credit > 0:
            self._due.wait(seconds)

    def settle(self) -> bool:
        """What waits in the tray is cut whatever the credit, because nobody else could send it."""
        if self._credit != sys.maxsize:
            self._credit = sys.maxsize
            self._front.take_up(None)
        return True

    def _paused(self, more: int = 0) -> bool:
        return bool(self._book and self.spec.pause and self._book.tray.steps + more >= self._credit)

    def _note_rows(self) -> None:
        if self._book and 0 < min(self._credit, _cut_rows(self._book)) <= self._book.tray.steps:
            self._due.set()

    @property
    def cut_due(self) -> bool:
        return self._due.is_set()

    def cut(self) -> list[Cut]:
        book, lease = self._book, self._lease
        if not (book and lease) or self._credit <= 0:
            return []
        with self._front.lock:
            taken, counts = book.tray.take(_cut_rows(book))
            self._credit -= (steps := sum(row.steps for row in taken))
        if not taken and not counts.total():
            return []
        rows = [as_columns([r for r in taken if r.policy == i], one, lease.slot) for i, one in enumerate(book.layouts)]
        end = Position(self.steps + steps, era=book.order.era, order=book.order.number)
        fragment = Fragment(lease.slot, lease.token, self.steps, end, tuple(map(len, rows)), Page((), (), ()))
        notes = {"dropped": counts["dropped"], "late_rewards": counts["late"], "expired": counts["expired"]}
        self.steps = end.step
        widths = [
            [part.columns[key].shape[1] if key in part.columns else 0 for key in (MASK, "state")] for part in rows
        ]
        return [Cut((replace(fragment, **notes),), rows, tuple(Extras(*pair) for pair in widths))]


def _cut_rows(book: Book) -> int:
    """A batch is made of whole fragments, so a large one would swell it, and its update with it."""
    return min(book.tray.cut_rows, max(book.order.stream // 4, 64))


def _spaces_of(factory: Factory, spec: RunSpec) -> EnvSpaces:
    host = Host(factory, 0, spec)
    try:
        return host.calls[BUILD](None).spaces
    except Exception as error:
        problem = fault(error, "build")
        raise EnvError(f"The env of --spaces-from {problem.summary}", traceback=problem.traceback) from None
    finally:
        host.close()
