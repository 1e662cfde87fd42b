"""Tasks from files and from functions."""

import re
from pathlib import Path

import pytest

import rollmq
from rollmq._config.tasks import resolve_tasks, task_schedule
from support.envs.tasks import draw
from support.paths import ECHO, SUPPORT


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '[{"goal": 1}, 7]', "a.json: entry 1 is 7"),
        ("a.json", '{"goal": 1}', "a.json must be a list"),
        ("a.json", "[]", "a.json must be a list of one or more"),
        ("a.json", '[{}, {"goal": NaN}]', "a.json: entry 1 must be JSON"),
        ("a.json", '[{"goal": 1, "goal": 2}]', "'goal' is repeated"),
        ("a.json", '[{"goal": 1},\n]', "a.json is not valid JSON"),
        ("a.json", "// easy\n[{}]", "line 1, column 1, where it found '// easy"),
        ("a.json", "", "a.json is empty"),
        ("a.jsonl", '{"goal": 1}', "a.jsonl, line 1 must be like"),
        ("a.jsonl", '{"iteration": 0, "tasks": [{}]}', "an integer from 1 up"),
        ("a.jsonl", '{"iteration": 1, "tasks": []}', "line 1, tasks must be a list"),
        ("a.jsonl", '\n{"iteration": 1, "tasks": [{}, "x"]}', "line 2, tasks: entry 1"),
        ("a.jsonl", "\n", "a.jsonl holds no tasks"),
    ],
)
def test_a_bad_file_is_refused_before_the_run_starts(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(rollmq.UsageError, match=re.escape(message)):
        rollmq.train(ECHO, tasks=name, out="run")
    assert not Path("run").exists()


def test_files_from_windows_are_read():
    Path("a.json").write_text('[{"goal": "é"}]\r\n', "utf-8-sig")
    Path("a.jsonl").write_text('{"iteration": 2, "tasks": [{"goal": "é\u2028"}]}\r\n\r\n', "utf-8-sig")
    assert resolve_tasks("a.json") == ({"goal": "é"},)
    assert task_schedule(resolve_tasks("a.jsonl"), 0).tasks_for(2) == ({"goal": "é\u2028"},)


def test_a_task_function_depends_on_seed_and_iteration_alone():
    first, second = task_schedule(draw, 0), task_schedule(f"{SUPPORT}/envs/tasks.py:draw", 0)
    drawn = [first.tasks_for(iteration) for iteration in (1, 2, 3)]
    assert second.tasks_for(3) == drawn[2] != drawn[1]
    assert task_schedule(draw, 1).tasks_for(3) != drawn[2]


@pytest.mark.parametrize(
    ("tasks", "message"),
    [(lambda: [{}], "takes one argument"), ('[{"goal": 1}]', "come from a file"), (".", "is a folder")],
)
def test_slips_in_giving_tasks_are_named(tasks, message):
    with pytest.raises(rollmq.UsageError, match=message):
        rollmq.train("CartPole-v1", tasks=tasks, iterations=1)
