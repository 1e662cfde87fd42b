"""Parquet recordings, and a Sampler as a torch dataset."""

import itertools
import json
import shutil
import signal
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import pandas
import polars
import pytest
import torch
from conftest import ROOT, until
from envs import Echo
from envs_agents import Play
from envs_batched import Masked
from memory import MemorySampler, fingerprint
from pyarrow import parquet
from storms import network

import rollmq
from rollmq.learner.storage import recording


def record(batches, folder="rows"):
    recorder = recording.Recorder(Path(folder))
    for number, batch in enumerate(batches, 1):
        recorder.add(number, batch if isinstance(batch, dict) else {"": batch}, ({"goal": number // 3},))
    recorder.flush(len(batches))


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
    sampler.publish(network(sampler, recurrent=recurrent))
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
        patch.setattr(recording, "FORMAT", 0)
        list(rollmq.read("rows"))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(rollmq.Error, match=f"{path.name} is damaged"):
        list(rollmq.read("rows"))


def test_the_stored_recording_of_format_1_reads():
    shutil.copytree(ROOT / "tests/fixtures/run-1", "run")
    batches = list(rollmq.read("run"))
    assert [(len(batch), batch["obs"].shape[1], *set(batch["version"])) for batch in batches] == [(32, 4, 1)] * 2


def test_sample_writes_its_rows_and_a_kill_leaves_whole_files(cli):
    Path("tasks.json").write_text('[{"low": -0.01}]')
    sample = ["sample", "CartPole-v1", "--envs", 2, "--horizon", 8, "--workers", 1, "--tasks", "tasks.json"]
    cli(*sample, "--steps", 40, "--out", "short").wait()
    assert "already holds a recording" in cli(*sample, "--out", "short").wait(2).err
    (path,) = Path("short").iterdir()
    about = json.loads(parquet.read_schema(path).metadata[b"rollmq"])
    assert (about["action_space"], about["tasks"]) == ("Discrete(2)", {"1": [{"low": -0.01}]})
    running = cli(*sample, "--steps", 10**9, "--out", "long")
    until(lambda: recording.files(Path("long")))
    running.signal(signal.SIGKILL)
    short, long = (list(map(fingerprint, rollmq.read(name))) for name in ("short", "long"))
    assert len(short) == 3 and long[:3] == short and len(pandas.read_parquet("long")) == 16 * len(long)


def test_a_sampler_is_an_iterable_dataset():
    with rollmq.Sampler("CartPole-v1", envs=2, workers=1, horizon=5, lag=1) as sampler:
        assert isinstance(sampler, torch.utils.data.IterableDataset)
        versions = []
        for data in itertools.islice(torch.utils.data.DataLoader(sampler, batch_size=None), 4):
            assert data["obs"].shape == (10, 4) and isinstance(data["obs"], torch.Tensor)
            versions += data["version"].unique().tolist()
            sampler.publish()
        assert versions == [0, 0, 1, 2]
        with pytest.raises(rollmq.UsageError, match="num_workers=0"):
            next(iter(torch.utils.data.DataLoader(sampler, batch_size=None, num_workers=1)))
        assert len(sampler.collect(10, timeout=20)) == 10
