"""The files that `rollmq deploy` writes. platforms/test_engines.py starts them."""

import ast
import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

import rollmq
from rollmq._cli.commands.deploy import PLATFORMS, deploy
from support.paths import ROOT

SAMPLE = {"steps": 200_000, "envs": 32, "lag": 1, "workers": 2, "run": "sample"}
NASTY = "a b'\"$(touch hit)`touch hit`${HOME}$$ #:{x}%j\\é\n#SBATCH --x"


def written(engine, env="CartPole-v1", **settings):
    deploy(engine, env, settings)
    return Path(settings.get("out", "."), PLATFORMS[engine].FILE).read_text()


def learners_words(engine, text):
    """As the engine would pass them."""
    if engine == "ray":
        return next(
            ast.literal_eval(node.value)
            for node in ast.parse(text).body
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "LEARNER"
        )
    if engine == "slurm":
        Path("bin").mkdir()
        for name in ("redis-server", "srun", "rollmq"):
            Path("bin", name).write_text('#!/bin/sh\n[ "$1" != train ] || printf "%s\\0" "$@" >words\n')
            Path("bin", name).chmod(0o755)
        subprocess.run(["bash", "job.sbatch"], env=os.environ | {"PATH": f"bin:{os.environ['PATH']}"}, check=True)
        return Path("words").read_text().split("\0")
    last = list(yaml.safe_load_all(text))[-1]
    learner = last["services"]["learner"] if engine == "compose" else last["spec"]["template"]["spec"]["containers"][0]
    assert not any("$" in word.replace("$$", "") for word in learner["command"])
    return [word.replace("$$", "$") for word in learner["command"]]


@pytest.mark.parametrize("engine", PLATFORMS)
def test_the_samples_are_what_the_command_writes_and_hold_no_secret(engine, keys):
    text = written(engine, **SAMPLE)
    assert text == (ROOT / "deploy/samples" / PLATFORMS[engine].FILE).read_text()
    fields = [json.loads(file.read_text()) for file in keys.glob("*.key")]
    assert not [one for one in fields if one["secret"] in text or one["redis_password"] in text]


@pytest.mark.parametrize("engine", PLATFORMS)
def test_a_users_text_reaches_the_learner_as_text(engine, keys):
    words = learners_words(engine, written(engine, run=NASTY, env_args={"k": NASTY, "n": "1"}, no_replay=True))
    arguments = dict(word.removeprefix("--env-arg=").split("=", 1) for word in words if word.startswith("--env-arg"))
    assert {key: json.loads(value) for key, value in arguments.items()} == {"k": NASTY, "n": "1"}
    assert {f"--run={NASTY}", "--no-replay", "--resume"} <= set(words) and not Path("hit").exists()


def test_a_config_file_becomes_flags_and_a_changed_file_is_kept(keys):
    Path("run.toml").write_text('envs = 8\nout = "runs/local"\n[set]\nhidden = [4, 4]\n')
    words = learners_words("compose", written("compose", config="run.toml"))
    assert {"--envs=8", "--set=hidden=[4,4]"} <= set(words)
    with pytest.raises(rollmq.UsageError, match="may hold your changes"):
        written("compose")
    assert yaml.safe_load(written("compose", out="new"))["secrets"]["worker.key"] == {"file": "../keys/worker.key"}


@pytest.mark.parametrize(
    ("engine", "settings", "message"),
    [
        ("kubernets", {}, "Did you mean 'kubernetes'"),
        ("slurm", {"keys": "nowhere"}, "rollmq keygen"),
        ("slurm", {"redis": "redis://hub"}, "Leave out --redis"),
        ("ray", {"envs": 3, "envs_per_instance": 2}, "multiple"),
        ("ray", {"set": {"lrr": 1}}, "Did you mean 'lr'"),
        ("ray", {"prometheus": "0.0.0.0:9000"}, "Add --insecure"),
        ("ray", {"keys": "keys/worker.key"}, "their folder"),
        ("ray", {"algo": "pop"}, "Unknown algorithm"),
        ("compose", {"algo": "../own.py"}, "will not be there in a container"),
    ],
)
def test_what_could_not_start_is_refused_before_it_is_queued(engine, settings, message, keys):
    with pytest.raises(rollmq.UsageError, match=message):
        deploy(engine, "CartPole-v1", settings)


@pytest.mark.parametrize("engine", PLATFORMS)
def test_workers_get_the_wrappers_and_no_other_change_of_the_env(engine, keys):
    text = written(engine, wrappers=["ClipAction", "own.py:Noisy(a=1)"], frame_stack=4)
    assert text.count("--wrapper=ClipAction") == text.count("--wrapper=own.py:Noisy(a=1)") == 2
    assert text.count("--frame-stack=4") == 1
