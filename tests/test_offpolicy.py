"""The replay buffer, DQN and SAC."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from envs import Counter, counter
from envs_batched import Masked, vector
from gymnasium import spaces
from memory import MemorySampler
from storms import check_storms
from test_learning import guessing, trainer

import rollmq
from rollmq._api.loading import LoadedPolicy
from rollmq.learner.algorithms import dqn, sac
from rollmq.learner.algorithms.common import returns
from rollmq.learner.algorithms.common.replay_buffer import ReplayBuffer
from rollmq.learner.storage import replay_buffer_files

SMALL = {"hidden": (16,), "minibatch": 32, "warmup": 0, "updates_per_step": 0.1}


def everything(buffer):
    drawn = buffer.sample(3000, np.random.default_rng(0))
    columns = drawn.obs[0][:, 0], drawn.reward, drawn.discount, drawn.next_obs[0][:, 0]
    return sorted(set(zip(*(column.tolist() for column in columns), strict=True)))


@pytest.mark.parametrize(("settings", "last"), [({"env_args": {"length": 3}}, 0), ({"max_episode_steps": 3}, 1)])
def test_n_step_transitions_stop_at_an_episodes_end_and_at_the_batchs(settings, last):
    batch = MemorySampler(Counter, envs=2, **settings).collect(8)
    buffer = ReplayBuffer(batch._layouts, 100)
    buffer.add(batch, 0.5, 2)
    assert everything(buffer) == [(0, 1, 0.5, 1), (0, 1.5, 0.25, 2), (1, 1.5, 0.25 * last, 3), (2, 1, 0.5 * last, 3)]


@pytest.mark.parametrize("seed", range(10))
def test_n_step_sums_match_the_formula(seed):
    rng = np.random.default_rng(seed)
    reward, last, n = rng.standard_normal(30), np.append(rng.random(29) < 0.2, True), rng.integers(1, 9)
    terminated = last & (rng.random(30) < 0.5)
    for i, got in enumerate(zip(*returns.n_step(reward, terminated, last, 0.9, n), strict=True)):
        k = min(n, last[i:].argmax() + 1)
        total = sum(0.9**j * reward[i + j] for j in range(k))
        assert got == pytest.approx((total, 0.9**k * (not terminated[i + k - 1]), k))


@pytest.mark.parametrize("steps", [7, 50])
def test_the_ring_keeps_the_newest_and_an_add_can_be_taken_back(steps):
    sampler = MemorySampler(Counter, envs=1, env_args={"length": 10**6})
    buffer = ReplayBuffer(sampler.collect(1)._layouts, 20)
    for _ in range(5):
        before = everything(buffer) if buffer.rows else None, buffer.entries, buffer.rows
        buffer.add(sampler.collect(steps), 0.5, 1)
    seen, now = everything(buffer), 1 + 5 * steps
    assert seen == [(t, 1, 0.5, t + 1) for t in range(now - len(seen), now)] and 17 <= len(seen) < 20
    buffer.roll_back(*before[1:])
    assert everything(buffer) == before[0]


def test_images_stay_uint8_and_each_is_stored_once():
    image = spaces.Box(0, 255, (40, 40), np.uint8)
    batch = MemorySampler(counter(lambda self: np.full((40, 40), self.t, np.uint8), None, image), envs=1).collect(8)
    buffer = ReplayBuffer(batch._layouts, 10)
    buffer.add(batch, 0.9, 1)
    drawn = buffer.sample(50, np.random.default_rng(0))
    assert drawn.obs[0].dtype == np.uint8 and (drawn.next_obs[0] == drawn.obs[0] + 1).all()
    assert buffer.entry_bytes < 1700


def test_a_saved_buffer_loads_at_each_of_the_last_two_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr(replay_buffer_files, "SEGMENT_BYTES", 200)
    sampler, states = MemorySampler(Counter, envs=1, env_args={"length": 10**6}), []
    layouts = sampler.collect(1)._layouts
    buffer = ReplayBuffer(layouts, 20)
    for steps in (5, 30, 9, 8):
        buffer.add(sampler.collect(steps), 0.5, 3)
        replay_buffer_files.save(tmp_path, buffer)
        replay_buffer_files.prune(tmp_path, (states[-1][0] if states else 0) - 20)
        states.append((buffer.entries, everything(buffer)))
    for entries, expected in states[:1:-1]:
        loaded = ReplayBuffer(layouts, 20)
        loaded.roll_back(entries, 0)
        replay_buffer_files.load(tmp_path, loaded)
        assert everything(loaded) == expected
    files = sorted(tmp_path.iterdir())
    assert len(files) < 6
    files[-1].write_bytes(files[-1].read_bytes()[:-1] + b"?")
    with pytest.raises(rollmq.Error, match="is damaged"):
        replay_buffer_files.load(tmp_path, loaded)
    files[-1].unlink()
    with pytest.raises(rollmq.Error, match="lacks the replay buffer's steps"):
        replay_buffer_files.load(tmp_path, loaded)


@pytest.mark.parametrize(
    ("choosing", "mask", "target"),
    [([10, 2], [False, True], 1.8), ([10, 2], [True, True], 9), ([1, 3], [True, True], 1.8)],
)
def test_the_dqn_target_skips_masked_actions_and_lets_the_other_network_choose(choosing, mask, target):
    tensors = {
        "online": torch.tensor([choosing]).float(),
        "target": torch.tensor([[10.0, 2]]),
        "mask": torch.tensor([mask]),
    }
    assert dqn.double_targets(torch.zeros(1), torch.tensor([0.9]), **tensors).item() == pytest.approx(target)


@pytest.mark.parametrize(("env", "size"), [(Masked, 1), (partial(Masked, in_obs=True), 1), (vector(env=Masked), 2)])
def test_dqn_explores_within_the_mask_and_knows_the_next_one_at_a_cut(env, size):
    training = trainer(env, dqn, sampling={"envs_per_instance": size}, n_step=1, **SMALL)
    for _ in range(2):
        training.checkpoint, _ = training.iterate(None, 0.1)
        (batch,), (buffer,) = training.batches.values(), training.replay_buffers.values()
        going = ~batch["terminated"]
        assert (batch["action"] == batch["t"] % 3).all()
        assert (batch["next_action_mask"] == np.eye(3, dtype=bool)[(batch["t"] + 1) % 3])[going].all()
    drawn = buffer.sample(5000, np.random.default_rng(0))
    assert (drawn.next_mask.argmax(1) == (drawn.action[0] + 1) % 3)[drawn.discount > 0].all()


def test_dqn_learns_the_true_values():
    training = trainer(
        Counter,
        dqn,
        **SMALL | {"updates_per_step": 0.5, "activation": "tanh"},
        gamma=0.5,
        lr=0.01,
        n_step=2,
        target_every=20,
    )
    for _ in range(5):
        training.checkpoint, _ = training.iterate(None, 0)
    values = training.agents["default"].policy(torch.arange(4.0)[:, None]).detach()
    np.testing.assert_allclose(values.T, [[1.875, 1.75, 1.5, 1]] * 2, atol=0.1)


def test_epsilon_falls_on_schedule_and_is_the_chance_of_a_random_action():
    env = counter(action_space=spaces.Discrete(4, start=2))
    training = trainer(env, dqn, **SMALL, lr=0, final_epsilon=0.2, explore_share=0.5)
    for progress, epsilon in ((0.25, 1), (0.9, 0.6), (0.9, 0.2)):  # an update sets the next batch's
        training.checkpoint, _ = training.iterate(None, progress)
        (batch,), policy = training.batches.values(), LoadedPolicy(*training.graphs().values())
        best = batch["action"] == policy.act(batch["obs"])
        np.testing.assert_allclose(np.exp(batch["logp"]), epsilon / 4 + (1 - epsilon) * best, rtol=1e-5)
        assert best.mean() == pytest.approx(1 - 0.75 * epsilon, abs=0.08)
    assert (policy.act(np.ones((2000, 1)), deterministic=False) == policy.act([1])).mean() == pytest.approx(
        0.85, abs=0.05
    )


def test_sacs_density_is_that_of_a_tanh_of_a_gaussian_in_the_learner_and_in_the_workers():
    mean, log_std, noise = torch.randn(3, 50, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) / 2
    action, logp = sac.squashed_sample(mean, log_std, noise)
    reference = torch.distributions.TransformedDistribution
    tanh, normal = torch.distributions.TanhTransform(), torch.distributions.Normal
    torch.testing.assert_close(logp, reference(normal(mean, log_std.exp()), tanh).log_prob(action).sum(1))

    training = trainer(counter(action_space=spaces.Box(2, 8, (1,))), sac, **SMALL, lr=0.01)
    training.checkpoint, _ = training.iterate(None, 0)
    training.sampler.publish(policy := training.agents["default"].policy)
    data = training.sampler.collect(training.sampler.request(400))["default"].to_torch()
    mean, log_std = policy(data["obs"]).detach().split(1, 1)
    scaled = reference(normal(mean, log_std.exp()), [tanh, torch.distributions.AffineTransform(5, 3)])
    torch.testing.assert_close(data["logp"], scaled.log_prob(data["action"]).sum(1), atol=2e-3, rtol=0)
    loaded = LoadedPolicy(*training.graphs().values())
    np.testing.assert_allclose(loaded.act(data["obs"].numpy()), 5 + 3 * mean.tanh(), rtol=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "make"),
    [
        (dqn, guessing(spaces.Discrete(2), lambda action, sign: float(action == (sign > 0)))),
        (
            sac,
            guessing(
                spaces.Dict(a=spaces.Box(0, 4, (1,))), lambda action, sign: float((action["a"][0] - 2) * sign > 0)
            ),
        ),
    ],
    ids=["dqn", "sac"],
)
def test_they_learn_a_task_with_a_known_answer(algorithm, make):
    training = trainer(make, algorithm, **SMALL, lr=0.02, normalise_obs=True)
    for _ in range(40):
        training.checkpoint, metrics = training.iterate(None, 1)
        if metrics["mean_return"] > 900:
            break
    assert metrics["mean_return"] > 900


@pytest.mark.parametrize("sampling", [{}, {"lag": 2}, {"stream": True}])
def test_the_ratio_of_updates_to_steps_holds(sampling):
    training, rows = trainer(Counter, dqn, sampling=sampling, **SMALL | {"warmup": 300, "updates_per_step": 0.03}), 0
    for index in range(6):
        training.checkpoint, metrics = training.iterate(None, 0)
        rows += len(training.batches["default"])
        for _ in range(30 * (index % 2)):  # now the learner is the slow side
            training.sampler.collector.tick()
    (agent,) = training.agents.values()
    steps = agent.optimiser.state[agent.weights[0]]["step"].item()
    assert steps == metrics["updates"] == math.floor(0.03 * (rows - 300)) and rows == metrics["steps"]


@pytest.mark.parametrize(("env", "algorithm"), [("CartPole-v1", dqn), ("Pendulum-v1", sac)])
def test_exploration_belongs_to_the_slot(env, algorithm):
    training = trainer(env, algorithm, **SMALL)
    training.checkpoint, _ = training.iterate(None, 0.1)
    check_storms(env, [{"policy": LoadedPolicy(*training.graphs().values())}, *[{"steps": 60}] * 8])


@pytest.mark.parametrize(
    ("env", "algorithm", "settings", "message"),
    [
        ("CartPole-v1", sac, {}, r"SAC needs continuous actions.*Discrete\(2\)"),
        (counter(action_space=spaces.Box(0, np.inf, (1,))), sac, {}, "finite bounds"),
        ("Pendulum-v1", dqn, {}, "DQN needs Discrete actions"),
        (Counter, dqn, {"buffer": 10, "warmup": 11}, "warm-up of 11 steps is above the buffer's size of 10"),
        (Counter, dqn, {"buffer": 10**13}, r"needs 260,000\.0 GB, and this machine has"),
        (Counter, dqn, {"recurrent": "gru"}, "keeps no recurrent state"),
    ],
)
def test_what_makes_no_sense_is_refused_at_the_start(env, algorithm, settings, message):
    with pytest.raises(rollmq.UsageError, match=message):
        trainer(env, algorithm, **settings)
