"""A gateway's data message: a fragment for each client, with a note by which the learner knows what it has had."""

from collections.abc import Sequence
from operator import attrgetter

from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.wire.orders import ClientNote, Fragment, Lease, LogSegment, Order, Position
from rollmq.workers.gateway.client_state import as_ranges
from rollmq.workers.gateway.row_queue import Share
from rollmq.workers.gateway.transition import Transition, to_rows
from rollmq.workers.rollout.fragments import FragmentGroup


def fragments_of(
    shares: Sequence[Share], layouts: list[PolicyLayouts], lease: Lease, order: Order, start: int
) -> FragmentGroup:
    """`start` is the number of steps that the gateway has sent before."""
    fragments: list[Fragment] = []
    by_policy: list[list[Transition]] = [[] for _ in layouts]
    for share in shares:
        transitions, counts = sorted(share.transitions, key=attrgetter("policy", "slot", "agent")), [0] * len(layouts)
        for transition in transitions:
            by_policy[transition.policy].append(transition)
            counts[transition.policy] += transition.steps
        losses, numbers = share.tally.losses, share.tally.numbers
        note = ClientNote(
            client=share.client.name,
            name=share.client.label,
            versions=share.versions,
            rows=tuple([transition.events[0] for transition in transitions if transition.events]),
            events=tuple(as_ranges(share.tally.events)),
            dropped=tuple(numbers.get("dropped", ())),
            late_rewards=tuple(numbers.get("late", ())),
            expired=tuple(numbers.get("expired", ())),
        )
        fragments.append(
            Fragment(
                slot=lease.slot,
                token=lease.token,
                start=start,
                end=Position(start + share.steps, flush_epoch=order.flush_epoch, order=order.number),
                rows=tuple(counts),
                log_segment=LogSegment((), (), ()),
                dropped=losses.get("dropped", 0),
                late_rewards=losses.get("late", 0),
                expired=losses.get("expired", 0),
                client=note,
            )
        )
        start += share.steps
    rows = [to_rows(transitions, one, lease.slot) for transitions, one in zip(by_policy, layouts, strict=True)]
    return FragmentGroup(tuple(fragments), rows, layouts)
