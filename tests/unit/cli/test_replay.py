"""Crash files, and `rollmq replay`. Crashes that end a process are in tests/integration/cli/test_replay.py."""

import contextlib
import io
import json
import shlex
import shutil
import sys
import zlib
from pathlib import Path

import gymnasium
import msgspec
import numpy as np
import pytest

import rollmq
from rollmq.learner.recovery import crash_folder, crashes
from rollmq.learner.storage.recorded_logs import FOLDER
from rollmq.schemas.wire.orders import Reset
from rollmq.workers.envs.video_recorder import Video
from rollmq.workers.journal import Journal, take_journals
from support import memory_fleet
from support.envs import crashing
from support.memory_fleet import STORM, MemorySampler
from support.paths import FIXTURES
from support.user_files import env_file

MODULE = "support.envs.crashing"
SMALL = {"envs": 2, "horizon": 16, "set": {"epochs": 1, "hidden": [4]}, "out": "run"}


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")


def crash(env, **settings):
    """Trains until the env fails. Returns the arguments of the command that the error gives, and the error."""
    with pytest.raises(rollmq.EnvError) as caught:
        rollmq.train(env, iterations=60, **SMALL | settings)
    return command_in(caught.value), caught.value


def command_in(error):
    return shlex.split(str(error).partition("To repeat it: rollmq ")[2].partition("\n")[0])


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Fragile", {}),
        ("Fragile", {"reseed_steps": 0, "lag": 1, "wrappers": ["TimeLimit(max_episode_steps=9)"], "frame_stack": 2}),
        ("Fragile", {"env_args": {"where": "reset"}, "tasks": [{"wind": 1}, {"wind": 2}]}),
        ("Fragile", {"tasks": [{"wind": 3, "map": "x" * 5000}], "episodes_per_iteration": 3}),
        ("Fragile", {"env_args": {"where": "build"}}),
        ("Fragile", {"stream": True, "env_args": {"how": "reward"}}),
        ("Fragile", {"env_args": {"how": "nan"}}),
        ("Fragile", {"env_args": {"how": "shape", "where": "reset"}}),
        ("fragile_vector", {"envs_per_instance": 2, "env_args": {"how": "nan"}}),
        ("fragile_vector", {"envs_per_instance": 2}),
        ("FragileTurns", {}),
    ],
    ids=str,
)
def test_the_command_in_the_error_ends_in_the_same_failure(run_cli, env, settings):
    command, error = crash(f"{MODULE}:{env}", **settings)
    assert Path(command[1]).parent == Path("run/crashes").absolute() and len(command) == 2
    shown = run_cli(*command, status=1).err
    assert "It failed in the same way" in shown
    assert shown.endswith(error.traceback.splitlines()[-1] + "\n") if error.traceback else "Traceback" not in shown
    if "in build" in str(error):  # such a run never began, so it has no events
        return
    events = [json.loads(line) for line in Path("run/events.jsonl").read_text().splitlines()[1:]]
    assert shlex.join(["rollmq", *command]) in [event.get("command") for event in events if event["kind"] == "crash"]


@pytest.mark.parametrize("fault_seed", range(2))
def test_a_crash_after_lost_workers_and_restores_is_repeated_too(run_cli, fault_seed):
    sampler = MemorySampler(crashing.Fragile, envs=3, workers=2, faults=STORM, fault_seed=fault_seed, reseed_steps=60)
    sampler.fleet.coordinator.failures.crashes.save = crash_folder.CrashFolder(f"{MODULE}:Fragile", Path()).save
    with pytest.raises(rollmq.EnvError) as caught:
        for _ in range(100):
            sampler.collect(15)
    assert "It failed in the same way" in run_cli(*command_in(caught.value), status=1).err


@pytest.mark.parametrize("tasks", [{}, {"tasks": [{"wind": 3, "map": "x" * 5000}]}], ids=["no tasks", "a large task"])
def test_a_crash_after_a_resume_is_repeated_from_the_seeded_reset_before_it(run_cli, tasks):
    settings = {"horizon": 4, **tasks}
    rollmq.train(f"{MODULE}:Fragile", iterations=2, **SMALL | settings)
    command, _ = crash(f"{MODULE}:Fragile", resume=True, **settings)
    shown = run_cli(*command, status=1).err
    assert "from episode 0 with" in shown and "It failed in the same way" in shown


@pytest.mark.parametrize("where", ["step", "reset"])
def test_a_vector_envs_crash_is_repeated_with_the_callers_seeds_and_calls(run_cli, where):
    with rollmq.VectorEnv(crashing.Fragile, envs=2, env_args={"where": where}) as envs:
        envs.reset(seed=5)
        envs.set_attr("wind", 7)
        with pytest.raises(rollmq.EnvError) as caught:
            for step in range(2000):
                envs.step(np.float32([[step % 5 / 5]] * 2))
    shown = run_cli(*command_in(caught.value), status=1).err
    assert "It failed in the same way" in shown and shown.endswith(caught.value.traceback.splitlines()[-1] + "\n")


def test_the_debugger_opens_at_the_exception_with_the_env_still_open(run_cli, monkeypatch):
    command, _ = crash(f"{MODULE}:Fragile")
    monkeypatch.setattr(sys, "stdin", io.StringIO("p 'closed', self.closed\ncontinue\n"))
    shown = run_cli(*command, "--pdb", status=1).out
    assert "raise RuntimeError" in shown and "('closed', False)" in shown


@pytest.mark.parametrize("leave", ["continue", "quit"])
def test_the_debugger_stops_before_the_call_that_returns_a_bad_value(run_cli, monkeypatch, leave):
    command, _ = crash(f"{MODULE}:Fragile", env_args={"how": "nan"}, max_episode_steps=50)
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"p 'doomed', self.dooms(action)\n{leave}\n"))
    shown = run_cli(*command, "--pdb", status=1)
    assert "step()" in shown.out and "('doomed', True)" in shown.out
    assert ("It failed in the same way" in shown.err) == (leave == "continue")


def test_a_mended_env_passes_and_one_whose_episodes_have_changed_is_named(run_cli, write):
    write("env.py", env_file(step="assert self.t < 18 or self.np_random.random() < 0.98"))
    command, _ = crash("env.py:make")
    write("mended/env.py", env_file())
    shown = run_cli(*command, "mended/env.py:make").err
    assert "differs from the run's in env.py" in shown and "made every call without a failure" in shown
    write("shorter.py", env_file(step="self.t += 5"))
    assert "an episode ended early" in run_cli(*command, "shorter.py:make", status=1).err
    write("longer.py", env_file(step="self.t -= 0.5"))
    assert "an episode no longer ends at step 20" in run_cli(*command, "longer.py:make", status=1).err
    assert "the run's had" in run_cli(*command, "CartPole-v1", status=2).err


def test_a_message_that_differs_each_time_is_not_taken_for_another_failure(run_cli, write):
    write("env.py", env_file(top="import os", step="assert self.t < 3, chr(9) + os.urandom(8).hex()"))
    command, _ = crash("env.py:make")
    shown = run_cli(*command, status=1).err
    assert "It failed in the same call at step 3, with another message" in shown and "AssertionError: \t" in shown
    write("other.py", env_file(step="1 / (self.t - 3)"))
    assert "It failed differently at step 3" in run_cli(*command, "other.py:make", status=1).err


def test_a_mistake_in_the_command_is_not_taken_for_a_failure_of_the_env(run_cli, write):
    path = FIXTURES / "crash-1-steps.json"
    assert "Correct --env-arg" in run_cli("replay", path, f"{MODULE}:Fragile", "--env-arg", "typo=1", status=2).err
    assert "one crash file at a time" in run_cli("replay", path, path, status=2).err


def test_an_argument_that_was_not_saved_must_be_given_or_made_by_another_factory(run_cli, write):
    write("env.py", env_file(step="assert self.t < 3"))
    command, _ = crash("env.py:make", env_args={"score": len})
    assert "--env-arg score=VALUE" in run_cli(*command, status=2).err
    assert "It failed in the same way" in run_cli(*command, "--env-arg", "score=1", status=1).err
    shown = run_cli(*command, "env.py:other", status=1).err
    assert "built without the argument score" in shown and "It failed in the same way" in shown


def test_an_id_that_only_the_runs_script_knew_asks_for_the_env(run_cli, monkeypatch):
    with monkeypatch.context() as patch:
        registration = gymnasium.envs.registration.EnvSpec("Own-v0", crashing.Fragile, disable_env_checker=True)
        patch.setitem(gymnasium.registry, "Own-v0", registration)
        command, _ = crash("Own-v0")
    assert "name it after the path" in run_cli(*command, status=2).err


def test_a_failure_during_a_restore_has_a_file_that_ends_at_that_step(run_cli, write):
    """The env breaks for good at step 45, and its restore then fails at step 20."""
    step = "self.n += 1; self.n == 45 and os.mkdir('broken'); assert self.n < 20 or not os.path.exists('broken')"
    write("env.py", env_file(top="import os", body="n = 0", step=step))
    command, error = crash("env.py:make", envs=1)
    assert "at step 20," in str(error) and command[1].endswith("slot-0-step-20.json")
    assert [reset[0] for reset in json.loads(Path(command[1]).read_text())["steps"]["log"][0]] == [0]
    assert "It failed in the same way at step 20" in run_cli(*command, status=1).err


def test_a_video_of_large_frames_is_written_in_silence(capfd):
    env = crashing.Sturdy()
    env.metadata, env.render = {"render_fps": 1}, lambda: np.zeros((1400, 1400, 3), np.uint8)
    with contextlib.closing(Video(env, "large.gif")) as video:
        video.add_frame()
    assert Path("large.gif").stat().st_size and not capfd.readouterr().err


def test_a_crash_in_evaluation_is_named_as_one(run_cli, write):
    write("env.py", env_file(step="assert self.arguments['at'] < 2", top="def placed(slot): return Env(at=slot)"))
    command, _ = crash("env.py:placed", eval_every=32, eval_envs=1)
    shown = run_cli(*command, status=1).err
    assert shown.startswith("In the run's evaluation, ") and "It failed in the same way" in shown


def test_a_video_without_a_frame_is_said_to_be_missing(run_cli):
    command, _ = crash(f"{MODULE}:Fragile", env_args={"where": "reset"})
    assert "No video was written" in run_cli(*command, "--video", "crash.gif", status=1).err


@pytest.mark.parametrize("settings", [{"no_replay": True}, {"env_args": {"replayable": False}}], ids=str)
def test_an_env_with_side_effects_needs_a_yes(run_cli, settings, monkeypatch):
    command, _ = crash(f"{MODULE}:Fragile", **settings | {"env_args": settings.get("env_args", {}) | {"how": "nan"}})
    with monkeypatch.context() as patch:
        patch.delattr(crashing, "Fragile")  # it is not even built
        assert "add --yes" in run_cli(*command, status=2).err
    assert "It failed in the same way" in run_cli(*command, "--yes", status=1).err


def test_a_file_from_elsewhere_imports_only_what_the_command_names(run_cli, write, monkeypatch):
    wrapper = "TimeLimit(max_episode_steps=30)"
    (_, path), _ = crash(f"{MODULE}:Fragile", wrappers=[wrapper])
    write("other.py", "open('imported', 'w').close()")
    original = json.loads(Path(path).read_text())
    for changes in ({"env": "other.py:make"}, {"spec": original["spec"] | {"wrappers": ["other.py:wrap"]}}):
        Path("edited.json").write_text(json.dumps(original | changes | {"summary": "\x1b[2J"}))
        refusal = run_cli("replay", "edited.json", status=2).err
        assert "may not choose the code" in refusal and "other.py:" in refusal and "\x1b" not in refusal
    assert "the run had --wrapper other.py:wrap" in run_cli("replay", "edited.json", original["env"], status=2).err
    assert not Path("imported").exists()

    monkeypatch.setenv("XDG_STATE_HOME", str(Path("another user").absolute()))
    suggested = shlex.split(run_cli("replay", path, status=2).err.splitlines()[-1])
    assert suggested == ["rollmq", "replay", path, f"{MODULE}:Fragile", "--wrapper", wrapper]
    assert "It failed in the same way" in run_cli(*suggested[1:], status=1).err


def test_an_env_without_a_name_must_be_given_one(run_cli):
    (_, path, placeholder), _ = crash(lambda: crashing.Fragile())
    assert placeholder == "FILE.py:FACTORY" and "had no name" in run_cli("replay", path, status=2).err
    assert "had no name" in run_cli("replay", path, placeholder, status=2).err
    assert "It failed in the same way" in run_cli("replay", path, f"{MODULE}:Fragile", status=1).err


@pytest.mark.parametrize("kind", ["steps", "calls"])
def test_the_stored_format_is_still_read(run_cli, kind):
    shown = run_cli("replay", FIXTURES / f"crash-1-{kind}.json", f"{MODULE}:Fragile", status=1).err
    assert "It failed in the same way" in shown


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"format": 1', '"format": 2', "Upgrade it"),
        ('"summary"', '"other"', "is not a crash file"),
        ('"steps": {', '"steps": [', "is damaged"),
        (",true,[0]", ",false,[0]", "do not begin with a seeded reset"),
        (",true,[0]", ",true,[7]", "out of range"),
        ('"last_step":', '"last_step":0,"was":', "out of order"),
        ('"slot": 1', f'"slot": {10**30}', "out of its range"),
        ('"instance_size":1', '"instance_size":99999999999', "out of its range"),
        (']]],["', ']]],["AAAA', "do not fit this env's action space"),
    ],
)
def test_a_damaged_file_is_refused_by_name(run_cli, old, new, words):
    text = (FIXTURES / "crash-1-steps.json").read_text()
    assert old in text
    Path("damaged.json").write_text(text.replace(old, new, 1))
    assert words in run_cli("replay", "damaged.json", f"{MODULE}:Fragile", status=2).err


def test_a_journal_has_the_calls_since_the_seeded_reset_even_if_that_is_the_only_one(run_cli):
    journal, other, first = Journal("dead-", 1), Journal("dead-", 10), Reset(9, True, (0,), (2,), (None,))
    for one in (journal, other):
        one.add_reset(Reset(0, True, (0,), (0,), (None,)), 0)
        one.add_step(1, (bytes(4),), 0)
    journal.add_reset(first, 0)
    trace = take_journals("dead-", 1)
    assert (trace.step, trace.log.resets, trace.log.actions) == (9, (first,), ()) and not list(Path().iterdir())
    steps = {"steps": {"last_step": trace.step, "log": trace.log}}
    Path("a.json").write_bytes(msgspec.json.encode(json.loads((FIXTURES / "crash-1-steps.json").read_text()) | steps))
    assert "made every call" in run_cli("replay", "a.json", f"{MODULE}:Fragile").err


def test_crash_files_are_bounded_and_a_folder_that_cannot_be_written_stops_nothing(monkeypatch):
    monkeypatch.setattr(crash_folder, "MAX_FILES", 3)
    monkeypatch.setattr(crashes, "BURST_SECONDS", 0)
    Path("crashes").mkdir()
    Path("crashes/notes.json").touch()
    for folder in (Path(), Path("crashes/notes.json")):
        sampler = MemorySampler(crashing.Flaky, envs=1, reseed_steps=0)
        sampler.fleet.coordinator.failures.crashes.save = crash_folder.CrashFolder("env", folder).save
        for _ in range(20):
            sampler.collect(100)
    assert len(list(Path("crashes").iterdir())) == 4 and Path("crashes/notes.json").exists()
    assert len(sampler.fleet.notices) > 5 and all("No crash file was saved" in one for one in sampler.fleet.notices)


def test_a_fault_of_the_settings_leaves_no_crash_file():
    command, _ = crash(f"{MODULE}:Fragile", env_args={"unknown": 1})
    assert not command and not Path("run/crashes").exists()


# Recorded episodes.


def recorded_episodes(policy=None):
    found = {}
    for batch in rollmq.read("run", **{"policy": policy} if policy else {}):
        for key in zip(batch["slot"].tolist(), batch["episode"].tolist(), strict=True):
            found[key] = found.get(key, 0) + 1
    return found


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Sturdy", {"reseed_steps": 20}),
        ("Sturdy", {"reseed_steps": 0, "checkpoint_seconds": 0, "stream": True}),
        ("Sturdy", {"flush_every_iteration": True, "tasks": [{"wind": 1, "map": "x" * 5000}, {"wind": 2}]}),
        ("sturdy_vector", {"envs_per_instance": 2}),
        ("SturdyTurns", {"self_play": 2, "reseed_steps": 20}),
    ],
    ids=str,
)
def test_every_recorded_episode_comes_out_as_it_was(run_cli, env, settings):
    rollmq.train(f"{MODULE}:{env}", iterations=4, record=True, **SMALL | settings)
    episodes = {key: rows for key, rows in recorded_episodes().items() if key[0] == 1}
    assert len(episodes) > 3
    for (slot, episode), rows in episodes.items():
        shown = run_cli("replay", "run", "--slot", slot, "--episode", episode).out
        assert f"came out as it was recorded: {rows} row" in shown


def test_an_episode_is_found_across_a_resume_and_what_is_not_there_is_refused(run_cli):
    def replay(slot, episode, *more, status=2):
        return run_cli("replay", "run", "--slot", slot, "--episode", episode, *more, status=status).err

    rollmq.train(f"{MODULE}:Sturdy", iterations=1, reseed_steps=40, **SMALL)
    assert "Train with --record" in replay(0, 0)
    for iterations in (4, 6):
        rollmq.train(out="run", resume=True, record=True, iterations=iterations)
    last = max(episode for slot, episode in recorded_episodes() if slot == 0)
    replay(0, last, status=0)
    assert "lacks the steps that lead to episode 1" in replay(0, 1)
    assert f"the episodes up to {last}" in replay(0, last + 9) and "slots 0 to 1" in replay(2, 0)
    assert "the reward differs at step 0" in replay(0, last, "--env-arg", "pay=2", status=1)
    assert "choose with --slot and --episode" in run_cli("replay", "run", status=2).err
    shutil.rmtree(Path("run/recording", FOLDER))
    assert "older rollmq" in replay(0, last)


def test_an_episode_whose_end_has_changed_is_not_said_to_be_the_same(run_cli, write):
    def replay(text, episode, status):
        path = write(f"env{zlib.crc32(text.encode())}.py", text)
        return run_cli("replay", "run", f"{path}:make", "--slot", 0, "--episode", episode, status=status).err

    limited = env_file().replace("self.t >= 20, False", "False, self.t >= 5")
    rollmq.train(f"{write('env.py', limited)}:make", iterations=1, record=True, reseed_steps=10, **SMALL)
    assert "final observation differs" in replay(limited.replace("([self.t])", "([self.t % 5])"), 0, 1)
    longer = limited.replace(">= 5", ">= 9")
    assert "no longer ends at step 5" in replay(longer, 0, 1)
    assert "before episode 1 began" in replay(longer, 1, 1)
    # A seeded reset follows this one, as it does an episode that the run has given up.
    second_is_longer = limited.replace(">= 5", ">= 5 + (self.n == 2)").replace(
        "super().reset", "self.n += 1; super().reset"
    )
    assert "the env now goes on" in replay(second_is_longer.replace("    pass", "    n = 0", 1), 1, 0)


def test_the_stored_replay_logs_are_still_read(run_cli):
    assert "came out as it was" in run_cli("replay", FIXTURES / "recorded-logs-1", "--slot", 1, "--episode", 3).out


def test_the_episodes_of_agents_with_policies_of_their_own_are_compared_too(run_cli):
    mapping = {"left": "a", "right": "b"}
    rollmq.train(f"{MODULE}:SturdyTurns", iterations=2, record=True, agent_policies=mapping, **SMALL)
    rows = sum(recorded_episodes(policy)[1, 2] for policy in "ab")
    assert f"recorded: {rows} row" in run_cli("replay", "run", "--slot", 1, "--episode", 2).out


def test_a_recording_that_was_made_through_lost_workers_has_every_episode(run_cli, monkeypatch):
    monkeypatch.setattr(memory_fleet, "Faults", lambda: STORM)
    rollmq.train(f"{MODULE}:Sturdy", iterations=5, record=True, reseed_steps=12, workers=2, **SMALL)
    for (slot, episode), rows in recorded_episodes().items():
        assert f"recorded: {rows} row" in run_cli("replay", "run", "--slot", slot, "--episode", episode).out
