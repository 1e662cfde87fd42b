"""What counts as a change of the env's code, and what a run does about one."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

import rollmq
from rollmq.learner.collection.fleet.exactness import Exactness
from rollmq.learner.collection.snapshot import SamplerProgress, Snapshot
from rollmq.schemas.fingerprint import Fingerprint
from rollmq.workers.envs.factory import resolve
from rollmq.workers.user_code import fingerprinting
from rollmq.workers.user_code.fingerprinting import learner_fingerprint
from rollmq.workers.user_code.importing import import_code
from rollmq.workers.user_code.value_hash import value_hash
from support.memory_fleet import MemorySampler
from support.user_files import env_file

SMALL = {"envs": 2, "horizon": 8, "set": {"epochs": 1}, "out": "run"}
ENV = env_file(top="import rewards", step="from parts.physics import G", reward="rewards.PAY")


def project(write, folder, env=ENV, rewards="PAY = 1\n"):
    write(f"{folder}/rewards.py", rewards)
    write(f"{folder}/parts/__init__.py", "")
    write(f"{folder}/parts/physics.py", "from .units import G\n")
    write(f"{folder}/parts/units.py", "G = 9.81\n")
    write(f"{folder}/unused.py", f"FOLDER = {folder!r}\n")
    return f"{write(f'{folder}/env.py', env)}:make"


def fingerprint(env):
    return learner_fingerprint(env, {}, {}, [])


def test_imports_are_followed_without_running_any(write):
    found = fingerprint(project(write, "a", ENV + "raise SystemExit"))
    assert sorted(found.files) == ["env.py", "parts/__init__.py", "parts/physics.py", "parts/units.py", "rewards.py"]
    assert found.name == "env:make" and b"9.81" not in msgspec.json.encode(found)


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: f'"""About it."""\n# A comment.\n\n\n{text}',
        lambda text: text.replace("= 0", "=  (0)"),
        lambda text: text + "if __name__ == '__main__':\n    import rollmq\n    rollmq.train(make, steps=5)\n",
    ],
    ids=["line ends", "a byte order mark", "comments", "layout", "a block that starts a run"],
)
def test_what_cannot_matter_changes_no_fingerprint(write, edit):
    assert fingerprint(project(write, "a")) == fingerprint(project(write, "b/c", edit(ENV)))


def test_a_module_and_its_file_are_the_same_env(write):
    as_file = fingerprint(project(write, "a"))
    sys.path.insert(0, str(Path("a").absolute()))
    assert fingerprint("env:make") == as_file == fingerprint(resolve("env:make", {}).source)


def test_a_worker_adds_what_importlib_loads_and_the_versions(write):
    write("levels.py", "SIZE = 3")
    env = write("env.py", env_file(top="import importlib, yaml", init="importlib.import_module('levels')"))
    sampler = MemorySampler(f"{env}:make", envs=1)
    sampler.collect(1)
    found = sampler._sampler.progress.fingerprint
    assert sorted(found.files) == ["env.py", "levels.py"] and {"gymnasium", "numpy", "yaml"} <= found.versions.keys()


def test_envs_on_two_systems_end_the_claim_of_exactness(monkeypatch):
    sampler = MemorySampler("CartPole-v1", envs=1)
    sampler.collect(1)
    assert not sampler.inexact_reasons
    for worker in list(sampler.fleet.workers):
        sampler.fleet.kill(worker)
    monkeypatch.setattr(fingerprinting, "sys", SimpleNamespace(modules=sys.modules, platform="win32"))
    sampler.fleet.join("CartPole-v1")
    sampler.collect(1)
    assert "differs from the run in the operating system" in str(sampler.inexact_reasons)


def test_a_scripts_function_counts_by_its_code_and_the_values_that_it_uses():
    def hashed(text, file="a.py"):
        exec(compile(text, file, "exec"), names := {"__name__": "__main__"})
        return value_hash(names["make"], set())

    text = (
        "PAY = {1, 2}\nDATA = '/home/a/maze.txt'\nclass Env:\n  def step(self): return PAY, DATA\nmake = lambda: Env()"
    )
    assert hashed(text) == hashed(f"STEPS = 5\n\n{text}".replace("/a/", "/b/"), "b.py")
    assert len({hashed(text), hashed(text.replace("2", "3")), hashed(text.replace("PAY,", "-PAY,"))}) == 3
    text = "import argparse\nargs = argparse.Namespace(size=3, steps=100)\nmake = lambda: [args.size for _ in 'a']"
    assert hashed(text) == hashed(text.replace("100", "200")) != hashed(text.replace("3", "4"))


RUN = Fingerprint("env:make", {"env.py": "1", "rewards.py": "2"}, versions={"mujoco": "3.1"}, values={"its args": "a"})


@pytest.mark.parametrize(
    ("changes", "allowed", "refusal", "cause"),
    [
        ({}, False, "", ""),
        ({"files": {"env.py": "1", "lazy.py": "3"}}, False, "", ""),
        ({"files": {"env.py": "1", "rewards.py": "9"}}, False, "differs from the run's in rewards.py.", ""),
        ({"files": {"env.py": "1", "rewards.py": "9"}}, True, "", "differs from the run in rewards.py"),
        ({"name": "env:other"}, False, "", "runs the env env:other, and the run's is env:make"),
        ({"versions": {"mujoco": "3.2"}}, False, "", "mujoco (3.2 in place of 3.1)"),
        ({"values": {"its args": "b"}}, False, "", "its args"),
        (None, False, "", "an older rollmq"),
    ],
)
def test_a_worker_is_compared_with_the_run(changes, allowed, refusal, cause):
    exactness = Exactness(RUN, SamplerProgress(Snapshot({})), allowed, notices := [])
    answer = exactness.check_worker(None if changes is None else msgspec.structs.replace(RUN, **changes), "h", False)
    assert refusal in answer and bool(answer) == bool(refusal)
    assert [cause in text for text in (*exactness.causes, *notices)] == [True, True] * bool(cause)


@pytest.mark.parametrize("edited", ["rewards.py", "algorithm.py", None])
def test_a_resume_after_an_edit_says_so_and_is_never_exact_again(write, edited):
    env = project(write, ".")
    write("algorithm.py", "from rollmq.learner.algorithms.ppo import ALGORITHM\n")
    assert rollmq.train(env, algo="algorithm.py", iterations=1, **SMALL).bit_exact
    write(edited or "unused.py", Path(edited or "unused.py").read_text() + "EXTRA = 1\n")
    for iterations in (2, 3):
        result = rollmq.train(resume=True, out="run", iterations=iterations)
        reasons = (f"it was resumed after a change in {edited}",) * bool(edited)
        assert (result.iterations, result.bit_exact, result.inexact_reasons) == (iterations, not edited, reasons)
    record = json.loads(Path("run/fingerprint.json").read_text())
    assert (record["name"], record["inexact_reasons"]) == ("env:make", list(reasons))


def test_an_edit_is_blamed_for_a_replay_that_differs_and_eval_tells_of_it(write, run_cli):
    rollmq.train(write("env.py", env_file(reward=1)) + ":make", iterations=1, **SMALL)
    assert "has changed" not in run_cli("eval", "run", "--episodes", 1).err
    write("env.py", env_file(reward=2))
    assert "has changed since the run was trained, in env.py" in run_cli("eval", "run", "--episodes", 1).err
    reasons = rollmq.train(resume=True, out="run", iterations=2).inexact_reasons
    assert reasons[1] == "slot 0 at step 8: its env's code is not what it was (on replay, the rewards differed)"


def test_eval_tells_that_it_lacks_the_constants_of_the_training_script(write, run_cli):
    module = import_code(write("env.py", env_file(top="PAY = 1", reward="PAY")))
    module.PAY = 3
    rollmq.train("env.py:make", iterations=1, **SMALL)
    module.PAY = 1
    assert "trained, in the constants that the script set" in run_cli("eval", "run", "--episodes", 1).err


def test_a_file_that_was_edited_is_imported_again(write):
    for pay in (1, 2):
        batch = MemorySampler(f"{write('env.py', env_file(reward=pay))}:make", envs=1).collect(1)
        assert batch["reward"].tolist() == [pay]


def test_a_files_hash_is_the_one_that_stored_runs_have(write):
    text = (
        "import a\n\n\nclass B(a.C):\n    def d(self, e=1.5, *f):\n        return f'{e:.2f}', [g for g in f if not g]\n"
    )
    assert fingerprint(write("env.py", text) + ":B").files == {"env.py": "a60a5addee0ca3b06be72877f003e7d0"}
