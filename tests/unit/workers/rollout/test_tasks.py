"""Which task and which policy each episode gets."""

import numpy as np
import pytest
import torch

import rollmq
from support.envs.tasks import Echo, goals
from support.memory_fleet import STORM, MemorySampler, fingerprint


def goal_of(batch):
    return batch["obs"][:, 0].astype(int)


def episodes(batch):
    """The row numbers of each episode."""
    keys = np.stack([batch["slot"], batch["episode"]], 1)
    return [np.flatnonzero((keys == key).all(1)) for key in np.unique(keys, axis=0)]


class Always(torch.nn.Module):
    def __init__(self, action):
        super().__init__()
        self.logits = torch.nn.Parameter(100 * torch.eye(2)[action])

    def forward(self, obs):
        return obs[:, :1] * 0 + self.logits


@pytest.mark.parametrize("faults", [None, STORM], ids=["calm", "storm"])
@pytest.mark.parametrize("amount", [{"steps": 30}, {"steps": 21}, {"episodes": 4}], ids=str)
def test_no_row_of_an_old_task_follows_a_change(amount, faults):
    sampler, task_of_episode = MemorySampler(Echo, workers=2, faults=faults, envs=3), {}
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

    assert run() == run(workers=3, faults=STORM, fault_seed=1)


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
            fleet.in_flight += [(fleet.now + tick / 10, "learner", data) for data in fragments for tick in range(30)]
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
