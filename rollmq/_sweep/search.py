"""Optuna chooses each trial's values, and says which trials to prune.

Its study lives in memory and is made from the sweep's own records, so a resumed sweep chooses what an unbroken one
would have, and the folder does not depend on Optuna's release.
"""

import itertools
import math
import random
import warnings
from collections.abc import Iterator
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState, create_trial

from rollmq._sweep.records import Plan, Trial
from rollmq._sweep.scoring import stages
from rollmq._sweep.space import Choices, Range, Values, canonical

RANDOM_TRIALS = 10  # before TPE takes over
TRIALS_BEFORE_PRUNING = 5

optuna.logging.set_verbosity(optuna.logging.ERROR)
warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)


class Search:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._space = plan, dict(sorted(plan.space.items()))
        self._distributions = {name: _distribution(dimension) for name, dimension in self._space.items()}
        self._pruner = optuna.pruners.MedianPruner(n_startup_trials=TRIALS_BEFORE_PRUNING)
        self._complete = self._study(None)
        self._told: set[int] = set()

    @property
    def size(self) -> float:
        """How many different trials there can be."""
        return math.prod(dimension.size for dimension in self._space.values())

    def suggest(self, trials: list[Trial]) -> Values | None:
        """Values that no trial has had, since the same ones would give the same result. None if there are none."""
        if len(trials) >= self.size:
            return None
        tried = {canonical(trial.values) for trial in trials}
        return next((values for values in self._candidates(trials) if canonical(values) not in tried), None)

    def _candidates(self, trials: list[Trial]) -> Iterator[Values]:
        generator = random.Random(f"{self._plan.seeds[0]}/{len(trials)}")
        seed = generator.getrandbits(32)
        # The constant liar keeps it away from the values of trials that are still running.
        tpe = optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=RANDOM_TRIALS, multivariate=True, constant_liar=True
        )
        study = self._study(tpe)
        study.add_trials(map(self._frozen, trials))
        yield self._values(study.ask(self._distributions).params)
        study = self._study(optuna.samplers.RandomSampler(seed))
        for _ in range(100):
            yield self._values(study.ask(self._distributions).params)
        if math.isfinite(self.size):  # and nearly used up
            for indices in itertools.product(*(range(int(one.size)) for one in self._plan.space.values())):
                yield {
                    name: one.value(index) for (name, one), index in zip(self._plan.space.items(), indices, strict=True)
                }

    def is_behind(self, stage: int, score: float, trials: list[Trial]) -> bool:
        """Whether this score is worse than the median of the complete trials' scores at the same stage."""
        for trial in trials:
            if trial.state == "complete" and trial.number not in self._told:
                self._told.add(trial.number)
                self._complete.add_trial(self._frozen(trial))
        return bool(
            self._pruner.prune(
                self._complete, create_trial(state=TrialState.RUNNING, intermediate_values={stage: score})
            )
        )

    def _study(self, sampler: optuna.samplers.BaseSampler | None) -> optuna.Study:
        direction = StudyDirection.MAXIMIZE if self._plan.direction == "max" else StudyDirection.MINIMIZE
        return optuna.create_study(direction=direction, sampler=sampler)

    def _values(self, params: dict[str, Any]) -> Values:
        return {
            name: one.value(params[name]) if _is_indexed(one) else params[name]
            for name, one in self._plan.space.items()
        }

    def _frozen(self, trial: Trial) -> FrozenTrial:
        # Optuna would ignore a failed trial, and try its like again. One that is pruned without a score ranks last.
        state = {"unfinished": TrialState.RUNNING, "complete": TrialState.COMPLETE}.get(trial.state, TrialState.PRUNED)
        scores = dict([trial.pruned_at]) if trial.pruned_at else {}
        if trial.state == "complete":
            scores = stages([run.curve for run in trial.runs], len(self._plan.seeds))
        params = {name: _param(one, trial.values[name]) for name, one in self._space.items()}
        return create_trial(
            state=state, value=trial.score, params=params, distributions=self._distributions, intermediate_values=scores
        )


def _is_indexed(dimension: Choices | Range) -> bool:
    """Optuna then sees a value's place, since it takes no lists as choices, and rounds in steps."""
    return isinstance(dimension, Choices) or dimension.step is not None


def _distribution(dimension: Choices | Range) -> BaseDistribution:
    if isinstance(dimension, Choices):
        return CategoricalDistribution(range(len(dimension.choices)))
    if dimension.step:
        return IntDistribution(0, int(dimension.size) - 1)
    if dimension.is_whole:
        return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


def _param(dimension: Choices | Range, value: Any) -> Any:
    if isinstance(dimension, Choices):
        return list(map(canonical, dimension.choices)).index(canonical(value))
    return round((value - dimension.low) / dimension.step) if dimension.step else value
