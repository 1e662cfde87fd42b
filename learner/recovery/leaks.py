"""Tells from a worker's reports whether its memory keeps growing, and what the user can do about that."""

from dataclasses import dataclass

from rollmq.learner.memory import in_words
from rollmq.schemas.wire.messages import Memory
from rollmq.schemas.wire.run_spec import RunSpec

LEAST_RISE = 64 << 20  # a healthy worker's buffers and outbox may take about so much
RISES_OF_A_LEAK = 4


def growth_before_death(memory: Memory, last_seen: int = 0) -> str:
    """In words, or nothing unless the worker had grown so much that its memory is the likely cause."""
    peak = max(memory.peak, last_seen)
    if not memory.base or peak - memory.base < _rise(memory):
        return ""
    return f"memory had grown from {in_words(memory.base)} to {in_words(peak)}"


def advice(spec: RunSpec) -> str:
    if spec.recycle_steps and spec.concurrency == "processes":
        fix = "lower --recycle-steps"
    elif spec.recycle_steps:
        fix = "lower --recycle-steps, or add --env-concurrency processes for a leak that closing the env does not free"
    else:
        fix = "pass --recycle-steps N to build it anew every N steps"
    if spec.reseed_steps and not spec.stepped:
        fix += f". An env is recycled only at a seeded reset, so keep --reseed-steps ({spec.reseed_steps:,}) below N"
    return f"If the env leaks memory, {fix}"


@dataclass
class Growth:
    """One worker's rises in memory. A single large one is no leak, and nor is one in which it made no step."""

    base: int = 0
    level: int = 0  # at the last rise
    steps: int = 0  # by then
    first_steps: int = 0
    rises: int = 0

    def note(self, memory: Memory, steps: int) -> bool:
        """True at each rise from which on it looks like a leak."""
        if memory.base != self.base:
            self.base, self.level, self.steps, self.first_steps, self.rises = memory.base, memory.base, steps, steps, 0
        if not memory.base or memory.now - self.level < _rise(memory) or steps <= self.steps:
            return False
        self.level, self.steps, self.rises = memory.now, steps, self.rises + 1
        return self.rises >= RISES_OF_A_LEAK

    def __str__(self) -> str:
        steps = self.steps - self.first_steps
        rate = f"about {in_words((self.level - self.base) / steps)} a step"
        return f"from {in_words(self.base)} to {in_words(self.level)} in {steps:,} steps, {rate}"


def _rise(memory: Memory) -> int:
    return max(LEAST_RISE, memory.base // 4)
