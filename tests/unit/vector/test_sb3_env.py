"""`rollmq.SB3VecEnv` beside `DummyVecEnv`, alone and under Stable-Baselines3's own algorithms."""

import gymnasium
import numpy as np
import pytest
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import rollmq
from support.envs.stepped import Drift, Reach
from support.envs.varying import Traffic
from support.vector import exactly, fleet_of, replace_workers, weights


def small():
    return {"policy_kwargs": {"net_arch": [8]}, "seed": 1, "device": "cpu"}


class Kills(BaseCallback):
    def __init__(self, every, *envs):
        super().__init__()
        self.every, self.envs = every, [one for one in envs if isinstance(one, rollmq.SB3VecEnv)]

    def _on_step(self):
        for envs in self.envs if self.n_calls % self.every == 0 else ():
            replace_workers(envs, 1)
        return True


def flat_drift():
    return gymnasium.wrappers.FlattenObservation(Drift())


def play(envs, kill=lambda: None):
    rng = np.random.default_rng(0)
    envs.seed(5)
    envs.set_options([{"wind": 0.1}, {}, {}])
    seen = [envs.reset()]
    for step in range(2000):
        seen.append((envs.step(rng.integers(3, size=3)), list(envs.reset_infos)))
        if step % 300 == 7:
            envs.set_attr("gain", step / 2000, indices=[0, -1])
            seen += [envs.env_method("strengthen", 0.1, times=2, indices=1), envs.get_attr("gain"), envs.render()]
        if step == 200:
            seen += [envs.env_method("set_wrapper_attr", "wind", 0.2), envs.env_method("get_wrapper_attr", "wind")]
        if step % 700 == 500:
            kill()
            seen.append(envs.reset() if step == 500 else None)
    return exactly([*seen, envs.has_attr("lock"), envs.has_attr("key"), envs.metadata])


def test_it_equals_the_dummy_vec_env_while_workers_die():
    with rollmq.SB3VecEnv(Drift, envs=3, workers=2) as envs:
        assert play(envs, lambda: replace_workers(envs, 1)) == play(DummyVecEnv([Drift] * 3))
        assert not envs.inexact_reasons


def test_a_call_may_come_between_the_halves_of_a_step():
    with rollmq.SB3VecEnv(lambda: Monitor(Drift()), envs=2) as envs:
        envs.reset()
        envs.step_async(np.array([1, 1]))
        assert envs.env_is_wrapped(Monitor) == envs.env_is_wrapped(gymnasium.Wrapper) == [True, True]
        assert envs.env_is_wrapped(gymnasium.wrappers.TimeLimit, 0) == [False]
        assert [info["t"] for info in envs.step_wait()[3]] == [1, 1]
        with pytest.raises(IndexError, match="There are 2 envs"):
            envs.get_attr("gain", 2)


def test_a_text_must_be_dropped():
    with pytest.raises(rollmq.UsageError, match="takes no Text or Sequence"):
        rollmq.SB3VecEnv(Traffic, envs=1)
    with rollmq.SB3VecEnv(Traffic, envs=1, drop_obs=["cars", "kinds", "mission", "planes", "points"]) as envs:
        assert envs.reset()["draw"].shape == (1,)


def test_ppo_ends_on_the_same_weights_with_any_workers_and_with_kills(tmp_path):
    def train(kills, **kind):
        envs, judged = (make_vec_env("CartPole-v1", count, seed=count, **kind) for count in (3, 1))
        evaluation = EvalCallback(VecNormalize(judged, training=False), n_eval_episodes=2, eval_freq=40, verbose=0)
        callbacks = [
            evaluation,
            CheckpointCallback(90, str(tmp_path), save_vecnormalize=True),
            Kills(kills, envs, judged),
        ]
        model = PPO("MlpPolicy", VecNormalize(envs), n_steps=32, batch_size=96, n_epochs=1, **small()).learn(
            288, callbacks
        )
        assert kills > 99 or fleet_of(envs).crashes == 3
        return weights(model), evaluation.last_mean_reward, [episode["r"] for episode in model.ep_info_buffer]

    expected = train(999)
    for workers, kills in ((1, 999), (3, 999), (3, 30)):
        assert train(kills, vec_env_cls=rollmq.SB3VecEnv, vec_env_kwargs={"workers": workers}) == expected


OFF_POLICY = {"learning_starts": 20, "batch_size": 8, "buffer_size": 200}
HER = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": {"copy_info_dict": True}}


@pytest.mark.parametrize(
    ("algorithm", "policy", "env", "keywords"),
    [
        (SAC, "MultiInputPolicy", Reach, OFF_POLICY | HER),
        (TD3, "MultiInputPolicy", Reach, OFF_POLICY),
        (MaskablePPO, "MlpPolicy", flat_drift, {"n_steps": 12, "batch_size": 24, "n_epochs": 1}),
    ],
)
def test_other_algorithms_end_on_the_same_weights_too(algorithm, policy, env, keywords):
    def train(envs):
        return weights(algorithm(policy, envs, **keywords, **small()).learn(48, Kills(15, envs)))

    with rollmq.SB3VecEnv(env, envs=2, workers=2) as envs:
        assert train(envs) == train(DummyVecEnv([env] * 2)) and fleet_of(envs).crashes and not envs.inexact_reasons


def test_a_monitor_that_writes_a_file_is_named(caplog):
    for folder in (None, "logs"):
        make_vec_env(Drift, 2, monitor_dir=folder, vec_env_cls=rollmq.SB3VecEnv).close()
        assert caplog.text.count("Leave out `monitor_dir`") == bool(folder)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"redis": "redis://127.0.0.1:1"}, "cannot use a list of different functions"), ({"start_method": 0}, "Leave it")],
)
def test_what_only_subproc_vec_env_can_do_is_refused(keywords, message):
    with pytest.raises(rollmq.Error, match=message):
        rollmq.SB3VecEnv([lambda: Drift(), lambda: Drift(reuses=True)], **keywords)
