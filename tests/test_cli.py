import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, metrics, until
from envs import notes

import rollmq
from rollmq._config.loading import gather
from rollmq.learner.storage.run_folder import read_checkpoint
from rollmq.schemas.settings import TrainSettings
from rollmq.workers.envs.factory import resolve
from rollmq.workers.supervision.process_tree import process_tree

ENVS = ROOT / "tests/envs.py"
NOTED = (f"{ENVS}:Noted", "--env-arg", "folder=.", "--envs", 4)


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "rollmq", "--help"], capture_output=True, text=True
    )
    assert "train" in result.stdout and not re.search(r"\b(torch|numpy|pyarrow|gymnasium|redis|zmq)\b", result.stderr)


def test_ctrl_c_and_sigkill_leave_nothing_behind_and_resume_exactly(cli, tag, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(temporary := tmp_path_factory.mktemp("t")))
    Path("settings.toml").write_text(
        "horizon = 8\nsteps = 1920\ncheckpoint-seconds = 0.2\n[set]\nepochs = 9\nlr = 0.01\n"
    )
    slow = ("--env-arg", "seconds=0.001")  # so that the run is still going when the signals come
    train = cli(
        "train", *NOTED, *slow, "--config", "settings.toml", "--set", "epochs=1", "--out", "run", "--workers", 2
    )
    until(lambda: len(metrics("run")) > 5)
    train.signal(signal.SIGINT)
    assert "Saved a checkpoint" in train.wait(130).err and "Traceback" not in train.err
    assert not process_tree(tag) and sorted(notes(".", "closed")) == sorted(notes(".", "built"))
    done = len(metrics("run"))
    assert read_checkpoint(Path("run"))[0].state.iteration == done

    train = cli("train", "--resume", "--out", "run", "--workers", 1)
    until(lambda: len(metrics("run")) > done + 3)
    train.signal(signal.SIGKILL)
    until(lambda: not process_tree(tag) and not list(temporary.glob("rollmq-*")), 20, "the orphans to go")
    assert sorted(notes(".", "closed")) == sorted(notes(".", "built"))

    summary = (train := cli("train", "--resume", "--out", "run", "--json")).summary()
    unbroken = rollmq.train(NOTED[0], env_args={"folder": "."}, envs=4, config="settings.toml", set={"epochs": 1})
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


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stop_during_start_up_closes_what_was_built(cli, tag, number):
    hanging = ("--env-arg", "fault=reset:hang", "--env-arg", "child=true")
    sample = cli("sample", *NOTED, *hanging, "--workers", 1)
    until(lambda: notes(".", "faults"))
    sample.signal(number)
    sample.wait(130 if number == signal.SIGINT else -number)
    until(lambda: not process_tree(tag), 20, "the orphans to go")
    assert len(notes(".", "closed")) == 4 and "Traceback" not in sample.err


def test_a_terminal_gets_a_bar():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "rollmq", "sample", "CartPole-v1", "--steps", "2048", "--workers", "1"]
    subprocess.run(command, stderr=theirs, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}, check=True)
    shown = os.read(ours, 1 << 16).decode()
    assert "━" in shown and "steps/s" in shown


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["train", "CartPol-v1", "--out", "run"], 2, "Did you mean: `CartPole`"),
        (["sample", "CartPole-v1", "--env-arg", "colour=red"], 1, "unexpected keyword argument 'colour'"),
        (["sample", f"{ENVS}:wordy"], 1, r"observation_space\['inner'\]\[1\] is a .*Text"),
        (["sample", "CartPole-v1", "--step", "5"], 2, "--steps"),
        (["sample", "CartPole-v1", "--env-arg", "colour"], 2, "takes KEY=VALUE"),
        (["broker", "--redis", "localhost:6379"], 2, "redis://HOST:PORT"),
        (["eval", "nowhere"], 2, "holds no run"),
    ],
)
def test_bad_input_gets_one_message(cli, arguments, status, message):
    command = cli(*arguments).wait(status)
    assert (
        len(re.findall(message, command.err)) >= 1
        and command.err.count("Error") <= 2
        and "Traceback" not in command.err
    )
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("missing.py:make", "no file .*missing.py"),
        (f"{ENVS}:Countr", "Did you mean 'Counter'"),
        (str(ENVS), "Name the function"),
        ("no_such_package:make", "Cannot import no_such_package"),
        ("ale_py:ALE/Pong-v5", r'pip install "\.\[atari\]"'),
    ],
)
def test_an_env_that_cannot_be_found(env, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(rollmq.UsageError, match=message):
        resolve(env, {})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stepz": 5}, "Unknown setting 'stepz'. Did you mean 'steps'"),
        ({"set": {"epoch": 5}}, "Did you mean 'epochs'"),
        ({"lr": 0.1}, "--set lr="),
        ({"set": {"gamma": 2}}, "gamma cannot be 2"),
        ({"algo": "dqqn"}, "Did you mean 'dqn'"),
        ({"envs": 0}, "envs cannot be 0"),
        ({"workers": 0}, "needs the --redis URL"),
        ({"lag": 65}, "lag cannot be 65"),
        ({"device": "cuda:99"}, "Cannot use --device cuda:99"),
        ({"env_args": {"x": object()}}, "must be JSON"),
        ({"resume": True}, "needs --out"),
        ({"config": "missing.toml"}, "Cannot read missing.toml"),
    ],
)
def test_wrong_settings_are_refused_before_anything_starts(settings, message):
    with pytest.raises(rollmq.UsageError, match=message):
        rollmq.iterate("CartPole-v1", **settings)


def test_a_config_file_as_people_save_it():
    path, text = Path("a.toml"), 'steps = 1e5\nmax-episode-steps = "7"\n[env_args]\nname = "é"\n'
    for data in (text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig")):
        path.write_bytes(data)
        assert gather(TrainSettings, {"config": path}) == {
            "steps": 100_000,
            "max_episode_steps": 7,
            "env_args": {"name": "é"},
        }
    for data, message in [
        (text.encode("utf-16"), "Save it as UTF-8"),
        (b"steps = \n", "line 1"),
        (b"no-replay = true\nno_replay = false", "given twice"),
        (b"#" * (2 << 20), "over the limit"),
        (b"a = " + b"[" * 9999, "not valid TOML"),
    ]:
        path.write_bytes(data)
        with pytest.raises(rollmq.UsageError, match=message):
            gather(TrainSettings, {"config": path})


@pytest.mark.parametrize(
    ("arguments", "verdicts", "words"),
    [
        (["CartPole-v1"], {"spaces": True, "replay": True, "close": True}, "steps/s"),
        ([*NOTED[:3], "--env-arg", "noise=true"], {"replay": False}, "not deterministic"),
        ([f"{ENVS}:Remembers"], {"replay": False}, "keep no state across a seeded reset"),
        (
            [f"{ENVS}:OutOfBounds"],
            {"spaces": False, "replay": True, "close": False},
            "obs[0] was 3.0, outside [0.0, 2.0]",
        ),
        ([*NOTED[:3], "--env-arg", "fault=build:segfault"], {"runs": False}, "SIGSEGV"),
        ([*NOTED[:3], "--no-replay"], {"replay": None}, "skipped"),
        ([*NOTED[:3], "--env-arg", "replayable=false"], {"replay": None}, "skipped"),
    ],
)
def test_check(cli, arguments, verdicts, words):
    out = cli("check", *arguments, "--json").wait(int(False in verdicts.values())).out
    assert {name: json.loads(out)[name]["passed"] for name in verdicts} == verdicts and words in out
    if None in verdicts.values():
        assert len(notes(".", "built")) == 1
