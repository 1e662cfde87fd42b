"""From RLlink's chunks to rows, without sockets."""

import numpy as np
import pytest

from rollmq.schemas.batch import Batch
from rollmq.schemas.wire import client_protocol
from rollmq.schemas.wire.client_protocol import Act, End, Reward, Start
from rollmq.workers.gateway import row_queue
from rollmq.workers.gateway.rllink import RllinkSession
from support.gateway import enter, new_tracker, taken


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
    assert tracker.row_queue.counts["expired"] == 1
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
    parts = [tracker.row_queue.take(steps)[0] for steps in (1, 2 * count)]
    got = [Batch(row_queue.to_rows(rows, tracker.layouts[0], 0), tracker.layouts[0]) for rows in parts]
    for name in ("obs", "next_obs", "action", "reward", "logp", "t", "terminated", "truncated", "episode", "version"):
        np.testing.assert_array_equal(np.concatenate([part[name] for part in got]), wanted[name], name)
