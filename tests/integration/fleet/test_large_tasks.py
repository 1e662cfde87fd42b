"""A task of 1 MB through real Redis and processes."""

import rollmq
from rollmq.learner.collection.deadline import Progress
from support.envs.tasks import Echo, goals
from support.memory_fleet import MemorySampler, fingerprint
from support.processes import started


def test_a_worker_fetches_a_large_task_and_so_does_the_one_that_replaces_it(monkeypatch):
    levels, note_level = set(), Progress.note_level
    monkeypatch.setattr(Progress, "note_level", lambda *given: levels.add(given[1:]) or note_level(*given))
    calm = MemorySampler(Echo, envs=2)
    with rollmq.Sampler(Echo, envs=2, workers=1) as sampler:
        for each in (sampler, calm):
            each.publish(tasks=goals(1, 2, map="x" * 1_000_000))
        assert fingerprint(sampler.collect(1990)) == fingerprint(calm.collect(1990))
        started("rollmq.workers")[0].kill()
        assert fingerprint(sampler.collect(30)) == fingerprint(calm.collect(30))
        assert all(history.size < 10_000 for history in sampler._sampler.progress.snapshot.histories.values())
    assert any(what[0] == "chunks" and level == 2 for what, level in levels), "an upload extends the deadline"
