"""How long 32 clients wait for an action, while the learner is idle and while it is in mid-update."""

import multiprocessing
import tempfile
import threading
import time

import numpy as np
from common import ENV, finish, free_address

import rollmq

PROCESSES, THREADS, ROUNDS = 4, 8, 8
PAUSES = {"a step each 20 ms": 0.02, "flat out": 0.0}


def clients(address, pause, stop, results):
    def play():
        with rollmq.Client(address) as client:
            while not stop.is_set():
                episode = client.start_episode()
                for _ in range(100):
                    asked = time.monotonic()
                    client.get_action(episode, obs)
                    calls.append((asked, time.monotonic() - asked))
                    client.add_reward(episode, 1.0)
                    if pause:  # even a sleep of 0 waits for a timer
                        time.sleep(pause)
                client.end_episode(episode, obs)

    calls, obs = [], np.zeros(4, np.float32)
    threads = [threading.Thread(target=play) for _ in range(THREADS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    results.put(calls)


def measure(pause):
    context, address, spans = multiprocessing.get_context("spawn"), free_address(), {"idle": [], "mid-update": []}
    stop, results = context.Event(), context.Queue()
    for _ in range(PROCESSES):
        context.Process(target=clients, args=(address, pause, stop, results), daemon=True).start()
    with tempfile.TemporaryDirectory() as out:
        # Rows gather while the learner is idle, so an iteration is all update. Many epochs make it last.
        settings = {"batch_steps": 1024, "steps": 10**9, "set": {"epochs": 200}, "out": out}
        run = rollmq.iterate(external=True, spaces_from=ENV, listen=address, **settings)
        next(run)
        for _ in range(ROUNDS):
            for name, phase in (("idle", lambda: time.sleep(2)), ("mid-update", lambda: next(run))):
                started = time.monotonic()
                phase()
                spans[name].append((started, time.monotonic()))
        stop.set()
        asked, waited = np.concatenate([results.get() for _ in range(PROCESSES)]).T
        run.close()
    figures = {}
    for name, times in spans.items():
        chosen = 1000 * waited[np.any([(start <= asked) & (asked < end) for start, end in times], axis=0)]
        median, tail = np.percentile(chosen, [50, 99]).round(2).tolist()
        rate = round(len(chosen) / sum(end - start for start, end in times))
        figures[name] = {"median_ms": median, "p99_ms": tail, "actions_per_second": rate}
    return figures


def main():
    figures = {name: measure(pause) for name, pause in PAUSES.items()}
    targets = {
        f"{name}: p99 within 3x of idle, or under 10 ms": one["mid-update"]["p99_ms"]
        <= max(3 * one["idle"]["p99_ms"], 10)
        for name, one in figures.items()
    }
    for phase, one in figures["flat out"].items():
        targets[f"flat out, {phase}: 10,000 actions/s"] = one["actions_per_second"] >= 10_000
        targets[f"flat out, {phase}: p99 under 10 ms"] = one["p99_ms"] < 10
    finish("latency", figures, targets)


if __name__ == "__main__":
    main()
