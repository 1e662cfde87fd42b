"""From external simulators' events to rows, without sockets."""

import gc
import tracemalloc

import numpy as np
import pytest

from rollmq.schemas.errors import Error
from rollmq.schemas.wire.client_protocol import Act, End, Reward, Start
from rollmq.schemas.wire.orders import Order
from rollmq.workers.gateway import episode_tracker, row_queue
from support.gateway import enter, losses, new_tracker, taken


def test_a_row_has_its_action_all_its_rewards_and_the_next_observation():
    tracker = new_tracker()
    results = enter(tracker, Start("e"), Act("e", [0, 0]), Reward("e", 1), Reward("e", 2), Act("e", [1, 1], action=2))
    enter(tracker, Reward("e", 5), End("e", obs=[2, 2], truncated=True))
    batch = taken(tracker)
    assert batch["action"].tolist() == [results[1].action, 2]
    assert batch["reward"].tolist() == [3, 5] and batch["next_obs"].tolist() == [[1, 1], [2, 2]]
    assert batch["truncated"].tolist() == [False, True] and not batch["terminated"].any()
    np.testing.assert_allclose(batch["logp"], np.log(1 / 3), rtol=1e-6)


def test_episodes_without_actions_or_without_training_make_no_rows():
    tracker = new_tracker()
    enter(tracker, Start("e"), Reward("e", 0), End("e", obs=[0, 0]))
    enter(tracker, Start("e", training=False), Act("e", [0, 0]), Act("e", [0, 0]), End("e"))
    assert not tracker.row_queue.steps and not losses(tracker).total()


def test_the_loser_of_a_turn_based_game_gets_its_reward_and_its_end():
    tracker = new_tracker(True)
    enter(tracker, Start("e"), Act("e", [0, 0], "A"), Act("e", [1, 1], "B"), Reward("e", 1, "B"), Reward("e", -1, "A"))
    enter(tracker, End("e"))
    batch = taken(tracker)
    assert batch["agent"].tolist() == ["A", "B"] and batch["reward"].tolist() == [-1, 1] and batch["terminated"].all()


def test_a_name_that_is_used_again_starts_a_new_trajectory():
    tracker = new_tracker(True)
    enter(
        tracker, Start("e"), Act("e", [0, 0], "A"), End("e", "A", [1, 1]), Act("e", [2, 2], "A"), Act("e", [3, 3], "A")
    )
    batch = taken(tracker)
    assert batch["t"].tolist() == [0, 0] and batch["terminated"].tolist() == [True, False]
    assert batch["next_obs"][:, 0].tolist() == [1, 3]


def test_a_late_reward_is_added_while_the_row_is_ours_and_counted_after():
    tracker = new_tracker(True)
    enter(tracker, Start("e"), Act("e", [0, 0], "A"), End("e", "A"))
    assert not len(taken(tracker))
    enter(tracker, Reward("e", 7, "A"))
    tracker.advance(episode_tracker.LINGER_SECONDS)
    assert taken(tracker)["reward"].tolist() == [7]
    enter(tracker, Reward("e", 1, "A"), End("e"))
    assert losses(tracker)["late"] == 1 and not tracker.row_queue.steps


def test_new_tasks_make_running_episodes_stale_and_their_rows_are_counted():
    tracker = new_tracker(tasks=({"a": 1}, {"a": 2}))
    assert [r.task for r in enter(tracker, Start("x"), Start("y"))] == [{"a": 1}, {"a": 2}]
    enter(tracker, Act("x", [0, 0]), Act("x", [0, 0]))
    tracker.switch_order(Order(2, 2, stream=64, tasks=({"a": 3},), flush_epoch=1), {})
    old, _, new, *_ = enter(tracker, Act("x", [0, 0]), End("x"), Start("z"), Act("z", [9, 9]), End("z"))
    assert old.stale and old.action is not None and not new.stale and new.task == {"a": 3}
    assert losses(tracker)["dropped"] == 3 and taken(tracker)["obs"].tolist() == [[9, 9]]


def test_ten_thousand_abandoned_episodes_are_counted_and_their_memory_returns():
    tracker = new_tracker()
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
    assert left < peak / 100 and losses(tracker)["expired"] == losses(tracker)["dropped"] == 10_000
    with pytest.raises(Error, match=r"unknown episode '7'.*--episode-timeout"):
        enter(tracker, Reward("7", 1))


def test_limits_bound_episodes_agents_and_waiting_rows(monkeypatch):
    monkeypatch.setattr(episode_tracker, "MAX_OPEN", 2)
    monkeypatch.setattr(row_queue, "MAX_BYTES", 3500)
    tracker = new_tracker(True)
    enter(tracker, Start("a"), Start("b"), Act("b", [0, 0], "y"), *(Act("a", [i, i], "x") for i in range(6)))
    for event in (Start("c"), Act("a", [0, 0], "z")):
        with pytest.raises(Error, match="gateway's limit"):
            enter(tracker, event)
    assert losses(tracker)["dropped"] == 2 and taken(tracker)["t"].tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (Act("e", [1, 2, 3]), r"shape \(3,\), but its space has shape \(2,\)"),
        (Act("e", [1e300, 0]), "NaN or infinity"),
        (Act("e", "AADAfwAAAAA="), "NaN or infinity"),
        (Act("e", "hello"), "not base64"),
        (Act("e", [0, 0], action=3), "outside its space"),
        (Act("e", [0, 0], action=0.5), "int64 cannot hold"),
        (Act("e", [0, 0], mask=[0, 0, 0]), "allows no action"),
        (Act("e", [0, 0], mask=[1]), "action_mask has shape"),
        (Act("e", [0, 0], "A"), "has no agents"),
        (Act("f", [0, 0]), "unknown episode 'f'"),
        (End("e", obs=[1]), "shape"),
        (Start("e"), "already running"),
    ],
)
def test_a_refused_event_changes_nothing(event, message):
    tracker = new_tracker()
    enter(tracker, Start("e"), Act("e", [5, 5]))
    with pytest.raises(Error, match=message):
        enter(tracker, event)
    enter(tracker, End("e", obs=[6, 6]))
    batch = taken(tracker)
    assert (batch["obs"].tolist(), batch["next_obs"].tolist()) == ([[5, 5]], [[6, 6]])


def test_evaluation_takes_no_turn_of_the_tasks_from_training():
    tracker = new_tracker(tasks=({"goal": 0}, {"goal": 1}))
    results = enter(tracker, *(Start(str(number), training=bool(number % 2)) for number in range(6)))
    assert [result.task["goal"] for result in results] == [0, 0, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("space", "inside", "outside"),
    [
        ({"type": "discrete", "n": 3, "start": 1}, 3, 0),
        ({"type": "multi_discrete", "nvec": [2, 5]}, [1, 4], [4, 1]),
        ({"type": "multi_binary", "n": 2}, [0, 1], "AAI="),
        ({"type": "dict", "spaces": {"room": {"type": "discrete", "n": 3}}}, {"room": 2}, {"room": 3}),
        ({"type": "sequence", "space": {"type": "discrete", "n": 3, "start": 1}, "max_items": 4}, [1], [1, 4]),
    ],
)
def test_an_observed_label_outside_its_space_is_refused(space, inside, outside):
    tracker = new_tracker(spaces={"observation": space, "action": {"type": "discrete", "n": 2}})
    enter(tracker, Start("e"), Act("e", inside))
    for event in (Act("e", outside), Act("e", outside, action=0), End("e", obs=outside)):
        with pytest.raises(Error, match=r"obs.*outside its space"):
            enter(tracker, event)
    enter(tracker, End("e", obs=inside))
    assert len(taken(tracker)) == 1
