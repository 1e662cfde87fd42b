"""The native engine's updates against those of the torch engine, on seeded networks and spaces."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rollmq._config.algorithm_lookup import trainer_config
from rollmq.learner.algorithms import Context
from rollmq.learner.algorithms.common.replay_buffer import ReplayBuffer, Transitions
from rollmq.learner.training import torch_engine
from rollmq.schemas.settings import TrainSettings
from support.envs.single_agent import NESTED, Counter, counter
from support.memory_fleet import MemorySampler
from support.native import kernels_or_skip

kernels_or_skip()

from rollmq.learner.native import descent, engine, off_policy  # noqa: E402

ACTIONS = {
    "Discrete": spaces.Discrete(3, start=-1),
    "masked": spaces.MultiDiscrete([2, 11]),
    "Box": spaces.Box(np.float32([15, -1, 0]), np.float32([30, 1, 0])),
    "MultiBinary": spaces.MultiBinary(3),
    "nested": NESTED,
    "masked Discrete": spaces.Discrete(13, start=2),
    "Boxes": spaces.Dict(
        a=spaces.Box(-2, 2, (2, 2)), b=spaces.Box(np.float64([1, 3]), np.float64([1, 9]), dtype=float)
    ),
}
OBSERVATIONS = spaces.Dict(place=spaces.Box(-9, 9, (5,), np.float32), kind=spaces.Discrete(3))


def env_with(action):
    def observe(env):
        return {"place": 3 + env.np_random.standard_normal(5, np.float32), "kind": env.np_random.integers(3)}

    def step(env, chosen):
        obs, _, terminated, *_ = Counter.step(env, chosen)
        info = {"action_mask": [1, 1, 1, *env.np_random.integers(2, size=10)]} if "masked" in action else {}
        return obs, env.np_random.normal(), terminated, False, info

    return counter(observe, step, OBSERVATIONS, ACTIONS[action])


class BothEngines:
    """An agent of each, with the same tensors. Their batch comes from older weights, so that ratios are clipped."""

    def __init__(self, algo, action, seed, threads=1, critic_only=(), **given):
        rng = np.random.default_rng(seed)
        given = {"hidden": rng.integers(1, 40, seed % 4).tolist(), "activation": ("tanh", "relu")[seed % 2]} | given
        self.configs = {
            one: trainer_config(
                TrainSettings(algo=algo, engine=name, seed=seed, threads=threads, set=given, critic_only=critic_only)
            )
            for name, one in (("native", engine), ("torch", torch_engine))
        }
        sampler = MemorySampler(env_with(action), envs=1, seed=seed)
        layouts = sampler._sampler.layouts
        native = engine.build_agents(self.configs[engine], layouts, {})
        (agent,) = native.values()
        sampler.publish(agent.policy)
        self.batch = sampler.collect(int(rng.integers(70, 150)))
        for name, tensor in agent.tensors.items():
            if name in agent.places or name.startswith("helpers.target"):
                tensor += 0.1 * rng.standard_normal(tensor.shape)
        self.agents = {engine: native}
        self.agents[torch_engine] = torch_engine.build_agents(self.configs[torch_engine], layouts, self.tensors(engine))

    def tensors(self, one):
        return one.agent_tensors(self.agents[one])

    def update(self, one, number, lagged=False):
        def context(_):
            return Context(0.125, np.random.default_rng(number), 0, None, lagged)

        return one.update(self.configs[one], *self.agents[one].values(), self.batch, context, number)

    def compare(self, updates, lagged=False):
        """After one update, an optimiser's first moments are the gradient."""
        for number in range(updates):
            ours, theirs = self.update(engine, number, lagged), self.update(torch_engine, number, lagged)
            assert list(ours) == list(theirs) and ours == pytest.approx(theirs, rel=2e-3, abs=2e-5)
            found, wanted = self.tensors(engine), self.tensors(torch_engine)
            assert found.keys() == wanted.keys() and any("optimiser" in name for name in found)
            for name, tensor in wanted.items():
                assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
                floor = 1e-3 * np.abs(tensor).max() + 1e-12 if "optimiser" in name else 3e-5
                np.testing.assert_allclose(found[name], tensor, 1e-4, floor, err_msg=name)
        return ours


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("action", ["Discrete", "masked", "Box", "MultiBinary", "nested"])
def test_ppos_gradient_is_autograds(action, seed):
    both = BothEngines("ppo", action, seed, epochs=1, clip=0.05, ent_coef=0.1, lr=1e-4, max_grad_norm=1e9)
    assert both.compare(1)["clip_fraction"] > 0


@pytest.mark.parametrize("lagged", [False, True])
@pytest.mark.parametrize("action", ["nested", "masked"])
@pytest.mark.parametrize(
    ("algo", "given"), [("ppo", {"epochs": 2, "minibatch": 40}), ("a2c", {}), ("impala", {"minibatch": 40})]
)
def test_two_updates_leave_torchs_checkpoint_and_metrics(algo, given, action, lagged):
    BothEngines(algo, action, 2, ent_coef=0.1, lr=1e-3, **given).compare(2, lagged)


@pytest.mark.parametrize(("algo", "key"), [("ppo", "kind"), ("a2c", "place"), ("impala", "kind")])
def test_a_critic_with_a_key_of_its_own_is_torchs(algo, key):
    both = BothEngines(algo, "nested", 2, critic_only=(key,), lr=1e-3)
    both.compare(2)
    widths = [
        both.tensors(engine)[f"default/agent/policy.module.{tower}.body.0.weight"].shape[1]
        for tower in ("actor", "critic")
    ]
    assert widths == [5 if key == "kind" else 3, 8]


@pytest.mark.parametrize("algo", ["ppo", "a2c", "impala"])
def test_a_schedule_makes_the_update_of_its_present_value(algo):
    given = {"lr": 1e-3, "lr_schedule": "cosine", "final_lr": 1e-4, "ent_coef": 0, "final_ent_coef": 0.8}
    own = {"epochs": 2, "clip": 0.05, "final_clip": 0.01} if algo == "ppo" else {}
    scheduled = BothEngines(algo, "nested", 2, **given, **own)
    metrics = scheduled.compare(1)
    assert metrics["ent_coef"] == 0.1 and metrics.get("clip", 0.045) == pytest.approx(0.045)
    present = {name: metrics[name] for name in ("lr", "clip", "ent_coef") if name in metrics}
    constant = BothEngines(algo, "nested", 2, anneal_lr=False, **present, **({"epochs": 2} if own else {}))
    assert constant.compare(1).keys() == metrics.keys() - {"clip", "ent_coef"}
    for one in (engine, torch_engine):
        np.testing.assert_equal(scheduled.tensors(one), constant.tensors(one))


def test_target_kl_stops_both_before_the_same_step():
    given = {"epochs": 20, "minibatch": 40, "lr": 3e-3}
    stopped = BothEngines("ppo", "nested", 2, target_kl=0.02, **given)
    metrics = stopped.compare(1, lagged=True)
    assert metrics["approx_kl"] > 0.03 and 1 < metrics["epochs"] < 20
    steps = metrics["epochs"] * round(len(stopped.batch) / 40)
    assert stopped.tensors(engine)["default/optimiser/0/step"] == round(steps)


@pytest.mark.parametrize("one", [engine, torch_engine])
def test_a_target_kl_that_is_not_reached_changes_no_bit(one):
    plain, limited = (BothEngines("ppo", "nested", 2, epochs=2, minibatch=40, target_kl=kl) for kl in (None, 1e9))
    assert plain.update(one, 0) | {"epochs": 2} == limited.update(one, 0)
    np.testing.assert_equal(plain.tensors(one), limited.tensors(one))


REPLAY = {"warmup": 0, "buffer": 500, "minibatch": 70, "updates_per_step": 0.03, "n_step": 3, "normalise_obs": True}


@pytest.fixture(autouse=True)
def minibatches_drawn_apart(monkeypatch):
    """The native engine draws several at once, which otherwise uses the generator's numbers in another order."""

    def sample(buffer, count, rng, one=ReplayBuffer.sample):
        fields = zip(*(vars(one(buffer, 70, rng)).values() for _ in range(count // 70)), strict=True)
        return Transitions(*map(joined, fields))

    def joined(parts):
        return [*map(joined, zip(*parts, strict=True))] if isinstance(parts[0], list) else np.concatenate(parts)

    monkeypatch.setattr(ReplayBuffer, "sample", sample)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("action", ["Discrete", "masked Discrete"])
def test_dqn_is_torchs(action, seed):
    assert BothEngines("dqn", action, seed, target_every=3, **REPLAY).compare(2)["updates"] > 3


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("action", "critic_only"), [("Box", ()), ("Boxes", ()), ("Box", ("kind",))])
def test_sac_is_torchs(action, critic_only, seed, monkeypatch):
    halves, normal = [], off_policy.standard_normal

    def kept_for_torch(key, count):
        halves.extend((noise := normal(key, count)).reshape(-1, 70 * (2 if action == "Box" else 5)))
        return noise

    monkeypatch.setattr(off_policy, "standard_normal", kept_for_torch)
    monkeypatch.setattr(off_policy, "noise_key", lambda _: len(halves))
    monkeypatch.setattr(torch, "randn_like", lambda mean: torch.from_numpy(halves.pop(0)).reshape(mean.shape))
    both = BothEngines("sac", action, seed, tau=0.1, initial_alpha=0.3, critic_only=critic_only, **REPLAY)
    for one in (engine, torch_engine) if seed == 2 else ():  # so that some log standard deviations are clamped
        tensors = both.tensors(one)
        tensors["default/agent/policy.module.tower.head.bias"][4] = 2
        one.load_agents(both.agents[one], tensors)
    assert both.compare(2)["updates"] > 3 and not halves


@pytest.mark.parametrize(("algo", "action"), [("ppo", "nested"), ("dqn", "Discrete"), ("sac", "Box")])
def test_threads_share_a_large_minibatch_and_change_no_bit(algo, action, monkeypatch):
    def after_an_update(threads):
        both = BothEngines(algo, action, 3, threads, **({"epochs": 2} if algo == "ppo" else REPLAY))
        return both.update(engine, 0), both.tensors(engine)

    def exactly(result):
        return result[0], {name: tensor.tobytes() for name, tensor in result[1].items()}

    whole = after_an_update(1)
    monkeypatch.setattr(descent, "PART_ROWS", 13)
    monkeypatch.setattr(descent, "PART_WORK", 1)
    in_parts = after_an_update(1)
    assert exactly(whole) != exactly(in_parts) == exactly(after_an_update(2)) == exactly(after_an_update(9))
    torch.testing.assert_close(in_parts, whole, rtol=1e-3, atol=1e-5)


def test_initial_weights_are_orthogonal_with_torchs_gains():
    config = trainer_config(TrainSettings(set={"hidden": [37, 20]}))
    (agent,) = engine.build_agents(config, MemorySampler(env_with("Box"))._sampler.layouts, {}).values()
    for name, gain in {"actor.body.0": 2**0.5, "critic.body.2": 2**0.5, "actor.head": 0.01, "critic.head": 1}.items():
        weight = agent.tensors[f"policy.module.{name}.weight"] / gain
        product = weight @ weight.T if len(weight) < weight.shape[1] else weight.T @ weight
        np.testing.assert_allclose(product, np.eye(len(product)), atol=1e-6)
    assert (
        agent.tensors["policy.module.actor.body.0.weight"] != agent.tensors["policy.module.critic.body.0.weight"]
    ).all()
