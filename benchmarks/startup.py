"""How the start of a run grows with its slots and with its local workers: startup.py [slots | workers].

A part that is not named keeps its recorded figures.
"""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

import psutil
from common import ENV, children, finish, last_json, spread

SLOTS, HORIZON = (1, 4096, 16_384, 65_536), 4
WORKERS, ROUNDS = (1, 4, 16), 5


def one_run(slots, workers):
    """In a fresh process. The start lasts until every worker has delivered steps, and there is a whole batch."""
    import rollmq

    with rollmq.Sampler(ENV, envs=slots, workers=workers) as sampler:
        sampler.collect(slots * HORIZON)
        members = sampler._sampler.collector.coordinator.membership.workers
        while sum(worker.steps > 0 for worker in list(members.values())) < workers:
            sampler.collect(slots * HORIZON)
        ready_at, parts = (
            time.time(),
            {"learner": [psutil.Process()], "workers": children(os.getpid(), "rollmq.workers")},
        )
        found = {"ready_at": ready_at}
        for name, processes in parts.items():
            found[f"{name}_cpu_seconds"] = sum(sum(process.cpu_times()[:2]) for process in processes)
            found[f"{name}_megabytes"] = sum(process.memory_full_info().pss for process in processes) / 1e6
        closing = time.monotonic()
    print(json.dumps(found | {"seconds_to_close": time.monotonic() - closing}))


def measure(slots, workers):
    launched = time.time()
    found = last_json([sys.executable, __file__, "one", str(slots), str(workers)])
    found["seconds_to_start"] = found.pop("ready_at") - launched
    return {name: round(value, 2) for name, value in found.items()}


def by_slots():
    return {str(slots): measure(slots, 1) for slots in SLOTS}


def by_workers():
    runs = {workers: [measure(workers, workers) for _ in range(ROUNDS)] for workers in WORKERS}
    names = "seconds_to_start", "workers_megabytes"
    return {str(count): {name: spread([run[name] for run in some]) for name in names} for count, some in runs.items()}


def main():
    found, parts = {}, {"slots": by_slots, "workers": by_workers}
    with contextlib.suppress(FileNotFoundError):
        recorded = json.loads((Path(__file__).parent / "results/startup.json").read_text())
        found = {name: recorded[name] for name in parts if name in recorded}
    found |= {name: parts[name]() for name in sys.argv[1:] or parts}
    targets = {}
    if "slots" in found:
        base, small, large = (found["slots"][str(slots)] for slots in (SLOTS[0], SLOTS[1], SLOTS[-1]))
        names = "workers_cpu_seconds", "learner_cpu_seconds", "workers_megabytes", "learner_megabytes"
        growth = {
            name: (large[name] - base[name]) / (small[name] - base[name]) * SLOTS[1] / SLOTS[-1] for name in names
        }
        found["a_slot_at_65536_over_one_at_4096"] = {name: round(value, 2) for name, value in growth.items()}
        targets |= {f"{name}: at most 1.2 times in proportion": value <= 1.2 for name, value in growth.items()}
    if "workers" in found:
        targets["16 workers in under 4 s"] = found["workers"]["16"]["seconds_to_start"]["median"] < 4
    finish("startup", found, targets)


if __name__ == "__main__":
    one_run(*map(int, sys.argv[2:])) if sys.argv[1:2] == ["one"] else main()
