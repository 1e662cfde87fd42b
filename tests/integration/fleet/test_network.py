"""A fleet on several machines, with delay, loss, a partition and address translation."""

import subprocess
import sys
from pathlib import Path

import pytest

import rollmq
from rollmq.brokers.control.redis_server import binary
from support.processes import needs_tls, until
from support.training import metrics

pytestmark = pytest.mark.fresh_interpreter  # a fork would be in the server's network namespace


@pytest.mark.slow
@needs_tls
def test_delay_loss_and_a_partition_change_no_byte(hosts, cli, keys):
    hosts.connect("hub", "learner", "near", "far", delay=0.01, loss=0.02)
    hub = hosts.addresses["hub"]
    where = ("--redis", f"rediss://{hub}:6379", "--keys", keys, "--connect-timeout", 120)
    hosts.start("hub", "redis-server", keys / "redis.conf", "--dir", keys, "--loglevel", "warning")
    parts = [cli("broker", *where, "--bind", "0.0.0.0:5555", "--advertise", f"{hub}:5555", on=hosts.on("hub"))]
    parts += [cli("worker", "CartPole-v1", *where, on=hosts.on(name)) for name in ("near", "far")]
    Path("run.toml").write_text("envs = 4\nhorizon = 32\niterations = 40\n[set]\nepochs = 2\n")
    flags = ("--config", "run.toml", "--workers", 0, "--worker-timeout", 2, "--out", "run", "--json")
    train = cli("train", "CartPole-v1", *flags, *where, on=hosts.on("learner"))
    until(lambda: len(metrics("run")) >= 10 and all("joins run" in part.err for part in parts[1:]), 120)

    hosts.cut_off("far")
    before = len(metrics("run"))
    until(lambda: len(metrics("run")) > before + 3)
    assert "has been silent for 2 s" in train.err
    hosts.cut_off("far", "learner")  # so that the run is not over before the partition is
    calm = rollmq.train("CartPole-v1", config="run.toml", workers=1)
    until(lambda: "Lost Redis" in train.err)
    assert len(metrics("run")) < 40
    hosts.cut_off()

    assert train.summary()["weights_sha256"] == calm.weights_sha256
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
