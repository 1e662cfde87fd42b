import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, until
from envs_tasks import Echo, draw
from memory import STORM, MemorySampler, fingerprint

import rollmq
from rollmq._cli.commands.evaluate import evaluate
from rollmq._config.tasks import resolve_tasks, task_schedule
from rollmq.learner.storage.tasks_file import read_task_changes
from rollmq.learner.training import trainer

ECHO = f"{ROOT}/tests/envs_tasks.py:Echo"
SMALL = {
    "envs": 2,
    "horizon": 16,
    "workers": 1,
    "env_args": {"pay_for_action": 0.01},
    "set": {"epochs": 1, "anneal_lr": False},
}


def goals(*values, **more):
    return [{"goal": value, **more} for value in values]


def goal_of(batch):
    return batch["obs"][:, 0].astype(int)


def episodes(batch):
    """The row numbers of each episode."""
    keys = np.stack([batch["slot"], batch["episode"]], 1)
    return [np.flatnonzero((keys == key).all(1)) for key in np.unique(keys, axis=0)]


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def goals_played(out):
    """An episode of Echo earns ten times its goal, and at most 0.1 more."""
    return [[round(value / 10) for value in line["task_returns"]] for line in lines(f"{out}/metrics.jsonl")]


class Always(torch.nn.Module):
    def __init__(self, action):
        super().__init__()
        self.logits = torch.nn.Parameter(100 * torch.eye(2)[action])

    def forward(self, obs):
        return obs[:, :1] * 0 + self.logits


@pytest.mark.parametrize("weather", [None, STORM], ids=["calm", "storm"])
@pytest.mark.parametrize("amount", [{"steps": 30}, {"steps": 21}, {"episodes": 4}], ids=str)
def test_no_row_of_an_old_task_follows_a_change(amount, weather):
    sampler, task_of_episode = MemorySampler(Echo, workers=2, weather=weather, envs=3), {}
    for tasks in (goals(1, 2, 3), goals(4, 5, 6), goals(7, 8, 9)):
        version = sampler.publish(tasks=tasks)
        batch = sampler.collect(**amount)
        assert set(batch["version"]) == {version}
        assert goal_of(batch).tolist() == [tasks[index]["goal"] for index in batch["task"]]
        assert (batch["next_obs"][:, 0] == goal_of(batch)).all()
        for rows in episodes(batch):
            assert batch["t"][rows].tolist() == list(range(len(rows)))
        for slot, episode, goal in zip(batch["slot"], batch["episode"], goal_of(batch), strict=True):
            assert task_of_episode.setdefault((slot, episode), goal) == goal


def test_new_weights_let_episodes_go_on_and_a_flush_ends_them():
    sampler = MemorySampler(Echo, envs=1)
    sampler.publish(tasks=goals(3))
    sampler.collect(4)
    sampler.publish(Always(1))
    assert sampler.collect(2)["t"].tolist() == [4, 5]
    sampler.flush()
    batch = sampler.collect(2)
    assert (batch["t"].tolist(), goal_of(batch).tolist()) == ([0, 1], [3, 3])


@pytest.mark.parametrize("envs", [1, 2, 3, 16])
def test_a_task_with_long_episodes_gets_its_share(envs):
    sampler = MemorySampler(Echo, workers=2, envs=envs)
    sampler.publish(tasks=[*goals(1, length=2), *goals(2, length=40)])
    batch = sampler.collect(episodes=10)
    found = sorted((goal_of(batch)[rows[0]], len(rows)) for rows in episodes(batch))
    assert found == [(1, 2)] * 5 + [(2, 40)] * 5
    assert batch["terminated"].sum() == 10


def test_whole_episodes_are_not_biased_to_short_ones():
    # With an episode for each slot, taking the first 200 to end would give almost only short ones.
    sampler = MemorySampler(Echo, envs=200)
    sampler.publish(tasks=goals(1, length=[1, 20]))
    lengths = [len(rows) for rows in episodes(sampler.collect(episodes=200))]
    assert len(lengths) == 200 and 75 < lengths.count(20) < 125


def test_whole_episodes_do_not_depend_on_workers_or_faults():
    def run(**fleet):
        sampler = MemorySampler(Echo, envs=4, **fleet)
        sampler.publish(tasks=goals(1, 2, 3, length=[2, 9, 30]))
        return [fingerprint(sampler.collect(episodes=count)) for count in (7, 3)]

    assert run() == run(workers=3, weather=STORM, chaos=1)


def test_a_worker_that_is_slow_to_fetch_weights_gives_no_old_row():
    sampler = MemorySampler(Echo, workers=2, envs=4)
    sampler.publish(Always(0))
    sampler.collect(8)
    fleet, began = sampler.fleet, sampler.fleet.now
    fleet.paused["w0"] = began + 1.5  # under the timeout, so that it keeps its slots
    version = sampler.publish(Always(1))
    batch = sampler.collect(8)
    assert fleet.now >= began + 1.5
    assert (set(batch["version"]), set(batch["action"])) == ({version}, {1})


def test_a_restarted_learner_takes_no_fragment_of_the_earlier_one():
    def run(restart):
        sampler = MemorySampler(Echo, workers=2, envs=2)
        fleet, sent = sampler.fleet, []
        sampler.publish(tasks=goals(1, 2))
        sampler.collect(6)
        if restart:
            snapshot, post = sampler._sampler.progress, fleet.post
            fleet.post = lambda to, data: sent.append(data) or post(to, data)
            sampler.publish(tasks=goals(66, 77))
            sampler.collect(6)
            fleet.post = post
            sampler._sampler.rewind(snapshot)
            sampler.restart_learner()
            sampler._sampler._order_numbers = iter([2])  # as after a resume, the lost order's number is used again
            fragments = [data for data in sent if isinstance(data, list)]
            assert fragments
            fleet.mail += [(fleet.now + tick / 10, "learner", data) for data in fragments for tick in range(30)]
        sampler.publish(tasks=goals(3, 4))
        return fingerprint(sampler.collect(6))

    assert run(restart=True) == run(restart=False)


def test_two_workers_first_episodes_stay_two():
    sampler = MemorySampler(Echo, workers=0, envs=2)
    for _ in range(2):
        sampler.fleet.join(max_slots=1)
    batch = sampler.collect(20)
    assert set(batch["episode"]) == {0}
    assert [batch["t"][rows].tolist() for rows in episodes(batch)] == [list(range(10))] * 2


def test_fewer_tasks_than_slots_go_round():
    sampler = MemorySampler(Echo, envs=5)
    sampler.publish(tasks=goals(10, 11))
    assert goal_of(sampler.collect(5)).tolist() == [10, 11, 10, 11, 10]


def test_more_tasks_than_slots_need_whole_episodes():
    sampler = MemorySampler(Echo, envs=2)
    sampler.publish(tasks=goals(0, 1, 2, 3, 4, length=1))
    with pytest.raises(rollmq.UsageError, match="5 tasks and 2 slots"):
        sampler.collect(4)
    batch = sampler.collect(episodes=7)
    assert list(zip(batch["slot"], goal_of(batch), strict=True)) == [(j % 2, j % 5) for j in (0, 2, 4, 6, 1, 3, 5)]


@pytest.mark.parametrize("amount", [{"steps": 48}, {"episodes": 9}], ids=str)
def test_each_task_has_its_own_policy(amount):
    sampler = MemorySampler(Echo, envs=4)
    sampler.publish([Always(1), Always(0), Always(1)], goals(5, 6, 7))
    batch = sampler.collect(**amount)
    assert set(zip(goal_of(batch), batch["action"], strict=True)) == {(5, 1), (6, 0), (7, 1)}
    sampler.publish(tasks=goals(5, 6))
    with pytest.raises(rollmq.UsageError, match="3 policies for 2 tasks"):
        sampler.collect(**amount)


def test_a_wrapped_env_gets_set_task_before_reset_and_the_task_as_options():
    import gymnasium

    sampler = MemorySampler(lambda: gymnasium.wrappers.TimeLimit(Echo(), 50), envs=1)
    sampler.publish(tasks=goals(4, 9, length=1))
    assert sampler.collect(episodes=2)["obs"].tolist() == [[4, 4, 0], [9, 9, 0]]


def test_a_rejected_task_is_named_and_the_sampler_goes_on():
    sampler = MemorySampler(Echo, envs=3)
    sampler.publish(tasks=goals(1, -5, 2))
    with pytest.raises(
        rollmq.EnvError, match=r"(?s)entry 1 of the tasks, \{'goal': -5\}.*cannot be negative"
    ) as caught:
        sampler.collect(3)
    assert caught.value.task == 1
    sampler.publish(tasks=goals(1, 5, 2))
    assert goal_of(sampler.collect(3)).tolist() == [1, 5, 2]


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
    first, second = task_schedule(draw, 0), task_schedule(f"{ROOT}/tests/envs_tasks.py:draw", 0)
    drawn = [first.tasks_for(iteration) for iteration in (1, 2, 3)]
    assert second.tasks_for(3) == drawn[2] != drawn[1]
    assert task_schedule(draw, 1).tasks_for(3) != drawn[2]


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
    assert [line["steps"] for line in lines("run/metrics.jsonl")] == [48, 96]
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


@pytest.mark.parametrize(
    ("tasks", "message"),
    [(lambda: [{}], "takes one argument"), ('[{"goal": 1}]', "come from a file"), (".", "is a folder")],
)
def test_slips_in_giving_tasks_are_named(tasks, message):
    with pytest.raises(rollmq.UsageError, match=message):
        rollmq.train("CartPole-v1", tasks=tasks, iterations=1)


def test_eval_leaves_no_task_out(cli):
    assert "some would not be played" in cli("eval", ROOT / "tests/fixtures/run-1", "--episodes", 1).wait(2).err
