"""Feeds damaged inputs to rollmq's parsers. Each must give a value or a rollmq.Error, soon and in bounded memory."""

import collections
import contextlib
import random
import sys
import time
import traceback
from dataclasses import dataclass, field

import psutil

from rollmq.schemas.errors import Error
from support.paths import ROOT

MEMORY_BYTES = 1 << 30


@dataclass
class Tally:
    read: int = 0
    refused: int = 0
    slowest: tuple[float, int] = (0.0, 0)  # an input's seconds of CPU, and its number
    # The numbers of the inputs that raised anything else, by the exception's type and place.
    faults: dict[str, list[int]] = field(default_factory=lambda: collections.defaultdict(list))


@contextlib.contextmanager
def bounded_memory():
    """A larger allocation raises MemoryError, even if it would never be touched. Only Linux enforces this."""
    if sys.platform != "linux":
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MEMORY_BYTES, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def generator(seed, number):
    return random.Random(f"{seed}/{number}")


def fuzz(feed, numbers, seed=0):
    """`feed` takes a random generator, makes one input with it and has that read."""
    tally = Tally()
    with bounded_memory():
        for number in numbers:
            started = time.process_time()
            try:
                feed(generator(seed, number))
                tally.read += 1
            except Error:
                tally.refused += 1
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                *_, place = (frame for frame in frames if frame.filename.startswith(str(ROOT)))
                tally.faults[f"{type(error).__name__} at {place.filename}:{place.lineno}"].append(number)
            tally.slowest = max(tally.slowest, (time.process_time() - started, number))
    return tally
