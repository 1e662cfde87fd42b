"""Evaluation during training, in real processes."""

import os
import signal

import psutil

import rollmq
from rollmq.brokers.control.redis_messaging import statuses
from support.processes import until
from support.training import untimed_metrics

RUN = {"envs": 2, "horizon": 32, "iterations": 6, "eval_every": 128, "eval_episodes": 3, "set": {"epochs": 2}}


def test_a_fleet_evaluates_as_a_local_run_does_though_its_workers_die(cli, redis):
    cli("broker", "--redis", redis.url)
    cli("worker", "CartPole-v1", "--procs", 2, "--redis", redis.url)
    rollmq.train("CartPole-v1", workers=1, out="local", **RUN)

    def processes(run):
        return [worker["pid"] for worker in statuses(redis.url, run)[run]["workers"] if worker["slots"]]

    for iteration in rollmq.iterate("CartPole-v1", workers=0, redis=redis.url, out="fleet", **RUN):
        if run := {1: "default/eval", 3: "default"}.get(iteration.metrics["iteration"]):
            os.kill(until(lambda run=run: processes(run))[0], signal.SIGKILL)
        evaluators = until(lambda: processes("default/eval"))
    assert untimed_metrics("fleet") == untimed_metrics("local") and "eval/mean_return" in untimed_metrics("fleet")[-1]
    until(lambda: not any(map(psutil.pid_exists, evaluators)))
