"""Follows the envs of a lost worker or a resumed run until they deliver steps again, for the run's list of events."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from rollmq.learner.collection.fleet.worker_state import WorkerState
from rollmq.learner.events.event import Event
from rollmq.schemas.wire.messages import Restore

LOOK_SECONDS = 0.1
EVENT_SECONDS = 1.0


@dataclass
class _Loss:
    key: str
    envs: str  # in words
    at: float
    pending: dict[int, int]  # the steps that each slot had delivered by then
    told_at: float


class RestoreEvents:
    def __init__(self, delivered: Callable[[int], int]) -> None:
        self._delivered = delivered
        self._losses: list[_Loss] = []
        self._looked_at = 0.0

    def note_loss(self, worker: WorkerState, slots: Iterable[int], now: float) -> None:
        key = f"{worker.identity.name} {worker.report.serial}"  # one that was silent may come back
        self._follow(key, f"envs of worker {worker.label}", slots, now)

    def note_resume(self, incarnation: str, slots: Iterable[int], now: float) -> None:
        self._follow(incarnation, "envs of the resumed run", slots, now)

    def _follow(self, key: str, envs: str, slots: Iterable[int], now: float) -> None:
        if pending := {slot: self._delivered(slot) for slot in slots}:
            self._losses.append(_Loss(key, envs, now, pending, now))

    def news(self, workers: Mapping[str, WorkerState], now: float) -> list[Event]:
        if not self._losses or now - self._looked_at < LOOK_SECONDS:
            return []
        self._looked_at = now
        restores = {one.slot: one for worker in workers.values() for one in worker.report.restores}
        events = [self._news_of(loss, restores, now) for loss in self._losses]
        self._losses = [loss for loss in self._losses if loss.pending]
        return list(filter(None, events))

    def _news_of(self, loss: _Loss, restores: Mapping[int, Restore], now: float) -> Event | None:
        loss.pending = {slot: steps for slot, steps in loss.pending.items() if self._delivered(slot) == steps}
        if not loss.pending:
            text = f"The {loss.envs} deliver steps again, after {now - loss.at:.1f} s."
            return Event("restore", text, key=loss.key, share=1.0)
        own = [restores[slot] for slot in loss.pending if slot in restores]
        if not own or now - loss.told_at < EVENT_SECONDS:
            return None
        last, loss.told_at = max(own, key=lambda one: one.steps - one.step), now
        text = f"Restoring the {loss.envs}: slot {last.slot} is at step {last.step:,} of {last.steps:,}."
        return Event("restore", text, key=loss.key, share=min(last.step / max(last.steps, 1), 0.99))
