"""Where envs run. A pool takes calls and gives back the results of whichever are ready."""

import queue
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from rollmq.schemas.wire.orders import Task
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.factory import Factory
from rollmq.workers.envs.handle import NO_OBSERVER, EnvHandle, EnvObserver, Verdict, failure_of
from rollmq.workers.supervision.watchdog import BUILD, CALLS, CLOSE, SLOT, Watchdog

Calls = Iterable[tuple[Any, Any]]  # each an instance, of which only `slot` is read, with an argument or a result


class Pool(Protocol):
    """A slot has at most one call under way, except that a build or `close` may queue behind it."""

    def submit(self, call: int, calls: Calls) -> None: ...

    def results(self, wait: float) -> Iterator[tuple[int, Calls]]:
        """Results by call; an EnvFailure for one that failed. Each must be used before the next is taken."""

    def close(self, slots: Iterable[int]) -> None:
        """Closes these envs, and returns when they are closed."""

    def inspect(self, tasks: Sequence[Task]) -> Verdict:
        """What watching the envs has shown so far."""


class InlinePool:
    """Envs in the worker's own thread, so all are ready at once."""

    def __init__(
        self, factory: Factory, spec: RunSpec, watchdog: Watchdog, observer: EnvObserver = NO_OBSERVER
    ) -> None:
        self._factory, self._spec, self.watchdog, self._observer = factory, spec, watchdog, observer
        self.envs: dict[int, EnvHandle] = {}
        self._queues: list[list[tuple[Any, Any]]] = [[], [], [], []]

    def submit(self, call: int, calls: Calls) -> None:
        self._queues[call] += calls

    def results(self, wait: float) -> Iterator[tuple[int, Calls]]:
        # Envs are built one at a time, so that the worker can send a heartbeat in between. Resets run before steps,
        # so that an env which was just reset can be in the same forward pass as the others.
        for call, waiting in enumerate(self._queues):
            if waiting:
                taken = waiting[: 1 if call == BUILD else None]
                del waiting[: len(taken)]
                if call == BUILD and (slot := taken[0][0].slot) not in self.envs:
                    self.envs[slot] = EnvHandle(self._factory, slot, self._spec, self._observer)
                yield call, self._run(call, taken)
                return

    def _run(self, call: int, calls: list[tuple[Any, Any]]) -> Calls:
        envs, cells = self.envs, self.watchdog.cells
        self.watchdog.enter(call, calls[0][0].slot)
        for caller, argument in calls:
            slot = cells[SLOT] = caller.slot
            try:
                result = envs[slot].calls[call](argument)  # for STEP, this is `env.step(action)`
            except (Exception, SystemExit) as error:
                result = failure_of(error, CALLS[call])
            yield caller, result
        self.watchdog.leave()

    def close(self, slots: Iterable[int]) -> None:
        closing = dict.fromkeys(slots)
        for waiting in self._queues if closing else ():
            waiting[:] = [item for item in waiting if item[0].slot not in closing]
        for slot in reversed(closing):  # the observer watches the first env, and would turn to each next one
            if handle := self.envs.pop(slot, None):
                self.watchdog.enter(CLOSE, slot)
                handle.close()
        self.watchdog.leave()

    def inspect(self, tasks: Sequence[Task]) -> Verdict:
        if self._observer.trial_due:
            self._observer.run_trial(tasks)
        return self._observer.verdict()


class ThreadPool:
    """A thread for each env, which builds, steps and closes it: sockets and SQLite like to stay in one."""

    def __init__(
        self, factory: Factory, spec: RunSpec, watchdog: Watchdog, observer: EnvObserver = NO_OBSERVER
    ) -> None:
        self._factory, self._spec, self._watchdog, self._observer = factory, spec, watchdog, observer
        self._threads: dict[int, tuple[threading.Thread, queue.SimpleQueue]] = {}
        self._results: queue.SimpleQueue = queue.SimpleQueue()
        self._under_way: dict[Any, int] = {}  # oldest first
        self._oldest: Any = None

    def submit(self, call: int, calls: Calls) -> None:
        for caller, argument in calls:
            if caller.slot not in self._threads:
                inbox: queue.SimpleQueue = queue.SimpleQueue()
                handle = EnvHandle(self._factory, caller.slot, self._spec, self._observer)
                self._threads[caller.slot] = (
                    threading.Thread(target=_named(self._serve, caller.slot), args=(handle, inbox), daemon=True),
                    inbox,
                )
                self._threads[caller.slot][0].start()
            self._under_way[caller] = call
            self._threads[caller.slot][1].put((call, caller, argument))
        self._show_oldest()

    def _serve(self, handle: EnvHandle, inbox: queue.SimpleQueue) -> None:
        while job := inbox.get():
            call, caller, argument = job
            try:
                result = handle.calls[call](argument)
            except (Exception, SystemExit) as error:
                result = failure_of(error, CALLS[call])
            self._results.put((call, caller, result))
        handle.close()

    def results(self, wait: float) -> Iterator[tuple[int, Calls]]:
        try:
            while True:
                call, caller, result = self._results.get(timeout=wait)
                if self._under_way.pop(caller, None) is not None:
                    self._oldest = None if caller is self._oldest else self._oldest
                    yield call, [(caller, result)]
                wait = 0
        except queue.Empty:
            self._show_oldest()

    def _show_oldest(self) -> None:
        """A thread cannot be stopped, so the supervisor must time the oldest call and end the whole worker."""
        if not self._under_way:
            self._watchdog.leave()
        elif self._oldest is not (oldest := next(iter(self._under_way))):
            self._oldest = oldest
            self._watchdog.enter(self._under_way[oldest], oldest.slot)

    def close(self, slots: Iterable[int]) -> None:
        closing = {slot: self._threads.pop(slot) for slot in slots if slot in self._threads}
        self._under_way = {caller: call for caller, call in self._under_way.items() if caller.slot not in closing}
        for _, inbox in closing.values():
            inbox.put(None)
        for slot, (thread, _) in closing.items():
            self._watchdog.enter(CLOSE, slot)
            thread.join()
        self._oldest = None
        self._show_oldest()

    def inspect(self, tasks: Sequence[Task]) -> Verdict:
        if self._observer.trial_due:
            finished: list[tuple] = []
            while self._under_way.keys() - {caller for _, caller, _ in finished}:
                finished.append(self._results.get())
            self._observer.run_trial(tasks)
            self._oldest = None
            for result in finished:
                self._results.put(result)
        return self._observer.verdict()


def _named(function: Callable[..., None], slot: int) -> Callable[..., None]:
    """Puts the slot on the thread's stack, which is all that is left after a segfault."""

    def run(*arguments: Any) -> None:
        function(*arguments)

    run.__code__ = run.__code__.replace(co_name=f"thread_of_slot_{slot}")
    return run


def crashed_slot(dump: str) -> int | None:
    """From faulthandler's dump of all threads."""
    found = re.search(r"^Current thread.*\n(?: .*\n)*? .* in thread_of_slot_(\d+)$", dump, re.MULTILINE)
    return int(found[1]) if found else None
