"""How many steps each worker of a stream may make, so that workers slow down before rows go stale."""

import math
from collections.abc import Collection

from rollmq.learner.member import Member

MAX_AHEAD_BYTES = 256 << 20
MAX_OUTSIDE_STEPS = 1 << 16


def share_out(members: Collection[Member], batch: int, missing: int, spare: int) -> None:
    """`missing` steps are awaited, and `spare` more are welcome. No worker holds more than its part of a batch."""
    instances = sum(len(member.tokens) for member in members)
    room = missing + spare - sum(member.credit for member in members if member.tokens)
    for member in members:
        if member.tokens:
            part = math.ceil(batch * len(member.tokens) / instances)
            # Credit that a slow worker sits on must not hold up the batch.
            credit = min(part, max(member.credit + room, missing))
            if credit > member.credit:
                member.credit, member.stale, room = credit, True, room - (credit - member.credit)


def open_to(gateways: Collection[Member], missing: int, room: int) -> None:
    """Outside simulators cannot be slowed, so their rows are taken while there is `room`: returns need them all."""
    for member in gateways:
        credit = max(missing, room // len(gateways))
        # Where there is room, a rough figure spares a plan for each parcel.
        if not (credit // 2 <= member.credit <= 2 * credit if credit > missing else member.credit == credit):
            member.credit, member.stale = credit, True
