"""Scores, seeds, pruning, failures and resumes."""

import contextlib
import json
import math
import shutil
import statistics
import tomllib
from pathlib import Path

import pytest

from rollmq._sweep.folder import SweepFolder
from rollmq._sweep.run_process import _cause
from rollmq._sweep.scoring import at_tenths, stages
from rollmq.schemas.errors import Error
from support.paths import FIXTURES
from support.training import metrics

CLIP = "set.clip = { low = 0.01, high = 1.0 }"
THREE = "horizon = { choices = [1, 2, 3] }"


def peak(settings, at):
    return {"mean_return": at - abs(settings["set"]["clip"] - 0.7) + settings["seed"]}


def by_horizon(result, key):
    return {trial["values"]["horizon"]: trial[key] for trial in result.trials}


def test_a_score_is_the_mean_over_seeds_and_the_best_settings_are_written(sweep):
    def script(settings, at):
        return {"mean_return": at * settings["horizon"] + settings["seed"]}

    result = sweep(THREE, "--seed", 4, "--seeds", 3, "--parallel", 2, "--tensorboard", "--envs", 2, script=script)
    assert "only 3 combinations" in result.err and result.side_by_side == 2
    assert sorted((run["horizon"], run["seed"]) for run in result.started) == [
        (h, s) for h in (1, 2, 3) for s in (4, 5, 6)
    ]
    assert all(run["tensorboard"] for run in result.started)
    table = [line.split()[1:] for line in result.out.splitlines()[:4]]
    assert table == [["state", "mean_return", "std", "horizon"], *(["complete", f"{h}5", "1", h] for h in "321")]
    assert result.out.endswith("rollmq train CartPole-v1 --config out/best.toml\n")
    assert tomllib.loads(Path("out/best.toml").read_text()) == {"seed": 4, "envs": 2, "horizon": 3}


@pytest.mark.parametrize(
    ("flags", "scores"),
    [
        (("--eval-every", 40), [-8, -16, -24]),
        (("--metric", "policies/a/loss", "--direction", "min"), [1, 2, 3]),
        (("--metric", "task_returns/1"), [3, 2, 1]),
    ],
)
def test_the_metric_and_its_direction(flags, scores, sweep):
    def script(settings, at):
        size = settings["horizon"]
        line = {"mean_return": 0, "policies": {"a": {"loss": size}}, "task_returns": [0, size]}
        return line | ({} if at % 4 else {"eval/mean_return": -at * size})

    assert [trial["score"] for trial in sweep(THREE, "--json", *flags, script=script).summary["trials"]] == scores


@pytest.mark.parametrize("direction", ["max", "min"])
def test_a_trial_that_fails_or_has_no_score_neither_wins_nor_ends_the_sweep(direction, sweep):
    def script(settings, at):
        if settings["horizon"] == 1 and settings["seed"] == 1:
            raise Error("Its process died of SIGSEGV.")
        return {2: {"mean_return": math.nan if at == 10 else 99}, 3: {"mean_retur": 1}}.get(
            settings["horizon"], {"mean_return": 5}
        )

    result = sweep("horizon = { low = 1, high = 4 }", "--json", "--seeds", 2, "--direction", direction, script=script)
    assert by_horizon(result, "score") == {1: None, 2: None, 3: None, 4: 5}
    reasons = by_horizon(result, "reason")
    assert reasons[1] == "Seed 1: Its process died of SIGSEGV." and "last mean_return is NaN" in reasons[2]
    assert "never reported mean_return. Did you mean 'mean_retur'?" in reasons[3]
    assert result.err.count(" failed. ") == 3 and "horizon = 4" in Path(result.summary["best_config"]).read_text()


def test_a_sweep_in_which_all_fail_says_so(sweep):
    result = sweep(THREE, "--metric", "success_rate", status=1)
    assert "All 3 trials failed" in result.err and result.out.count("failed") == 3
    assert not Path("out/best.toml").exists()


@pytest.mark.parametrize(
    ("status", "lines", "cause"),
    [
        (1, ["Error: The loss is nan.", "  more"], "The loss is nan."),
        (1, ["Traceback (most recent call last):", '  File "a.py"', "KeyError: 'a'", "bye"], "KeyError: 'a'"),
        (-9, ["Error: printed by the env"], "Its process died of SIGKILL."),
        (0, [], "Its process exited with status 0."),
    ],
)
def test_the_cause_of_a_failure(status, lines, cause):
    assert _cause(status, lines) == cause


def test_stages_are_tenths_of_each_seed_but_the_end_of_the_last():
    curves = {"iteration": [(30, 1), (60, 2), (90, 3)], "eval": [(60, 7.0)]}
    assert at_tenths(curves, "eval", 100, None) == (None, None, None, *[7.0] * 6)
    assert at_tenths(curves, "steps", 1, 5) == (30, 30, 60, 60, 90, 90)
    first, second = (None,) * 8 + (1.0, 2.0), (5.0,) * 10
    assert stages([first, second], seeds=2) == {9: 1.0, 10: 2.0, 19: 3.0}


@pytest.mark.parametrize("direction", ["max", "min"])
def test_trials_behind_the_median_are_pruned_and_lose_their_other_seeds(direction, sweep):
    result = sweep(CLIP, "--json", "--prune", "--seeds", 2, "--trials", 10, "--direction", direction, script=peak)
    sign, complete = 1 if direction == "min" else -1, []
    for trial in result.trials:
        merit = sign * abs(trial["values"]["set.clip"] - 0.7)
        behind = len(complete) >= 5 and merit < statistics.median(complete)
        assert trial["state"] == ("pruned" if behind else "complete")
        complete += [merit] * (not behind)
        if behind:
            assert trial["score"] is None and not Path(f"out/runs/trial-{trial['trial']}-seed-1").exists()
            assert len(metrics(f"out/runs/trial-{trial['trial']}-seed-0")) == 3
    assert len(complete) < 10


def test_the_search_turns_away_from_values_that_fail(sweep):
    def script(settings, at):
        return peak(settings, at) if settings["set"]["clip"] > 0.4 else {}

    clips = [trial["values"]["set.clip"] for trial in sweep(CLIP, "--json", "--trials", 20, script=script).trials]
    assert min(clips[:10]) < 0.4 and sum(clip > 0.4 for clip in clips[10:]) >= 5


def test_a_stopped_and_extended_sweep_is_the_unbroken_one(sweep):
    def interrupted(settings, at):
        if settings["out"].endswith("trial-2-seed-1") and at == 5:
            raise KeyboardInterrupt
        return peak(settings, at)

    flags = ("--seeds", 2, "--prune", "--envs", 2)
    stopped = sweep(CLIP, *flags, "--trials", 4, "--workers", 1, script=interrupted, status=130)
    assert "Continue with: rollmq sweep --resume --out out --workers 1" in stopped.err
    resumed = sweep(None, "--resume", env=None, script=peak).started
    assert [(Path(run["out"]).name, run["resume"]) for run in resumed[:2]] == [
        ("trial-2-seed-1", True),
        ("trial-3-seed-0", False),
    ]
    sweep(CLIP, *flags, "--trials", 12, "--resume", script=peak)
    sweep(CLIP, *flags, "--trials", 12, script=peak, out="unbroken")
    for name in ("sweep.json", "best.toml"):
        assert Path("out", name).read_text() == Path("unbroken", name).read_text()
    assert not sweep(None, "--resume", "--wait", 5).started


def test_a_resume_refuses_what_would_change_the_scores(sweep):
    Path("tasks.json").write_text('[{"goal": 1}]')
    sweep(THREE, "--trials", 2, "--set", "lr=0.1", "--tasks", "tasks.json")
    before = Path("out/sweep.json").read_text()
    assert "already holds a sweep" in sweep(THREE, status=2).err
    for space, flags, message in [
        ("horizon = { choices = [1, 2] }", (), "horizon in the space was"),
        (f"{THREE}\n{CLIP}", (), "set.clip in the space was unset"),
        (None, ("--set", "lr=0.2"), "--set lr was 0.1 and is now 0.2"),
        (None, ("--steps", 5), "--steps was unset and is now 5"),
        (None, ("--seeds", 2), "--seeds was 1"),
        (None, ("--direction", "min"), "--direction was"),
        (None, ("--trials", 1), "already has 2 trials"),
    ]:
        assert message in sweep(space, "--resume", *flags, status=2).err
    assert "ENV was CartPole-v1" in sweep(None, "--resume", env="Acrobot-v1", status=2).err
    Path("tasks.json").write_text('[{"goal": 2}]')
    assert "its tasks has other contents" in sweep(None, "--resume", status=2).err
    assert Path("out/sweep.json").read_text() == before


def test_nothing_of_the_users_is_overwritten(sweep):
    Path("mine").mkdir()
    Path("mine/best.toml").write_text("mine")
    assert "holds best.toml but no sweep" in sweep(THREE, "--resume", out="mine", status=2).err
    sweep(THREE, "--trials", 1)
    Path("out/best.toml").write_text("edited")
    result = sweep(None, "--resume", "--trials", 3)
    assert Path("out/best.toml").read_text() == "edited" and "--config out/configs/trial-0.toml" in result.out


def test_a_trackers_password_reaches_the_runs_and_no_file(sweep, monkeypatch):
    monkeypatch.setattr("rollmq._monitor.trackers.destinations.check_installed", lambda *_: None)
    uri = "http://me:s3cret@tracker.invalid"
    assert sweep(THREE, "--trials", 1, "--mlflow", uri).started[0]["mlflow"] == uri
    assert not [path for path in Path("out").rglob("*.*") if "s3cret" in path.read_text()]
    assert "Add --mlflow URI" in sweep(None, "--resume", "--trials", 2, status=2).err


def test_two_sweeps_cannot_share_a_folder(sweep):
    with contextlib.closing(SweepFolder(Path("out"), resume=False)):
        assert "Another sweep or learner is running in out" in sweep(THREE, "--resume", status=1).err


def test_a_folder_of_format_1_is_resumed(sweep):
    shutil.copytree(FIXTURES / "sweep-1", "out")
    stored = json.loads(Path("out/sweep.json").read_text())
    result = sweep(None, "--resume", "--json", env=None, script=lambda *_: {"mean_return": 0})
    assert {trial["state"] for trial in stored["trials"]} == {"complete", "failed", "pruned", "unfinished"}
    for before, after in zip(stored["trials"], result.trials, strict=False):
        assert after["values"] == before["values"] and before["state"] in (after["state"], "unfinished")
    assert len(result.trials) == stored["plan"]["trials"]
    assert Path("out/best.toml").read_bytes() == (FIXTURES / "sweep-1/best.toml").read_bytes()

    Path("out/sweep.json").write_text(json.dumps(stored | {"format": 2}))
    assert "reads up to 1. Upgrade it" in sweep(None, "--resume", status=1).err
    Path("out/sweep.json").write_text("{")
    assert "sweep.json is damaged" in sweep(None, "--resume", status=1).err


def test_all_trials_are_evaluated_on_the_same_episodes(sweep):
    def script(settings, at):
        return {"eval/mean_return": at}

    result = sweep("envs = { choices = [4, 32] }", "--eval-every", 50, script=script)
    assert [settings["eval_envs"] for settings in result.started] == [4, 4]
    assert sweep(None, "--resume", env=None).started == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--metric", "mean_retrun"), "Did you mean 'mean_return'"),
        (("--metric", "eval/succes_rate", "--eval-every", 9), "Did you mean 'eval/success_rate'"),
        (("--eval-every", 2049, "--steps", 2000), "Lower --eval-every"),
    ],
)
def test_a_score_that_no_run_would_have_is_refused_before_any_training(flags, message, sweep):
    result = sweep("set.epochs = { choices = [1, 2] }", *flags, status=2)
    assert message in result.err and not result.started
