"""An hour of training on the workload "cheap", with the learner frozen for a tenth of it. Memory must stay flat."""

import argparse
import statistics
import subprocess
import tempfile
import time

import psutil
from common import CHEAP, ENV, PPO, children, command, finish, iterations, until

SAMPLES = 200


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    seconds = parser.parse_args().minutes * 60
    with tempfile.TemporaryDirectory() as folder:
        train = subprocess.Popen(
            command("train", ENV, *CHEAP, *PPO, "--steps", 10**10, "--out", folder), stderr=subprocess.DEVNULL
        )
        processes = {"learner": (learner := psutil.Process(train.pid))}
        try:
            until(lambda: iterations(folder), "the first iteration")
            for name, word in (("worker", "rollmq.workers"), ("broker", "rollmq.brokers"), ("Redis", "-server")):
                processes |= {f"{name} {i}": child for i, child in enumerate(children(train.pid, word))}
            readings = {name: [] for name in processes}
            for sample in range(SAMPLES):
                if sample == SAMPLES * 5 // 10:
                    learner.suspend()
                if sample == SAMPLES * 6 // 10:
                    learner.resume()
                    thawed_at = iterations(folder)
                time.sleep(seconds / SAMPLES)
                for name, process in processes.items():
                    readings[name].append(process.memory_info().rss / 1e6)
            done = iterations(folder)
        finally:
            learner.resume()
            train.terminate()
            train.wait()
    # The first fifth is warm-up.
    parts = {"early": slice(SAMPLES // 5, 2 * SAMPLES // 5), "frozen": slice(SAMPLES // 2, SAMPLES * 6 // 10)}
    parts["late"] = slice(-SAMPLES // 5, None)
    table = {
        name: {part: round(statistics.median(values[span]), 1) for part, span in parts.items()}
        for name, values in readings.items()
    }
    flat = all(max(row["frozen"], row["late"]) <= row["early"] * 1.02 + 1 for row in table.values())
    targets = {
        "an hour": seconds >= 3600,
        "no process grows by over 2% and 1 MB": flat,
        "it goes on after the freeze": done > thawed_at,
    }
    finish("soak", {"iterations": done, "megabytes": table}, targets)


if __name__ == "__main__":
    main()
