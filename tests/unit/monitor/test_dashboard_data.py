"""Which runs the dashboard finds, and what it says of each."""

import json
import shutil
import time
from pathlib import Path

import pytest

from rollmq._monitor import live_run, run_search
from rollmq._monitor.dashboard_data import DashboardData
from rollmq._monitor.run_search import find_runs
from rollmq.learner.events.run_state import RunState, write_state
from rollmq.schemas.errors import Error
from support.paths import FIXTURES


def copy(name, *folders):
    for folder in folders:
        shutil.copytree(FIXTURES / name, folder, dirs_exist_ok=True)


def rows(data):
    return {row["name"]: row for row in data.overview()["runs"]}


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("run-1", "finished"),
        ("run-1-box", "finished"),
        ("run-2", "finished"),
        ("run-2-native", "ended"),
        ("kept-1", "kept"),
    ],
)
def test_a_folder_of_an_earlier_release_opens(name, state):
    data = DashboardData([FIXTURES / name], {})
    row = rows(data)[name]
    assert (row["state"], row["problems"]) == (state, []) and row["time"] and row["reason"]
    details = data.details(row["id"], "")
    assert not details["problems"] and details["settings"]["algo"] in ("ppo", "dqn", "sac")
    steps, speeds = data.curves([row["id"]], ["steps_per_second"], 0, 1e9, 1)["curves"]["steps_per_second"][row["id"]][
        "points"
    ]
    released = data.state()
    assert steps[-1] == row["steps"] and released["curves"]["steps_per_second"] == list(zip(steps, speeds, strict=True))
    assert released.keys() == {"title", "runs", "curves", "notice"} and released["title"] == name


def test_the_search_finds_each_run_once_and_nothing_within_a_run(write):
    copy("run-2", "all/a", "all/a/best", "all/deep/er/a", "all/.hidden/b", "other")
    write("all/editor/settings.json", "{}")
    Path("all/link").symlink_to("a")
    Path("all/loop").symlink_to(".")
    found = find_runs([Path("all"), Path("all/a"), Path("other"), Path("later")])
    assert list(found.runs.values()) == ["all/a", "all/deep/er/a", "other"]
    assert found.notices == ["Waiting for a run in later, which does not exist yet."]


def test_a_search_that_is_cut_short_says_so(monkeypatch):
    monkeypatch.setattr(run_search, "MAX_RUNS", 2)
    copy("run-2", "all/a", "all/b", "all/c")
    found = find_runs([Path("all")])
    assert len(found.runs) == 2 and "limit of 2 runs" in found.notices[0]


def test_a_sweeps_runs_have_their_trials_verdict_and_the_settings_that_differ():
    copy("sweep-1", "sweep")
    trials = json.loads(Path("sweep/sweep.json").read_text())["trials"]
    for trial in trials:
        copy("run-2", folder := Path(f"sweep/runs/trial-{trial['number']}-seed-0"))
        settings = json.loads((folder / "settings.json").read_text())
        settings["set"]["lr"] = trial["values"]["set.lr"]
        (folder / "settings.json").write_text(json.dumps(settings))
    found = rows(DashboardData([Path("sweep")], {}))
    for trial in trials:
        row = found[f"trial-{trial['number']}-seed-0"]
        assert (row["trial"]["state"], row["differences"]) == (trial["state"], f"lr={trial['values']['set.lr']:g}")
        assert row["trial"]["score"] == (trial["runs"][0]["score"] if trial["state"] == "complete" else None)


@pytest.mark.parametrize("file", ["settings.json", "run-state.json", "events.jsonl"])
def test_a_file_that_cannot_be_read_costs_only_its_own_part(file):
    copy("run-2-native", "all/a", "all/b")
    copy("events-1", "all/a")
    Path("all/a", file).write_text('{"format": 99}')
    data = DashboardData([Path("all")], {})
    row = rows(data)["a"]
    details = data.details(row["id"], "")
    assert "Upgrade it" in " ".join([row["reason"], *row["problems"], *details["problems"]]) and row["steps"] == 192
    works = {"settings.json": details["settings"], "run-state.json": row["state"] == "stopped"}
    works["events.jsonl"] = details.get("events")
    assert [name for name, part in works.items() if not part] == [file]


def test_a_run_that_its_sweep_has_stopped_is_called_pruned():
    copy("sweep-1", "sweep")
    trial = next(one for one in json.loads(Path("sweep/sweep.json").read_text())["trials"] if one["state"] == "pruned")
    for fixture in ("run-2-native", "events-1"):
        copy(fixture, f"sweep/runs/trial-{trial['number']}-seed-0")
    (row,) = rows(DashboardData([Path("sweep")], {})).values()
    assert (row["state"], row["reason"]) == ("pruned", trial["reason"])


@pytest.mark.parametrize(("age", "speed"), [(0, 5.0), (30, None)])
def test_the_speed_of_a_silent_learner_is_not_shown_as_the_present_one(age, speed):
    copy("run-2-native", "run")
    write_state(Path("run"), RunState("running", "", time.time() - age, "far", 1, "far", present_steps_per_second=5.0))
    row = rows(DashboardData([Path("run")], {}))["run"]
    assert (row["state"], row.get("present_steps_per_second"), "paused" in row["reason"]) == ("running", speed, age > 0)


def test_events_are_sent_again_only_when_they_have_changed():
    copy("run-2", "run")
    copy("events-1", "run")
    data = DashboardData([Path("run")], {})
    first = data.details(key := rows(data)["run"]["id"], "")
    assert first["events"] and "events" not in data.details(key, first["events_stamp"])


def test_a_metric_that_is_null_is_told_from_one_that_is_absent():
    copy("run-2", "run")
    lines = [
        {"loss": None, "eval": 1},
        {"loss": 1},
        {"loss": None},
        {"loss": 2, "eval": 2},
        {"loss": None, "in": [None]},
    ]
    Path("run/metrics.jsonl").write_text("".join(json.dumps(one | {"steps": n}) + "\n" for n, one in enumerate(lines)))
    data = DashboardData([Path("run")], {})
    key = rows(data)["run"]["id"]
    for _ in range(2):  # the last line is read again
        found = data.curves([key], ["loss", "eval", "in/0"], 0, 9, 1)
        assert {name: runs[key] for name, runs in found["curves"].items()} == {
            "loss": {"points": [[1, 3], [1, 2]], "nulls": [2, 4]},
            "eval": {"points": [[0, 3], [1, 2]], "nulls": []},
            "in/0": {"points": [[], []], "nulls": [4]},
        }
        assert (sorted(found["names"]), found["end"]) == (["eval", "in/0", "loss"], 4)
    assert data.state()["curves"].keys() == {"loss", "eval"}


def test_a_state_that_cannot_be_read_gives_that_as_the_reason():
    copy("run-2", "run")
    Path("run/run-state.json").write_text("{")
    row = rows(DashboardData([Path("run")], {}))["run"]
    assert row["state"] == "unknown" and "run-state.json is damaged" in row["reason"]


def test_a_learner_that_gives_no_status_is_not_said_to_have_ended():
    copy("run-2", "run")
    write_state(Path("run"), RunState("running", "", time.time(), "far", 1, "far"))
    data = DashboardData([Path("run"), Path("run/")], {})
    assert data.details(rows(data)["run"]["id"], "")["problems"] == [
        "The learner gives no status at present, so its workers are not shown. "
        "It may be paused, or its Redis may be out of reach."
    ]
    assert data.overview()["title"] == "run"


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ("finished", "It finished at .*, after 1,200 steps. Because."),
        ("stopped", "It was stopped at .*, after 1,200 steps. Because."),
        ("failed", "It failed at .*, after 1,200 steps. Because."),
        ("running", "It was last seen at .*, after 1,200 steps. The learner .* has fallen silent.*"),
    ],
)
def test_the_status_of_a_run_that_has_ended_says_how_and_when(state, words):
    copy("run-2", "run")
    write_state(Path("run"), RunState(state, "Because.\nTraceback", 1e9, "far", 1, "far", steps=1200))
    with pytest.raises(Error, match=f"^No learner is running in run. {words}$") as raised:
        live_run.status(Path("run"), {})
    assert "2001-09-0" in str(raised.value)
