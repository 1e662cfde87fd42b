"""Runs with a lag or a stream, on real processes."""

import json
import signal
import time
from pathlib import Path

import pytest

import rollmq
from support.memory_fleet import fingerprint
from support.processes import started, until
from support.training import metrics

TINY = {"hidden": [8], "warmup": 40, "buffer": 100, "minibatch": 8, "updates_per_step": 0.2}


def test_a_lagging_run_with_a_buffer_survives_the_kill_of_a_worker_and_of_the_learner(cli):
    train = ["train", "CartPole-v1", "--algo", "dqn", "--lag", 1, "--envs", 4, "--horizon", 8, "--steps", 4800]
    train += ["--record", "--checkpoint-seconds", 0.2, *(f"--set={k}={json.dumps(v)}" for k, v in TINY.items())]
    running = cli(*train, "--workers", 2, "--out", "run")
    until(lambda: len(metrics("run")) > 20)
    started("rollmq.workers")[0].kill()
    until(lambda: len(metrics("run")) > 50)
    running.signal(signal.SIGKILL)
    running.wait(-signal.SIGKILL)
    hashes = {cli(*train, "--resume", "--out", out, "--json").summary()["weights_sha256"] for out in ("run", "calm")}
    assert len(hashes) == 1 and len(list(Path("run/buffer/default").iterdir())) < 6
    assert list(map(fingerprint, rollmq.read("run"))) == list(map(fingerprint, rollmq.read("calm")))


def test_a_stream_reports_its_lag_drops_and_shares_and_resumes():
    settings = {"envs": 4, "horizon": 16, "workers": 2, "stream": True, "max_lag": 2, "record": True}
    rollmq.train("CartPole-v1", steps=640, out="run", **settings)
    result = rollmq.train(out="run", resume=True, steps=1280)
    lines, batches = metrics("run"), list(rollmq.read("run"))
    assert 1 <= max(line["max_lag"] for line in lines) <= 2 and not result.bit_exact
    assert result.steps == sum(map(len, batches)) + lines[-1]["dropped_rows"] >= 1280
    for line, batch in zip(lines, batches, strict=True):
        assert line["slot_shares"] == pytest.approx([(batch["slot"] == slot).mean() for slot in range(4)], abs=1e-5)
        assert line["mean_lag"] == pytest.approx((line["version"] - batch["version"]).mean())


@pytest.mark.parametrize("max_lag", [0, 1])
def test_a_lone_worker_makes_no_row_that_is_too_old(max_lag):
    with rollmq.Sampler("CartPole-v1", envs=4, workers=1) as sampler:
        for _, batch in zip(range(8), sampler.stream(steps=64, max_lag=max_lag), strict=False):
            assert len(batch) == 64
            time.sleep(0.05)  # so that the worker is waiting in Redis, which wakes it for one key alone
            sampler.publish()
        assert sampler.dropped_rows == 0
