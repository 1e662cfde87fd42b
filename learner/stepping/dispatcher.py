"""Has each call carried out once, by whichever worker holds the env, and restores lost envs. No I/O."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from rollmq.learner.collection.fleet.worker_state import RESEND_SECONDS
from rollmq.learner.collection.order_tracker import full_log_notice, max_log_bytes
from rollmq.learner.stepping.call_log import CallLog, Plan
from rollmq.learner.stepping.large_arguments import LargeArguments
from rollmq.schemas.errors import Error, ProtocolError, UsageError
from rollmq.schemas.wire import plain_values, step_messages
from rollmq.schemas.wire.messages import MAX_MESSAGE_BYTES
from rollmq.schemas.wire.orders import NOT_DETERMINISTIC
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.schemas.wire.step_messages import TRUNCATED, Answer, Call, Kind, Outcome, Request

RESTARTED = "rollmq_restarted"  # the key in the info of a step that stands for a cut, which has the reason
MAX_RESEND_SECONDS = 4.0
SLOWEST_LINK = 1e6  # bytes in a second, so that a large request is not repeated while it is on its way
REQUEST_BYTES = 32 << 20  # once a request has this much, a worker's other calls wait for the next
MAX_ARGUMENT_BYTES = MAX_MESSAGE_BYTES - 2 * REQUEST_BYTES
_OUTCOMES = {"reset": (1,), "step": (1,), "autostep": (1, 2), "access": (0,), "restore": (0,)}


class Route(NamedTuple):
    """Where a slot's env is, once it is built."""

    worker: str
    token: int
    replayable: bool


@dataclass
class _Flight:
    number: int
    calls: dict[int, Call]
    data: bytes
    resend_at: float
    resends: int = 0


@dataclass
class _Restoring:
    token: int
    plans: Iterator[Plan]
    plan: Plan | None  # None once only a fresh start is left
    reason: str  # why that would be so
    repeats_calls: bool


class Operation:
    """The calls of one step, reset or access. Each change to it is one assignment, so Ctrl-C leaves it whole."""

    def __init__(self, calls: Mapping[int, tuple[Kind, bytes]], name: str = "", sets: bool = False) -> None:
        """`name` is that of an attribute which the calls may change. Without one, an access is not logged."""
        if (size := max([len(argument) for _, argument in calls.values()], default=0)) > MAX_ARGUMENT_BYTES:
            raise UsageError(
                f"An env is given {size:,} bytes, and the limit is {MAX_ARGUMENT_BYTES:,}. Pass a path instead."
            )
        self.calls, self.name, self.sets = calls, name, sets
        self.answers: dict[int, tuple[Call | None, Answer]] = {}  # each with the call that the env really got
        self.logged: dict[int, Answer] = {}


class Dispatcher:
    """It runs in the caller's thread. The coordinator's sets `routes`, `given_up` and `doubted`, and reads the rest."""

    def __init__(self, spec: RunSpec, incarnation: str) -> None:
        self._spec, self._incarnation = spec, incarnation
        self.routes: dict[int, Route] = {}
        self.given_up: dict[int, str] = {}  # why a slot's episode is not to be repeated
        self.doubted = False  # whether the envs have been found not to repeat themselves
        large = LargeArguments()
        self.logs = [CallLog(max_log_bytes(spec), large) for _ in range(spec.slots)]
        self.operation = Operation({})
        self.notices: list[str] = []
        self.inexact_causes: list[str] = []
        self.last_episodes_suffice = False  # a replay has shown that they restore an env, without an anchor
        self.answered: Counter[str] = Counter()  # requests, by worker
        self.steps: Counter[str] = Counter()
        self._flights: dict[str, _Flight] = {}  # a worker has one request at a time
        self._numbers = itertools.count(1)
        self._current = [0] * spec.slots  # the token of the env that has had all logged calls
        self._restored_at = [0] * spec.slots  # the step at which that env was built or restored
        self._failed: dict[int, int] = {}  # the token of an env that gave no answer, whose lease is about to end
        self._restoring: dict[int, _Restoring] = {}
        self._cut: dict[int, str] = {}  # the slots that were not restored, until their next reset
        self._remarks: set[str] = set()
        self._told_of_full_log = False

    @property
    def awaited(self) -> set[int]:
        operation = self.operation
        return set(operation.calls) - set(operation.answers)

    @property
    def overdue(self) -> set[str]:
        """The workers that have not answered a request although it was repeated."""
        return {worker for worker, flight in self._flights.copy().items() if flight.resends >= 2}

    def risk_of_restoring(self, slot: int, replayable: bool) -> str:
        """Why replacing the slot's env might cost an episode, or nothing."""
        log = self.logs[slot]
        if refusal := self._why_no_replay(replayable) or log.lost:
            return refusal
        if self.doubted or self.inexact_causes:
            return "the run is not bit-exact"
        return "" if log.anchored or self.last_episodes_suffice else "its replay log no longer reaches back to a seed"

    def _why_no_replay(self, replayable: bool) -> str:
        if self._spec.no_replay:
            return "replay is off (no_replay)"
        return "" if replayable else "its env is not replayable"

    # Sending.

    def outgoing(self, now: float) -> list[tuple[str, bytes]]:
        routes, operation, flights, messages = self.routes, self.operation, self._flights, []
        for worker, flight in list(flights.items()):
            if not any(slot in routes and routes[slot].token == call.token for slot, call in flight.calls.items()):
                del flights[worker]
            elif now >= flight.resend_at:
                flight.resends += 1
                flight.resend_at = now + _patience(flight.resends, flight.data)
                messages.append((worker, flight.data))
        by_worker: dict[str, dict[int, Call]] = {}
        sizes: dict[str, int] = {}
        for slot, (kind, argument) in operation.calls.items():
            route = routes.get(slot)
            if not route or route.worker in flights or slot in operation.answers:
                continue
            if (size := sizes.get(route.worker, 0)) >= REQUEST_BYTES or self._failed.get(slot) == route.token:
                continue
            if call := self._next_call(slot, route, kind, argument):
                by_worker.setdefault(route.worker, {})[slot] = call
                sizes[route.worker] = size + len(call.argument)
        for worker, calls in by_worker.items():
            number = next(self._numbers)
            data = step_messages.encode(Request(self._incarnation, number, list(calls.values())))
            flights[worker] = _Flight(number, calls, data, now + _patience(0, data))
            messages.append((worker, data))
        return messages

    def _next_call(self, slot: int, route: Route, kind: Kind, argument: bytes) -> Call | None:
        if 0 < self._spec.recycle_steps <= self.logs[slot].steps - self._restored_at[slot]:
            self._recycle(slot, route)
        if self._current[slot] != route.token:
            if not self.logs[slot].empty:
                if len(replay := self._replay(slot, route)) > MAX_ARGUMENT_BYTES:
                    raise Error(
                        f"Slot {slot} cannot be restored: the calls that it must repeat take {len(replay):,} bytes, "
                        f"and the limit is {MAX_ARGUMENT_BYTES:,}. Give the envs paths in place of large values."
                    )
                return Call(slot, route.token, "restore", replay)
            self._current[slot] = route.token
            self.given_up.pop(slot, None)
        if slot in self._cut and kind != "access":
            if kind == "step":
                self.operation.answers[slot] = None, Answer(slot, route.token, [])
                return None
            seed, options = plain_values.decode(argument if kind == "reset" else plain_values.DEFAULT_RESET)
            seed = self.logs[slot].new_seed if seed is None else seed
            kind, argument = "reset", plain_values.encode((seed, options))
        return Call(slot, route.token, kind, argument)

    def _recycle(self, slot: int, route: Route) -> None:
        """The seeds are the caller's, so the env is restored as if it had been lost."""
        self._restored_at[slot] = self.logs[slot].steps
        if risk := self.risk_of_restoring(slot, route.replayable):
            self._remark(f"An env is not recycled in spite of recycle_steps, as that could cost an episode: {risk}")
        else:
            self._current[slot] = 0

    def _replay(self, slot: int, route: Route) -> bytes:
        log, restoring = self.logs[slot], self._restoring.get(slot)
        if not restoring or restoring.token != route.token:
            forbidden = self._why_no_replay(route.replayable)
            if reason := self.given_up.pop(slot, "") or forbidden:
                log.forget_episodes(reason)
            plans = log.plans()
            restoring = _Restoring(route.token, plans, next(plans, None), log.lost, not forbidden)
            self._restoring[slot] = restoring
        if restoring.plan:
            return step_messages.encode(restoring.plan.replay)
        log.forget_episodes(restoring.reason)
        return step_messages.encode(log.fresh_start(only_attributes=not restoring.repeats_calls))

    # Receiving.

    def receive(self, worker: str, data: bytes | memoryview) -> None:
        try:
            reply = step_messages.decode_reply(data)
        except ProtocolError as error:
            self._remark(f"Dropped a message from worker {worker:.60}: {error}")
            return
        flight, routes = self._flights.get(worker), self.routes
        if not flight or (reply.incarnation, reply.number) != (self._incarnation, flight.number):
            return
        answers = {answer.slot: answer for answer in reply.answers}
        for slot, call in flight.calls.items():
            if slot not in routes or routes[slot].token != call.token:
                continue
            if not (answer := answers.get(slot)):
                self._failed[slot] = call.token
            elif len(answer.outcomes) not in _OUTCOMES[call.kind]:
                raise ProtocolError(f"Worker {worker} answered a {call.kind} with {len(answer.outcomes)} outcomes.")
            elif call.kind != "restore":
                self.operation.answers[slot] = call, answer
            elif self._current[slot] != call.token:
                self._take_restore(slot, answer)
        self.answered[worker] += 1
        self.steps[worker] += sum(call.kind.endswith("step") for call in flight.calls.values())
        del self._flights[worker]

    def _take_restore(self, slot: int, answer: Answer) -> None:
        restoring, log = self._restoring[slot], self.logs[slot]
        where = f"slot {slot} at step {log.steps}"
        if not restoring.plan:
            if log.last:
                self._cut[slot] = restoring.reason
            self._note_inexact(f"{where} could not be restored, and starts a new episode: {restoring.reason}")
        elif answer.remark:
            restoring.reason = f"{NOT_DETERMINISTIC}, or not from `np_random` alone (on replay, {answer.remark})"
            restoring.plan = next(restoring.plans, None)
            return
        elif doubt := _doubt(restoring.plan, answer):
            longer = next(restoring.plans, None)
            if longer:
                restoring.plan = longer
                return
            self._note_inexact(f"{where} was restored from its last episodes, which came out the same, but {doubt}")
        elif not restoring.plan.anchored:
            self.last_episodes_suffice = True
        self._current[slot], self._restored_at[slot] = answer.token, log.steps
        del self._restoring[slot]

    def _note_inexact(self, cause: str) -> None:
        self.notices.append(f"The run is no longer bit-exact: {cause}")
        self.inexact_causes = [*self.inexact_causes, cause][:100]

    def _remark(self, text: str) -> None:
        if text not in self._remarks and len(self._remarks) < 100:
            self._remarks.add(text)
            self.notices.append(text)

    # Finishing.

    def result(self) -> dict[int, Answer] | None:
        """The operation's answers, once all have come. They are then in the logs."""
        operation = self.operation
        if len(operation.answers) < len(operation.calls):
            return None
        for slot, (call, answer) in operation.answers.items():
            if slot not in operation.logged:
                operation.logged[slot] = self._logged(slot, call, answer)
                if self.logs[slot].passed_limit and not self._told_of_full_log:
                    self._tell_of_full_log(slot)
        return operation.logged

    def _tell_of_full_log(self, slot: int) -> None:
        self._told_of_full_log = True
        if not self._why_no_replay(not (route := self.routes.get(slot)) or route.replayable):
            self.notices.append(full_log_notice(self._spec, slot, self.logs[slot].passed_limit == "steps"))

    def _logged(self, slot: int, call: Call | None, answer: Answer) -> Answer:
        log, operation = self.logs[slot], self.operation
        if call and call.kind == "access":
            if answer.called and operation.name:
                returned = bool(answer.raised) or answer.value != _NOTHING
                log.add_access(call.argument, operation.name, operation.sets, returned)
            return answer
        if answer.remark:
            self._remark(f"{answer.remark:.400}. Convert it in a wrapper")
        if call and call.kind != "reset":
            log.add_step(call.argument, answer.outcomes[0])
            if len(answer.outcomes) == 2:
                log.add_reset(plain_values.DEFAULT_RESET, answer.outcomes[1])
            return answer
        cut = [] if operation.calls[slot][0] == "reset" else [self._truncation(slot)]
        if call:
            log.add_reset(call.argument, answer.outcomes[0])
            self._cut.pop(slot, None)
        return replace(answer, outcomes=cut + answer.outcomes)

    def _truncation(self, slot: int) -> Outcome:
        """The step that ends an episode which cannot go on. It repeats the last observation, and has no reward."""
        last = self.logs[slot].last
        assert last
        return replace(last, reward=0.0, end=TRUNCATED, info=plain_values.encode({RESTARTED: self._cut[slot]}))


_NOTHING = plain_values.encode(None)


def _patience(resends: int, data: bytes) -> float:
    return min(RESEND_SECONDS * 2 ** min(resends, 10) / 2, MAX_RESEND_SECONDS) + len(data) / SLOWEST_LINK


def _doubt(plan: Plan, answer: Answer) -> str:
    """What a replay that has skipped episodes is known to have missed."""
    if answer.value:
        return f"the env counts {plain_values.decode(answer.value)!s:.200} across its episodes, and that was set back"
    if plan.thinned:
        return f"only the last calls of {', '.join(sorted(plan.thinned))} were repeated"
    return ""
