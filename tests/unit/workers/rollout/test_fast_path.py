"""The fast path gives the bytes, and the errors, of the general loop."""

from functools import partial

import pytest

import rollmq
from rollmq.workers.rollout import loop
from support.envs.batched import Masked
from support.memory_fleet import Faults, MemorySampler, fingerprint


@pytest.mark.parametrize("when", [[0], [3], [2, 5], [6]])
@pytest.mark.parametrize("steps", [1, 3, 40])
def test_it_equals_the_general_loop_when_a_mask_appears_late(when, steps, monkeypatch):
    def play():
        sampler = MemorySampler(partial(Masked, when=when), envs=3)
        return [fingerprint(sampler.collect(3 * steps)) for _ in range(6)]

    quick = play()
    monkeypatch.setattr(loop, "can_take_fast_path", lambda *_: False)
    assert quick == play()


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1"])
def test_it_leaves_what_the_general_loop_leaves(env):
    both = [MemorySampler(env, envs=3, max_episode_steps=7, faults=Faults(shuffle=s)) for s in (False, True)]
    policy = rollmq.Policy(both[0].observation_space, both[0].action_space)
    for steps in (21, 3, 450, 18, 21):
        first, second = (fingerprint(sampling.collect(steps)) for sampling in both)
        assert first == second
        histories = [sampling._sampler.progress.snapshot.histories.values() for sampling in both]
        assert len({tuple((t.position, t.log[-1].checksums) for t in each) for each in histories}) == 1
        for sampling in both:
            sampling.publish(policy)
