"""`rollmq.VectorEnv` on real workers."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import rollmq
from support.processes import free_port, started, until
from support.vector import exactly


def play(envs, steps):
    return exactly([envs.step(np.array([step % 2, step % 3 % 2])) for step in range(steps)])


@pytest.mark.parametrize("concurrency", ["threads", "processes"])
def test_local_workers_run_a_list_of_closures_and_one_is_killed(concurrency):
    makers = [lambda limit=limit: gymnasium.make("CartPole-v1", max_episode_steps=limit) for limit in (5, 50)]
    theirs = SyncVectorEnv(makers, autoreset_mode="SameStep")
    with rollmq.VectorEnv(makers, workers=1, env_concurrency=concurrency, autoreset_mode="SameStep") as ours:
        for envs in (ours, theirs):
            envs.set_attr("gravity", [3.0, 20.0])
            envs.reset(seed=0)
        assert play(ours, 50) == play(theirs, 50)
        started("rollmq.workers")[0].kill()
        assert play(ours, 50) == play(theirs, 50) and not ours.inexact_reasons


def test_a_fleet_with_keys_outlives_its_broker_and_its_redis(cli, keys, redis):
    where = ("--redis", redis.url, "--keys", keys)
    broker = cli("broker", *where)
    cli("worker", "CartPole-v1", *where)
    theirs = gymnasium.make_vec("CartPole-v1", 2, "sync")
    with rollmq.VectorEnv(envs=2, redis=redis.url, keys=keys) as ours:
        assert exactly(ours.reset(seed=0)) == exactly(theirs.reset(seed=0))
        broker.stop()
        second = cli("broker", *where, "--bind", f"127.0.0.1:{free_port()}", "--relay-port", free_port())
        until(lambda: "A learner is connected" in second.err)
        assert play(ours, 50) == play(theirs, 50)
        redis.kill()
        assert play(ours, 50) == play(theirs, 50)


def test_one_env_object_for_two_slots_is_refused():
    env = gymnasium.make("CartPole-v1")
    with pytest.raises(rollmq.EnvError, match="the very object that another slot has"):
        rollmq.VectorEnv([lambda: gymnasium.Wrapper(env)] * 2, workers=1)
