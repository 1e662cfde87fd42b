"""On SIGTERM, workers and gateways deliver the steps that they have made."""

from pathlib import Path

import pytest

import rollmq
from support.envs.single_agent import notes
from support.paths import ENVS
from support.processes import free_port, until
from support.user_files import env_file


@pytest.mark.parametrize("concurrency", ["none", "threads"])
def test_sigterm_delivers_every_step_that_was_made(cli, redis, concurrency, tmp_path):
    where = ("--redis", redis.url)
    cli("broker", *where)
    worker = cli("worker", f"{ENVS}:StepLogger", *where)
    with rollmq.Sampler(redis=redis.url, envs=3, env_concurrency=concurrency) as sampler:
        assert sampler.observation_space
        with pytest.raises(rollmq.Timeout):
            sampler.collect(30_000, timeout=0.1)
        coordinator = sampler._sampler.collector.coordinator

        def delivered():
            return sum(history.position.step for history in coordinator.order_tracker.histories.values())

        until(lambda: len(notes(tmp_path, "steps")) > delivered() + 9)
        worker.process.terminate()
        worker.wait(130)
        until(lambda: not coordinator.membership.workers, 5)  # sooner than its leases would run out
        assert delivered() == len(notes(tmp_path, "steps"))


def test_sigterm_waits_for_the_steps_of_an_env_that_is_being_reset(cli, redis, write):
    reset = "seed is None and (open('resetting', 'w'), time.sleep(1))"
    cli("broker", "--redis", redis.url)
    worker = cli("worker", write("env.py", env_file("import time", reset=reset)) + ":make", "--redis", redis.url)
    with rollmq.Sampler(redis=redis.url, envs=1, env_concurrency="threads") as sampler:
        assert sampler.observation_space
        with pytest.raises(rollmq.Timeout):
            sampler.collect(1000, timeout=0.1)
        until(Path("resetting").exists)
        worker.process.terminate()
        worker.wait(130)
        assert sampler._sampler.collector.coordinator.order_tracker.histories[0].position.step >= 20


def test_a_gateway_delivers_its_rows_on_sigterm(cli, redis):
    address = f"127.0.0.1:{free_port()}"
    gateway = cli("gateway", "--redis", redis.url, "--listen", address)
    external = {"external": True, "spaces_from": "CartPole-v1", "listen": "127.0.0.1:0", "lag": 0}
    with rollmq.Sampler(redis=redis.url, **external) as sampler:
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
        assert sampler._sampler.collector.coordinator.order_tracker.missing_steps == 995
