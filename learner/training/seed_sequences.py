"""The learner's uses of the run's seed. Each has its own sequence of random numbers."""

from enum import IntEnum


class SeedFor(IntEnum):
    INITIAL_WEIGHTS = 0
    UPDATE = 1
    TASKS = 2
    ADAPTATION = 3
