"""Writes a run's events and its state on a thread of its own, so that a slow disk holds up nothing else."""

import logging
import os
import socket
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from rollmq.learner.events.event import Event, EventQueue, storable
from rollmq.learner.events.event_file import EventFile
from rollmq.learner.events.run_state import RunState, State, pid_namespace, read_state, write_state
from rollmq.schemas.errors import Error

log = logging.getLogger("rollmq")

EVENT_SECONDS, STATE_SECONDS = 0.25, 2.0


class EventWriter:
    """It writes nothing before `begin`, so that a run which never starts leaves nothing behind."""

    def __init__(self, folder: Path, figures: Callable[[], dict[str, Any]]) -> None:
        """`figures` returns the state's steps, share and speed. It is called on the writer's thread."""
        self._folder, self._figures, self._file = folder, figures, EventFile(folder)
        self._queue, self._created = EventQueue(), time.time()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._main, name="rollmq-events", daemon=True)
        self._has_warned = False

    def follow(self, events: EventQueue) -> None:
        """Takes what is in this queue, and whatever any thread adds to it."""
        self._queue, events.steps = events, lambda: self._figures()["steps"]

    def begin(self, first: Event) -> None:
        if self._thread.ident is None:
            first = msgspec.structs.replace(first, time=self._created, steps=self._figures()["steps"])
            self._write([*self._earlier_kill(), self._stamped(first)], self._state("running", ""))
            self._thread.start()

    def end(self, state: State, reason: str) -> None:
        if self._thread.ident is not None:
            self._closing.set()
            self._thread.join()
            last = self._stamped(Event(state, reason, warning=state == "failed"))
            final = msgspec.structs.replace(
                self._state(state, last.text), present_steps_per_second=None, seconds_left=None
            )
            if state == "finished":  # which --stop-at may make it early
                final = msgspec.structs.replace(final, share_done=1.0)
            self._write([*self._take(), last], final)

    def _earlier_kill(self) -> list[Event]:
        """This learner holds the folder, so one that never said that it ended is dead."""
        try:
            earlier = read_state(self._folder)
        except Error:
            return []
        if not earlier or earlier.state not in ("running", "killed"):
            return []
        text = earlier.reason or f"The learner (host {earlier.host}, pid {earlier.pid}) ended without a word."
        return [Event("killed", text, warning=True, time=earlier.time, steps=earlier.steps)]

    def _main(self) -> None:
        state_at = time.monotonic() + STATE_SECONDS
        while not self._closing.wait(EVENT_SECONDS):
            if is_due := time.monotonic() >= state_at:
                state_at = time.monotonic() + STATE_SECONDS
            self._write(self._take(), self._state("running", "") if is_due else None)

    def _take(self) -> list[Event]:
        return [self._stamped(self._queue.popleft()) for _ in range(len(self._queue))]

    def _stamped(self, event: Event) -> Event:
        texts = {name: storable(getattr(event, name)) for name in ("text", "key", "command")}
        if not event.time:
            event = msgspec.structs.replace(event, time=time.time(), steps=self._figures()["steps"])
        return msgspec.structs.replace(event, **texts, time=round(event.time, 3))

    def _state(self, state: State, reason: str) -> RunState:
        here = storable(socket.gethostname()), os.getpid(), pid_namespace()
        return RunState(state, reason, round(time.time(), 3), *here, **self._figures())

    def _write(self, events: list[Event], state: RunState | None) -> None:
        """A run is worth more than its events, so it goes on without them."""
        try:
            self._folder.stat()  # one that the user has removed is not made again
            if events:
                self._file.add(events)
            if state:
                write_state(self._folder, state)
        except OSError as error:
            if not self._has_warned:
                log.warning("Cannot write the run's events and state to %s: %s", self._folder, error.strerror)
            self._has_warned = True


def ending(error: BaseException) -> tuple[State, str]:
    """The state of a run that this has ended early, and the reason."""
    if isinstance(error, GeneratorExit):
        return "stopped", "Its program left the loop of `rollmq.iterate`."
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return "stopped", "It was interrupted by Ctrl-C or a signal."
    if isinstance(error, Error):
        return "failed", str(error)
    return "failed", f"{type(error).__name__}: {error}\n{''.join(traceback.format_exception(error))}".rstrip()
