"""`rollmq train`."""

from pathlib import Path

import pytest

from rollmq._cli.commands.train import resume_command
from rollmq.schemas.settings import TrainSettings


def test_the_hint_to_resume_keeps_the_fleet():
    command = resume_command(
        TrainSettings(out="my run", redis="redis://:x@hub", workers=0, keys="k", envs=2), Path("my run")
    )
    assert command == "rollmq train --resume --out 'my run' --redis 'redis://***@hub' --keys k --workers 0"


@pytest.mark.parametrize(("text", "warned"), [("FALSE", 1), (".5", 1), ("(1,2)", 1), ("False", 0), ("maps/1.5", 0)])
def test_an_env_argument_that_only_looks_like_a_value_is_pointed_out(run_cli, text, warned):
    err = run_cli("train", "CartPole-v1", "--env-arg", f"x={text}", "--envs", 0, status=2).err
    assert err.count("--env-arg x is not JSON") == warned
