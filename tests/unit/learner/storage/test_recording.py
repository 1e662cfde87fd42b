"""Parquet recordings."""

import shutil
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import pandas
import polars
import pytest

import rollmq
from rollmq.learner.storage import recording
from support.envs.batched import Masked
from support.envs.multi_agent import Play
from support.envs.single_agent import Echo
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
