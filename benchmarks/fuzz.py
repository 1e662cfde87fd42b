"""Feeds damaged inputs to each of rollmq's parsers, for a while. It needs the packages of the tests.

An input is a function of the seed and its number, so --only and --number raise a fault again, with its traceback.
"""

import argparse
import faulthandler
import itertools
import json
import logging
import multiprocessing
import signal
import sys
import time
import warnings
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

from common import finish

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.fuzzing import MEMORY_BYTES, bounded_memory, fuzz, generator
from support.fuzzing.targets import TARGETS

SLOWEST_SECONDS, STUCK_SECONDS = 5, 20  # of CPU, for one input
RECORD = Path(__file__).parent / "results/fuzz.json"
current = multiprocessing.RawValue("q", -1)  # the input's number, which outlives a crash


def numbers_for(seconds):
    deadline = time.process_time() + seconds
    for number in itertools.takewhile(lambda _: time.process_time() < deadline, itertools.count()):
        current.value = number
        signal.setitimer(signal.ITIMER_PROF, STUCK_SECONDS)  # whose signal ends the process
        yield number


def measure(name, seconds, seed):
    tally = fuzz(TARGETS[name](), numbers_for(seconds), seed)
    slowest = {"slowest_seconds": round(tally.slowest[0], 3), "slowest_number": tally.slowest[1]}
    faults = {fault: numbers[:5] for fault, numbers in tally.faults.items()}
    return {"read": tally.read, "refused": tally.refused, **slowest, "faults": faults}


def measure_in_a_child(name, seconds, seed):
    current.value = -1
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(measure, name, seconds, seed).result()
        except BrokenProcessPool:
            return {"faults": {"crashed or stuck": [current.value]}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="of CPU, for each target")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", choices=TARGETS, nargs="+", help="these targets; the others keep their record")
    parser.add_argument("--number", type=int, help="with --only, feed just this input")
    arguments = parser.parse_args()
    faulthandler.enable()
    logging.disable()
    warnings.simplefilter("ignore")
    if arguments.number is not None:
        if len(arguments.only or ()) != 1:
            parser.error("--number needs --only with one target")
        feed = TARGETS[arguments.only[0]]()
        with bounded_memory():
            return feed(generator(arguments.seed, arguments.number))
    figures = json.loads(RECORD.read_text())["parsers"] if arguments.only and RECORD.exists() else {}
    for name in arguments.only or TARGETS:
        figures[name] = {"seed": arguments.seed, "cpu_seconds": arguments.seconds}
        figures[name] |= measure_in_a_child(name, arguments.seconds, arguments.seed)
        print(name, figures[name], file=sys.stderr)
    targets = {
        f"each input gives a value or a rollmq.Error, within {MEMORY_BYTES >> 30} GiB": not any(
            one["faults"] for one in figures.values()
        ),
        f"none takes over {SLOWEST_SECONDS} s of CPU": all(
            one.get("slowest_seconds", 0) <= SLOWEST_SECONDS for one in figures.values()
        ),
    }
    finish("fuzz", {"parsers": figures}, targets)


if __name__ == "__main__":
    main()
