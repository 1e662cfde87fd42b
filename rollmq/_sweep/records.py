"""What a sweep's folder keeps: its plan and its trials."""

import statistics
from typing import Any, Literal

from msgspec import Struct

from rollmq._sweep.space import Space, Values, with_values

# They say where and how a run is watched, which a copy of the run must not inherit.
_NOT_IN_CONFIGS = ("run", "tensorboard", "wandb", "mlflow")


class Plan(Struct, frozen=True):
    env: str | None
    base: dict[str, Any]  # the settings of `train` that were given, without those of one start
    space: Space
    metric: str
    direction: Literal["max", "min"]
    seeds: tuple[int, ...]
    prune: bool
    trials: int  # how many are wanted
    tasks_sha256: str = ""  # of the base settings' tasks, which may come from a file

    def config(self, values: Values) -> dict[str, Any]:
        """The settings that repeat the first run of a trial."""
        base = {name: value for name, value in self.base.items() if name not in _NOT_IN_CONFIGS}
        return {"seed": self.seeds[0]} | with_values(base, values)


class Run(Struct, frozen=True):
    """One seed of a trial, once it has ended."""

    seed: int
    score: float
    curve: tuple[float | None, ...]  # the metric at each tenth of the run
    weights_sha256: str
    bit_exact: bool


class Trial(Struct):
    number: int
    values: Values
    state: Literal["unfinished", "complete", "pruned", "failed"] = "unfinished"
    runs: list[Run] = []
    pruned_at: tuple[int, float] | None = None  # the stage, and the trial's score there
    reason: str = ""  # for which it failed or was pruned

    @property
    def score(self) -> float | None:
        return statistics.fmean(run.score for run in self.runs) if self.state == "complete" else None

    @property
    def std(self) -> float | None:
        has_spread = self.state == "complete" and len(self.runs) > 1
        return statistics.stdev(run.score for run in self.runs) if has_spread else None


def ranked(trials: list[Trial], direction: str) -> list[Trial]:
    """The best first, and of two equal ones the earlier. Those without a score come last."""
    sign = -1 if direction == "max" else 1
    return sorted(trials, key=lambda trial: (trial.score is None, sign * (trial.score or 0), trial.number))
