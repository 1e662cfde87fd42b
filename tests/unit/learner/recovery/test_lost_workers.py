"""Restores show their progress, and one that keeps killing its worker is given up."""

import collections

import numpy as np
import pytest

import rollmq
from rollmq._cli import display
from rollmq.learner.collection.fleet.status import fleet_status, waiting
from rollmq.learner.recovery.leaks import Growth
from rollmq.learner.recovery.retry_policy import GIVE_UP_REPLAY
from rollmq.learner.stepping.dispatcher import RESTARTED
from rollmq.schemas.wire import messages
from rollmq.schemas.wire.messages import Death, Memory
from support.envs.single_agent import Counter
from support.memory_fleet import MemorySampler, fingerprint, settle
from support.vector import fleet_of, replace_workers

MB, BASE = 1_000_000, 60_000_000


class Killed(BaseException):
    pass


class Machine:
    """Its env leaks in whichever worker steps it, and a worker is killed at 400 MB."""

    def __init__(self, leak=MB // 2, limit=400 * MB, told=True, measured=True):
        self.leak, self.limit, self.told, self.measured = leak, limit, told, measured
        self.leaked, self.running, self.kills = collections.Counter(), "", 0
        machine = self

        class Env(Counter):
            def step(self, action):
                machine.leaked[machine.running] += machine.leak
                if BASE + machine.leaked[machine.running] > machine.limit:
                    raise Killed
                return super().step(action)

        self.env = lambda: Env(length=10_000)

    def host(self, fleet):
        for method in ("serve", "answer"):
            setattr(fleet, method, self._guarded(fleet, getattr(fleet, method)))

    def _guarded(self, fleet, work):
        def guarded(name, argument):
            self.running, worker = name, fleet.workers[name]
            if worker.session and self.measured:
                worker.session.memory = Memory(BASE + self.leaked[name], BASE, BASE + self.leaked[name])
            try:
                work(name, argument)
            except Killed:
                self.kills += 1
                fleet.workers = {other: one for other, one in fleet.workers.items() if other != name}
                if self.told:
                    death = Death(name, None, "died of SIGKILL", memory=self.limit * self.measured)
                    fleet.post("learner", messages.encode(death))
                worker.session = None
                fleet.join()

        return guarded


@pytest.mark.parametrize("measured", [True, False], ids=["with its memory", "for no known cause"])
def test_a_replay_that_keeps_killing_its_worker_is_given_up(measured):
    machine = Machine(measured=measured)
    sampler = MemorySampler(machine.env, envs=1)
    machine.host(sampler.fleet)
    steps = np.concatenate([sampler.collect(64)["t"] for _ in range(15)])
    assert steps.tolist() == [*range(640), *range(320)]
    assert machine.kills == (3 if measured else GIVE_UP_REPLAY)
    (reason,) = sampler.inexact_reasons
    notices = "\n".join(sampler.fleet.notices)
    assert "Gave up restoring slot 0" in notices
    assert ("slot 0 at step 640: the workers that restored it ran out of memory" in reason) == measured
    assert ("died of SIGKILL after its memory had grown from 60.0 MB to 400.0 MB" in notices) == measured
    assert ("--recycle-steps" in notices) == measured


def test_it_is_given_up_too_if_each_machine_goes_down_with_its_supervisor():
    machine = Machine(told=False)
    sampler = MemorySampler(machine.env, envs=1)
    machine.host(sampler.fleet)
    assert sum(len(sampler.collect(64)) for _ in range(15)) == 960
    assert sampler.drops.inexact_restarts == 1 and machine.kills == 3
    assert "ran out of memory" in sampler.inexact_reasons[0]
    assert "(--worker-timeout) after its memory had grown from 60.0 MB to 3" in "\n".join(sampler.fleet.notices)


def test_a_vector_envs_replay_is_given_up_alike():
    machine = Machine(leak=5 * MB)
    with rollmq.VectorEnv(machine.env, envs=1) as envs:
        machine.host(fleet_of(envs))
        envs.reset(seed=0)
        cuts = [step for step in range(100) if RESTARTED in envs.step(np.array([0]))[4]]
        assert cuts == [68] and machine.kills <= 4 and "ran out of memory" in envs.inexact_reasons[0]


def test_a_leak_that_a_replay_can_outlast_costs_no_episode():
    machine = Machine(limit=700 * MB)
    options = {"envs": 1, "max_episode_steps": 50, "reseed_steps": 100}
    sampler, calm = MemorySampler(machine.env, **options), MemorySampler(Machine(leak=0).env, **options)
    machine.host(sampler.fleet)
    assert all(fingerprint(sampler.collect(64)) == fingerprint(calm.collect(64)) for _ in range(60))
    assert machine.kills >= 3 and not sampler.inexact_reasons
    (named,) = [notice for notice in sampler.fleet.notices if notice.startswith("The memory of worker")]
    assert "has grown from 60.0 MB to" in named and "kB a step. If the env leaks memory, pass --recycle-steps" in named


def test_a_run_that_cannot_make_one_batch_in_its_memory_ends_and_says_so():
    machine = Machine(leak=10 * MB)
    sampler = MemorySampler(machine.env, envs=1)
    machine.host(sampler.fleet)
    with pytest.raises(
        rollmq.EnvError, match=r"keep dying.*memory had grown from 60\.0 MB to 400\.0 MB.*--recycle-steps"
    ):
        sampler.collect(64)


def test_workers_that_die_while_nothing_is_asked_of_them_cost_no_episode():
    sampler = MemorySampler(Counter, envs=1, env_args={"length": 99})
    sampler.collect(5)
    for _ in range(GIVE_UP_REPLAY + 1):
        sampler.fleet.kill(*sampler.fleet.workers)
        sampler.fleet.join()
        settle(sampler)
    assert sampler.collect(1)["t"].tolist() == [5]


def test_an_env_that_is_refused_memory_loses_an_episode_and_is_not_taken_for_a_bug():
    class Greedy(Counter):
        made = 0

        def step(self, action):
            self.made += 1
            return np.empty(1 << 60, np.uint8) if self.made > 150 else super().step(action)

    sampler = MemorySampler(lambda: Greedy(length=10_000), envs=1)
    assert sum(len(sampler.collect(50)) for _ in range(5)) == 250 and sampler.drops.inexact_restarts == 1
    assert "raised MemoryError" in sampler.fleet.notices[0] and "--recycle-steps" in sampler.fleet.notices[0]


@pytest.mark.parametrize(
    "readings", [[(900, 10), (900, 20), (500, 30), (950, 40)], [(200 * n, 0) for n in range(1, 9)]], ids=str
)
def test_one_large_rise_is_no_leak_and_nor_is_growth_without_steps(readings):
    growth = Growth()
    assert not any(growth.note(Memory(size * MB, BASE), steps) for size, steps in [(60, 0), *readings])


class Watcher:
    """Its env lets the learner have a report from the midst of each replay, and keeps what the learner then shows."""

    def __init__(self):
        self.fleet, self.seen = None, []
        watcher = self

        class Env(Counter):
            def step(self, action):
                if watcher.fleet and self.t == 120:
                    watcher.look()
                return super().step(action)

        self.env = lambda: Env(length=1000)

    def look(self):
        coordinator, now = self.fleet.coordinator, self.fleet.now
        (worker,) = self.fleet.workers.values()
        worker.session.memory = Memory(123 * MB, BASE, 123 * MB)
        coordinator.receive(worker.session.report(now, urgent=True), now)
        coordinator.failures.tell_of_restores(now + 2)
        self.seen.append((waiting(coordinator, {}, now), fleet_status(coordinator)))


@pytest.mark.parametrize("vector", [False, True], ids=["Sampler", "VectorEnv"])
def test_a_restore_tells_how_far_it_has_come(vector, capsys):
    watcher = Watcher()
    if vector:
        envs = rollmq.VectorEnv(watcher.env, envs=2, workers=1)
        envs.reset(seed=0)
        for _ in range(350):
            envs.step(np.array([0, 0]))
        watcher.fleet = fleet_of(envs)
        replace_workers(envs)
        envs.step(np.array([0, 0]))
    else:
        sampler = MemorySampler(watcher.env, envs=2)
        for _ in range(5):
            sampler.collect(140)
        for moment in (0.0, 1.0):
            sampler.fleet.coordinator.profiler.note_batch(moment, moment + 1)
        assert fleet_status(sampler.fleet.coordinator)["limit"]
        watcher.fleet = sampler.fleet
        sampler.fleet.kill("w0")
        sampler.fleet.join()
        sampler.collect(2)
    wait, status = watcher.seen[0]
    assert "which is restoring slot 0: step 120 of 350 (and 1 more" in wait.what and not wait.stuck
    assert status["restores"][0] == {"slot": 0, "step": 120, "steps": 350, "worker": "w1"} and not status["limit_words"]
    assert (status["restoring"], status["workers"][0]["memory_bytes"]) == (2, 123 * MB)
    display.statuses({"default": status | {"waiting_for": ""}})
    shown = capsys.readouterr().out
    assert "restoring slot 0: step 120 of 350" in shown and "123 MB" in shown
    for _ in range(30):
        watcher.fleet.tick()
    under_way, ended = [event for event in watcher.fleet.status.events if event.kind == "restore"]
    assert "slot 0 is at step 120 of 350" in under_way.text and under_way.share == 120 / 350
    assert "deliver steps again" in ended.text and (ended.key, ended.share) == (under_way.key, 1)
    (worker,) = watcher.fleet.coordinator.membership.workers.values()
    assert worker.report.replayed_steps == 700 and not fleet_status(watcher.fleet.coordinator)["restores"]


def test_a_resume_tells_of_its_restore_and_a_first_start_of_none():
    def restores():
        settle(sampler, 30)
        return [event.text for event in sampler.fleet.status.events if event.kind == "restore"]

    sampler = MemorySampler(Counter, envs=2)
    sampler.collect(2)
    assert not restores()
    sampler.restart_learner()
    sampler.collect(2)
    (text,) = restores()
    assert text.startswith("The envs of the resumed run deliver steps again")
