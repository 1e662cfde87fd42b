"""A run's lasting events and its state."""

import errno
import os
import time
from pathlib import Path
from unittest.mock import Mock

import msgspec
import pytest

import rollmq
from rollmq.learner.events import event_file, run_state
from rollmq.learner.events.event import KEPT_OF_A_KIND, MAX_TEXT, Event, EventQueue, storable
from rollmq.learner.events.event_file import EventFile, read_events
from rollmq.learner.events.run_state import RunState, pid_namespace, read_state, write_state
from rollmq.learner.events.writer import EventWriter
from rollmq.learner.training.trainer import Trainer
from support.paths import FIXTURES

SMALL = {"envs": 2, "horizon": 8, "out": "run", "set": {"epochs": 1}}
RUN, HERE = Path("run"), Path()


def test_a_folder_says_how_each_start_ended(monkeypatch):
    for _ in rollmq.iterate("CartPole-v1", iterations=4, **SMALL):
        assert read_state(RUN).state == "running"
        break
    state = read_state(RUN)
    assert (state.state, state.steps, state.share_done) == ("stopped", 16, 0.25) and "left the loop" in state.reason
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "iterate", lambda *_, **__: 1 / 0)
        rollmq.train(resume=True, out="run")
    state = read_state(RUN)
    assert (state.state, state.steps) == ("failed", 16) and state.reason.startswith("ZeroDivisionError: division")
    write_state(RUN, msgspec.structs.replace(state, state="running", reason=""))  # as a kill leaves it
    rollmq.train(resume=True, out="run")
    assert (read_state(RUN).state, read_state(RUN).reason) == ("finished", "It reached --iterations 4.")
    kinds = [event.kind for event in read_events(RUN)]
    of_the_learner = " ".join(kind for kind in kinds if kind not in ("joined", "restore"))
    assert of_the_learner == "started stopped resumed failed killed resumed finished"
    assert "joined" in kinds and read_events(RUN)[-1].steps == 64


def test_changes_of_tasks_are_events():
    for iteration in rollmq.iterate("Pendulum-v1", iterations=2, tasks=[{"x_init": 1}], **SMALL):
        if iteration.metrics["iteration"] == 1:
            iteration.set_tasks([{"x_init": 2}])
    assert [event.text for event in read_events(RUN) if event.kind == "tasks"] == [
        f"The tasks from iteration {number} on are {{'x_init': {number}}}." for number in (1, 2)
    ]


@pytest.mark.parametrize("name", ["events.jsonl", "run-state.json"])
def test_a_file_of_the_users_is_not_overwritten(name, write):
    write(f"run/{name}", "mine")
    with pytest.raises(rollmq.UsageError, match="would be overwritten"):
        rollmq.train("CartPole-v1", **SMALL)


def test_a_flood_of_one_kind_is_bounded_and_pushes_out_no_other(monkeypatch):
    monkeypatch.setattr(event_file, "MAX_APPENDED", 100)
    file = EventFile(HERE)
    file.add([Event("crash", "rare"), Event("restore", "begun", key="1", share=0.0)])
    for number in range(1000):
        file.add([Event("joined", str(number)), Event("restore", "on its way", key="1", share=number / 999)])
    crash, restore, *joined = read_events(HERE)
    assert (crash.text, restore.share, joined[-1].text, len(joined)) == ("rare", 1, "999", KEPT_OF_A_KIND)
    assert len(Path("events.jsonl").read_text().splitlines()) <= KEPT_OF_A_KIND + 103


@pytest.mark.parametrize(("damage", "notices"), [(b"", 0), (b"\r\n", 0), (b"\xff\n[]\n", 2)])
def test_a_damaged_line_costs_no_other_event_and_is_named_unless_it_is_the_unfinished_last(damage, notices):
    EventFile(HERE).add([Event("a", "", time=5.0, steps=7)])
    with open("events.jsonl", "ab") as file:
        file.write(damage + b'{"kind":"b","te')
    EventFile(HERE).add([Event("c", "")])
    first, *between, last = read_events(HERE)
    assert (first.kind, last.kind) == ("a", "c")
    assert [(one.time, one.steps, "damaged" in one.text) for one in between] == [(5, 7, True)] * notices


def test_the_files_of_format_1_are_read():
    state, events = read_state(FIXTURES / "events-1"), read_events(FIXTURES / "events-1")
    assert (state.state, state.reason) == ("stopped", "It was interrupted by Ctrl-C or a signal.")
    assert " ".join(event.kind for event in events) == "started joined joined died joined restore crash stopped"
    assert (events[3].steps, events[3].warning, events[5].share) == (3840, True, 0.5)
    assert events[6].command == "rollmq replay run/crashes/1.json"


def test_an_event_has_the_steps_at_which_it_happened_and_a_full_disk_ends_no_run(monkeypatch, caplog):
    figures, queue = {"steps": 1}, EventQueue()
    writer = EventWriter(HERE, lambda: figures)
    writer.follow(queue)
    queue.append(Event("joined", ""))
    figures["steps"] = 2
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
        writer.begin(Event("started", ""))
    writer.end("stopped", "")
    assert [(event.kind, event.steps) for event in read_events(HERE)] == [("started", 2), ("joined", 1), ("stopped", 2)]
    assert caplog.text.count("No space left") == 1


def test_any_text_can_be_stored():
    text = storable("first \udcff" + "x" * 10**6 + "last")
    assert len(text) == MAX_TEXT and text.startswith("first \\udcff") and text.endswith("last")


@pytest.mark.parametrize(
    ("pid", "namespace", "age", "state"),
    [
        (os.getpid(), None, 0, "running"),
        (2**22 + 1, None, 0, "killed"),
        (os.getpid(), None, 10**7, "killed"),  # whose pid another process has got since
        (2**22 + 1, "elsewhere", 5, "running"),
        (os.getpid(), "elsewhere", run_state.SILENT_SECONDS + 1, "killed"),
    ],
    ids=["alive", "gone", "reused", "far", "silent"],
)
def test_a_learner_that_could_not_say_that_it_ended_was_killed(pid, namespace, age, state):
    write_state(HERE, RunState("running", "", time.time() - age, "host", pid, namespace or pid_namespace()))
    assert read_state(HERE).state == state


@pytest.mark.parametrize(("name", "read"), [("events.jsonl", read_events), ("run-state.json", read_state)])
def test_a_newer_format_is_refused(name, read, write):
    write(name, '{"format": 2}\n')
    with pytest.raises(rollmq.Error, match=r"has format 2, and this rollmq reads up to 1\. Upgrade it"):
        read(HERE)
