"""`rollmq train`."""

from pathlib import Path

from rollmq._cli.commands.train import resume_command
from rollmq.schemas.settings import TrainSettings


def test_the_hint_to_resume_keeps_the_fleet():
    command = resume_command(
        TrainSettings(out="my run", redis="redis://:x@hub", workers=0, keys="k", envs=2), Path("my run")
    )
    assert command == "rollmq train --resume --out 'my run' --redis 'redis://***@hub' --keys k --workers 0"
