"""Training on tasks that change."""

import json
from pathlib import Path

import pytest

import rollmq
from rollmq._cli.commands.evaluate import evaluate
from rollmq._config.tasks import task_schedule
from rollmq.learner.storage.tasks_file import read_task_changes
from rollmq.learner.training import trainer
from support.envs.tasks import draw, goals
from support.paths import ECHO
from support.training import goals_played, metrics

SMALL = {
    "envs": 2,
    "horizon": 16,
    "workers": 1,
    "env_args": {"pay_for_action": 0.01},
    "set": {"epochs": 1, "anneal_lr": False},
}


@pytest.fixture
def batches(monkeypatch):
    """Those that a run in this process trains on."""
    seen, score = [], trainer.update_statistics
    monkeypatch.setattr(
        trainer, "update_statistics", lambda old, batch, *a, **k: seen.append(batch) or score(old, batch, *a, **k)
    )
    return seen


def test_episodes_per_iteration_and_returns_per_task(batches):
    Path("tasks.json").write_text(json.dumps([*goals(1, length=3), *goals(2, length=20), *goals(5, length=1)]))
    settings = SMALL | {"env_args": {}, "episodes_per_iteration": 6, "iterations": 2}
    for iteration in rollmq.iterate(ECHO, tasks="tasks.json", out="run", **settings):
        assert iteration.metrics["task_returns"] == [3, 40, 5]
        iteration.set_tasks(goals(*range(7)))  # more than the episodes, so refused; the last one never lands
    assert [len(batch) for batch in batches] == [48, 48]
    assert [line["steps"] for line in metrics("run")] == [48, 96]
    summary = evaluate(Path("run"), None, {"workers": 1})
    assert (summary["episodes"], summary["task_returns"]) == (21, [3, 40, 5])


def test_flush_every_iteration(batches):
    rollmq.train(ECHO, flush_every_iteration=True, iterations=2, **SMALL)
    assert [batch["t"].tolist() for batch in batches] == [[*range(10), *range(6)] * 2] * 2


def test_a_function_and_a_change_by_hand_are_resumed_and_repeated():
    def run(out, stop=None, **settings):
        for iteration in rollmq.iterate(ECHO, tasks=draw, iterations=5, out=out, **SMALL, **settings):
            if iteration.metrics["iteration"] == 2:
                iteration.set_tasks(goals(7))
            if iteration.metrics["iteration"] == stop:
                break

    run("run", stop=2)  # before the change has landed
    run("run", stop=3, resume=True)  # and after
    result = rollmq.train(ECHO, tasks=draw, out="run", resume=True, workers=1)
    drawn = [[task["goal"] for task in task_schedule(draw, 0).tasks_for(iteration)] for iteration in (1, 2)]
    assert goals_played("run") == [*drawn, [7], [7], [7]]
    again = rollmq.train(ECHO, tasks="run/tasks.jsonl", iterations=5, **SMALL)
    assert again.weights_sha256 == result.weights_sha256


def test_rejected_tasks_leave_no_mark(caplog):
    plan = [{"iteration": 1, "tasks": goals(1, 2)}, {"iteration": 3, "tasks": goals(3)}]
    Path("plan.jsonl").write_text("".join(json.dumps(change) + "\n" for change in plan))
    settings = SMALL | {"tasks": "plan.jsonl", "iterations": 4}
    bad = {1: goals(4, -1), 2: goals(1, 2, 3), 3: goals(9, explode=True)}  # at a reset, by us, and at a step
    for iteration in rollmq.iterate(ECHO, out="run", **settings):
        if tasks := bad.get(iteration.metrics["iteration"]):
            iteration.set_tasks(tasks)
    assert all(text in caplog.text for text in ("entry 1 of the tasks", "3 tasks and 2 slots", "this task explodes"))
    assert goals_played("run") == [[1, 2], [1, 2], [3], [3]]
    assert json.loads(json.dumps(read_task_changes(Path("run/tasks.jsonl")))) == plan
    rollmq.train(ECHO, out="plain", **settings)
    assert Path("run/policy.onnx").read_bytes() == Path("plain/policy.onnx").read_bytes()
