"""`rollmq check`: a short run of the real rollout loop, which a second process then repeats by replay."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rollmq._cli.commands.check_copies import copies_problem
from rollmq._config.loading import gather
from rollmq._config.tasks import resolve_tasks, task_schedule
from rollmq.learner.collection.order_tracker import OrderTracker, RowRange
from rollmq.learner.collection.snapshot import initial_snapshot
from rollmq.schemas.errors import EnvError
from rollmq.schemas.settings import RunSettings
from rollmq.schemas.spaces.gymnasium_spaces import format_spaces
from rollmq.schemas.spaces.leaves import TextLeaf
from rollmq.schemas.wire.orders import Order
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.factory import resolve
from rollmq.workers.envs.godot.sizing import with_game_size
from rollmq.workers.envs.subprocess_pool import ProcessPool
from rollmq.workers.rollout.fragments import FragmentGroup
from rollmq.workers.rollout.loop import Rollout
from rollmq.workers.supervision.launch_spec import EnvSource, env_source
from rollmq.workers.supervision.supervisor import Supervisor
from rollmq.workers.supervision.watchdog import BUILD, RESET, STEP, Watchdog
from rollmq.workers.user_code.side_by_side import turns

log = logging.getLogger("rollmq")

SECONDS = 0.7  # for each of the two stretches
MAX_STEPS = 2000
STEP_TIMEOUT = 60.0


class Finding(NamedTuple):
    name: str
    passed: bool | None  # None where it was skipped, or only informs
    detail: str


class _Trial:
    """One env in a process of its own, taking up the order tracker's history."""

    def __init__(self, source: EnvSource, spec: RunSpec, order_tracker: OrderTracker, tree_tag: str) -> None:
        self.pool, self._order_tracker = ProcessPool(source, spec, Watchdog(), tree_tag), order_tracker
        self.rollout = Rollout(spec, self.pool)
        self.rollout.leases.open([order_tracker.lease(0, 0)])

    def play(self, order: Order) -> Iterator[FragmentGroup]:
        self._order_tracker.issue(order)
        rollout, told = self.rollout, time.monotonic()
        for _ in turns(rollout, order):
            for cut in rollout.cut() if rollout.cut_due else ():
                self._order_tracker.add(cut.fragments[0], RowRange(0, (), (), ()))
                yield cut
            for failure in rollout.leases.failures.values():
                raise EnvError(f"At step {failure.step}, the env {failure.summary}", traceback=failure.traceback)
            if time.monotonic() - told > 5:
                told = time.monotonic()
                log.warning(
                    "Waiting for the env, which has %g s for each call (--step-timeout)", rollout.spec.step_timeout
                )


def check(env: str, keywords: dict[str, Any]) -> list[Finding]:
    given: dict[str, Any] = {"step_timeout": STEP_TIMEOUT} | gather(RunSettings, keywords)
    settings = RunSettings(**with_game_size(env, given))
    size = settings.envs_per_instance
    reseed_steps = 10 * MAX_STEPS if settings.reseed_steps else 0  # a long replay, unless every reset has a seed
    spec = dataclasses.replace(settings, envs=size, env_concurrency="processes", reseed_steps=reseed_steps).spec()
    tasks = task_schedule(resolve_tasks(settings.tasks), settings.seed).tasks_for(1) or ()
    resolve(env, {}, wrappers=settings.wrappers)
    source = env_source(env, settings.env_args, settings.wrappers)
    order_tracker, findings = OrderTracker(spec, initial_snapshot(spec), replay=True), []
    with contextlib.closing(Supervisor()) as supervisor:  # for its reaper
        first = _Trial(source, spec, order_tracker, supervisor.tree_tag)
        try:
            with contextlib.closing(first.rollout):
                findings.append(_keeps_to_spaces(first, order_tracker, tasks))
        except EnvError as error:
            return [Finding("runs", False, str(error))]
        build, reset, step = (first.pool.seconds[call] / first.pool.calls[call] for call in (BUILD, RESET, STEP))
        if settings.no_replay or not first.rollout.leases.replayable:
            findings.append(
                Finding("replay", None, "skipped: it is off, so a recovery or a resume starts new episodes")
            )
            findings.append(Finding("copies", None, "skipped: replay is off, so no step is repeated"))
        else:
            findings.append(_replays(_Trial(source, spec, order_tracker, supervisor.tree_tag), order_tracker))
            if settings.env_concurrency == "processes":
                findings.append(Finding("copies", None, "skipped: each env has a process of its own"))
            else:
                # Six envs are built and reset, and each plays a few steps at least.
                timeout = settings.step_timeout + 6 * (build + reset + 4 * step)
                problem = copies_problem((source, spec, tuple(tasks)), supervisor.tree_tag, timeout)
                findings.append(Finding("copies", not problem, problem or "two in one process left each other alone"))
    if (env_spec := first.rollout.leases.env_spec) and env_spec.counters:
        names = ", ".join(f"self.{name}" for name in env_spec.counters)
        findings.append(Finding("state", None, f"no reset sets {names} back, but a recovery or a resume will"))
    closed = not first.pool.unclosed
    findings.append(Finding("close", closed, "it returned" if closed else "it raised, crashed or did not return"))
    speed = (
        f"{size / step:,.0f} steps/s; {step * 1e3:.3g} ms a step, {reset * 1e3:.3g} ms a reset, {build:.2g} s to build"
    )
    return [*findings, Finding("speed", None, speed)]


def _keeps_to_spaces(trial: _Trial, order_tracker: OrderTracker, tasks: tuple) -> Finding:
    """Two stretches with a flush between, so that the replay also shows state that outlives a seeded reset."""
    problems: dict[str, str] = {}
    for flush_epoch in (1, 2):
        steps, spent = 1, 0.0
        while spent < SECONDS and steps < MAX_STEPS // 2:
            started, number = time.monotonic() if order_tracker.finished else None, len(order_tracker.finished)
            for cut in trial.play(
                Order(number, tasks=tasks[: trial.rollout.spec.slots], flush_epoch=flush_epoch, steps=steps)
            ):
                problems = _out_of_bounds(cut) | problems
            steps, spent = 2 * steps, spent + (time.monotonic() - started if started else 0)
    assert trial.rollout.leases.spaces
    seen = f"{order_tracker.histories[0].position.step:,} steps kept to {format_spaces(trial.rollout.leases.spaces)}"
    return Finding("spaces", not problems, "; ".join(problems.values()) or seen)


def _out_of_bounds(cut: FragmentGroup) -> dict[str, str]:
    found = {}
    for rows, layouts in zip(cut.rows, cut.layouts, strict=True):
        for leaf, *arrays in zip(layouts.obs.leaves, rows.obs, rows.next_obs, strict=True):
            values = np.concatenate(arrays)
            if isinstance(leaf, TextLeaf):
                texts = sorted(set(leaf.each_value(values)) - ({""} if leaf.in_sequence else set()))  # as padding is
                for text in list(filter(leaf.outside, texts))[:1]:
                    found[leaf.name] = f"{leaf.name} was {text!r:.60}, {leaf.outside(text)}"
            for where in np.argwhere((values < leaf.low) | (values > leaf.high))[:1].tolist():
                index = tuple(where[1:])
                bounds = f"[{leaf.low[index]}, {leaf.high[index]}]"
                found[leaf.name] = f"{leaf.name}{list(index) or ''} was {values[tuple(where)]}, outside {bounds}"
    return found


def _replays(trial: _Trial, order_tracker: OrderTracker) -> Finding:
    last, position = order_tracker.finished[-1].order, order_tracker.histories[0].position
    try:
        with contextlib.closing(trial.rollout):
            list(trial.play(Order(last.number + 1, tasks=last.tasks, flush_epoch=last.flush_epoch, steps=1)))
    except EnvError as error:
        return Finding("replay", False, str(error))
    for reason in order_tracker.snapshot.drops.reasons:
        advice = "Draw all randomness from `self.np_random` and keep no state across a seeded reset, or use --no-replay"
        cause = reason.partition(": ")[2].replace("its env", "the env")  # it was worded for a slot
        return Finding("replay", False, f"{cause}. {advice}")
    return Finding("replay", True, f"a fresh process repeated {position.step - position.seeded_at:,} steps exactly")
