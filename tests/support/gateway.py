"""Feeds external simulators' events to a gateway's episode tracker, without sockets."""

from rollmq.schemas.batch import Batch
from rollmq.schemas.spaces.spaces_file import read_spaces
from rollmq.schemas.wire.orders import Order
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.gateway import row_queue
from rollmq.workers.gateway.episode_tracker import EpisodeTracker
from support.external import PAIR


def new_tracker(multi_agent=False, **order):
    return EpisodeTracker(
        RunSpec(slots=0),
        read_spaces(PAIR | {"multi_agent": multi_agent}),
        Order(1, 1, stream=64, **order),
        {},
    )


def enter(tracker, *events):
    results = []
    for event in events:
        results.append(tracker.enter("c", event, pending_actions := []))
        tracker.answer(pending_actions)
    return results


def taken(tracker):
    return Batch(
        row_queue.to_rows(tracker.row_queue.take(tracker.row_queue.cut_rows)[0], tracker.layouts[0], 0),
        tracker.layouts[0],
    )
