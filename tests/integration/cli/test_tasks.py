"""`rollmq tasks`, against a live run."""

import json
import re
from pathlib import Path

import rollmq
from rollmq.learner.storage.tasks_file import read_task_changes
from support.envs.tasks import goals
from support.paths import ECHO
from support.processes import until
from support.training import goals_played

SMALL = {
    "envs": 2,
    "horizon": 16,
    "workers": 1,
    "env_args": {"pay_for_action": 0.01},
    "set": {"epochs": 1, "anneal_lr": False},
}


def test_rollmq_tasks_changes_a_live_run(cli):
    for name, tasks in {"good": goals(3, 4), "rejected": goals(5, -6), "bad": [{}, "x"]}.items():
        Path(f"{name}.json").write_text(json.dumps(tasks))
    iterations = rollmq.iterate(ECHO, tasks=goals(1), out="run", steps=10**9, **SMALL)
    next(iterations)
    good, rejected, bad = (cli("tasks", f"{name}.json", "run") for name in ("good", "rejected", "bad"))

    def answered():
        next(iterations)
        return all(command.process.poll() is not None for command in (good, rejected, bad))

    until(answered)
    iterations.close()
    assert "bad.json: entry 1" in bad.wait(2).err
    assert re.search(r"keeps its old tasks.*entry 1 of the tasks", rejected.wait(1).err)
    landed = int(re.search(r"from iteration (\d+) on", good.wait().out)[1])
    played = goals_played("run")
    assert played == [[1]] * (landed - 1) + [[3, 4]] * (len(played) - landed + 1)
    assert [change["iteration"] for change in read_task_changes(Path("run/tasks.jsonl"))] == [1, landed]
    rollmq.train(ECHO, tasks="run/tasks.jsonl", iterations=len(played), out="again", **SMALL)
    assert Path("run/policy.onnx").read_bytes() == Path("again/policy.onnx").read_bytes()
