"""The messages by which a sweep shares one fleet among its trials. docs/reference/wire-format.md specifies them.

A sweep holds the run's name as a learner would. Its trials run in lanes, each of which is a run of its own.
"""

from typing import Annotated

from msgspec import Meta, Struct

from rollmq.schemas.wire.orders import Whole


class Offer(Struct, frozen=True, tag="offer"):
    """From one `rollmq worker` command to the sweep: the processes that it may run."""

    name: str
    procs: Annotated[int, Meta(ge=1, le=1 << 16)]
    max_slots: Whole | None = None  # of each


class Shares(Struct, frozen=True, tag="shares"):
    """From the sweep to all `rollmq worker` commands: by an offer's name, how many processes are to serve each lane."""

    procs: dict[str, tuple[Whole, ...]]


def lane_name(run: str, lane: int) -> str:
    return f"{run}/{lane}"
