"""Randomly damaged requests and spaces files are refused or read soundly."""

import contextlib
import json
import random

import numpy as np

from rollmq.schemas.errors import Error
from rollmq.schemas.spaces.spaces_file import read_spaces
from rollmq.schemas.wire import client_protocol
from rollmq.workers.gateway.rllink import RllinkSession
from support.gateway import enter, new_tracker, taken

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
    rng, link = random.Random(0), RllinkSession(single := new_tracker())
    agents, about, rows = new_tracker(True), {"episode": "e", "agent": "A"}, 0
    events = [
        {"do": "start", "episode": "e", "training": True, "began": [0, 0]},
        {"do": "act", "obs": [0, 1], "mask": [1, 0, 1], **about},
        {"do": "act", "obs": [0, 1], "action": 1, "logp": -1, "version": 1, "state": [], **about},
        {"do": "reward", "reward": 1, **about},
        {"do": "end", "obs": [0, 1], "truncated": True, **about},
        {"do": "end", "episode": "e"},
    ]
    piece = {"obs": [[0, 0], [0, 1]], "actions": [1], "rewards": [1], "action_dist_inputs": [[0, 0, 0]]}
    seeds = [{"type": "EVENTS", "number": 1, "events": [one]} for one in events]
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
