"""What limits a run's speed."""

import pytest

from rollmq.learner.collection.fleet.profiler import Profiler, bottleneck


@pytest.mark.parametrize(
    ("update", "wait", "work", "limit", "share"),
    [
        (1, 4, (3, 1), "simulators", 0.4),
        (1, 4, (4, 3), "inference", 0.6),
        (1, 4, (1, 0), "network", 0.6),
        (3, 2, (2, 0), "learner", 0.6),
        (3, 2, (5, 0), "simulators", 1.0),  # they work during the update, and still keep the learner waiting
    ],
)
def test_the_limit_is_the_part_that_takes_longest(update, wait, work, limit, share):
    profiler = Profiler()
    profiler.note_batch(-100, 0)
    assert not bottleneck(profiler.shares(), 2)["limit"]
    for start in (0, 5, 10):
        profiler.note_work("quick", 0.5, 0.5)
        for _ in range(2):
            profiler.note_work("slow", work[0] / 2, work[1] / 2)
        profiler.note_batch(start + update, start + update + wait)
    assert (bottleneck(profiler.shares(), 2)["limit"], profiler.shares()[limit]) == (limit, share)


@pytest.mark.parametrize("part", ["simulators", "inference"])
def test_more_workers_are_advised_only_if_they_would_get_envs(part):
    none, one, two = (bottleneck({part: 0.9}, envs)["limit_words"] for envs in range(3))
    assert "Add workers" in two and "Add workers" not in none + one and "more --envs" in one
