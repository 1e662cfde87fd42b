"""`rollmq check`, which tries an env in a process of its own."""

import json

import pytest

from support.envs.single_agent import notes
from support.paths import ENVS

FAULTY = (f"{ENVS}:FaultyCartPole", "--env-arg", "folder=.", "--envs", 4)


@pytest.mark.parametrize(
    ("arguments", "verdicts", "words"),
    [
        (["CartPole-v1"], {"spaces": True, "replay": True, "close": True}, "steps/s"),
        ([*FAULTY[:3], "--env-arg", "noise=true"], {"replay": False}, "not deterministic"),
        ([f"{ENVS}:Remembers"], {"replay": False}, "keep no state across a seeded reset"),
        (
            [f"{ENVS}:OutOfBounds"],
            {"spaces": False, "replay": True, "close": False},
            "obs[0] was 3.0, outside [0.0, 2.0]",
        ),
        ([*FAULTY[:3], "--env-arg", "fault=build:segfault"], {"runs": False}, "SIGSEGV"),
        ([*FAULTY[:3], "--no-replay"], {"replay": None}, "skipped"),
        ([*FAULTY[:3], "--env-arg", "replayable=false"], {"replay": None}, "skipped"),
    ],
)
def test_check(cli, arguments, verdicts, words):
    out = cli("check", *arguments, "--json").wait(int(False in verdicts.values())).out
    assert {name: json.loads(out)[name]["passed"] for name in verdicts} == verdicts and words in out
    if None in verdicts.values():
        assert len(notes(".", "built")) == 1
