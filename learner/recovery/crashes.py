"""Gathers what is known of an env's failure into a crash, and has it saved. It does no I/O itself."""

from collections import deque
from collections.abc import Callable
from functools import partial

from rollmq.learner.collection.fleet.membership import Membership
from rollmq.learner.collection.fleet.worker_state import WorkerState
from rollmq.learner.collection.order_tracker import OrderTracker
from rollmq.learner.recovery.crash_file import Calls, Crash, Steps
from rollmq.learner.stepping.step_tracker import StepTracker
from rollmq.schemas.errors import Error
from rollmq.schemas.fingerprint import Fingerprint
from rollmq.schemas.wire import step_messages
from rollmq.schemas.wire.messages import Failure
from rollmq.schemas.wire.orders import MAX_TRACE_BYTES, Trace, joined
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.schemas.wire.step_messages import Entry

BURST, BURST_SECONDS = 5, 10.0  # thousands of envs may fail at once, and saving holds up the fleet


class Crashes:
    def __init__(self, spec: RunSpec, membership: Membership, order_tracker: OrderTracker) -> None:
        self._spec, self._membership, self._order_tracker = spec, membership, order_tracker
        self.save: Callable[[Crash], str] | None = None  # it returns the command that replays the crash
        self._saved_at: deque[float] = deque(maxlen=BURST)

    def keep(self, worker: WorkerState, failure: Failure, ends_run: bool, now: float) -> tuple[str, str]:
        """Returns the words to add to the failure's notice, and the command. Both are empty where nothing is due."""
        in_burst = len(self._saved_at) == BURST and now - self._saved_at[0] < BURST_SECONDS
        if not self.save or (in_burst and not ends_run):
            return "", ""
        try:
            if not (crash := self._gather(worker, failure)):
                return "", ""
            self._saved_at.append(now)
            command = self.save(crash)
        except Error as error:
            return f". No crash file was saved: {error}", ""
        return f". To repeat {'it' if crash.complete else 'the steps known to precede it'}: {command}", command

    def _gather(self, worker: WorkerState, failure: Failure) -> Crash | None:
        """None for a failure that is a fault of the settings, or of the policy."""
        known = self._membership.exactness.fingerprint
        crash = partial(
            Crash,
            summary=failure.summary,
            kind=failure.kind,
            slot=failure.slot,
            host=worker.identity.host,
            traceback=failure.traceback,
            replayable=worker.report.replayable,
            spec=self._spec,
            fingerprint=Fingerprint(known.name).merged(worker.fingerprint or worker.report.fingerprint or known),
            spaces=self._membership.spaces,
        )
        if failure.call == "build":
            return None if failure.kind == "invalid" else crash(step=max(failure.step, 0))
        if isinstance(self._order_tracker, StepTracker):
            calls = _calls(self._order_tracker, failure)
            return crash(step=max(failure.step, 0), calls=calls) if calls else None
        if failure.trace:
            return crash(step=failure.trace.step, steps=self._steps(failure.trace))
        if failure.kind == "invalid":
            return None
        history = self._order_tracker.histories[failure.slot]
        delivered = Trace(history.position.flush_epoch, history.position.step, joined(history.log))
        has_log = history.log and self._has_order_of(delivered)
        return crash(step=delivered.step, complete=False, steps=self._steps(delivered) if has_log else None)

    def _has_order_of(self, trace: Trace) -> bool:
        return any(order.flush_epoch == trace.flush_epoch for order in self._order_tracker.orders)

    def _steps(self, trace: Trace) -> Steps:
        indices = {task for reset in trace.log.resets for task in reset.tasks if isinstance(task, int)}
        tasks = next((one.tasks for one in self._order_tracker.orders if one.flush_epoch == trace.flush_epoch), ())
        if not all(-len(tasks) <= index < len(tasks) for index in indices):
            raise Error("the run has changed its tasks since")
        return Steps(trace.step, trace.log, {index: tasks[index] for index in sorted(indices)})


def _calls(tracker: StepTracker, failure: Failure) -> Calls | None:
    """The caller waits for the failed call, so its thread leaves this env's log alone."""
    dispatcher, slot = tracker.dispatcher, failure.slot
    if slot not in dispatcher.awaited or (failure.kind == "invalid" and not failure.call):
        return None
    replays = [plan.replay for plan in dispatcher.logs[slot].plans()]
    if not (fitting := [one for one in replays if len(step_messages.encode(one)) <= MAX_TRACE_BYTES]):
        raise Error(f"the env's calls are no longer known, or take over {MAX_TRACE_BYTES:,} bytes")
    return Calls(fitting[-1], Entry(*dispatcher.operation.calls[slot]))
