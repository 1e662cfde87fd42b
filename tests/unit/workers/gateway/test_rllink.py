"""From RLlink's chunks to rows, without sockets."""

import json

import numpy as np
import pytest

from rollmq.schemas.wire import client_protocol
from rollmq.schemas.wire.client_protocol import Act, End, Reward, Start
from rollmq.workers.gateway.rllink import RllinkSession
from support.external import PAIR
from support.gateway import enter, losses, new_tracker, taken


def chunk(first, count, **more):
    obs = [[first + i, 0] for i in range(count + 1)]
    return client_protocol.Chunk(obs, [1] * count, [1.0] * count, **more)


def test_rllink_chunks_continue_the_episode_that_ended_on_their_first_observation():
    link = RllinkSession(tracker := new_tracker())
    inputs = [[0.0, np.log(2), 0.0]] * 2
    for one in (
        chunk(0, 2, action_logp=[-1, -2]),
        chunk(50, 1),
        chunk(2, 2, action_dist_inputs=inputs, is_truncated=True),
    ):
        list(link.enter(link.check(one)))
    link.close()
    assert losses(tracker)["expired"] == 1
    batch = taken(tracker)
    assert batch["t"].tolist() == [0, 1, 2, 3, 0] and batch["truncated"].tolist() == [0, 0, 0, 1, 0]
    np.testing.assert_allclose(batch["logp"], [-1, -2, np.log(0.5), np.log(0.5), np.log(1 / 3)], rtol=1e-6)


@pytest.mark.parametrize("count", [1, 2, 64, 65, 150])
def test_an_rllink_chunk_makes_the_rows_that_its_steps_would_one_by_one(count):
    rng, link, plain = np.random.default_rng(count), RllinkSession(tracker := new_tracker()), new_tracker()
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
    # Cut in two, so that the first part's last row needs the right next observation.
    got = [taken(tracker, steps) for steps in (1, 2 * count)]
    for name in ("obs", "next_obs", "action", "reward", "logp", "t", "terminated", "truncated", "episode", "version"):
        np.testing.assert_array_equal(np.concatenate([part[name] for part in got]), wanted[name], name)


@pytest.mark.parametrize(
    ("space", "entry", "least"),
    [
        ({"shape": [376], "dtype": "float64"}, -1.2345678901234567e-100, 64),
        ({"shape": [84, 84, 3], "dtype": "uint8", "low": 0, "high": 255}, 255.0, 4),
        ({"shape": [40_000, 1]}, -1.2345678901234567e-10, 1),
    ],
)
def test_a_gateway_asks_for_no_more_steps_than_it_takes_in_one_request(space, entry, least):
    tracker = new_tracker(spaces=PAIR | {"observation": {"type": "box"} | space}, stream=8192)
    steps = RllinkSession(tracker).config()["env_steps_per_sample"]
    numbers = {"rewards": [entry], "action_logp": [entry], "action_dist_inputs": [[entry] * 3], "actions": [2]}
    episode = {"obs": np.full([2, *space["shape"]], entry).tolist(), "is_terminated": True, "is_truncated": False}
    assert steps >= least and steps * len(json.dumps(episode | numbers)) < client_protocol.frame_limit(tracker.spaces)
