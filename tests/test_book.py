"""From external simulators' events to rows, without sockets."""

import contextlib
import gc
import json
import random
import tracemalloc

import gymnasium.spaces as gym
import numpy as np
import pytest
from outsiders import PAIR

from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import Error
from rollmq.schemas.spaces.description import EnvSpaces, Spaces
from rollmq.schemas.spaces.gymnasium_spaces import describe, to_gym
from rollmq.schemas.spaces.spaces_file import read_spaces, write_spaces
from rollmq.schemas.wire import client_protocol
from rollmq.schemas.wire.client_protocol import Act, End, Reward, Start
from rollmq.schemas.wire.orders import Order
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.gateway import episode_tracker, row_queue
from rollmq.workers.gateway.episode_tracker import EpisodeTracker
from rollmq.workers.gateway.rllink import RllinkSession


def new_book(multi_agent=False, **order):
    return EpisodeTracker(
        RunSpec(slots=0),
        read_spaces(PAIR | {"multi_agent": multi_agent}),
        Order(1, 1, stream=64, **order),
        {},
    )


def enter(tracker, *happenings):
    results = []
    for event in happenings:
        results.append(tracker.enter("c", event, asks := []))
        tracker.answer(asks)
    return results


def taken(tracker):
    return Batch(
        row_queue.to_rows(tracker.row_queue.take(tracker.row_queue.cut_rows)[0], tracker.layouts[0], 0),
        tracker.layouts[0],
    )


def test_a_row_has_its_action_all_its_rewards_and_the_next_observation():
    tracker = new_book()
    results = enter(tracker, Start("e"), Act("e", [0, 0]), Reward("e", 1), Reward("e", 2), Act("e", [1, 1], action=2))
    enter(tracker, Reward("e", 5), End("e", obs=[2, 2], truncated=True))
    batch = taken(tracker)
    assert batch["action"].tolist() == [results[1].action, 2]
    assert batch["reward"].tolist() == [3, 5] and batch["next_obs"].tolist() == [[1, 1], [2, 2]]
    assert batch["truncated"].tolist() == [False, True] and not batch["terminated"].any()
    np.testing.assert_allclose(batch["logp"], np.log(1 / 3), rtol=1e-6)


def test_episodes_without_actions_or_without_training_make_no_rows():
    tracker = new_book()
    enter(tracker, Start("e"), Reward("e", 0), End("e", obs=[0, 0]))
    enter(tracker, Start("e", training=False), Act("e", [0, 0]), Act("e", [0, 0]), End("e"))
    assert not tracker.row_queue.steps and not tracker.row_queue.counts.total()


def test_the_loser_of_a_turn_based_game_gets_its_reward_and_its_end():
    tracker = new_book(True)
    enter(tracker, Start("e"), Act("e", [0, 0], "A"), Act("e", [1, 1], "B"), Reward("e", 1, "B"), Reward("e", -1, "A"))
    enter(tracker, End("e"))
    batch = taken(tracker)
    assert batch["agent"].tolist() == ["A", "B"] and batch["reward"].tolist() == [-1, 1] and batch["terminated"].all()


def test_a_name_that_is_used_again_starts_a_new_trajectory():
    tracker = new_book(True)
    enter(
        tracker, Start("e"), Act("e", [0, 0], "A"), End("e", "A", [1, 1]), Act("e", [2, 2], "A"), Act("e", [3, 3], "A")
    )
    batch = taken(tracker)
    assert batch["t"].tolist() == [0, 0] and batch["terminated"].tolist() == [True, False]
    assert batch["next_obs"][:, 0].tolist() == [1, 3]


def test_a_late_reward_is_added_while_the_row_is_ours_and_counted_after():
    tracker = new_book(True)
    enter(tracker, Start("e"), Act("e", [0, 0], "A"), End("e", "A"))
    assert not len(taken(tracker))
    enter(tracker, Reward("e", 7, "A"))
    tracker.advance(episode_tracker.LINGER_SECONDS)
    assert taken(tracker)["reward"].tolist() == [7]
    enter(tracker, Reward("e", 1, "A"), End("e"))
    assert tracker.row_queue.counts["late"] == 1 and not tracker.row_queue.steps


def test_new_tasks_make_running_episodes_stale_and_their_rows_are_counted():
    tracker = new_book(tasks=({"a": 1}, {"a": 2}))
    assert [r.task for r in enter(tracker, Start("x"), Start("y"))] == [{"a": 1}, {"a": 2}]
    enter(tracker, Act("x", [0, 0]), Act("x", [0, 0]))
    tracker.switch_order(Order(2, 2, stream=64, tasks=({"a": 3},), flush_epoch=1), {})
    old, _, new, *_ = enter(tracker, Act("x", [0, 0]), End("x"), Start("z"), Act("z", [9, 9]), End("z"))
    assert old.stale and old.action is not None and not new.stale and new.task == {"a": 3}
    assert tracker.row_queue.counts["dropped"] == 3 and taken(tracker)["obs"].tolist() == [[9, 9]]


def test_ten_thousand_abandoned_episodes_are_counted_and_their_memory_returns():
    tracker = new_book()
    enter(tracker, Start("kept"))
    tracemalloc.start()
    for number in range(10_000):
        enter(tracker, Start(str(number)), Act(str(number), [0, 0], action=1, logp=0.0))
    peak = tracemalloc.get_traced_memory()[0]
    tracker.advance(200)
    enter(tracker, Act("kept", [0, 0]))
    tracker.advance(200)
    enter(tracker, End("kept"))
    gc.collect()
    left = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert left < peak / 100 and tracker.row_queue.counts["expired"] == tracker.row_queue.counts["dropped"] == 10_000
    with pytest.raises(Error, match=r"unknown episode '7'.*--episode-timeout"):
        enter(tracker, Reward("7", 1))


def test_limits_bound_episodes_agents_and_waiting_rows(monkeypatch):
    monkeypatch.setattr(episode_tracker, "MAX_OPEN", 2)
    monkeypatch.setattr(row_queue, "MAX_BYTES", 3500)
    tracker = new_book(True)
    enter(tracker, Start("a"), Start("b"), Act("b", [0, 0], "y"), *(Act("a", [i, i], "x") for i in range(6)))
    for event in (Start("c"), Act("a", [0, 0], "z")):
        with pytest.raises(Error, match="gateway's limit"):
            enter(tracker, event)
    assert tracker.row_queue.counts["dropped"] == 2 and taken(tracker)["t"].tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (Act("e", [1, 2, 3]), r"shape \(3,\), but its space has shape \(2,\)"),
        (Act("e", [1e300, 0]), "NaN or infinity"),
        (Act("e", "AADAfwAAAAA="), "NaN or infinity"),
        (Act("e", "hello"), "not base64"),
        (Act("e", [0, 0], action=3), "outside its space"),
        (Act("e", [0, 0], action=0.5), "not a int64"),
        (Act("e", [0, 0], mask=[0, 0, 0]), "allows no action"),
        (Act("e", [0, 0], mask=[1]), "action_mask has shape"),
        (Act("e", [0, 0], "A"), "has no agents"),
        (Act("f", [0, 0]), "unknown episode 'f'"),
        (End("e", obs=[1]), "shape"),
        (Start("e"), "already running"),
    ],
)
def test_a_refused_event_changes_nothing(event, message):
    tracker = new_book()
    enter(tracker, Start("e"), Act("e", [5, 5]))
    with pytest.raises(Error, match=message):
        enter(tracker, event)
    enter(tracker, End("e", obs=[6, 6]))
    batch = taken(tracker)
    assert (batch["obs"].tolist(), batch["next_obs"].tolist()) == ([[5, 5]], [[6, 6]])


def chunk(first, count, **more):
    obs = [[first + i, 0] for i in range(count + 1)]
    return client_protocol.Chunk(obs, [1] * count, [1.0] * count, **more)


def test_rllink_chunks_continue_the_episode_that_ended_on_their_first_observation():
    link = RllinkSession(tracker := new_book())
    inputs = [[0.0, np.log(2), 0.0]] * 2
    for one in (
        chunk(0, 2, action_logp=[-1, -2]),
        chunk(50, 1),
        chunk(2, 2, action_dist_inputs=inputs, is_truncated=True),
    ):
        list(link.enter(link.check(one)))
    link.close()
    assert tracker.row_queue.counts["expired"] == 1
    batch = taken(tracker)
    assert batch["t"].tolist() == [0, 1, 2, 3, 0] and batch["truncated"].tolist() == [0, 0, 0, 1, 0]
    np.testing.assert_allclose(batch["logp"], [-1, -2, np.log(0.5), np.log(0.5), np.log(1 / 3)], rtol=1e-6)


def test_spaces_come_back_from_their_json():
    obs = gym.Dict(
        a=gym.Box(np.float32([-np.inf, 0.1]), np.float32([1, np.inf])),
        b=gym.Tuple([gym.Box(0, 255, (2, 2), np.uint8), gym.MultiBinary([2, 3]), gym.Box(-1, 1, (), np.float64)]),
    )
    action = gym.Tuple([gym.Discrete(3, start=-1), gym.MultiDiscrete([2, 3], start=[1, 1]), gym.MultiBinary(2)])
    spaces = EnvSpaces({"p": Spaces(describe(obs, "obs"), describe(action, "action"))}, True)
    assert read_spaces(json.loads(json.dumps(write_spaces(spaces), allow_nan=False))) == spaces
    written = read_spaces(PAIR | {"observation": {"type": "Box", "low": [0, None], "high": 2}})
    assert to_gym(written.policies["default"].observation) == gym.Box(np.float32([0, -np.inf]), np.float32([2, 2]))


ODD = [
    None,
    True,
    -1,
    0,
    1,
    2,
    1e308,
    2**70,
    0.5,
    "",
    "e",
    "A",
    "AAAA",
    [],
    {},
    [0, 0],
    [[0, 0]],
    [1, 1, 1],
    [None, "x"],
    [[], [1]],
]


def mutated(value, rng):
    if rng.random() < 0.08:
        return rng.choice(ODD)
    if isinstance(value, dict):
        return {key: mutated(part, rng) for key, part in value.items() if rng.random() > 0.03}
    return [mutated(part, rng) for part in value] if isinstance(value, list) else value


def test_fuzzed_requests_are_refused_or_make_sound_rows():
    rng, link = random.Random(0), RllinkSession(single := new_book())
    agents, about, rows = new_book(True), {"episode": "e", "agent": "A"}, 0
    happenings = [
        {"do": "start", "episode": "e", "training": True, "began": [0, 0]},
        {"do": "act", "obs": [0, 1], "mask": [1, 0, 1], **about},
        {"do": "act", "obs": [0, 1], "action": 1, "logp": -1, "version": 1, "state": [], **about},
        {"do": "reward", "reward": 1, **about},
        {"do": "end", "obs": [0, 1], "truncated": True, **about},
        {"do": "end", "episode": "e"},
    ]
    piece = {"obs": [[0, 0], [0, 1]], "actions": [1], "rewards": [1], "action_dist_inputs": [[0, 0, 0]]}
    seeds = [{"type": "EVENTS", "number": 1, "events": [one]} for one in happenings]
    seeds += [
        {"type": "EPISODES", "episodes": [piece]},
        {"type": "EPISODES", "episodes": [piece | {"action_logp": [0]}]},
    ]
    for _ in range(15_000):
        body = bytearray(json.dumps(mutated(rng.choice(seeds), rng)).encode())
        if rng.random() < 0.1:
            body[rng.randrange(len(body))] = rng.randrange(256)
        with contextlib.suppress(Error):
            request = client_protocol.parse_request(bytes(body))
            enter(
                agents, *(client_protocol.parse(raw, client_protocol.Event) for raw in getattr(request, "events", ()))
            )
            for raw in getattr(request, "episodes", ()):
                if steps := link.check(client_protocol.parse(raw, client_protocol.Chunk)):
                    list(link.enter(steps))
    for tracker in (single, agents):
        batch = taken(tracker)
        rows += len(batch)
        assert all(np.isfinite(batch[name]).all() for name in ("obs", "next_obs", "reward", "logp"))
        assert set(batch["action"].tolist()) <= {0, 1, 2}
    assert rows > 500


def test_fuzzed_space_files_are_refused_or_read():
    rng, read = random.Random(0), 0
    parts = [
        {"type": "box", "shape": [2], "low": [0, None], "high": 5, "dtype": "int32"},
        {"type": "multi_binary", "n": 2},
    ]
    parts += [{"type": "multi_discrete", "nvec": [2, 3], "start": [0, 1]}, {"type": "discrete", "n": 2, "start": 1}]
    pair = {
        "observation": {"type": "dict", "spaces": {"a": parts[0]}},
        "action": {"type": "tuple", "spaces": parts[1:]},
    }
    for _ in range(3000):
        with contextlib.suppress(Error):
            read_spaces(mutated(rng.choice([pair, {"format": 1, "policies": {"p": pair}}]), rng))
            read += 1
    assert 100 < read < 2900


@pytest.mark.parametrize("count", [1, 2, 64, 65, 150])
def test_an_rllink_chunk_makes_the_rows_that_its_steps_would_one_by_one(count):
    rng, link, plain = np.random.default_rng(count), RllinkSession(tracker := new_book()), new_book()
    obs, actions = rng.random((2 * count + 1, 2)).tolist(), rng.integers(3, size=2 * count).tolist()
    rewards, logps = (-rng.random((2, 2 * count))).tolist()
    for at in (0, count):
        span = slice(at, at + count)
        one = client_protocol.Chunk(
            obs[at : at + count + 1], actions[span], rewards[span], logps[span], is_terminated=at > 0
        )
        list(link.enter(link.check(one)))
    enter(plain, Start("e"))
    for step in zip(obs, actions, logps, rewards, strict=False):
        enter(plain, Act("e", step[0], action=step[1], logp=step[2]), Reward("e", step[3]))
    enter(plain, End("e", obs=obs[-1]))
    assert tracker.row_queue.steps == plain.row_queue.steps == 2 * count
    wanted = taken(plain)
    # Cut in two, so that a border needs the right next observation.
    parts = [tracker.row_queue.take(steps)[0] for steps in (1, 2 * count)]
    got = [Batch(row_queue.to_rows(rows, tracker.layouts[0], 0), tracker.layouts[0]) for rows in parts]
    for name in ("obs", "next_obs", "action", "reward", "logp", "t", "terminated", "truncated", "episode", "version"):
        np.testing.assert_array_equal(np.concatenate([part[name] for part in got]), wanted[name], name)


def test_evaluation_takes_no_turn_of_the_tasks_from_training():
    tracker = new_book(tasks=({"goal": 0}, {"goal": 1}))
    results = enter(tracker, *(Start(str(number), training=bool(number % 2)) for number in range(6)))
    assert [result.task["goal"] for result in results] == [0, 0, 1, 1, 0, 0]
