"""`rollmq check`: a short run of the real rollout loop, which a second process then repeats by replay."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rollmq._gathering import gather
from rollmq._settings import Iterating
from rollmq._tasks import Curriculum, resolve_tasks
from rollmq.learner.ledger import Ledger, Piece, first_border
from rollmq.schemas.errors import EnvError
from rollmq.schemas.messages import Order, RunSpec
from rollmq.schemas.spaces import show
from rollmq.workers.cutting import Cut
from rollmq.workers.factories import resolve
from rollmq.workers.launch import EnvSource, env_source
from rollmq.workers.pulse import BUILD, RESET, STEP, Pulse
from rollmq.workers.remote import ProcessPool
from rollmq.workers.rollout import Rollout
from rollmq.workers.supervisor import Supervisor

log = logging.getLogger("rollmq")

SECONDS = 0.7  # for each of the two stretches
MAX_STEPS = 2000
STEP_TIMEOUT = 60.0


class Finding(NamedTuple):
    name: str
    passed: bool | None  # None where it was skipped, or only informs
    detail: str


class _Trial:
    """One env in a process of its own, taking up the ledger's history."""

    def __init__(self, source: EnvSource, spec: RunSpec, ledger: Ledger, family: str) -> None:
        self.pool, self._ledger = ProcessPool(source, spec, Pulse(), family), ledger
        self.rollout = Rollout(spec, self.pool)
        self.rollout.open([ledger.lease(0, 0)])

    def play(self, order: Order) -> Iterator[Cut]:
        self._ledger.issue(order)
        rollout, told = self.rollout, time.monotonic()
        while rollout.building or rollout.owes(order):
            if not rollout.building:
                rollout.begin(order, {})
            rollout.run(0.1)
            for cut in rollout.cut() if rollout.cut_due else ():
                self._ledger.add(cut.fragments[0], Piece(0, (), (), ()))
                yield cut
            for failure in rollout.failures.values():
                raise EnvError(f"At step {failure.step}, the env {failure.summary}", traceback=failure.traceback)
            if time.monotonic() - told > 5:
                told = time.monotonic()
                log.warning(
                    "Waiting for the env, which has %g s for each call (--step-timeout)", rollout.spec.step_timeout
                )


def check(env: str, keywords: dict[str, Any]) -> list[Finding]:
    given: dict[str, Any] = {"step_timeout": STEP_TIMEOUT} | gather(Iterating, keywords)
    settings = Iterating(**given)
    size = settings.envs_per_instance
    spec = dataclasses.replace(settings, envs=size, env_concurrency="processes", reseed_steps=10 * MAX_STEPS).spec()
    tasks = Curriculum(resolve_tasks(settings.tasks), settings.seed).tasks_for(1) or ()
    resolve(env, {})
    ledger, findings = Ledger(spec, first_border(spec), replay=True), []
    with contextlib.closing(Supervisor()) as supervisor:  # for its reaper
        first = _Trial(env_source(env), spec, ledger, supervisor.family)
        try:
            with contextlib.closing(first.rollout):
                findings.append(_keeps_to_spaces(first, ledger, tasks))
        except EnvError as error:
            return [Finding("runs", False, str(error))]
        if settings.no_replay or not (first.rollout.facts and first.rollout.facts.replayable):
            findings.append(
                Finding("replay", None, "skipped: it is off, so a recovery or a resume starts new episodes")
            )
        else:
            findings.append(_replays(_Trial(env_source(env), spec, ledger, supervisor.family), ledger))
    closed = not first.pool.unclosed
    findings.append(Finding("close", closed, "it returned" if closed else "it raised, crashed or did not return"))
    build, reset, step = (first.pool.seconds[call] / first.pool.calls[call] for call in (BUILD, RESET, STEP))
    speed = (
        f"{size / step:,.0f} steps/s; {step * 1e3:.3g} ms a step, {reset * 1e3:.3g} ms a reset, {build:.2g} s to build"
    )
    return [*findings, Finding("speed", None, speed)]


def _keeps_to_spaces(trial: _Trial, ledger: Ledger, tasks: tuple) -> Finding:
    """Two stretches with a flush between, so that the replay also shows state that outlives a seeded reset."""
    problems: dict[str, str] = {}
    for era in (1, 2):
        steps, spent = 1, 0.0
        while spent < SECONDS and steps < MAX_STEPS // 2:
            started, number = time.monotonic() if ledger.finished else None, len(ledger.finished)
            for cut in trial.play(Order(number, tasks=tasks[: trial.rollout.spec.slots], era=era, steps=steps)):
                problems = _out_of_bounds(cut, trial.rollout) | problems
            steps, spent = 2 * steps, spent + (time.monotonic() - started if started else 0)
    assert trial.rollout.spaces
    seen = f"{ledger.trails[0].position.step:,} steps kept to {show(trial.rollout.spaces)}"
    return Finding("spaces", not problems, "; ".join(problems.values()) or seen)


def _out_of_bounds(cut: Cut, rollout: Rollout) -> dict[str, str]:
    found = {}
    for rows, table in zip(cut.rows, rollout.tables, strict=True):
        for leaf, *arrays in zip(table.layouts.obs.leaves, rows.obs, rows.next_obs, strict=True):
            values = np.concatenate(arrays)
            for where in np.argwhere((values < leaf.low) | (values > leaf.high))[:1].tolist():
                index = tuple(where[1:])
                bounds = f"[{leaf.low[index]}, {leaf.high[index]}]"
                found[leaf.name] = f"{leaf.name}{list(index) or ''} was {values[tuple(where)]}, outside {bounds}"
    return found


def _replays(trial: _Trial, ledger: Ledger) -> Finding:
    last, position = ledger.finished[-1].order, ledger.trails[0].position
    try:
        with contextlib.closing(trial.rollout):
            list(trial.play(Order(last.number + 1, tasks=last.tasks, era=last.era, steps=1)))
    except EnvError as error:
        return Finding("replay", False, str(error))
    for reason in ledger.border.tally.reasons:
        advice = "Draw all randomness from `self.np_random` and keep no state across a seeded reset, or use --no-replay"
        return Finding("replay", False, f"{reason.partition(': ')[2]}. {advice}")
    return Finding("replay", True, f"a fresh process repeated {position.step - position.seeded:,} steps exactly")
