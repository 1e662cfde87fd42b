"""Large options and arguments in a vector env's calls."""

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import rollmq
from rollmq.learner.collection import order_tracker
from rollmq.learner.stepping import dispatcher, large_arguments
from support.envs.stepped import Drift
from support.vector import exactly, fleet_of, replace_workers

ACTIONS, MAP = np.array([1, 0, 1]), np.arange(20_000)


class Mapped(Drift):
    def reset(self, *, seed=None, options=None):
        self.total = getattr(self, "total", 0) + int((options or {}).get("map", MAP[:0]).sum())
        return super().reset(seed=seed)

    def add(self, values):
        self.total += int(values.sum())


@pytest.fixture(autouse=True)
def small_logs(monkeypatch):
    monkeypatch.setattr(order_tracker, "MAX_LOG_BYTES", MAP.nbytes // 2)


def play(envs):
    for seed in (3, None, None, None):
        envs.reset(seed=seed, options={"map": MAP})
        envs.call("add", MAP + 1)
        envs.step(ACTIONS)
    return envs


def test_each_is_logged_once_and_sent_once_in_a_restore(monkeypatch):
    monkeypatch.setattr(large_arguments, "MAX_BYTES", 3 * MAP.nbytes)
    ours, theirs = play(rollmq.VectorEnv(Mapped, envs=3)), play(SyncVectorEnv([Mapped] * 3))
    logs = fleet_of(ours).coordinator.order_tracker.dispatcher.logs
    assert [len(next(log.plans()).replay.large) for log in logs] == [2] * 3
    replace_workers(ours)
    assert exactly(ours.step(ACTIONS)) == exactly(theirs.step(ACTIONS))
    assert ours.get_attr("total") == theirs.get_attr("total") and not ours.inexact_reasons


def test_a_log_that_passes_its_limit_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(large_arguments, "MAX_BYTES", 0)
    play(rollmq.VectorEnv(Mapped, envs=3))
    assert caplog.text.count("The replay log of slot 0 has passed 80,000 bytes") == caplog.text.count("replay log") == 1


def test_a_large_request_is_split_and_an_argument_that_fits_in_none_is_refused(monkeypatch):
    monkeypatch.setattr(dispatcher, "REQUEST_BYTES", MAP.nbytes)
    monkeypatch.setattr(dispatcher, "MAX_ARGUMENT_BYTES", 2 * MAP.nbytes)
    envs = rollmq.VectorEnv(Mapped, envs=3, workers=1)
    envs.reset(seed=0)
    session = fleet_of(envs).workers["w0"].session
    before = session.requests
    envs.call("add", MAP)
    assert session.requests == before + 3
    with pytest.raises(rollmq.UsageError, match="the limit is 320,000"):
        envs.call("add", np.tile(MAP, 3))
    assert envs.get_attr("total") == (MAP.sum(),) * 3
