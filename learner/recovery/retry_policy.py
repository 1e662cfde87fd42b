"""When a failing env is tried again, when its episode is given up, and when the run stops."""

from dataclasses import dataclass
from typing import Literal

from rollmq.schemas.wire.messages import Failure

SAME_EXCEPTION = 3  # an exception that an exact replay brings back is a bug, not an accident
GIVE_UP_EPISODE = 3
GIVE_UP_RUN = 6
GIVE_UP_REPLAY = 8  # workers lost in a row. Higher than for an env's own failures, as each may have had another cause
FORGIVE_STEPS = 100
FORGIVE_SECONDS = 60.0


@dataclass(frozen=True)
class FailureStreak:
    """One instance's failures since it last worked for a while."""

    count: int = 0
    repeats: int = 0
    step: int = -1  # at which it last failed
    delivered: int = 0  # by then
    time: float = 0.0
    verdict: Literal["retry", "new episode", "stop"] = "retry"
    wait_until: float = 0.0


def record_failure(before: FailureStreak, failure: Failure, delivered: int, now: float) -> FailureStreak:
    progress = delivered - before.delivered
    if progress >= FORGIVE_STEPS or (progress > 0 and now - before.time >= FORGIVE_SECONDS):
        before = FailureStreak()
    raised = failure.kind == "raised" and not lacked_memory(failure)
    count, repeats = before.count + 1, before.repeats + 1 if raised and failure.step == before.step else 1
    stop = failure.kind == "invalid" or repeats >= SAME_EXCEPTION or count >= GIVE_UP_RUN
    verdict: Literal["retry", "new episode", "stop"] = "retry"
    if stop or (count >= GIVE_UP_EPISODE and repeats == 1):
        verdict = "stop" if stop else "new episode"
    # After a crash the supervisor backs off; after an exception we do.
    return FailureStreak(count, repeats, failure.step, delivered, now, verdict, now + 0.5 * (count - 1) * raised)


def lacked_memory(failure: Failure) -> bool:
    """A replay brings such an exception back too, but a new episode does not."""
    return failure.summary.startswith("raised MemoryError")


@dataclass(frozen=True)
class LossStreak:
    """The workers that were lost while they held one instance, whose env was not blamed."""

    count: int = 0  # since it last delivered a step
    after_growth: int = 0  # of those whose memory had grown, since it last worked for a while
    delivered: int = 0
    gives_up: bool = False  # its replay


def record_loss(before: LossStreak, grown: bool, delivered: int) -> LossStreak:
    progress = delivered - before.delivered
    count = 1 if progress else before.count + 1
    grown = grown or (before.after_growth > 0 and not progress)  # a quick replay can die before it reports its memory
    after_growth = grown + (before.after_growth if progress < FORGIVE_STEPS else 0)
    gives_up = count >= GIVE_UP_REPLAY or (grown and after_growth >= GIVE_UP_EPISODE)
    return LossStreak(count, after_growth, delivered, gives_up)
