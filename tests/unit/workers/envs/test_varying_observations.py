from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import SyncVectorEnv

import rollmq
from rollmq._cli.commands.check import _out_of_bounds
from rollmq.schemas.batch import layouts_of
from rollmq.schemas.errors import SpaceError
from rollmq.schemas.rows import PolicyLayouts, no_rows
from rollmq.schemas.spaces.description import EnvSpaces
from rollmq.schemas.spaces.gymnasium_spaces import describe_both
from rollmq.schemas.spaces.json_values import write_value
from rollmq.schemas.wire import plain_values
from rollmq.schemas.wire.client_protocol import Act, End, Start
from rollmq.schemas.wire.orders import Order
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.factory import resolve
from rollmq.workers.envs.handle import EnvHandle
from rollmq.workers.gateway.episode_tracker import EpisodeTracker
from rollmq.workers.rollout.fragments import FragmentGroup
from rollmq.workers.supervision.watchdog import BUILD, RESET
from support.envs.single_agent import counter
from support.envs.varying import WORDS, Convoy, Farthest, Mission, Traffic, scene
from support.gateway import enter, taken
from support.memory_fleet import STORM, MemorySampler, fingerprint, settle


def vector(mode):
    return lambda: SyncVectorEnv([Traffic, partial(Traffic, 3)], autoreset_mode=mode), {"envs_per_instance": 2}


KINDS = {"plain": (Traffic, {}), "agents": (Convoy, {}), "next step": vector("NextStep"), "same": vector("SameStep")}


@pytest.mark.parametrize("kind", KINDS)
def test_rows_hold_what_the_env_gave(kind):
    env, settings = KINDS[kind]
    batch = MemorySampler(env, envs=2, max_items=4, **settings).collect(24)
    obs = layouts_of(batch).obs
    for name in ("obs", "next_obs"):
        wanted = [scene(draw) for draw in batch[name]["draw"].tolist()]
        assert data_equivalence(obs.each_value(batch._column(name)[1]), wanted, exact=True)
        assert batch[name]["mission"].tolist() == [one["mission"] for one in wanted]
        assert batch[name]["cars"]["mask"].sum(1).tolist() == [len(one["cars"]) for one in wanted]
        column = batch.table[name].combine_chunks()
        assert column.field("mission").to_pylist() == [one["mission"] for one in wanted]
        assert column.field("points").to_pylist() == [one["points"].tolist() for one in wanted]
    assert {0, 4} <= set(batch["obs"]["cars"]["mask"].sum(1).tolist())
    tensors = batch.to_torch()["obs"]
    assert bytes(tensors["mission"][0].tolist()).rstrip(b"\0").decode() == batch["obs"]["mission"][0]
    assert tensors["cars"]["items"]["at"].shape == (len(batch), 4, 2)


def test_recovery_is_exact():
    calm = MemorySampler(Traffic, envs=2, max_items=4)
    stormy = MemorySampler(Traffic, workers=2, faults=STORM, envs=2, max_items=4)
    for _ in range(6):
        assert fingerprint(calm.collect(10)) == fingerprint(stormy.collect(10))
    stormy.restart_learner()
    assert fingerprint(calm.collect(10)) == fingerprint(stormy.collect(10))
    assert stormy.fleet.crashes and not stormy.drops.reasons


def test_replay_notices_a_text_that_differs():
    calls = iter(range(10**6))
    sampler = MemorySampler(counter(lambda self: str(next(calls)), observation_space=Mission()), envs=1)
    sampler.collect(3)
    sampler.restart_learner()
    sampler.collect(3)
    assert "obs" in sampler.drops.reasons[0]


def test_values_leave_an_envs_own_process():
    handle = EnvHandle(resolve(Traffic, {}), 0, RunSpec(slots=1, concurrency="processes"))
    handle.calls[BUILD](None)
    obs, _ = plain_values.decode(plain_values.encode(handle.calls[RESET](([0], [1], [None]))))
    assert obs["cars"] and data_equivalence(obs, scene(obs["draw"]), exact=True)
    assert plain_values.decode(plain_values.encode(np.array(WORDS))).tolist() == list(WORDS)


@pytest.mark.parametrize("kind", ["plain", "agents", "same"])
def test_a_stack_has_only_the_newest_texts_and_sequences(kind, caplog):
    env, settings = KINDS[kind]
    plain, stacked = (MemorySampler(env, envs=2, frame_stack=n, max_items=4, **settings).collect(8) for n in (1, 3))
    assert data_equivalence(stacked["obs"] | {"draw": stacked["obs"]["draw"][:, -1]}, plain["obs"], exact=True)
    assert "only the newest obs['cars'] and obs['kinds'] and obs['mission']" in caplog.text


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Traffic, {"max_items": 3}, r"obs\['cars'\] has 4 items, and the limit is 3. Raise --max-items"),
        (counter(lambda self: "x" * (1 + self.t), observation_space=spaces.Text(3)), {}, "the limit is 3"),
        (Farthest, {"frame_stack": 2}, "the observation has nothing else"),
        (counter(action_space=spaces.Text(3)), {}, "only observations may vary"),
    ],
)
def test_what_cannot_work_is_refused(env, settings, message):
    with pytest.raises(rollmq.Error, match=message):
        rollmq.Sampler(env, envs=1, **settings).collect(40)


def test_an_older_worker_is_told_why_it_is_refused():
    sampler = MemorySampler(Farthest, envs=2)
    sampler.collect(2)
    sampler.fleet.join(spec_revision=1)
    settle(sampler)
    assert any("too old to carry the run's Text or Sequence" in notice for notice in sampler.fleet.notices)


def test_an_external_simulator_sends_strings_and_lists():
    both = EnvSpaces({"default": describe_both(Traffic.observation_space, Traffic.action_space, 3)})
    tracker = EpisodeTracker(RunSpec(slots=0), both, Order(1, 1, stream=64), {})
    obs = tracker.layouts[0].obs
    first, last = (write_value(obs, obs.flatten(scene(draw))) for draw in (3, 10))
    assert first["mission"] == "turn left now" and first["kinds"] == [2, 3] and last["cars"] == []
    with pytest.raises(SpaceError, match="has 4 items"):
        enter(tracker, Start("e"), Act("e", first | {"kinds": [2] * 4}))
    enter(tracker, Act("e", first), End("e", obs=last))
    batch = taken(tracker)
    for name, draw in (("obs", 3), ("next_obs", 10)):
        assert data_equivalence(obs.each_value(batch._column(name)[1]), [scene(draw)], exact=True)


def test_check_names_a_text_outside_its_space():
    layouts = PolicyLayouts(describe_both(spaces.Text(9), Traffic.action_space))
    rows = replace(no_rows(layouts), obs=layouts.obs.flatten(["go", "go left"], 2))
    assert _out_of_bounds(FragmentGroup((), [rows], [layouts])) == {
        "obs": "obs was 'go left', and its charset lacks ' '"
    }
