"""`rollmq check`, which tries an env in a process of its own."""

import json

import pytest

from support.envs.single_agent import notes
from support.paths import ENVS
from support.user_files import env_file

FAULTY = (f"{ENVS}:FaultyCartPole", "--env-arg", "folder=.", "--envs", 4)


@pytest.mark.parametrize(
    ("arguments", "verdicts", "words"),
    [
        (["CartPole-v1"], {"spaces": True, "replay": True, "copies": True, "close": True}, "steps/s"),
        ([*FAULTY[:3], "--env-arg", "noise=true"], {"replay": False}, "not deterministic"),
        ([f"{ENVS}:Remembers"], {"replay": False}, "keep no state across a seeded reset"),
        ([f"{ENVS}:Remembers", "--no-replay"], {}, "no reset sets self.resets back"),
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


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"t": "gym.hidden"}, "shares state"),
        ({"top": "import threading\nLOCK = threading.Lock()", "init": "LOCK.acquire()"}, "did not finish"),
    ],
)
def test_check_runs_two_copies_side_by_side(cli, write, parts, words):
    write("env.py", env_file(**parts))
    found = json.loads(cli("check", "env.py:make", "--step-timeout", 3, "--json").wait(1).out)
    assert found["replay"]["passed"] and not found["copies"]["passed"]
    assert words in found["copies"]["detail"] and "--env-concurrency processes" in found["copies"]["detail"]


def test_check_does_not_blame_sharing_for_an_env_that_differs_from_itself(cli, write):
    write("env.py", env_file(top="import os", reward="os.urandom(1)[0]"))
    found = json.loads(cli("check", "env.py:make", "--json").wait(1).out)
    assert not found["replay"]["passed"]
    assert found["copies"]["detail"] == "one copy alone did not repeat itself, so two could not be compared"


def test_check_can_seed_every_episode_as_a_run_does(cli, write):
    write("env.py", env_file(reset="self.dice = np.random.default_rng(seed)", reward="self.dice.random()"))
    found = json.loads(cli("check", "env.py:make", "--reseed-steps", 0, "--json").wait(0).out)
    assert found["replay"]["passed"] and found["copies"]["passed"]
