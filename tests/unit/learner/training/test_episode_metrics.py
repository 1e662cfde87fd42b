"""`success_rate` and `episode/KEY`, from an env's `info` to the metrics."""

import json
import math
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import pytest

import rollmq
from rollmq.learner.training.episode_statistics import EpisodeStatistics, episode_metrics, update_statistics
from rollmq.learner.training.evaluation import evaluate_policy
from rollmq.schemas.wire import messages, plain_values
from rollmq.schemas.wire.episode_values import parse_episode_keys
from rollmq.workers.envs.gymnasium_adapter import GymnasiumAdapter
from rollmq.workers.rollout.fast_path import FastPath
from support.envs.batched import MODES, Counter, Homemade, vector
from support.memory_fleet import STORM, MemorySampler

KEYS = ("cost:sum", "parts.speed:mean", "parts.deep.t", "a.b:last")


class Reaching(Counter):
    """Episodes of an even length succeed. Before the last step it claims the opposite, and a failure says nothing."""

    def __init__(self, length=0):
        super().__init__(length)

    def info(self):
        parts = {"deep": {"t": self.t}, "odd": object()} | ({"speed": float(self.t)} if self.t % 2 else {})
        info = {"cost": 2.0 * self.t + 1, "parts": parts, "a.b": -self.t, "a": {"b": 99}}
        succeeds = self.end % 2 == 0
        if self.t < self.end:
            return info | {"is_success": np.bool_(not succeeds)}
        return info | ({"is_success": np.bool_(True)} if succeeds else {})


def expected(lengths):
    return {
        "success_rate": np.mean([length % 2 == 0 for length in lengths]),
        "episode/cost": np.mean([sum(2 * t + 1 for t in range(1, length + 1)) for length in lengths]),
        "episode/parts.speed": np.mean([np.mean(range(1, length + 1, 2)) for length in lengths]),
        "episode/parts.deep.t": np.mean(lengths),
        "episode/a.b": -np.mean(lengths),
    }


class Pair:
    """Two agents in parallel, of which only the first reports anything."""

    possible_agents = ("first", "second")

    def __init__(self):
        self.inner = Reaching()

    def observation_space(self, agent):
        return self.inner.observation_space

    def action_space(self, agent):
        return self.inner.action_space

    def reset(self, seed=None, options=None):
        self.agents, (obs, info) = self.possible_agents, self.inner.reset(seed=seed)
        return dict.fromkeys(self.agents, obs), {"first": info}

    def step(self, actions):
        *result, info = self.inner.step(actions["first"])
        self.agents = () if result[2] else self.agents
        return *(dict.fromkeys(self.possible_agents, part) for part in result), {"first": info}


class Simulator:
    """A batched simulator whose `info` has nested dicts of lists."""

    single_observation_space, single_action_space = Counter.observation_space, Counter.action_space

    def __init__(self, num_envs):
        self.num_envs, self.envs = num_envs, [Reaching() for _ in range(num_envs)]

    def reset_envs(self, ids, seeds, tasks):
        return rollmq.Steps(ids, [self.envs[sub].reset(seed=seeds and seeds[at])[0] for at, sub in enumerate(ids)])

    def step_envs(self, ids, actions):
        *columns, infos = zip(
            *(self.envs[sub].step(action) for sub, action in zip(ids, actions, strict=True)), strict=True
        )
        info = {key: [one.get(key) for one in infos] for key in ("is_success", "cost", "a.b")}
        parts = {key: [one["parts"].get(key) for one in infos] for key in ("speed", "deep")}
        return rollmq.Steps(ids, list(columns[0]), *columns[1:], info | {"parts": parts})


class OlderVector(Homemade):
    """As in Gymnasium 0.29: `final_info` has a dict or None for each sub-env."""

    def __init__(self, num_envs):
        super().__init__(num_envs, mode="SameStep", env=Reaching)

    def step(self, actions):
        *result, info = super().step(actions)
        now = [env.info() for env in self.envs]
        return *result, info | {key: np.array([one[key] for one in now]) for key in ("cost", "parts")}


KINDS = {
    "gymnasium": (Reaching, {}),
    **{mode: (vector(mode, env=Reaching), {"envs_per_instance": 2}) for mode in MODES},
    "wrapped vector": (vector(env=Reaching, wrap=True), {"envs_per_instance": 2}),
    "older vector": (OlderVector, {"envs_per_instance": 2}),
    "batched": (Simulator, {"envs_per_instance": 2}),
    "pettingzoo": (Pair, {"agent_policies": {"first": "a", "second": "b"}}),
}


def measure(sampler, batches, steps, statistics=None):
    """Between two batches the statistics pass through JSON, as they do in a checkpoint."""
    statistics = dict(statistics or {})
    for _ in range(batches):
        for name, batch in sampler._sampler.collect(sampler._sampler.request(steps)).items():
            after, _ = update_statistics(statistics.get(name, EpisodeStatistics()), batch)
            statistics[name] = msgspec.json.decode(msgspec.json.encode(after), type=EpisodeStatistics)
    return statistics


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_env_gives_the_values_of_its_episodes_across_batches(kind, caplog):
    env, settings = KINDS[kind]
    statistics = measure(MemorySampler(env, envs=2, episode_keys=KEYS, **settings), 12, 6).values()
    metrics = episode_metrics(statistics)
    assert metrics == pytest.approx(expected(next(iter(statistics)).lengths)) and 0 < metrics["success_rate"] < 1
    assert not caplog.messages


@pytest.mark.parametrize("kind", KINDS)
def test_success_needs_no_flag_and_no_column(kind):
    env, settings = KINDS[kind]
    sampler = MemorySampler(env, envs=2, **settings)
    statistics = measure(sampler, 2, 30).values()
    assert episode_metrics(statistics) == {"success_rate": expected(next(iter(statistics)).lengths)["success_rate"]}
    for batch in sampler._sampler.collect(sampler._sampler.request(30)).values():
        assert set(batch.keys()) - {"agent"} == set(MemorySampler(Counter, envs=1).collect(1).keys())


def test_the_fast_path_serves_keys_of_the_last_step(monkeypatch):
    calls, run = [], FastPath.run
    monkeypatch.setattr(FastPath, "run", lambda path, *arguments: calls.append(path) or run(path, *arguments))
    statistics = measure(MemorySampler(Reaching, envs=2, episode_keys=KEYS[2:]), 2, 40)["default"]
    metrics = episode_metrics([statistics])
    assert calls and len(metrics) == 3 and metrics.items() < expected(statistics.lengths).items()


@pytest.mark.parametrize("keys", [KEYS, KEYS[2:]])
def test_workers_that_die_change_no_value(keys):
    stormy = MemorySampler(Reaching, 2, STORM, envs=3, episode_keys=keys)
    assert measure(stormy, 8, 30) == measure(MemorySampler(Reaching, envs=3, episode_keys=keys), 8, 30)
    assert stormy.fleet.crashes


def test_only_data_leaves_an_env_in_a_process_of_its_own():
    class Odd(Reaching):
        def info(self):
            return super().info() | {"is_success": object()}

    adapter = GymnasiumAdapter(Odd(), MemorySampler(Odd, episode_keys=KEYS)._sampler.spec, trim_info=True)
    adapter.reset([0], [0], [None])
    info = plain_values.decode(plain_values.encode(adapter.step(0)))[-1]
    assert info == {"cost": 3, "parts.speed": 1, "parts.deep.t": 1, "a.b": -1, "is_success": -1}


def test_failures_before_the_first_success_count():
    class Late(Counter):
        episodes = 0

        def info(self):
            self.episodes += self.t == 0
            return {"is_success": True, "crash": 8} if self.episodes == 4 and self.t == 4 else {}

    sampler = MemorySampler(Late, envs=1, episode_keys=["crash:sum"])
    statistics = measure(sampler, 3, 4)
    assert episode_metrics(statistics.values()) == {"episode/crash": pytest.approx(math.nan, nan_ok=True)}
    assert episode_metrics(measure(sampler, 1, 4, statistics).values()) == {"success_rate": 0.25, "episode/crash": 2}


def test_episodes_from_before_a_key_was_named_do_not_count():
    sampler = MemorySampler(partial(Reaching, 4), envs=1, episode_keys=["cost:sum"])
    fields = msgspec.to_builtins(measure(sampler, 1, 10)["default"])
    older = msgspec.convert({k: fields[k] for k in ("running", "returns", "lengths", "episodes")}, EpisodeStatistics)
    assert episode_metrics(measure(sampler, 1, 6, {"default": older}).values()) == {
        "success_rate": 1,
        "episode/cost": 3 + 5 + 7 + 9,
    }


def test_the_episodes_of_an_older_worker_are_left_out_and_not_failures(monkeypatch, caplog):
    def encode(message, encode=messages.encode):
        older = isinstance(message, messages.DataMessage) and message.worker == "w0"
        return encode(msgspec.structs.replace(message, episode_values=()) if older else message)

    monkeypatch.setattr(messages, "encode", encode)
    statistics = measure(MemorySampler(partial(Reaching, 4), 2, envs=2), 3, 16)["default"]
    assert statistics.episodes == 12 and statistics.info["is_success"].values == (1.0,) * 6
    assert len(caplog.messages) == 1 and "older rollmq" in caplog.text


def test_other_ranks_add_their_episodes():
    def gather(own):
        other = [[1.0], [1], [0], {"is_success": {"values": [0.0], "seen": False}}]
        return [msgspec.msgpack.decode(msgspec.msgpack.encode(own)), other]

    batch = MemorySampler(partial(Reaching, 4), envs=1).collect(12)
    assert update_statistics(EpisodeStatistics(), batch, gather=gather)[1]["success_rate"] == 0.75


def giving(info, size=1):
    kind = type("Giving", (Counter,), {"info": lambda self: info})
    return partial(MemorySampler, vector(env=kind) if size > 1 else kind, envs=2, envs_per_instance=size)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(("value", "rate"), [(True, 1), (np.float32(0), 0), (np.array(True), 1), (np.ones(1), 1)])
def test_the_usual_forms_of_a_success(value, rate, size):
    assert episode_metrics(measure(giving({"is_success": value}, size)(), 1, 8).values()) == {"success_rate": rate}


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("value", ["yes", 7, -2, np.ones(3), {"a": True}, [1, [2]]])
def test_a_success_that_cannot_be_read_is_warned_of_and_ends_no_run(value, size, caplog):
    assert episode_metrics(measure(giving({"is_success": value}, size)(), 2, 8).values()) == {}
    assert len(caplog.messages) == 1 and "neither a boolean nor" in caplog.text


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("key", ["x", "x:sum"])
@pytest.mark.parametrize(
    ("value", "words"),
    [("3", "neither a number"), (np.ones(2), "a single number"), ({"y": 1}, r"as in x\.y"), (math.inf, "too large")],
)
def test_a_key_that_is_no_number_is_refused(value, words, key, size):
    with pytest.raises(rollmq.EnvError, match=rf"(?s)info\['x'\].*{words}"):
        giving({"x": value}, size)(episode_keys=[key]).collect(8)


@pytest.mark.parametrize("keys", [["x:max"], [":sum"], [""], ["x", "x:sum"]])
def test_a_malformed_key_is_refused(keys):
    with pytest.raises(rollmq.UsageError, match="--episode-key"):
        parse_episode_keys(keys)


def test_keys_that_are_absent_are_pointed_out_once(caplog):
    measure(MemorySampler(Reaching, envs=1, episode_keys=["csot:sum", "nope", "is_success"]), 20, 4)
    for start in ("No step's info has held csot", "No episode's last info has held nope", "Some episodes' last info"):
        assert sum(message.startswith(start) for message in caplog.messages) == 1


def test_an_evaluation_has_them_too():
    sampler = MemorySampler(partial(Reaching, 4), envs=2, episode_keys=KEYS)
    assert evaluate_policy(sampler._sampler, 5, True, False).items() > expected([4]).items()


def test_a_resumed_run_writes_the_metrics_of_an_unbroken_one():
    def train(out, *stops):
        for index, stop in enumerate(stops):
            rollmq.train(Reaching, envs=2, horizon=3, iterations=stop, episode_keys=KEYS, out=out, resume=bool(index))
        lines = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
        return [{name: line.get(name) for name in expected([1])} for line in lines]

    whole = train("whole", 6)
    assert whole == train("resumed", 3, 6) and None not in whole[-1].values()
