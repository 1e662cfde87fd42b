"""What a script has set up reaches the workers that it starts."""

import json
import sys
import threading

import gymnasium as gym
import pytest

import rollmq
from support.envs.single_agent import Counter, notes
from support.user_files import env_file

SCRIPT = """
import enum, functools, json, multiprocessing
import gymnasium as gym, numpy as np, rollmq
import env

Size = enum.Enum("Size", {"LARGE": 100})
gym.register("CartPole-v1", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=3)
gym.register("Short-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=2)
gym.register("Own-v0", "env:Env", max_episode_steps=4)
env.PAY["step"] = 7

def double(x):
    return 2 * x

def make(slot, prices, size, pool):
    with multiprocessing.get_context(pool).Pool(1) as helpers:
        reward = helpers.apply(double, [prices]).sum() + size.value
    built = gym.make(["CartPole-v1", "Short-v0", "Own-v0", "Own-v0"][slot])
    built = gym.wrappers.TransformObservation(built, lambda obs: obs[:1], env.Env.observation_space)
    return gym.wrappers.TransformReward(built, lambda own: own + reward)

arguments = {"prices": np.array([3.0, 4.0]), "size": Size.LARGE, "pool": "fork"}
with rollmq.Sampler("CartPole-v1", envs=1) as sampler:
    by_id = len(sampler.collect(episodes=1))
with rollmq.Sampler(make, envs=4, workers=1, env_args=arguments) as sampler:
    batch = sampler.collect(episodes=4)
print(json.dumps([by_id, np.bincount(batch["slot"]).tolist(), batch["reward"][batch["t"] == 0].tolist()]))
"""


def test_registrations_arguments_constants_and_functions_arrive(write, shell):
    top = "PAY = {'step': 1}\ngym.register('Own-v0', 'env:Env', max_episode_steps=9)"
    write("env.py", env_file(top=top, reward="PAY['step']"))
    *notices, result = shell(sys.executable, write("script.py", SCRIPT)).splitlines()
    assert json.loads(result) == [3, [3, 2, 4, 4], [115, 115, 121, 121]]
    assert sum("Workers get env.PAY = {'step': 7}" in line for line in notices) == 1


@pytest.mark.fresh_interpreter
@pytest.mark.parametrize(("file", "method"), [("env.py", "spawn"), ("my.env/this.py", "forkserver")])
def test_a_files_function_reaches_the_envs_own_pool(write, file, method):
    top = "import multiprocessing\ndef pay(): return 5"
    init = f"self.pool = multiprocessing.get_context({method!r}).Pool(1)"
    write(file, env_file(top=top, init=init, reward="self.pool.apply_async(pay).get(30)"))
    with rollmq.Sampler(f"{file}:Env", envs=1) as sampler:
        assert sampler.collect(2)["reward"].tolist() == [5, 5]


def test_what_cannot_travel_is_refused_by_name(monkeypatch):
    locked = gym.envs.registration.EnvSpec("Locked-v0", Counter, kwargs={"length": threading.Lock()})
    monkeypatch.setitem(gym.registry, "Locked-v0", locked)
    with pytest.raises(rollmq.UsageError, match=r"env_args\['length'\] cannot be sent to a worker"):
        rollmq.Sampler(Counter, env_args={"length": threading.Lock()})
    with pytest.raises(rollmq.UsageError, match="The registration of Locked-v0 cannot be sent"):
        rollmq.Sampler("Locked-v0")
    with pytest.raises(rollmq.EnvError, match="The registration of Locked-v0 cannot be sent"):
        rollmq.Sampler(lambda: gym.make("Locked-v0"), envs=1)


@pytest.mark.parametrize("concurrency", ["none", "processes"])
def test_an_env_that_takes_signals_for_itself_is_closed_in_the_ordinary_way(write, caplog, concurrency):
    init = "for number in signal.SIGTERM, signal.SIGALRM, signal.SIGINT: signal.signal(number, lambda *_: None)"
    body = "def close(self): open('closed', 'a').write('closed ')"
    write("env.py", env_file(top="import signal, time", init=init, body=body, step="time.sleep(600 * (self.t > 1))"))
    with rollmq.Sampler("env.py:Env", envs=1, env_concurrency=concurrency) as sampler, pytest.raises(rollmq.Timeout):
        sampler.collect(1)
        sampler.collect(1, timeout=0.3)
    assert notes(".", "closed") == ["closed"] and "killed" not in caplog.text
