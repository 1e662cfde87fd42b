"""Keys that only the critic sees: from the env, through training, to every use of the saved policy."""

import json
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import rollmq
from rollmq._serve.policies import Question, Served
from rollmq.learner.algorithms import dqn
from support.envs.multi_agent import SPECIES, Play, Turns, two_species
from support.envs.single_agent import Counter
from support.memory_fleet import MemorySampler
from support.native import ENGINES
from support.paths import FIXTURES
from support.training import metrics

SMALL = {"envs": 2, "horizon": 8, "iterations": 2}
VECTOR, IMAGE = spaces.Box(-1, 1, (2,)), spaces.Box(0, 255, (36, 36, 1), np.uint8)
HIDE = {"critic_only": ["luck"]}


class Lottery(Counter):
    """An episode is one step. It pays its luck, and 1 for the action that `sign` names. Luck is the first leaf."""

    observation_space = spaces.Dict(luck=spaces.Box(-1, 1, (1,)), sign=spaces.Discrete(2), view=VECTOR)

    def observe(self):
        luck, *view = self.np_random.uniform(-1, 1, (3, 1)).astype(np.float32)
        self.obs = {"luck": luck, "sign": self.np_random.integers(2), "view": np.concatenate(view)}
        return self.obs

    def step(self, action):
        reward = 5 * self.obs["luck"].item() + (np.sum(action) == self.obs["sign"])
        return self.observe(), reward, True, False, {}


class SteeredLottery(Lottery):
    action_space = spaces.Box(-1, 1, (1,))


class PlayWithState(Play):
    state_space = spaces.Box(-np.inf, np.inf, (2,))

    def state(self):
        return np.float32([self.t, len(self.agents)])


class TurnsWithState(Turns):
    """It has no `state_space`, and changes its state in place."""

    board = None

    def state(self):
        self.board = np.zeros(1) if self.board is None else self.board
        self.board[0] = self.moves
        return self.board


class OwnModule(torch.nn.Module):
    def __init__(self, *_, actor_reads="view"):
        super().__init__()
        self.key, self.actor, self.critic = actor_reads, torch.nn.Linear(1, 2), torch.nn.Linear(1, 1)

    def forward(self, obs):
        return self.actor(obs[self.key][:, :1]), self.critic(obs["luck"])


@pytest.mark.parametrize("recurrent", [None, "gru", "lstm"])
@pytest.mark.parametrize(("seen", "hidden"), [(VECTOR, VECTOR), (IMAGE, VECTOR), (VECTOR, IMAGE)])
def test_the_key_reaches_the_value_and_nothing_else(seen, hidden, recurrent):
    torch.manual_seed(0)
    policy = rollmq.Policy(spaces.Dict(luck=hidden, view=seen), VECTOR, recurrent=recurrent, **HIDE)
    obs = {"luck": torch.rand(3, *hidden.shape), "view": torch.rand(3, *seen.shape)}
    state = [torch.rand(3, policy.state_size)] if recurrent else []
    outputs = policy(obs, *state)
    for key, changed in (("luck", [False, True, False]), ("view", [True] * 3)):
        others = policy(obs | {key: 1 - obs[key]}, *state)
        assert [not torch.equal(*pair) for pair in zip(outputs, others, strict=True)] == changed[: len(outputs)]
    assert not recurrent or not torch.equal(policy(obs, state[0] * 0)[1], outputs[1])


@pytest.mark.parametrize("engine", ENGINES)
def test_the_critic_explains_the_luck_and_the_saved_policy_does_without(engine, tmp_path, run_cli):
    run = tmp_path / "run"
    rollmq.train(f"{__file__}:Lottery", engine=engine, envs=4, horizon=64, iterations=5, out=run, **HIDE)
    assert metrics(run)[-1]["explained_variance"] > 0.9

    policy, obs = rollmq.load(run), {"sign": [0, 1], "view": np.zeros((2, 2), np.float32)}
    assert list(policy.observation_space) == ["sign", "view"]
    assert policy.act(obs).tolist() == policy.act(obs | {"luck": "anything"}).tolist() == [0, 1]
    served = Served(run / "policy.onnx", np.random.default_rng(0))
    assert served.answer(Question({"sign": 1, "view": [0, 0]})).action == 1
    assert served.answer(Question({"sign": 0, "view": [0, 0], "luck": [1]})).action == 0

    run_cli("export", run)
    exported = onnxruntime.InferenceSession(run / "export.onnx")
    assert exported.run(None, {"obs.sign": np.int64([0, 1]), "obs.view": obs["view"]})[0].tolist() == [0, 1]
    assert [port.name for port in exported.get_inputs()] == ["obs.sign", "obs.view"]

    sampler = MemorySampler(Lottery, envs=2)  # which knows nothing of critics
    sampler.publish(policy)
    batch = sampler.collect(40, deterministic=True)
    assert (batch["action"] == batch["obs"]["sign"]).all()
    assert json.loads(run_cli("eval", run, "--episodes", 4, "--json").out)["episodes"] == 4
    run_cli("sample", f"{__file__}:Lottery", "--policy", run, "--steps", 8, "--envs", 1)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Lottery, {"set": {"recurrent": "gru", "epochs": 1}}),
        (Lottery, {"set": {"epochs": 1}, "worker_device": "cpu"}),
        (Lottery, {"set": {"epochs": 1}, "policy": OwnModule}),
        *((SteeredLottery, {"algo": "sac", "engine": one, "set": {"warmup": 8, "hidden": [8]}}) for one in ENGINES),
    ],
)
def test_other_networks_are_saved_without_the_key(env, settings, tmp_path):
    rollmq.train(env, out=tmp_path, **SMALL, **HIDE, **settings)
    assert metrics(tmp_path)[0].get("approx_kl", 0) < 1e-9  # so workers and the learner had the same params
    assert env.action_space.contains(rollmq.load(tmp_path).act({"sign": 1, "view": [0.5, 0]}))


def test_a_stored_policy_still_acts():
    policy = rollmq.load(FIXTURES / "policy-2-critic-only.onnx")
    assert [policy.act({"sign": sign, "view": [0, 0]}) for sign in (0, 1)] == [0, 1]


@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_a_sampler_runs_a_policy_on_the_actors_leaves(engine):
    sampler = MemorySampler(Lottery, envs=2, engine=engine, **HIDE)
    policy = rollmq.Policy(sampler.observation_space, sampler.action_space, **HIDE)
    torch.nn.init.normal_(policy.actor.head.weight)
    sampler.publish(policy)
    data = sampler.collect(20).to_torch()
    logp = policy.distribution(policy(data["obs"])[0]).log_prob(data["action"])
    torch.testing.assert_close(logp, data["logp"], atol=1e-4, rtol=0)
    with pytest.raises(rollmq.UsageError, match="computed from 'luck'"):
        sampler.publish(rollmq.Policy(sampler.observation_space, sampler.action_space))


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Lottery, {"critic_only": ["lucky"]}, "no such key. Did you mean .?luck"),
        (Lottery, {"critic_only": ["luck", "sign", "view"]}, "the actor would see nothing"),
        (Counter, {"critic_only": ["state"]}, "observation is no Dict"),
        (Lottery, {"critic_only": ["action_mask"]}, "must obey action_mask"),
        (Lottery, HIDE | {"algo": "dqn"}, "dqn trains no critic"),
        (Lottery, HIDE | {"algo": dqn}, "trains no critic"),
        (Lottery, HIDE | {"algo": "maml", "tasks": [{}]}, "maml trains no critic"),
        (Lottery, HIDE | {"policy": partial(OwnModule, actor_reads="luck")}, "computed from 'luck'"),
        (Lottery, HIDE | {"policy": rollmq.Policy, "worker_device": "cpu"}, "computed from 'luck'"),
        (Play, {"critic_only": ["state"]}, r"needs the env's method `state\(\)`"),
    ],
)
def test_what_cannot_work_is_refused_before_training(env, settings, message, tmp_path):
    with pytest.raises(rollmq.Error, match=message):
        rollmq.train(env, out=tmp_path, **SMALL, **settings)
    assert not (tmp_path / "settings.json").exists()


def test_sample_refuses_an_unknown_key(run_cli):
    assert "no such key" in run_cli("sample", f"{__file__}:Lottery", "--critic-only", "lucky", status=2).err


@pytest.mark.parametrize("env", [PlayWithState, partial(TurnsWithState, (3, 4))])
def test_each_observation_comes_with_the_state_of_its_moment(env):
    batch = MemorySampler(env, envs=2, critic_only=["state"]).collect(20)
    for column in ("obs", "next_obs"):
        obs = batch[column]
        assert obs["state"][:, 0].any() and (obs["state"][:, 0] == obs["own_observation"][:, 0]).all()


def test_a_dict_gains_the_state_unless_it_has_that_key():
    class Birds(PlayWithState):
        def __init__(self):
            super().__init__(two_species().plan)

    batches = MemorySampler(Birds, envs=1, agent_policies=SPECIES, critic_only=["state"]).collect(6)
    assert list(batches["birds"]["obs"]) == ["seen", "wings", "state"]

    class HasTheKey(Play):
        def observation_space(self, agent):
            return spaces.Dict(seen=super().observation_space(agent), state=spaces.Discrete(9))

        def show(self, name, action):
            return {"seen": super().show(name, action), "state": 7}

    assert (MemorySampler(HasTheKey, envs=1, critic_only=["state"]).collect(6)["obs"]["state"] == 7).all()


@pytest.mark.parametrize("engine", ENGINES)
def test_self_play_resumes_and_meets_a_policy_that_had_no_state(engine, tmp_path, run_cli):
    env, settings = f"{__file__}:TurnsWithState", SMALL | {"engine": engine, "self_play": 1, "set": {"epochs": 1}}
    whole = rollmq.train(env, out=tmp_path / "whole", critic_only=["state"], **settings)
    run = rollmq.iterate(env, out=tmp_path / "stopped", critic_only=["state"], **settings)
    next(run)
    run.close()
    assert rollmq.train(env, out=tmp_path / "stopped", resume=True).weights_sha256 == whole.weights_sha256

    policy = rollmq.load(whole.out)
    assert policy.observation_space == Turns().observation_space("A")
    assert policy.act([1, 0]) == policy.act({"own_observation": [1, 0], "state": [1]})
    plain = rollmq.train(env, out=tmp_path / "plain", **settings | {"iterations": 1})
    for one, other in ((whole.out, plain.out), (plain.out, whole.out)):
        assert "won" in run_cli("eval", one, "--opponent", other, "--episodes", 2).out
