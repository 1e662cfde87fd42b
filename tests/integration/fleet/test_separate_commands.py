"""A fleet whose Redis, brokers and workers are each started by hand."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
import redis as redis_py
import zmq

import rollmq
from rollmq.brokers.control.redis_messaging import statuses
from rollmq.brokers.data.proxy import serve
from support.memory_fleet import MemorySampler, fingerprint
from support.paths import ENVS
from support.processes import free_port, started, until
from support.training import metrics

SMALL = {"envs": 4, "horizon": 16, "steps": 640, "set": {"epochs": 2}}


def keys(server):
    with redis_py.Redis.from_url(server.url) as client:
        return client.keys()


@pytest.mark.slow
def test_parts_start_in_any_order_and_outlive_a_learner(cli, idle_redis):
    where = ("--redis", idle_redis.url, "--connect-timeout", 120)
    early = cli("worker", "CartPole-v1", *where)
    train = cli(
        "train",
        "CartPole-v1",
        "--workers",
        0,
        "--envs",
        4,
        "--horizon",
        16,
        "--steps",
        640,
        "--set",
        "epochs=2",
        "--json",
        *where,
    )
    until(lambda: "Waiting up to 120 s for Redis" in train.err and "for Redis" in early.err)
    idle_redis.start()
    cli("worker", "CartPole-v1", *where)
    until(lambda: "Start one with: rollmq broker --redis" in train.err)
    cli("broker", *where)
    assert train.summary()["weights_sha256"] == rollmq.train("CartPole-v1", workers=1, **SMALL).weights_sha256
    assert keys(idle_redis) == []

    with rollmq.Sampler(redis=idle_redis.url, envs=4) as sampler:
        assert fingerprint(sampler.collect(40)) == fingerprint(MemorySampler("CartPole-v1", envs=4).collect(40))
        report = until(lambda: (r := cli("status", *where, "--json").summary()["default"])["steps"] and r)
        assert [worker["slots"] for worker in report["workers"]] == [2, 2] and report["steps"] == 40
        assert "slots: 4, of which 0 have no worker" in cli("status", *where).wait().out
    assert "No learner is running" in cli("status", *where).wait(1).err


def test_brokers_fail_over_and_an_emptied_redis_is_filled_again(cli, redis):
    where, calm = ("--redis", redis.url), MemorySampler("CartPole-v1", envs=4)
    brokers = [cli("broker", *where) for _ in range(2)]
    cli("worker", "CartPole-v1", "--procs", 2, *where)
    with rollmq.Sampler(redis=redis.url, envs=4, worker_timeout=2) as sampler:
        coordinator = sampler._sampler.collector.coordinator
        until(lambda: len(coordinator.membership.brokers) == len(coordinator.membership.workers) == 2)

        def restart_redis():
            tokens = {name: dict(worker.tokens) for name, worker in coordinator.membership.workers.items()}
            redis.kill()
            time.sleep(3)  # longer than a lease
            redis.start()
            until(lambda: keys(redis))
            assert {name: worker.tokens for name, worker in coordinator.membership.workers.items()} == tokens

        def replace_last_broker():
            brokers[1].signal(signal.SIGKILL)
            cli("broker", *where)

        policy = rollmq.Policy(sampler.observation_space, sampler.action_space)
        for each in (sampler, calm):
            each.publish(policy)
        for fault in (lambda: None, lambda: brokers[0].signal(signal.SIGKILL), restart_redis, replace_last_broker):
            fault()
            assert fingerprint(sampler.collect(40)) == fingerprint(calm.collect(40))
        redis_py.Redis.from_url(redis.url).flushall()
        for each in (sampler, calm):
            each.publish(policy)
        assert fingerprint(sampler.collect(40)) == fingerprint(calm.collect(40))


def test_bad_peers_get_one_message_each_and_the_run_goes_on(cli, redis, caplog):
    where, port = ("--redis", redis.url), free_port()
    cli("broker", *where, "--bind", f"127.0.0.1:{port}")
    cli("worker", "CartPole-v1", *where)
    calm = MemorySampler("CartPole-v1", envs=4)
    with rollmq.Sampler("CartPole-v1", redis=redis.url, workers=0, envs=4) as sampler, zmq.Context() as context:
        assert fingerprint(sampler.collect(8)) == fingerprint(calm.collect(8))
        strangers = [cli("worker", env, *where) for env in ("Pendulum-v1", f"{ENVS}:Counter")]
        assert "its env is Pendulum-v1 and the run's is CartPole-v1" in strangers[0].wait(1).err
        assert "spaces differ" in strangers[1].wait(1).err
        with context.socket(zmq.PUSH) as push:
            push.connect(f"tcp://127.0.0.1:{port}")
            for frames in [[b"junk"]] * 50 + [[b"{}", bytes(65 << 20)], [b'{"protocol": 9}']]:
                push.send_multipart(frames)
            until(lambda: "protocol version 9" in caplog.text)
        assert caplog.text.count("JSON is malformed") == caplog.text.count("missing required field") == 1
        assert fingerprint(sampler.collect(8)) == fingerprint(calm.collect(8))


def test_a_worker_tells_of_a_learner_with_another_protocol(cli, redis):
    redis_py.Redis.from_url(redis.url).xadd("rollmq:{default}:board", {"message": json.dumps({"protocol": 2})})
    assert (
        "protocol version 2 and this process version 1"
        in cli("worker", "CartPole-v1", "--redis", redis.url).wait(1).err
    )


def test_runs_share_a_redis_but_not_a_name(redis):
    names = ["a*", "a}:{b é"]
    with (
        rollmq.Sampler("CartPole-v1", redis=redis.url, run=names[0], envs=1) as first,
        rollmq.Sampler("Pendulum-v1", redis=redis.url, run=names[1], envs=1) as second,
    ):
        with pytest.raises(rollmq.Error, match=r"Another learner is running 'a\*'"):
            rollmq.Sampler("CartPole-v1", redis=redis.url, run=names[0])
        assert first.collect(2)["obs"].shape == (2, 4)
        first.close()
        assert keys(redis) and second.collect(2)["obs"].shape == (2, 3)
    assert keys(redis) == []


def test_every_wait_has_a_deadline(cli, redis):
    worker = cli("worker", "CartPole-v1", "--redis", redis.url, "--run", "other", "--wait", 1)
    with (
        rollmq.Sampler(redis=redis.url, envs=3, wait=1) as sampler,
        pytest.raises(rollmq.Timeout, match=r"3 of 3 slots have none\. Add one with: rollmq worker ENV --redis"),
    ):
        sampler.collect(3)
    assert "No learner came for run 'other'" in worker.wait(1).err


def test_an_unreachable_or_locked_redis_is_named_without_its_password(cli, idle_redis):
    url = f"redis://:hunter2@127.0.0.1:{idle_redis.port}"
    commands = [
        cli(*words, "--redis", url, "--connect-timeout", 1)
        for words in (["broker"], ["status"], ["worker", "CartPole-v1"], ["sample", "CartPole-v1"])
    ]
    for command in commands:
        assert "Cannot reach Redis at redis://***@127.0.0.1" in command.wait(1).err and "hunter2" not in command.err
    idle_redis.start("--requirepass", "other")
    with pytest.raises(rollmq.Error, match="Redis refused access"):
        rollmq.Sampler(redis=url)


def test_a_killed_learner_resumes_with_its_old_fleet(cli, redis, tmp_path):
    where = ("--redis", redis.url, "--run", "r")
    cli("broker", *where)
    worker = cli("worker", "CartPole-v1", *where)
    settings = ("--envs", 4, "--horizon", 16, "--steps", 6400, "--set", "epochs=2", "--checkpoint-seconds", 0.2)
    train = cli("train", "CartPole-v1", "--workers", 0, "--out", "run", *settings, *where)
    until(lambda: len(metrics("run")) > 15)
    train.signal(signal.SIGKILL)
    train.wait(-signal.SIGKILL)
    resumed = rollmq.train(resume=True, out="run", redis=redis.url, workers=0)
    assert resumed.weights_sha256 == rollmq.train("CartPole-v1", workers=1, **SMALL | {"steps": 6400}).weights_sha256
    assert [line["iteration"] for line in metrics("run")] == list(range(1, 101))
    os.kill(worker.pid, signal.SIGINT)
    worker.wait(130)


def test_weights_cross_to_each_host_once_and_status_counts_restarts(cli, redis, tmp_path):
    where = ("--redis", redis.url)
    cli("broker", *where)
    cli("worker", "CartPole-v1", "--procs", 3, "--max-slots", 1, "--heartbeat", "alive", *where)
    with rollmq.Sampler(redis=redis.url, envs=3) as sampler, redis_py.Redis.from_url(redis.url) as server:
        server.config_set("slowlog-log-slower-than", 0, "slowlog-max-len", 100_000)
        calm, policy = (
            MemorySampler("CartPole-v1", envs=3),
            rollmq.Policy(sampler.observation_space, sampler.action_space),
        )
        for _ in range(5):
            for each in (sampler, calm):
                each.publish(policy)
            assert fingerprint(sampler.collect(30)) == fingerprint(calm.collect(30))
        assert sum(entry["command"].startswith(b"GET rollmq:{default}:policy") for entry in server.slowlog_get(-1)) == 5

        started("rollmq.workers")[0].send_signal(signal.SIGKILL)
        until(lambda: sorted(w["restarts"] for w in statuses(redis.url, None)["default"]["workers"]) == [0, 0, 1])
    Path("alive").unlink()
    until(Path("alive").exists)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_broker_outlives_a_peers_leaving_and_never_advertises_a_dead_proxy(redis, monkeypatch):
    faults = [zmq.Again(), zmq.Again(), zmq.ZMQError(zmq.EFAULT)]

    def proxy(*_):
        raise faults.pop(0)

    monkeypatch.setattr(zmq, "proxy", proxy)
    with pytest.raises(rollmq.Error, match="stopped passing"):
        serve(redis.url, "default")
    assert not faults
