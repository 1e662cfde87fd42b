"""One thing that has happened to a run."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable

import msgspec

KEPT_OF_A_KIND = 200  # so that a thousand workers that join do not push out one crash
MAX_TEXT = 4000


class Event(msgspec.Struct, frozen=True, omit_defaults=True):
    kind: str  # docs/reference/run-folder.md lists them
    text: str
    warning: bool = False  # which the terminal shows too
    key: str = ""  # a later event of this kind and key takes this one's place, as work goes on
    share: float | None = None  # of that work, from 0 to 1
    command: str = ""  # that the user may want to run
    # These are set when it joins the queue.
    time: float = 0.0
    steps: int = 0


Notices = list[str | Event]  # a plain text is a warning of the kind "notice"


def as_event(notice: str | Event) -> Event:
    return notice if isinstance(notice, Event) else Event("notice", notice, warning=True)


class EventQueue(deque[Event]):
    """Events on their way to the run's folder. Any thread may append one."""

    def __init__(self) -> None:
        super().__init__(maxlen=10_000)  # a Sampler has no folder, so nothing takes its events
        self.steps: Callable[[], int] = int

    def append(self, event: Event) -> None:
        super().append(msgspec.structs.replace(event, time=time.time(), steps=self.steps()))


def kept(events: Iterable[Event]) -> list[Event]:
    """The newest of each kind, oldest first, without those that others have replaced."""
    newest = {(event.kind, event.key or index): event for index, event in enumerate(events)}
    counts: Counter[str] = Counter()
    result = []
    for event in reversed(newest.values()):
        counts[event.kind] += 1
        if counts[event.kind] <= KEPT_OF_A_KIND:
            result.append(event)
    return result[::-1]


def storable(text: str) -> str:
    """Valid UTF-8 of bounded length. Both ends stay, because a traceback's last line says the most."""
    text = text.encode(errors="backslashreplace").decode()
    return text if len(text) <= MAX_TEXT else f"{text[: MAX_TEXT // 2]}\n...\n{text[5 - MAX_TEXT // 2 :]}"
