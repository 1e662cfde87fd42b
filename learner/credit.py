"""How many steps each worker of a stream may make, so that workers slow down before rows go stale."""

import math
from collections.abc import Collection

from rollmq.learner.member import Member

MAX_AHEAD_BYTES = 256 << 20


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
