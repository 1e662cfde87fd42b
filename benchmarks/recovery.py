"""How long each kind of fault holds up the workload "cheap", with default settings."""

import os
import signal
import statistics
import subprocess
import tempfile
import time

from common import CHEAP, ENV, HORIZON, PPO, SLOTS, WORKERS, children, command, finish, iterations, until

import rollmq

BATCHES = 60  # after each fault


def time_lost(sampler, fault):
    """All that the following batches took beyond the usual, so that slots moving back are counted too."""
    process, durations = fault(), []
    for _ in range(BATCHES):
        started = time.perf_counter()
        sampler.collect(SLOTS * HORIZON)
        durations.append(time.perf_counter() - started)
    if process.is_running():
        process.resume()
    usual = statistics.median(durations)
    return sum(duration - usual for duration in durations if duration > 2 * usual)


def signalling(word, number):
    def fault():
        (process := children(os.getpid(), word)[0]).send_signal(number)
        return process

    return fault


def learner_seconds(folder):
    """From SIGKILL to the first iteration that the resumed run has not had before."""
    train = command(
        "train", ENV, *CHEAP, *PPO, "--steps", 10**9, "--checkpoint-seconds", 1, "--out", folder, "--resume"
    )
    results, killed = [], None
    for _ in range(4):
        done = iterations(folder)
        learner = subprocess.Popen(train, stderr=subprocess.DEVNULL)
        try:
            until(lambda: iterations(folder) > done, "the learner")  # noqa: B023
            results += [time.perf_counter() - killed] if killed else []
            time.sleep(2)
        finally:
            learner.kill()
            learner.wait()
        killed = time.perf_counter()
    return results


def main():
    faults = {
        "worker killed": (signalling("rollmq.workers", signal.SIGKILL), 5),
        "worker segfaults": (signalling("rollmq.workers", signal.SIGSEGV), 3),
        "worker frozen": (signalling("rollmq.workers", signal.SIGSTOP), 1),
        "broker killed": (signalling("rollmq.brokers", signal.SIGKILL), 3),
        "Redis killed": (signalling("-server", signal.SIGKILL), 3),
    }
    with rollmq.Sampler(ENV, envs=SLOTS, workers=WORKERS) as sampler:
        sampler.publish(rollmq.Policy(sampler.observation_space, sampler.action_space))
        for _ in range(BATCHES):
            sampler.collect(SLOTS * HORIZON)
        seconds = {name: [time_lost(sampler, fault) for _ in range(count)] for name, (fault, count) in faults.items()}
    with tempfile.TemporaryDirectory() as folder:
        seconds["learner killed"] = learner_seconds(folder)
    figures = {name: sorted(round(value, 2) for value in values) for name, values in seconds.items()}
    met = statistics.median(seconds["worker killed"]) < 2
    finish("recovery", {"seconds": figures}, {"a local worker's death costs under 2 s": met})


if __name__ == "__main__":
    main()
