"""Feeds damaged inputs to each of rollmq's parsers, for a while. It needs the packages of the tests.

An input is a function of the seed and its number, so --only and --number raise a fault again, with its traceback.
"""

import argparse
import faulthandler
import itertools
import logging
import sys
import time
import warnings
from pathlib import Path

from common import finish

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.fuzzing import MEMORY_BYTES, bounded_memory, fuzz, generator
from support.fuzzing.targets import TARGETS

SLOWEST_SECONDS = 5


def numbers_for(seconds):
    deadline = time.process_time() + seconds
    return itertools.takewhile(lambda _: time.process_time() < deadline, itertools.count())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="of CPU, for each target")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", choices=TARGETS, help="one target; its figures are not recorded")
    parser.add_argument("--number", type=int, help="with --only, feed just this input")
    arguments = parser.parse_args()
    faulthandler.enable()
    logging.disable()
    warnings.simplefilter("ignore")
    if arguments.number is not None:
        if not arguments.only:
            parser.error("--number needs --only")
        feed = TARGETS[arguments.only]()
        with bounded_memory():
            return feed(generator(arguments.seed, arguments.number))
    figures = {}
    for name in [arguments.only] if arguments.only else TARGETS:
        tally = fuzz(TARGETS[name](), numbers_for(arguments.seconds), arguments.seed)
        figures[name] = {"read": tally.read, "refused": tally.refused, "slowest_seconds": round(tally.slowest[0], 3)}
        figures[name]["faults"] = {fault: numbers[:5] for fault, numbers in tally.faults.items()}
        print(name, figures[name], "The slowest was number", tally.slowest[1], file=sys.stderr)
    targets = {
        f"each input gives a value or a rollmq.Error, within {MEMORY_BYTES >> 30} GiB": not any(
            one["faults"] for one in figures.values()
        ),
        f"none takes over {SLOWEST_SECONDS} s": all(
            one["slowest_seconds"] <= SLOWEST_SECONDS for one in figures.values()
        ),
    }
    if arguments.only:
        sys.exit(not all(targets.values()))
    finish("fuzz", {"seed": arguments.seed, "seconds_each": arguments.seconds, "parsers": figures}, targets)


if __name__ == "__main__":
    main()
