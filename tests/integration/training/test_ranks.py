"""A learner of two processes under torchrun, on gloo."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import rollmq
from rollmq.learner.storage.run_folder import CURRENT, PREVIOUS, read_checkpoint
from rollmq.workers.supervision.process_tree import process_tree
from support.network.hosts import running
from support.paths import SUPPORT
from support.processes import free_port, until
from support.training import metrics, saved_weights

pytestmark = pytest.mark.slow

TORCHRUN = ["torchrun", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
SMALL = {"envs": 4, "horizon": 16, "seed": 3, "workers": 1}
PLAIN = str(SUPPORT / "user_code/linear_algorithm.py")
PROGRAM = f"""
import torch, rollmq

torch.distributed.init_process_group("gloo")
rollmq.train("CartPole-v1", out="whole", algo={PLAIN!r}, iterations=1, record=True, **{SMALL})
rollmq.train("CartPole-v1", out="dqn", algo="dqn", set=dict(warmup=64), steps=256, **{SMALL})
early = dict(minibatch=9, target_kl=0.01)
rollmq.train("CartPole-v1", out="ragged", envs_per_instance=2, set=early, lag=1, iterations=4, **{SMALL})
torch.distributed.destroy_process_group()
"""


def torchrun(*words, **options):
    return running(*TORCHRUN, "--master-port", free_port(), *words, stdout=subprocess.PIPE, **options)


def is_rank_1(process):
    """Its workers inherit RANK too."""
    return "train" in process.cmdline() and process.environ().get("RANK") == "1"


def test_two_ranks_sample_and_learn_what_one_learner_does():
    Path("program.py").write_text(PROGRAM)
    with torchrun("program.py") as ranks:
        rollmq.train("CartPole-v1", out="one", algo=PLAIN, iterations=1, record=True, **SMALL)
        assert ranks.wait(200) == 0
    (alone,) = rollmq.read("one")
    for rank, folder in enumerate(("whole", "whole/rank-1")):
        (own,) = rollmq.read(folder)
        assert np.array_equal(own["obs"], alone["obs"][alone["slot"] % 2 == rank])
    for key, value in saved_weights("one").items():
        np.testing.assert_allclose(saved_weights("whole")[key], value, atol=1e-6, err_msg=key)
    assert [metrics("whole")[0][key] for key in ("steps", "episodes")] == [64, metrics("one")[0]["episodes"]]
    for folder in ("whole", "dqn", "ragged"):
        first, second = saved_weights(folder), saved_weights(f"{folder}/rank-1")
        assert all(np.array_equal(first[key], second[key]) for key in first), folder
    assert metrics("dqn")[-1]["updates"] == (256 - 64) // 16
    epochs = [[line["epochs"] for line in metrics(folder)] for folder in ("ragged", "ragged/rank-1")]
    assert epochs[0] == epochs[1] and min(epochs[0]) < 10


def test_ranks_resume_exactly_after_one_is_killed_between_their_saves(tag):
    flags = ("-m", "rollmq", "train", "CartPole-v1", "--envs=4", "--horizon=16", "--iterations=40", "--json")
    flags += ("--set=epochs=2", "--checkpoint-seconds=0", "--resume", "--out")
    with torchrun(*flags, "calm") as calm:
        expected = json.loads(calm.communicate()[0])["weights_sha256"]
    with torchrun(*flags, "run") as broken:
        until(lambda: len(metrics("run")) > 5, 120)
        next(p for p in process_tree(tag) if is_rank_1(p)).send_signal(signal.SIGKILL)
        assert broken.wait(120)
    saved = [read_checkpoint(Path(folder))[0].state.iteration for folder in ("run", "run/rank-1")]
    assert max(saved) < 40
    if saved[0] == saved[1]:
        shutil.move(Path("run/rank-1", PREVIOUS), Path("run/rank-1", CURRENT))
    with torchrun(*flags, "run") as resumed:
        assert json.loads(resumed.communicate()[0])["weights_sha256"] == expected
    assert [line["steps"] for line in metrics("run")] == list(range(64, 41 * 64, 64))
    with pytest.raises(rollmq.UsageError, match=r"2 ranks\. Start it with: torchrun"):
        rollmq.train(resume=True, out="run")
