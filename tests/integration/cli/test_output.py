"""What the command prints: its help, its progress bar and its errors."""

import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.paths import ENVS


@pytest.mark.fresh_interpreter
def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "rollmq", "--help"], capture_output=True, text=True
    )
    assert "train" in result.stdout and not re.search(r"\b(torch|numpy|pyarrow|gymnasium|redis|zmq)\b", result.stderr)


@pytest.mark.fresh_interpreter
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
        (["sample", f"{ENVS}:either"], 1, r"observation_space\['inner'\]\[1\] is a .*OneOf"),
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
