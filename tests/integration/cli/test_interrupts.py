"""Ctrl-C and SIGKILL leave no process behind, and a run that resumes exactly."""

import re
import signal
from pathlib import Path

import pytest

import rollmq
from rollmq.learner.storage.run_folder import read_checkpoint
from rollmq.workers.supervision.process_tree import process_tree
from support.envs.single_agent import notes
from support.forking import FRESH_PYTHON
from support.paths import ENVS
from support.processes import until
from support.training import metrics

FAULTY = (f"{ENVS}:FaultyCartPole", "--env-arg", "folder=.", "--envs", 4)


@pytest.mark.slow
def test_ctrl_c_and_sigkill_leave_nothing_behind_and_resume_exactly(cli, tag, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(temporary := tmp_path_factory.mktemp("t")))
    Path("settings.toml").write_text(
        "horizon = 8\nsteps = 1920\ncheckpoint-seconds = 0.2\n[set]\nepochs = 9\nlr = 0.01\n"
    )
    slow = ("--env-arg", "seconds=0.001")  # so that the run is still going when the signals come
    flags = ("--config", "settings.toml", "--set", "epochs=1", "--out", "run", "--workers", 2)
    train = cli("train", *FAULTY, *slow, *flags, python=FRESH_PYTHON)
    until(lambda: len(metrics("run")) > 5)
    train.signal(signal.SIGINT)
    assert "Saved a checkpoint" in train.wait(130).err and "Traceback" not in train.err
    assert not process_tree(tag) and sorted(notes(".", "closed")) == sorted(notes(".", "built"))
    done = len(metrics("run"))
    assert read_checkpoint(Path("run"))[0].state.iteration == done

    train = cli("train", "--resume", "--out", "run", "--workers", 1, python=FRESH_PYTHON)
    until(lambda: len(metrics("run")) > done + 3)
    train.signal(signal.SIGKILL)
    until(lambda: not process_tree(tag) and not list(temporary.glob("rollmq-*")), 20, "the orphans to go")
    assert sorted(notes(".", "closed")) == sorted(notes(".", "built"))

    summary = (train := cli("train", "--resume", "--out", "run", "--json")).summary()
    unbroken = rollmq.train(FAULTY[0], env_args={"folder": "."}, envs=4, config="settings.toml", set={"epochs": 1})
    assert (summary["steps"], summary["weights_sha256"]) == (1920, unbroken.weights_sha256)
    assert (
        re.search(r"100% +1,920 steps +[\d,.]+ steps/s +return [\d.]+ +\S+ left\n", train.err)
        and "\x1b" not in train.err
    )

    evaluation = cli("eval", "run", "--episodes", 7, "--json").summary()
    assert evaluation["episodes"] == 7 and evaluation["mean_return"] == evaluation["mean_length"] > 8
    assert (
        cli("sample", "CartPole-v1", "--policy", "run", "--envs", 2, "--steps", 1000, "--json").summary()["steps"]
        == 1024
    )
    assert "made for other spaces" in cli("eval", "run", "Acrobot-v1").wait(2).err


@pytest.mark.fresh_interpreter
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stop_during_start_up_closes_what_was_built(cli, tag, number):
    hanging = ("--env-arg", "fault=reset:hang", "--env-arg", "child=true")
    sample = cli("sample", *FAULTY, *hanging, "--workers", 1)
    until(lambda: notes(".", "faults"))
    sample.signal(number)
    sample.wait(130 if number == signal.SIGINT else -number)
    until(lambda: not process_tree(tag), 20, "the orphans to go")
    assert len(notes(".", "closed")) == 4 and "Traceback" not in sample.err
