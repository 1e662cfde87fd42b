"""Takes in workers' data messages: each once, in order, and only the fragments whose lease is still held."""

import hmac
import math

from msgspec.structs import replace

from rollmq.learner.collection.fleet.membership import Membership
from rollmq.learner.collection.fleet.profiler import Profiler
from rollmq.learner.collection.fleet.worker_state import WorkerState
from rollmq.learner.collection.order_tracker import OrderTracker, RowRange
from rollmq.learner.memory import SMALLER_BATCH, check_fit, order_needs
from rollmq.schemas.errors import ProtocolError
from rollmq.schemas.rows import Rows
from rollmq.schemas.wire import data_messages
from rollmq.schemas.wire.data_messages import Frames
from rollmq.schemas.wire.messages import CREDIT_BYTES, DataMessage
from rollmq.schemas.wire.orders import NOT_DETERMINISTIC
from rollmq.schemas.wire.run_spec import RunSpec


class Ingest:
    def __init__(self, spec: RunSpec, membership: Membership, order_tracker: OrderTracker, profiler: Profiler) -> None:
        self._spec, self._membership, self._order_tracker, self._profiler = spec, membership, order_tracker, profiler
        self.bytes_per_step = 1.0  # in the last message
        self._told_of_full_log = self._checked_first_order = False
        self._episodes_held = -1, 0  # the number of an order for whole episodes, and the bytes that have come for it

    def accept(self, frames: Frames, now: float) -> bool:
        """True if the message added to the run's history."""
        membership = self._membership
        try:
            message = data_messages.decode_header(frames)
        except ProtocolError as error:
            membership.notices.append(f"Dropped a message from an unknown sender: {error}")
            return False
        worker = membership.workers.get(message.worker)
        if message.incarnation != membership.learner.incarnation or not worker:
            return False
        if not hmac.compare_digest(message.ticket.encode(), worker.identity.ticket.encode()):
            membership.notices.append(f"Dropped a message in the name of worker {worker.label}, which did not send it")
            return False
        if message.number != worker.received + 1:
            return False  # a repeat, or one that overtook a lost message and will be sent again
        worker.heard_at = now
        worker.note_arrival(message.number, now)
        worker.unacknowledged_bytes += sum(map(len, frames))
        worker.needs_assignment |= worker.unacknowledged_bytes >= CREDIT_BYTES // 4
        worker.needs_assignment |= worker.is_gateway  # whose clients keep their events until it hears
        if not worker.admitted or not any(worker.holds(one.slot, one.token) for one in message.fragments):
            return False
        try:
            rows = data_messages.decode_rows(message, frames, membership.layouts)
            self._check_memory(rows)
            self._note_work(worker, message, frames, now)
            for cause in message.inexact_causes:
                membership.exactness.note(f"{cause:.600}")
            self._add_fragments(worker, message, rows)
        except ProtocolError as error:
            membership.refuse(worker, f"it sent a malformed data message: {error}")
            return False
        if self._order_tracker.full_log and worker.report.replayable and not self._told_of_full_log:
            self._told_of_full_log = True
            membership.notices.append(self._order_tracker.full_log)
        return True

    def _check_memory(self, rows: list[Rows]) -> None:
        """For what could not be known when the order was given: the spaces, or the length of the episodes."""
        if not (orders := self._order_tracker.orders):
            return
        order = orders[0]
        if not self._checked_first_order:
            self._checked_first_order = True
            check_fit(order_needs(self._spec, self._membership.layouts, order, len(orders) - 1), SMALLER_BATCH)
        if order.episodes:
            number, held = self._episodes_held
            held = held * (number == order.number) + sum(sum(one.sizes.values()) for one in rows)
            self._episodes_held = order.number, held
            needs = {f"2 copies of a batch of {order.episodes:,} episodes, which have not all ended yet": 2 * held}
            check_fit(needs, "Collect fewer episodes, or shorten them with --max-episode-steps.")

    def _note_work(self, worker: WorkerState, message: DataMessage, frames: Frames, now: float) -> None:
        self._profiler.note_work(message.worker, *message.seconds)
        if steps := sum(map(self._spec.steps_in, message.fragments)):
            worker.credit, worker.stepped_at = max(worker.credit - steps, 0), now
            self.bytes_per_step = max(sum(message.sizes), sum(map(len, frames))) / steps

    def _add_fragments(self, worker: WorkerState, message: DataMessage, rows: list[Rows]) -> None:
        starts = [0] * len(rows)
        for fragment in message.fragments:
            stops = [start + count for start, count in zip(starts, fragment.rows, strict=True)]
            if worker.holds(fragment.slot, fragment.token):
                if fragment.inexact_reason and self._membership.exactness.code_differs:
                    reworded = fragment.inexact_reason.replace(NOT_DETERMINISTIC, "its env's code is not what it was")
                    fragment = replace(fragment, inexact_reason=reworded)
                self._order_tracker.add(fragment, RowRange(fragment.slot, rows, starts, stops))
                worker.steps += self._spec.steps_in(fragment)
                worker.build_seconds.setdefault(fragment.token, math.inf)  # until a report says how long it took
                if reason := fragment.inexact_reason:
                    self._membership.notices.append(f"An episode was cut, and the run is no longer bit-exact: {reason}")
            starts = stops
        self._order_tracker.fill_from_backlog()
