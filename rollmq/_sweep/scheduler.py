"""Runs a sweep's trials in lanes. A lane has one trial at a time, whose seeds it trains one after another."""

import contextlib
import logging
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rollmq._config.saved import read_settings
from rollmq._monitor.curves import Curves
from rollmq._sweep.folder import SweepFolder
from rollmq._sweep.records import Plan, Run, Trial, ranked
from rollmq._sweep.run_process import Launcher, RunProcess
from rollmq._sweep.scoring import TENTHS, at_tenths, final_score, stages
from rollmq._sweep.search import Search
from rollmq._sweep.space import describe, show, with_values
from rollmq.schemas.errors import Error, Timeout, sentence
from rollmq.schemas.pausable_clock import PausableClock
from rollmq.schemas.run_file_names import SETTINGS
from rollmq.schemas.wire.sweep_messages import lane_name

log = logging.getLogger("rollmq")

POLL_SECONDS = 0.05
PROGRESS_SECONDS = 30.0
SLOW_WAIT_SECONDS = 5.0
_NOTICES = ("Ignoring ", "Waiting ", "Refused ")  # those lines of a run's log that the sweep shows too


@dataclass
class _LiveRun:
    trial: Trial
    seed: int
    process: RunProcess
    curves: Curves
    length: tuple[int, int | None] | None = None  # its steps and its iterations, once it has stored them
    curve: tuple[float | None, ...] = ()
    judged: set[int] = field(default_factory=set)  # the stages


@dataclass(frozen=True)
class Lanes:
    count: int
    settings: Mapping[str, Any]  # those of this start, for every run
    wait: float
    lacks: Callable[[int], str] = lambda lane: ""  # what a lane is waiting for, without which no trial can run in it
    run: str | None = None  # the name of a shared fleet


class Scheduler:
    def __init__(self, plan: Plan, trials: list[Trial], folder: SweepFolder, launcher: Launcher, lanes: Lanes) -> None:
        self._plan, self._trials, self._folder, self._launcher, self._lanes = plan, trials, folder, launcher, lanes
        self._search = Search(plan)
        self._wanted = int(min(plan.trials, self._search.size))
        self._live: dict[int, _LiveRun] = {}
        self._shown: set[str] = set()

    def run(self) -> None:
        if self._wanted < self._plan.trials:
            log.warning("The space has only %d combinations, so there are as many trials", self._wanted)
        clock, busy_at, shown_at = PausableClock(time.monotonic()), 0.0, 0.0
        while self._live or self._has_more():
            for lane in list(self._live):
                self._follow(lane)
            lacks = [self._lanes.lacks(lane) for lane in range(self._lanes.count)]
            for lane, lack in enumerate(lacks):
                if lane not in self._live and not lack and (trial := self._next_trial()):
                    self._start(lane, trial)

            now = clock.advance(time.monotonic())
            if self._live or not lacks[0]:
                busy_at = now
            elif now - busy_at > self._lanes.wait:
                raise Timeout(f"Waited {self._lanes.wait:g} s (--wait) for {lacks[0]}")
            elif now - busy_at > SLOW_WAIT_SECONDS:
                self._show_once(f"Waiting for {lacks[0]}")
            if self._live and now - shown_at > PROGRESS_SECONDS:
                shown_at = now
                self._show_progress(lacks)
            time.sleep(POLL_SECONDS)

    def _has_more(self) -> bool:
        return len(self._trials) < self._wanted or bool(self._paused())

    def _paused(self) -> list[Trial]:
        """Those that are between two seeds, or were interrupted."""
        running = {live.trial.number for live in self._live.values()}
        return [trial for trial in self._trials if trial.state == "unfinished" and trial.number not in running]

    def _next_trial(self) -> Trial | None:
        if paused := self._paused():
            return paused[0]
        if len(self._trials) >= self._wanted:
            return None
        if (values := self._search.suggest(self._trials)) is None:
            log.warning("The space has no values left that have not been tried")
            self._wanted = len(self._trials)
            return None
        self._trials.append(trial := Trial(len(self._trials), values))
        self._folder.save(self._plan, self._trials)
        log.info("Trial %d starts: %s", trial.number, describe(values))
        return trial

    def _start(self, lane: int, trial: Trial) -> None:
        seed = self._plan.seeds[len(trial.runs)]
        out = self._folder.run(trial, seed)
        settings = with_values(self._plan.base, trial.values) | dict(self._lanes.settings)
        settings |= {"seed": seed, "out": str(out), "resume": (out / SETTINGS).exists()}
        if self._lanes.run:
            settings["run"] = lane_name(self._lanes.run, lane)
        if settings["resume"]:
            log.info("Trial %d continues from its checkpoint in %s", trial.number, out)
        with self._folder.writing():
            process = self._launcher.start(settings, self._folder.log(trial, seed))
        self._live[lane] = _LiveRun(trial, seed, process, Curves(out))

    def _follow(self, lane: int) -> None:
        live = self._live[lane]
        ended = live.process.has_ended()  # before its metrics are read, so that none is missed
        with self._folder.writing():
            lines = live.process.new_lines()
        for line in lines:
            if line.startswith(_NOTICES):
                self._show_once(line, f"Trial {live.trial.number}: ")
        if live.trial.state == "unfinished":
            self._read_curve(live)
            if self._plan.prune:
                self._judge(live)
        if ended:
            del self._live[lane]
            self._record(live, lane)

    def _read_curve(self, live: _LiveRun) -> None:
        with contextlib.suppress(Error):  # a resume may be trimming the file, and damage shows in the final score
            if curves := live.curves.read():
                if not live.length:
                    stored = read_settings(self._folder.run(live.trial, live.seed))
                    live.length = stored["steps"], stored["iterations"]
                live.curve = at_tenths(curves, self._plan.metric, *live.length)

    def _judge(self, live: _LiveRun) -> None:
        """By its metrics alone, so that the verdict does not depend on how far the run has got meanwhile."""
        trial = live.trial
        for stage, score in stages([*(run.curve for run in trial.runs), live.curve], len(self._plan.seeds)).items():
            tenth = stage - len(trial.runs) * TENTHS
            if tenth > 0 and stage not in live.judged:
                live.judged.add(stage)
                if self._search.is_behind(stage, score, self._trials):
                    trial.state, trial.pruned_at = "pruned", (stage, score)
                    trial.reason = (
                        f"At {tenth / TENTHS:.0%} of seed {live.seed}, its {show(score)} was behind the median."
                    )
                    self._finish(trial)
                    live.process.stop()
                    return

    def _record(self, live: _LiveRun, lane: int) -> None:
        trial, summary = live.trial, None
        try:
            summary = live.process.result()
            score = final_score(self._folder.run(trial, live.seed), self._plan.metric)
        except (Error, OSError, ValueError) as error:
            if trial.state == "pruned":
                return
            if not summary and self._lanes.lacks(lane):
                log.warning("Trial %d has lost its part of the fleet, and continues when there is one", trial.number)
                return
            trial.state, trial.reason = "failed", sentence(f"Seed {live.seed}: {error}")
            self._finish(trial, f" See {self._folder.log(trial, live.seed)}")
            return
        if trial.state == "pruned":
            return
        trial.runs.append(Run(live.seed, score, live.curve, summary["weights_sha256"], summary["bit_exact"]))
        if len(trial.runs) < len(self._plan.seeds):
            self._folder.save(self._plan, self._trials)
        else:
            trial.state = "complete"
            self._finish(trial)

    def _finish(self, trial: Trial, advice: str = "") -> None:
        self._folder.save(self._plan, self._trials)
        if trial.state == "complete":
            self._folder.save_best(self._plan, self._trials)
            best = ranked(self._trials, self._plan.direction)[0]
            log.info("Trial %d scores %s. The best is trial %d", trial.number, show(trial.score), best.number)
        else:
            verb = "was pruned" if trial.state == "pruned" else "failed"
            log.warning("Trial %d %s. %s%s", trial.number, verb, trial.reason, advice)

    def _show_progress(self, lacks: list[str]) -> None:
        done = sum(trial.state != "unfinished" for trial in self._trials)
        running = (
            f"trial {live.trial.number} is {len(live.curve) / TENTHS:.0%} through seed {live.seed}"
            for live in self._live.values()
        )
        log.info("%d of %d trials have ended; %s", done, self._wanted, ", ".join(running))
        if self._has_more() and (lack := next(filter(None, lacks), "")):
            self._show_once(f"Fewer than --parallel trials run, for lack of {lack}")

    def _show_once(self, notice: str, prefix: str = "") -> None:
        if (without_numbers := re.sub(r"\d+", "", notice)) not in self._shown:
            self._shown.add(without_numbers)
            log.warning("%s%s", prefix, notice)
