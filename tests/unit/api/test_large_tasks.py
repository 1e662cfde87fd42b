"""Large tasks are stored once, and many tasks do not swell the metrics."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rollmq
from rollmq.learner import memory
from rollmq.learner.storage import checkpoint, metrics_line, tasks_file
from rollmq.learner.storage.run_folder import read_checkpoint
from rollmq.learner.storage.tasks_file import TaskRecord, read_task_changes
from support.envs.tasks import goals
from support.paths import ECHO, FIXTURES
from support.training import goals_played, metrics

SIZE = 200_000
POOL = goals(1, 2, 3, map="x" * SIZE)
SMALL = {"envs": 2, "horizon": 35, "env_args": {"pay_for_action": 0.01}, "set": {"epochs": 1, "anneal_lr": False}}


def draw(rng):
    return [POOL[index] for index in rng.integers(3, size=2)]


def size(path):
    return Path(path).stat().st_size


def test_a_checkpoint_has_a_large_task_once_and_resumes_exactly():
    settings = SMALL | {"tasks": POOL[:1], "lag": 2}
    rollmq.train(ECHO, iterations=3, out="run", **settings)
    assert SIZE < size("run/checkpoint.safetensors") < 2 * SIZE
    resumed = rollmq.train(ECHO, iterations=6, out="run", resume=True)
    assert resumed.bit_exact and resumed.weights_sha256 == rollmq.train(ECHO, iterations=6, **settings).weights_sha256


@pytest.mark.parametrize("name", ["run-1-large-task", "run-2-stored-task"])
def test_a_stored_run_with_a_large_task_resumes_exactly(name):
    """The first has a copy of its task in each reset of its logs, and the second has the task once."""
    shutil.copytree(FIXTURES / name, "run")
    state = (found := read_checkpoint(Path("run"))[0]).state
    assert {task for one in state.progress.snapshot.histories[1].log for r in one.resets for task in r.tasks} == {1}
    assert checkpoint.decode(checkpoint.encode(found)).state == state
    resumed = rollmq.train("CartPole-v1", iterations=2, out="run", resume=True)
    assert not resumed.inexact_restarts and read_checkpoint(Path("run"))[0].state.progress.tasks[1]["goal"] == 2


def test_the_record_of_tasks_has_each_large_one_once_and_repeats_the_run():
    rollmq.train(ECHO, tasks=draw, iterations=4, out="run", **SMALL)
    first = rollmq.train(ECHO, tasks=draw, iterations=10, out="run", resume=True)
    assert 3 * SIZE < size("run/tasks.jsonl") < 4.1 * SIZE
    recorded = [[task["goal"] for task in one["tasks"]] for one in read_task_changes(Path("run/tasks.jsonl"))]
    assert recorded == goals_played("run")
    rollmq.train(ECHO, tasks="run/tasks.jsonl", iterations=5, out="again", **SMALL)
    again = rollmq.train(ECHO, iterations=10, out="again", resume=True)
    assert again.weights_sha256 == first.weights_sha256 and size("again/settings.json") < 4.1 * SIZE


def test_a_reader_remembers_whatever_the_writer_does(monkeypatch):
    monkeypatch.setattr(tasks_file, "REMEMBERED_BYTES", 60_000)
    rng, writer, reader = np.random.default_rng(0), TaskRecord(), TaskRecord()
    pool, spelled_out = [*goals(*range(8), map="x" * 5000), {"goal": 0.5}], 0
    for iteration in range(1, 300):
        tasks = tuple(pool[index] for index in rng.integers(9, size=rng.integers(1, 3)))
        line = json.dumps({"iteration": iteration, "tasks": writer.shortened(tasks)})
        assert reader.checked(json.loads(line), "here")["tasks"] == tasks
        spelled_out += len(line) > 5000
    assert 8 < spelled_out < 250


def test_a_hash_whose_tasks_are_gone_is_named():
    Path("a.jsonl").write_text('{"iteration": 2, "tasks": "sha256-0123"}')
    with pytest.raises(rollmq.UsageError, match="line 1 names the tasks sha256-0123"):
        rollmq.train(ECHO, tasks="a.jsonl")


def test_a_resume_holds_only_the_changes_that_it_needs():
    lines = [{"iteration": at, "tasks": goals(at), "by_hand": at == 2} for at in range(1, 8)]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert [change["iteration"] for change in read_task_changes(Path("a.jsonl"), done=5)] == [2, 5, 6, 7]


def test_the_returns_of_many_tasks_are_stored_as_a_summary():
    count = metrics_line.MAX_LISTED + 1
    settings = SMALL | {"env_args": {}, "episodes_per_iteration": count, "iterations": 1}
    for iteration in rollmq.iterate(ECHO, tasks=goals(*range(count), length=1), out="run", **settings):
        assert iteration.metrics["task_returns"] == list(range(count))
        iteration.log({"mine": 1})
    (line,) = metrics("run")
    assert line["task_returns"] == {"count": count, "min": 0, "median": 500, "mean": 500, "max": 1000}
    assert line["mine"] == 1 and size("run/metrics.jsonl") < 1000


def test_a_batch_and_a_replay_buffer_that_fit_only_apart_are_refused_with_their_sum(monkeypatch):
    monkeypatch.setattr(memory, "memory_bytes", lambda: 10**6)
    message = r"needs 1\.\d MB \(\d+\.\d kB for 2 copies of a batch of 4,000 steps.*kB for the replay buffer\)"
    with pytest.raises(rollmq.UsageError, match=message):
        rollmq.train("CartPole-v1", algo="dqn", envs=4, horizon=1000, set={"buffer": 20_000}, out="run")
    assert not Path("run").exists()
