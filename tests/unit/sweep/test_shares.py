"""How a fleet's processes are dealt out among the lanes."""

from rollmq._sweep.fleet.shares import Dealer
from rollmq.schemas.wire.sweep_messages import Offer


def dealt(lanes, *offers):
    dealer = Dealer(lanes, envs=8, timeout=10)
    for offer in offers:
        dealer.hear(offer, now=0)
    dealer.expire(now=0)
    return dealer


def test_processes_are_spread_evenly_and_a_newcomer_moves_none():
    dealer = dealt(3, Offer("a", 4), Offer("b", 1), Offer("a", 4), Offer("c", 1))
    assert dealer.shares.procs == {"a": (2, 1, 1), "b": (0, 1, 0), "c": (0, 0, 1)}


def test_too_few_processes_serve_fewer_lanes_in_full():
    dealer = dealt(3, Offer("a", 3, max_slots=4))
    assert dealer.shares.procs == {"a": (2, 1, 0)}
    assert [dealer.is_served(lane) for lane in range(3)] == [True, False, False]


def test_a_lane_that_loses_its_machine_gets_a_spare_process_but_none_that_is_needed():
    dealer = dealt(2, Offer("a", 1), Offer("b", 1), Offer("c", 1), Offer("d", 1))
    for name in "bd":
        dealer.hear(Offer(name, 1), now=5)
    dealer.expire(now=11)
    assert dealer.shares.procs == {"b": (1, 0), "d": (0, 1)}
    dealer.hear(Offer("d", 1), now=15)
    dealer.expire(now=16)
    assert dealer.shares.procs == {"d": (0, 1)} and not dealer.is_served(0)
