"""Which workers are asked to evaluate."""

import pytest

from rollmq.learner.collection.fleet.evaluation_workers import provide_workers
from support.envs.single_agent import Counter
from support.memory_fleet import MemorySampler


def fleets(workers, envs, eval_envs, **identity):
    """They run until they have settled. Like a supervisor, this starts a process for each worker that is asked."""
    training, evaluation = (MemorySampler(Counter, workers=0, envs=count).fleet for count in (envs, eval_envs))
    pairs = {training.join(**{"pair": f"pair{number}"} | identity): f"pair{number}" for number in range(workers)}
    started = set()
    for _ in range(40):
        for fleet in (training, evaluation):
            fleet.tick()
        provide_workers(training.coordinator, evaluation.coordinator, evaluation.now)
        for name, worker in training.workers.items():
            if worker.session and worker.session.evaluates and name not in started:
                started.add(name)
                evaluation.join(pair=pairs[name], **identity)
    return training, evaluation


def loads(fleet):
    return {worker.identity.pair: len(worker.tokens) for worker in fleet.coordinator.membership.workers.values()}


@pytest.mark.parametrize(("workers", "eval_envs", "expected"), [(5, 2, [1, 1]), (2, 4, [2, 2])])
def test_no_more_workers_evaluate_than_there_are_envs(workers, eval_envs, expected):
    assert list(loads(fleets(workers, 5, eval_envs)[1]).values()) == expected


@pytest.mark.parametrize(("workers", "without_worker"), [(3, 0), (2, 2)])
def test_the_two_processes_share_the_workers_limit_and_training_comes_first(workers, without_worker):
    training, evaluation = fleets(workers, 3, 3, max_slots=2)
    assert not training.coordinator.leases.free and len(evaluation.coordinator.leases.free) == without_worker
    assert max(load + loads(evaluation).get(pair, 0) for pair, load in loads(training).items()) == 2


def test_workers_that_are_too_old_are_named():
    assert "too old to evaluate" in fleets(1, 1, 1, pair="")[1].notices[0]
