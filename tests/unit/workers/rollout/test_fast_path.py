"""The fast path gives the bytes, and the errors, of the general loop."""

import itertools
from functools import partial

import numpy as np
import pytest

import rollmq
from rollmq.workers.rollout import loop
from rollmq.workers.rollout.fast_path import FastPath
from support.envs.batched import Counter, Masked
from support.memory_fleet import Faults, MemorySampler, fingerprint
from support.policies import sensitive_policy


class Irregular(Counter):
    """Its episodes have random lengths. At some steps of some slots, it returns what the fast path cannot keep."""

    def __init__(self, slot, change):
        super().__init__(0)
        self.slot, self.change = slot, change

    def step(self, action):
        result = dict(zip(("obs", "reward", "terminated", "truncated", "info"), super().step(action), strict=True))
        return tuple((result | (self.change(result) if (self.slot + self.t) % 3 == 0 else {})).values())


class Failing(Counter):
    """Slot 1 raises in the third `call` of each env, until `failures` is used up."""

    def __init__(self, slot, call, failures):
        super().__init__(0)
        self.slot, self.call, self.failures, self.calls = slot, call, failures, 0

    def count(self, call):
        self.calls += call == self.call
        if (self.slot, call, self.calls) == (1, self.call, 3) and next(self.failures, None):
            raise RuntimeError("the wing came off")

    def reset(self, **options):
        self.count("reset")
        return super().reset(**options)

    def step(self, action):
        self.count("step")
        return super().step(action)


@pytest.fixture
def on_both_paths(monkeypatch):
    """Returns what `play` returns, once it has returned the same with the fast path and without it."""

    def compare(play):
        steps, run = [], FastPath.run
        monkeypatch.setattr(FastPath, "run", lambda self, *limits: (run(self, *limits), steps.append(self.steps))[0])
        fast = play()
        assert sum(steps), "the fast path was not taken"
        monkeypatch.setattr(loop, "can_take_fast_path", lambda *_: False)
        steps.clear()
        assert play() == fast and not steps
        return fast

    return compare


def outcome(env, steps, **settings):
    """The batches of 3 slots, and all that a replay or the user would learn about them."""
    sampler, batches = MemorySampler(env, envs=3, reseed_steps=10, **settings), []
    sampler.publish(sensitive_policy(sampler))
    for _ in range(60 // steps):
        batches.append(fingerprint(sampler.collect(3 * steps)))
    histories = sampler._sampler.progress.snapshot.histories.values()
    logs = [(history.position, history.log[-1].checksums) for history in histories]
    return {"batches": batches, "logs": logs, "drops": sampler.drops, "notices": sampler.fleet.notices}


CHANGES = {
    "terminated": lambda result: {},
    "truncated": lambda result: {"truncated": True},
    "float64 observation": lambda result: {"obs": result["obs"] + np.float64([1e-9, 0, 0, 0.1])},
    "observation as a list": lambda result: {"obs": result["obs"].tolist()},
    "int reward": lambda result: {"reward": 7},
    "float32 reward": lambda result: {"reward": np.float32(0.1)},
    "mask": lambda result: {"info": {"action_mask": np.array([0, 1, 0])}},
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("steps", [4, 30])
def test_it_equals_the_general_loop_on_irregular_steps(change, steps, on_both_paths):
    on_both_paths(lambda: outcome(lambda slot: Irregular(slot, CHANGES[change]), steps))


@pytest.mark.parametrize("call", ["step", "reset"])
@pytest.mark.parametrize("steps", [4, 30])
def test_it_equals_the_general_loop_when_an_env_fails_once(call, steps, on_both_paths):
    def play():
        failures = iter([True])
        return outcome(lambda slot: Failing(slot, call, failures), steps)

    played = on_both_paths(play)
    assert f"raised RuntimeError in {call}" in played["notices"][0]
    assert played["batches"] == outcome(partial(Counter, 0), steps)["batches"]


@pytest.mark.parametrize("call", ["step", "reset"])
def test_it_equals_the_general_loop_when_an_env_keeps_failing(call, on_both_paths):
    def play():
        with pytest.raises(rollmq.EnvError, match=f"raised RuntimeError in {call}") as caught:
            outcome(lambda slot: Failing(slot, call, itertools.repeat(True)), 30)
        return caught.value.slot, str(caught.value).partition("\n")[0]

    assert on_both_paths(play)[0] == 1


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
    both = [MemorySampler(env, envs=3, max_episode_steps=7, faults=Faults(shuffle=s)) for s in (0, 1)]
    policy = rollmq.Policy(both[0].observation_space, both[0].action_space)
    for steps in (21, 3, 450, 18, 21):
        first, second = (fingerprint(sampling.collect(steps)) for sampling in both)
        assert first == second
        histories = [sampling._sampler.progress.snapshot.histories.values() for sampling in both]
        assert len({tuple((t.position, t.log[-1].checksums) for t in each) for each in histories}) == 1
        for sampling in both:
            sampling.publish(policy)
