"""--recycle-steps builds envs anew, and changes no byte."""

import gc
import weakref

import gymnasium as gym
import numpy as np
import pytest

import rollmq
from rollmq.learner.stepping import call_log
from support.envs.batched import Entangled
from support.envs.multi_agent import Play
from support.envs.stepped import Drift
from support.memory_fleet import STORM, Faults, MemorySampler, fingerprint
from support.user_files import env_file
from support.vector import exactly


@pytest.fixture(autouse=True)
def quick_collections():
    """As in a worker, a collection need not walk what has been imported."""
    gc.freeze()
    yield
    gc.unfreeze()


class Aged(gym.Wrapper):
    def __init__(self, env, ages):
        super().__init__(env)
        self.ages, self.number, self.itself = ages, len(ages), self
        ages.append(0)

    def step(self, action):
        self.ages[self.number] += 1
        return super().step(action)


def batches(sampler, wanted):
    found = []
    for number in range(8):
        found.append(fingerprint(sampler.collect(**wanted)))
        if number == 4:
            sampler.flush()
    return found


@pytest.mark.parametrize("wanted", [{"steps": 120}, {"episodes": 6}], ids=["steps", "episodes"])
@pytest.mark.parametrize("faults", [Faults(), STORM], ids=["calm", "storm"])
def test_no_env_outlives_its_steps_and_no_byte_changes(wanted, faults):
    ages, options = [], {"envs": 3, "reseed_steps": 20, "max_episode_steps": 15}
    sampler = MemorySampler(lambda: Aged(gym.make("CartPole-v1"), ages), faults=faults, recycle_steps=40, **options)
    assert batches(sampler, wanted) == batches(MemorySampler("CartPole-v1", **options), wanted)
    assert 40 <= max(ages) < 40 + 20 + 15 and len(ages) > 9 and not sampler.inexact_reasons


def test_an_env_of_many_agents_is_recycled_too_and_needs_no_replay():
    built = []
    options = {"envs": 2, "reseed_steps": 0, "no_replay": True}
    sampler = MemorySampler(lambda: built.append(1) or Play(), recycle_steps=10, **options)
    assert batches(sampler, {"steps": 40}) == batches(MemorySampler(Play, **options), {"steps": 40}) and len(built) > 9


def test_an_env_that_refers_to_itself_is_freed():
    envs = []

    def make():
        envs.append(weakref.ref(env := Aged(gym.make("CartPole-v1"), [])))
        if len(envs) == 1:
            gc.collect()  # which moves it to the oldest generation, as a long life does
        return env

    sampler = MemorySampler(make, watch=True, envs=1, reseed_steps=0, recycle_steps=20, max_episode_steps=5)
    sampler.collect(30)
    assert [env() is None for env in envs] == [True, False]


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (lambda: gym.wrappers.NormalizeObservation(gym.make("CartPole-v1")), "statistics of its NormalizeObservation"),
        (lambda: type("Once", (Entangled,), {"seedable": False})(1), "cannot be seeded again"),
    ],
)
def test_an_env_that_a_new_copy_cannot_replace_is_refused(env, words):
    with pytest.raises(rollmq.EnvError, match=f"{words}.*--recycle-steps"):
        MemorySampler(env, envs=1, recycle_steps=1000).collect(2)


def test_a_counter_that_is_set_back_ends_the_claim_of_exactness(write):
    env = write("env.py", env_file(init="self.total = 0", step="self.total += 1", reward="self.total > 50_000"))
    sampler = MemorySampler(f"{env}:make", envs=1, reseed_steps=0, recycle_steps=30)
    sampler.collect(30)
    assert not sampler.inexact_reasons
    sampler.collect(30)
    assert "self.total across its episodes, and --recycle-steps set that back" in sampler.inexact_reasons[0]


def test_it_is_said_when_recycling_comes_late(caplog):
    rollmq.Sampler("CartPole-v1", envs=1, recycle_steps=200).close()
    assert "Not keeping to --recycle-steps" in caplog.text and "--reseed-steps is 1,000" in caplog.text
    sampler = MemorySampler("Pendulum-v1", envs=1, reseed_steps=0, recycle_steps=20)
    for _ in range(3):
        sampler.collect(50)
    assert caplog.text.count("has made 100 steps in spite of --recycle-steps") == 1


@pytest.mark.parametrize("no_replay", [False, True])
def test_a_vector_env_is_recycled_by_replay_where_that_risks_no_episode(no_replay, monkeypatch, caplog):
    monkeypatch.setattr(call_log, "CHECKED_STEPS", 20)
    ages, actions = [], np.array([1, 0])
    ours = rollmq.VectorEnv(lambda: Aged(Drift(), ages), envs=2, recycle_steps=100, no_replay=no_replay)
    theirs = gym.vector.SyncVectorEnv([Drift, Drift])
    results = [exactly([envs.reset(seed=3), *(envs.step(actions) for _ in range(500))]) for envs in (ours, theirs)]
    assert results[0] == results[1] and not ours.inexact_reasons
    assert len(ages) == 2 if no_replay else len(ages) >= 8 and max(ages) < 160
    assert caplog.text.count("An env is not recycled in spite of recycle_steps") == no_replay
