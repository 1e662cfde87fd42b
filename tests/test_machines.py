"""A fleet on several machines: what it costs the network, and what a bad network or a lost machine costs it."""

import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import redis as redis_py
import zmq
from conftest import ROOT, children, free_port, metrics, needs_tls, until
from envs import notes
from memory import MemorySampler, fingerprint

import rollmq
from rollmq._cli.commands.train import resume_command
from rollmq.brokers.control.redis_messaging import statuses
from rollmq.brokers.control.redis_server import binary
from rollmq.brokers.data.proxy import serve
from rollmq.schemas.settings import TrainSettings
from rollmq.workers.inference import policy_cache


@needs_tls
def test_delay_loss_and_a_partition_change_no_byte(hosts, cli, keys):
    hosts.connect("hub", "learner", "near", "far", delay=0.01, loss=0.02)
    hub = hosts.addresses["hub"]
    where = ("--redis", f"rediss://{hub}:6379", "--keys", keys, "--connect-timeout", 120)
    hosts.start("hub", "redis-server", keys / "redis.conf", "--dir", keys, "--loglevel", "warning")
    parts = [cli("broker", *where, "--bind", "0.0.0.0:5555", "--advertise", f"{hub}:5555", on=hosts.on("hub"))]
    parts += [cli("worker", "CartPole-v1", *where, on=hosts.on(name)) for name in ("near", "far")]
    settings = ("CartPole-v1", "--envs", 4, "--horizon", 32, "--iterations", 80, "--set", "epochs=2", "--json")
    train = cli("train", *settings, "--workers", 0, "--out", "run", *where, on=hosts.on("learner"))
    until(lambda: len(metrics("run")) >= 10 and all("joins run" in part.err for part in parts[1:]), 120)

    hosts.cut_off("far")
    began, before = time.monotonic(), len(metrics("run"))
    calm = cli("train", *settings, "--workers", 1)
    until(lambda: len(metrics("run")) > before + 3)
    assert "has been silent for 10 s" in train.err
    hosts.cut_off("far", "learner")  # so that the run is not over before the partition is
    time.sleep(max(30 - (time.monotonic() - began), 8))
    assert len(metrics("run")) < 80 and "Lost Redis" in train.err
    hosts.cut_off()

    assert train.summary()["weights_sha256"] == calm.summary()["weights_sha256"]
    assert all(part.process.poll() is None for part in parts)
    for part in parts:
        part.stop()
    assert min(hosts.frames()) > 10


def test_a_broker_is_reached_at_the_address_that_it_advertises(hosts, cli):
    hosts.connect("hub", "other")
    hub = hosts.addresses["hub"]
    hosts.start("hub", binary(), "--protected-mode", "no", "--save", "", "--loglevel", "warning")
    where = ("--redis", f"redis://{hub}:6379", "--connect-timeout", 60)
    hosts.start("hub", sys.executable, "-c", NAT)
    broker = cli("broker", *where, "--bind", "127.0.0.1:5555", "--advertise", f"{hub}:7000", on=hosts.on("hub"))
    worker = cli("worker", "CartPole-v1", *where, on=hosts.on("other"))
    sample = cli("sample", "CartPole-v1", "--workers", 0, "--steps", 2048, "--json", *where, on=hosts.on("other"))
    assert sample.summary()["steps"] == 2048
    assert not subprocess.check_output([*hosts.on("other"), "ss", "--no-header", "--listening", "--tcp"])
    broker.stop()
    worker.stop()


NAT = """
import asyncio

async def copy(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
    writer.close()

async def forward(reader, writer):
    inside = await asyncio.open_connection("127.0.0.1", writer.get_extra_info("sockname")[1] - 7000 + 5555)
    await asyncio.gather(copy(reader, inside[1]), copy(inside[0], writer))

async def main():
    servers = [await asyncio.start_server(forward, "0.0.0.0", port) for port in (7000, 7001)]
    await servers[0].serve_forever()

asyncio.run(main())
"""


@pytest.mark.parametrize("concurrency", ["none", "threads"])
def test_sigterm_delivers_every_step_that_was_made(cli, redis, concurrency, tmp_path):
    where = ("--redis", redis.url)
    cli("broker", *where)
    worker = cli("worker", f"{ROOT}/tests/envs.py:Tallied", *where)
    with rollmq.Sampler(redis=redis.url, envs=3, env_concurrency=concurrency) as sampler:
        assert sampler.observation_space
        with pytest.raises(rollmq.Timeout):
            sampler.collect(30_000, timeout=0.1)
        coordinator = sampler._sampler.collector.coordinator

        def delivered():
            return sum(history.position.step for history in coordinator.progress_log.histories.values())

        until(lambda: len(notes(tmp_path, "steps")) > delivered() + 9)
        worker.process.terminate()
        worker.wait(130)
        until(lambda: not coordinator.membership.workers, 5)  # sooner than its leases would run out
        assert delivered() == len(notes(tmp_path, "steps"))


def test_a_gateway_delivers_its_rows_on_sigterm(cli, redis):
    address = f"127.0.0.1:{free_port()}"
    gateway = cli("gateway", "--redis", redis.url, "--listen", address)
    outside = {"external": True, "spaces_from": "CartPole-v1", "listen": "127.0.0.1:0", "lag": 0}
    with rollmq.Sampler(redis=redis.url, **outside) as sampler:
        with pytest.raises(rollmq.Timeout):
            sampler.collect(1000, timeout=0.1)
        with rollmq.Client(address) as client:
            episode = client.start_episode()
            for _ in range(5):
                client.get_action(episode, [0, 0, 0, 0])
            client.end_episode(episode, [0, 0, 0, 0])
            client.flush()
        gateway.process.terminate()
        gateway.wait(130)
        assert sampler._sampler.collector.coordinator.progress_log.missing_steps == 995


def test_weights_cross_to_each_host_once_and_status_counts_restarts(cli, redis, tmp_path):
    where = ("--redis", redis.url)
    cli("broker", *where)
    host = cli("worker", "CartPole-v1", "--procs", 3, "--max-slots", 1, "--heartbeat", "alive", *where)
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

        children(host.pid, "rollmq.workers")[0].send_signal(signal.SIGKILL)
        until(lambda: sorted(w["restarts"] for w in statuses(redis.url, None)["default"]["workers"]) == [0, 0, 1])
    Path("alive").unlink()
    until(Path("alive").exists)


def test_the_shelf_survives_a_frozen_neighbour_and_forgets_old_policies(tmp_path, monkeypatch):
    monkeypatch.setattr(policy_cache, "WAIT_SECONDS", 0.1)
    thaw, asked = threading.Event(), threading.Event()
    frozen = threading.Thread(
        target=policy_cache.fetch, args=(tmp_path, "../a", lambda _: asked.set() or (thaw.wait() and None))
    )
    frozen.start()
    asked.wait()
    assert policy_cache.fetch(tmp_path, "../a", lambda _: b"graph") == b"graph"
    thaw.set()
    frozen.join()
    policy_cache.fetch(tmp_path, "b", lambda _: b"other")
    monkeypatch.setattr(time, "time", lambda: 1e12)
    policy_cache.prune(tmp_path, ["../a"])
    assert [policy_cache.fetch(tmp_path, name, lambda _: None) for name in ("../a", "b")] == [b"graph", None]
    assert policy_cache.fetch(tmp_path / "gone", "c", lambda _: b"direct") == b"direct"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_broker_outlives_a_peers_leaving_and_never_advertises_a_dead_proxy(redis, monkeypatch):
    faults = [zmq.Again(), zmq.Again(), zmq.ZMQError(zmq.EFAULT)]

    def proxy(*_):
        raise faults.pop(0)

    monkeypatch.setattr(zmq, "proxy", proxy)
    with pytest.raises(rollmq.Error, match="stopped passing"):
        serve(redis.url, "default")
    assert not faults


def test_the_hint_to_resume_keeps_the_fleet():
    command = resume_command(
        TrainSettings(out="my run", redis="redis://:x@hub", workers=0, keys="k", envs=2), Path("my run")
    )
    assert command == "rollmq train --resume --out 'my run' --redis 'redis://***@hub' --keys k --workers 0"
