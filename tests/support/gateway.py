"""Feeds external simulators' events to a gateway's episode tracker, without sockets."""

import collections
import weakref

from rollmq.schemas.batch import Batch
from rollmq.schemas.spaces.spaces_file import read_spaces
from rollmq.schemas.wire.orders import Order
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.gateway.client_state import ClientState
from rollmq.workers.gateway.episode_tracker import EpisodeTracker
from rollmq.workers.gateway.transition import to_rows
from support.external import PAIR

_clients = weakref.WeakKeyDictionary()  # the one client of each tracker


def new_tracker(multi_agent=False, spaces=PAIR, **order):
    return EpisodeTracker(
        RunSpec(slots=0),
        read_spaces(spaces | {"multi_agent": multi_agent}),
        Order(1, 1, **{"stream": 64} | order),
        {},
    )


def enter(tracker, *events):
    results = []
    for event in events:
        results.append(tracker.enter(_clients.setdefault(tracker, ClientState("c")), event, pending_actions := []))
        tracker.answer(pending_actions)
    return results


def losses(tracker):
    """Those that have not been taken."""
    clients = tracker.row_queue._clients
    return sum((collections.Counter(client.tally.losses) for client in clients), collections.Counter())


def taken(tracker, steps=None):
    shares = tracker.row_queue.take(steps := steps or tracker.row_queue.cut_rows, steps)
    transitions = sorted((one for share in shares for one in share.transitions), key=lambda one: (one.slot, one.agent))
    return Batch(to_rows(transitions, tracker.layouts[0], 0), tracker.layouts[0])
