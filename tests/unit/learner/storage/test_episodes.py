"""`rollmq.episodes`."""

import collections
import logging
import shutil
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import rollmq
from rollmq.learner.storage import recording
from rollmq.schemas.batch import rows_of
from support.envs.batched import Masked
from support.envs.multi_agent import Play, tictactoe
from support.envs.single_agent import Counter, Echo, counter
from support.envs.varying import Traffic
from support.memory_fleet import MemorySampler, fingerprint
from support.paths import FIXTURES
from support.policies import sensitive_policy
from support.recordings import record

REBORN = partial(Play, (("a", 0, 7), ("b", 0, 2), ("b", 4, 6), ("longer", 1, 3)))


@pytest.fixture
def file_per_batch(monkeypatch):
    monkeypatch.setattr(recording, "FILE_BYTES", 1)


def as_rows(batch):
    """Without the masks that allow everything, which a batch may or may not list."""
    return [
        {name: value for name, value in row.items() if not (name.endswith("action_mask") and all(value))}
        for row in batch.table.to_pylist()
    ]


def reference(batches):
    """Row by row, and with everything in memory."""
    lives, ended = collections.defaultdict(list), []
    for row in (row for batch in batches for row in as_rows(batch)):
        (life := lives[row["slot"], row.get("agent"), row["episode"]]).append(row)
        if (row["terminated"] or row["truncated"]) and [one["t"] for one in life] == list(range(len(life))):
            ended.append(life)
    return ended


@pytest.mark.parametrize(
    ("env", "settings", "recurrent"),
    [
        ("CartPole-v1", {"max_episode_steps": 10}, "gru"),
        (Echo, {}, None),
        (Traffic, {"max_items": 4}, None),
        (partial(Masked, when=[5]), {}, None),
        (REBORN, {"info_keys": ["step"]}, None),
        (tictactoe, {}, None),
    ],
)
def test_episodes_are_whole_and_the_same_however_the_files_are_cut(env, settings, recurrent, monkeypatch):
    sampler = MemorySampler(env, envs=3, **settings)
    if recurrent:
        sampler.publish(sensitive_policy(sampler, recurrent=recurrent))
    batches = [sampler.collect(steps) for steps in (6, 3, 3, 60, 3, 12)]
    sampler.flush()
    batches += [sampler.collect(steps) for steps in (9, 24, 6)]
    record(batches, "one")
    monkeypatch.setattr(recording, "FILE_BYTES", 1)
    record(batches, "many")
    episodes = list(rollmq.episodes("many"))
    assert len(episodes) > 8 and list(map(as_rows, episodes)) == reference(batches)
    assert list(map(fingerprint, episodes)) == list(map(fingerprint, rollmq.episodes("one")))
    assert all(rows_of(episode).last_of_trajectory.sum() == 1 for episode in episodes)


def test_an_episode_with_missing_rows_is_left_out_and_counted(file_per_batch, caplog):
    sampler = MemorySampler(partial(Counter, 6), envs=1)
    record([sampler.collect(2) for _ in range(13)])
    with caplog.at_level(logging.INFO, "rollmq"):
        assert [episode["episode"][0] for episode in rollmq.episodes("rows")] == [0, 1, 2, 3]
    for index in (7, 0):  # the middle of the third episode, and the start of the first
        recording.files(Path("rows"))[index].unlink()
    assert [episode["episode"][0] for episode in rollmq.episodes("rows")] == [1, 3]
    assert [(one.levelname, one.message.split(",")[0]) for one in caplog.records] == [
        ("INFO", "Left out 2 of 26 rows"),
        ("WARNING", "Left out 10 of 22 rows"),
    ]


def test_two_episodes_with_the_same_numbers_are_not_joined():
    first, second = (MemorySampler("CartPole-v1", envs=1, seed=seed, max_episode_steps=6) for seed in (0, 1))
    record([first.collect(3)])
    second.collect(3)
    record([second.collect(9)], first=2)
    assert [episode["episode"].tolist() for episode in rollmq.episodes("rows")] == [[1] * 6]


def test_a_resumed_run_has_the_episodes_of_an_unbroken_one():
    settings = {"envs": 2, "horizon": 16, "steps": 192, "record": True}
    rollmq.train("CartPole-v1", out="unbroken", **settings)
    for number, _ in enumerate(rollmq.iterate("CartPole-v1", out="resumed", **settings)):
        if number == 2:
            break
    rollmq.train(out="resumed", resume=True)
    unbroken, resumed = (list(map(fingerprint, rollmq.episodes(folder))) for folder in ("unbroken", "resumed"))
    assert unbroken == resumed and len(resumed) > 3 and len(recording.files(Path("resumed/recording"))) > 1


@pytest.mark.parametrize("name", ["run-1", "recording-2-varying"])
def test_the_stored_formats_give_their_episodes(name):
    shutil.copytree(FIXTURES / name, "stored")
    expected = reference(rollmq.read("stored"))
    assert expected and list(map(as_rows, rollmq.episodes("stored"))) == expected


def test_mixed_recordings_and_unnamed_policies_are_refused_at_once():
    record([MemorySampler(Counter, envs=1).collect(4)])
    record([MemorySampler(Echo, envs=1).collect(4)], first=2)
    with pytest.raises(rollmq.UsageError, match=r"000000002\.parquet has other spaces"):
        rollmq.episodes("rows")
    lives = (("a", 0, 3), ("bird", 0, 2))
    record([MemorySampler(partial(Play, lives), envs=1, agent_policies={"a": "walk", "bird": "fly"}).collect(6)], "two")
    assert [episode["agent"].tolist() for episode in rollmq.episodes("two", "fly")] == [["bird"] * 2] * 2
    with pytest.raises(rollmq.UsageError, match="name one"):
        rollmq.episodes("two")


@pytest.mark.parametrize("length", [12, 10**9], ids=["episodes", "one endless episode"])
def test_memory_does_not_grow_with_the_recording(length, file_per_batch):
    wide = spaces.Box(0, np.inf, (4096,))
    sampler = MemorySampler(counter(lambda env: np.full(4096, env.t, np.float32), None, wide, length=length), envs=2)
    batches, peaks = [sampler.collect(16) for _ in range(40)], []
    for count in (5, 40):
        record(batches[:count], f"rows-{count}")
        tracemalloc.start()
        rows = sum(map(len, rollmq.episodes(f"rows-{count}")))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert rows == 2 * (8 * count // length * length)
    assert peaks[1] < 1.2 * peaks[0] < 40 * batches[0]["obs"].nbytes / 3
