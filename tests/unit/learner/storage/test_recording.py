"""Parquet recordings."""

import shutil
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import pandas
import polars
import pytest
from pyarrow import parquet

import rollmq
from rollmq.learner.storage import recording
from support.envs.batched import Masked
from support.envs.multi_agent import Play
from support.envs.single_agent import Echo
from support.envs.varying import Traffic
from support.memory_fleet import MemorySampler, fingerprint
from support.paths import FIXTURES
from support.policies import sensitive_policy
from support.recordings import record


@pytest.mark.parametrize(
    ("env", "settings", "recurrent"),
    [
        ("CartPole-v1", {}, "gru"),
        ("FrozenLake-v1", {}, None),
        (Echo, {}, None),
        (partial(Masked, when=[1]), {}, None),
        (Play, {"info_keys": ["step"]}, None),
    ],
)
def test_batches_come_back_as_they_were_and_other_tools_open_them(env, settings, recurrent, monkeypatch):
    monkeypatch.setattr(recording, "FILE_BYTES", 1000)
    sampler = MemorySampler(env, envs=2, **settings)
    sampler.publish(sensitive_policy(sampler, recurrent=recurrent))
    record(batches := [sampler.collect(steps) for steps in (6, 2, 2, 14, 2, 8)])
    assert list(map(fingerprint, rollmq.read("rows"))) == list(map(fingerprint, batches))
    assert len(list(Path("rows").iterdir())) > 1
    expected = np.concatenate([batch["logp"] for batch in batches]).tolist()
    for frame in (pandas.read_parquet("rows"), polars.read_parquet("rows"), duckdb.sql("from 'rows/*.parquet'").df()):
        assert frame["logp"].to_list() == expected and len(frame["obs"].to_list()) == len(expected)


@pytest.mark.parametrize("env", ["CartPole-v1", Traffic])
def test_a_large_batch_is_split_into_row_groups(env, monkeypatch):
    batch = MemorySampler(env, envs=2).collect(100)
    monkeypatch.setattr(recording, "ROW_GROUP_BYTES", batch.table.nbytes // 7)
    monkeypatch.setattr(recording, "_PIECE_BYTES", 11 * batch._layouts.obs.nbytes)
    monkeypatch.setattr("rollmq.schemas.batch.MAX_CHUNK_BYTES", 30 * batch._layouts.obs.nbytes)
    record([batch])
    (path,) = Path("rows").iterdir()
    assert parquet.read_metadata(path).num_row_groups >= 7
    assert list(map(fingerprint, rollmq.read("rows"))) == [fingerprint(batch)]


def test_large_tasks_count_toward_the_size_of_a_file(monkeypatch):
    monkeypatch.setattr(recording, "FILE_BYTES", 50_000)
    batch, recorder = MemorySampler("CartPole-v1", envs=1).collect(2), recording.Recorder(Path("rows"))
    for number in range(1, 9):
        recorder.add(number, {"": batch}, ({"map": str(number) * 10_000},))
    recorder.flush(8)
    assert len(list(Path("rows").iterdir())) == 4


def test_each_policy_has_a_folder():
    lives = (("a", 0, 3), ("bird", 0, 2))
    sampler = MemorySampler(partial(Play, lives), envs=1, agent_policies={"a": "walk", "bird": "fly"})
    record(batches := [sampler.collect(6), sampler.collect(6)])
    assert [fingerprint(batch) for batch in rollmq.read("rows", "fly")] == [fingerprint(b["fly"]) for b in batches]
    with pytest.raises(rollmq.UsageError, match=r"name one.*fly"):
        rollmq.read("rows")


def test_files_that_cannot_be_read_are_named(monkeypatch):
    with pytest.raises(rollmq.UsageError, match="holds no recording"):
        rollmq.read("rows")
    record([MemorySampler("CartPole-v1", envs=1).collect(3)])
    (path,) = Path("rows").iterdir()
    with (
        monkeypatch.context() as patch,
        pytest.raises(rollmq.Error, match="has format 1, and this rollmq reads up to 0"),
    ):
        patch.setattr(recording, "VARYING_FORMAT", 0)
        list(rollmq.read("rows"))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(rollmq.Error, match=f"{path.name} is damaged"):
        list(rollmq.read("rows"))


def test_the_stored_recording_of_format_1_reads():
    shutil.copytree(FIXTURES / "run-1", "run")
    batches = list(rollmq.read("run"))
    assert [(len(batch), batch["obs"].shape[1], *set(batch["version"])) for batch in batches] == [(32, 4, 1)] * 2
