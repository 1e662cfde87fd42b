"""Vector envs with threads or processes of their own: ale-py's, envpool's and Gymnasium's."""

import sys
from functools import partial

import numpy as np
import pytest

import rollmq
from support.envs.batched import GOALS, vector
from support.memory_fleet import MemorySampler, fingerprint


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ale_is_replayed_exactly(mode):
    pytest.importorskip("ale_py")
    options = {"max_num_frames_per_episode": 60, "noop_max": 8, "repeat_action_probability": 0.25, "num_threads": 1}
    settings = {"envs": 2, "envs_per_instance": 2, "env_args": options | {"autoreset_mode": mode}}
    sampler = MemorySampler("ale_py:ALE/Breakout-v5", **settings)
    sampler.collect(10)
    sampler.flush()  # so that a used env is compared with a fresh one
    sampler.collect(40)
    snapshot, batch = sampler._sampler.progress, sampler.collect(60)
    sampler.fleet.kill("w0")
    sampler.fleet.join()
    sampler._sampler.rewind(snapshot)
    assert fingerprint(sampler.collect(60)) == fingerprint(batch) and not sampler.drops.inexact_restarts
    assert len(batch) == 60 and batch["truncated"].sum() >= 2 and batch["obs"].dtype == np.uint8
    assert (batch["obs"][:, 1:] == batch["next_obs"][:, :-1]).all()  # a final frame stack, not the next episode's


def test_a_notice_lists_how_vector_atari_differs_from_the_plain_env(caplog):
    pytest.importorskip("ale_py")
    settings = {"envs": 2, "envs_per_instance": 2}
    MemorySampler("ale_py:ALE/SpaceInvaders-v5", **settings).collect(2)
    assert "not the game's score (off with --env-arg reward_clipping=false" in caplog.text and "84x84" in caplog.text
    caplog.clear()
    batch = MemorySampler("ale_py:ALE/SpaceInvaders-v5", env_args={"reward_clipping": False}, **settings).collect(400)
    assert batch["reward"].max() >= 5 and "score" not in caplog.text and "presses FIRE" in caplog.text


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize(
    ("name", "version", "env"),
    [
        ("ale_py", "0.12.0", "ale_py:ALE/Pong-v5"),
        ("ale_py", "0.9.1", lambda num_envs: sys.modules["ale_py"].AtariVectorEnv("pong", num_envs)),
        ("envpool", "1.2.0", lambda num_envs: sys.modules["envpool"].make_gymnasium("CartPole-v1", num_envs=num_envs)),
    ],
)
def test_a_library_that_is_too_old_is_named(name, version, env, monkeypatch):
    monkeypatch.setattr(pytest.importorskip(name), "__version__", version)
    with pytest.raises(rollmq.Error, match=f"{name} {version} does not work .* pip install '{name}>="):
        MemorySampler(env, envs=2, envs_per_instance=2).collect(2)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_envpool_is_reproducible_until_a_crash_which_is_reported():
    envpool = pytest.importorskip("envpool")

    def make(num_envs, slot, **options):
        return envpool.make("CartPole-v1", "gymnasium", num_envs=num_envs, seed=slot, num_threads=2, **options)

    samplers = [MemorySampler(make, envs=8, envs_per_instance=4, workers=workers) for workers in (1, 2)]
    batch, again = (sampler.collect(800) for sampler in samplers)
    resets = len(set(zip(batch["slot"], batch["episode"], strict=True))) - 8  # each takes a step
    assert 800 - resets - 8 <= len(batch) <= 800 - resets and fingerprint(batch) == fingerprint(again)
    assert (batch["terminated"] == (np.abs(batch["next_obs"][:, 2]) > 0.2094395)).all()
    assert (np.sign(batch["next_obs"][:, 1] - batch["obs"][:, 1]) == 2 * batch["action"] - 1).all()
    samplers[0].fleet.kill("w0")
    samplers[0].fleet.join()
    assert samplers[0].collect(8)["t"].tolist() == [0] * 8
    assert samplers[0].drops.inexact_restarts == 2
    short = MemorySampler(make, envs=4, envs_per_instance=4, max_episode_steps=12).collect(800)
    assert short["t"].max() == 11 and (short["truncated"] | short["terminated"])[short["t"] == 11].all()
    assert (np.abs(short["obs"][short["t"] == 0]) <= 0.05).all()
    with pytest.raises(rollmq.EnvError, match="batch_size"):
        MemorySampler(partial(make, batch_size=2), envs=4, envs_per_instance=4).collect(4)


def test_an_async_vector_env_takes_tasks_inside_a_real_worker():
    settings = {"envs": 2, "envs_per_instance": 2, "workers": 1}
    expected = MemorySampler(vector(length=0), **settings)
    with rollmq.Sampler(vector(kind="async", length=0), **settings) as sampler:
        for one in (sampler, expected):
            one.publish(tasks=GOALS)
        assert fingerprint(sampler.collect(episodes=5)) == fingerprint(expected.collect(episodes=5))
