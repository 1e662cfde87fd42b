"""`rollmq sample` and its recordings."""

import json
import signal
from pathlib import Path

import pandas
from pyarrow import parquet

import rollmq
from rollmq.learner.storage import recording
from support.memory_fleet import fingerprint
from support.processes import until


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
