"""How a fleet's processes are dealt out among the lanes, and what a sweep does without them."""

import math
from types import SimpleNamespace

from rollmq._cli.commands import sweep as command
from rollmq._sweep.fleet import worker_lanes
from rollmq._sweep.fleet.shares import Dealer
from rollmq.schemas.errors import Error
from rollmq.schemas.wire.sweep_messages import Offer, Shares
from rollmq.workers.supervision.launch_spec import Launch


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


def test_a_machine_serves_a_run_then_a_sweep_then_a_run_again(monkeypatch):
    events = []

    class Supervisor:
        alive, error = True, None

        def __init__(self, heartbeat):
            pass

        def add_workers(self, launch, count):
            self.run = launch.run
            events.append((launch.run, count, launch.wait))

        def close(self):
            events.append(f"close {self.run}")

    control = SimpleNamespace(offer=lambda offer: None)
    monkeypatch.setattr(worker_lanes, "Supervisor", Supervisor)
    processes = worker_lanes._Processes(Launch(env=None, redis="", run="r", wait=9), lambda: None)

    def hear(shares, holder="a sweep"):
        events.clear()
        control.shares, control.holder = lambda: shares, lambda: holder
        worker_lanes._follow_sweep(control, Offer("me", 3), "r", processes)
        return events

    processes.arrange({"r": 3})
    assert not hear(Shares({})) and not hear(Shares({"me": (3, 1)}))
    assert hear(Shares({"me": (3, 0)})) == ["close r", ("r/0", 3, math.inf)]
    assert hear(Shares({"me": (2, 1)})) == ["close r/0", ("r/0", 2, math.inf), ("r/1", 1, math.inf)]
    assert hear(None, holder=None) == [], "Redis may only have been emptied"
    assert sorted(hear(None, holder="a learner")[:2]) == ["close r/0", "close r/1"] and events[2:] == [("r", 3, 9)]


def test_a_trial_that_loses_its_workers_has_not_failed(sweep, monkeypatch):
    lacks = ["", "workers"]

    def script(settings, at):
        if at == 5 and settings["run"] == "default/0":
            lacks.reverse()
        if at == 6 and settings["run"] == "default/0":
            raise Error("No worker came.")
        return {"mean_return": 1}

    monkeypatch.setattr(command, "SharedFleet", lambda *_: SimpleNamespace(lacks=lacks.__getitem__, close=lambda: None))
    flags = ("--redis", "redis://memory.invalid", "--workers", 0, "--parallel", 2, "--json")
    result = sweep("horizon = { low = 1, high = 9 }", "--trials", 2, *flags, script=script)
    assert [(run["run"], run["resume"]) for run in result.started] == [
        ("default/0", False),
        ("default/1", False),
        ("default/1", True),
    ]
    assert [trial["state"] for trial in result.trials] == ["complete", "complete"]

    lacks[1] = "workers"
    result = sweep(None, "--resume", "--trials", 4, "--wait", 0.001, *flags, status=1)
    assert "Waited 0.001 s (--wait) for workers" in result.err and not result.started
