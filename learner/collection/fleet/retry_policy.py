"""When a failing env is tried again, when its episode is given up, and when the run stops."""

from dataclasses import dataclass
from typing import Literal

from rollmq.schemas.wire.messages import Failure

SAME_EXCEPTION = 3  # an exception that an exact replay brings back is a bug, not an accident
GIVE_UP_EPISODE = 3
GIVE_UP_RUN = 6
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
    raised = failure.kind == "raised"
    count, repeats = before.count + 1, before.repeats + 1 if raised and failure.step == before.step else 1
    stop = failure.kind == "invalid" or repeats >= SAME_EXCEPTION or count >= GIVE_UP_RUN
    verdict: Literal["retry", "new episode", "stop"] = "retry"
    if stop or (count >= GIVE_UP_EPISODE and repeats == 1):
        verdict = "stop" if stop else "new episode"
    # After a crash the supervisor backs off; after an exception we do.
    return FailureStreak(count, repeats, failure.step, delivered, now, verdict, now + 0.5 * (count - 1) * raised)
