import json

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from pyarrow import parquet
from torch import nn

import rollmq
from rollmq._serve.policies import Question, Served
from rollmq.learner.policies.normalisation import Normalised
from rollmq.schemas.batch import layouts_of, rows_of
from rollmq.schemas.spaces.gymnasium_spaces import describe
from rollmq.schemas.spaces.json_values import write_value
from rollmq.schemas.spaces.layout import layout
from support.envs.single_agent import counter
from support.envs.varying import WORDS, Farthest, Mission, Steered, Traffic, scene
from support.memory_fleet import MemorySampler
from support.paths import FIXTURES

SHORT = {"envs": 2, "horizon": 8, "iterations": 2, "max_items": 4}
ORDERS = spaces.Dict(draw=spaces.Box(0, 9, (1,)), mission=Mission())
orders = counter(lambda self: {"draw": np.float32([self.t]), "mission": WORDS[self.t % 4]}, observation_space=ORDERS)


def test_pooling_ignores_order_and_padding():
    policy = rollmq.Policy(Farthest.observation_space, Farthest.action_space)

    def value(items, mask):
        return policy({"items": torch.tensor(items)[None, :, None], "mask": torch.tensor(mask).bool()[None]})[1].item()

    usual = value([1.0, -2.0], [1, 1])
    assert value([-2.0, np.nan, 1.0, 7.0], [1, 0, 1, 0]) == pytest.approx(usual, abs=1e-6)
    assert value([1.0, -2.0, 0.0], [1, 1, 1]) != pytest.approx(usual, abs=1e-4)
    assert value([1.0, 1.0], [1, 1]) != pytest.approx(value([1.0, 1.0], [1, 0]), abs=1e-4)
    assert not policy.encoder({"items": torch.ones(1, 3, 1), "mask": torch.zeros(1, 3).bool()}).any()


def test_normalisers_ignore_padding():
    obs = layout(describe(Farthest.observation_space, "obs", 3), "obs")
    policy, leaves = Normalised(nn.Identity(), obs, enabled=True), obs.flatten([[[10]], [], [[20], [30]]], 3)
    policy.update_statistics(obs.flatten([[]], 1))
    policy.update_statistics(leaves)
    items = policy(obs.nest([torch.from_numpy(leaf) for leaf in leaves]))["items"]
    np.testing.assert_allclose(items[..., 0], np.array([[-1, 0, 0], [0, 0, 0], [0, 1, 0]]) * 1.5**0.5, atol=1e-5)


def test_it_learns_a_task_that_needs_the_items(caplog):
    caplog.set_level("INFO", "rollmq")
    rollmq.train(Farthest, envs=16, horizon=16, iterations=6, max_items=4, set={"lr": 3e-3, "epochs": 4}, out="run")
    assert "Sequence needs pooling" in caplog.text
    policy, env = rollmq.load("run"), Farthest()
    rewards = [env.step(policy.act(env.reset(seed=seed)[0]))[1] for seed in range(200)]
    assert np.mean(rewards) > 0.85  # the number of items alone gives 0.6


def test_a_run_is_recorded_loaded_served_exported_and_taken_up(run_cli, caplog):
    rollmq.train(Traffic, record=True, critic_only=("kinds",), out="run", **SHORT)
    assert caplog.text.count("does not read obs['cars'][:]['plate'] and obs['mission']") == 1
    _, batch = rollmq.read("run")
    obs, scenes = layouts_of(batch).obs, [scene(draw) for draw in batch["obs"]["draw"].tolist()]
    assert data_equivalence(obs.each_value(rows_of(batch).obs), scenes, exact=True)
    stored = parquet.read_table("run/recording")["obs"].to_pylist()[-1]
    assert stored["mission"] == scenes[-1]["mission"] and stored["kinds"] == list(scenes[-1]["kinds"])

    policy = rollmq.load("run")
    actions = policy.act(batch["obs"]).tolist()
    assert actions == [policy.act(one) for one in scenes] and len(set(actions)) == 2
    served = Served("run/policy.onnx", np.random.default_rng(0))
    texts = [json.dumps(write_value(obs, obs.flatten(one))) for one in scenes]
    assert [served.answer(Question(json.loads(text))).action for text in texts] == actions
    assert served.answer(Question(served.example())).action in (0, 1)
    run_cli("export", "run", "--out", "alone.onnx")
    session = onnxruntime.InferenceSession("alone.onnx")
    named = {".".join(("obs", *leaf.path)): values for leaf, values in zip(obs.leaves, rows_of(batch).obs, strict=True)}
    assert session.run(None, {port.name: named[port.name] for port in session.get_inputs()})[0].tolist() == actions

    rollmq.train(Traffic, init_from="run", out="wider", **SHORT | {"max_items": 6, "iterations": 1})
    assert "does not act as" not in caplog.text
    assert rollmq.load("wider").observation_space["cars"].max_items == 6


@pytest.mark.parametrize(("algo", "env"), [("dqn", Traffic), ("sac", Steered), ("dqn", orders)])
def test_a_replay_buffer_holds_them(algo, env):
    rollmq.train(env, algo=algo, set={"warmup": 8, "buffer": 64, "minibatch": 4, "hidden": [8]}, out="run", **SHORT)
    with open("run/metrics.jsonl") as file:
        last = json.loads(file.readlines()[-1])
    assert any(np.isfinite(value) for name, value in last.items() if "loss" in name)


def test_a_text_changes_nothing_on_the_native_engine(caplog):
    kept = rollmq.train(orders, engine="native", out="kept", **SHORT)
    assert "does not read obs['mission']" in caplog.text
    dropped = rollmq.train(orders, engine="native", drop_obs=("mission",), out="dropped", **SHORT)
    assert kept.weights_sha256 == dropped.weights_sha256
    obs = {"draw": [1.0], "mission": "go"}
    assert rollmq.load("kept").act(obs) == rollmq.load("dropped").act(obs)


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_a_network_that_would_see_nothing_is_refused(engine):
    for settings in ({"drop_obs": ("draw",)}, {"critic_only": ("mission",)}):
        with pytest.raises(rollmq.Error, match=r"would see nothing of obs\['mission'\]"):
            rollmq.train(orders, engine=engine, **SHORT | settings)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters = nn.Embedding(256, 2, padding_idx=0)

    def forward(self, obs):
        return self.letters(obs["mission"].long()).sum(1) + obs["points"]["items"].sum(1)


def test_a_users_module_gets_bytes_and_masks_and_hears_what_it_leaves_unread(caplog):
    sampler, module = MemorySampler(Traffic, envs=2, max_items=4), Reader()
    sampler.publish(module)
    batch = sampler.collect(16).to_torch()
    logp = module(batch["obs"]).log_softmax(1).gather(1, batch["action"][:, None])[:, 0]
    torch.testing.assert_close(logp, batch["logp"])
    assert "does not read obs['cars'] and obs['kinds'] and obs['planes']:" in caplog.text


def test_the_released_formats_are_read():
    _, batch = rollmq.read(FIXTURES / "recording-2-varying")
    scenes = [scene(draw) for draw in batch["obs"]["draw"].tolist()]
    assert data_equivalence(layouts_of(batch).obs.each_value(rows_of(batch).obs), scenes, exact=True)
    policy = rollmq.load(FIXTURES / "policy-3-varying.onnx")
    assert [policy.act(np.float32(points)) for points in ([[5], [-60]], [[-5], [60]], [])] == [0, 1, 2]
