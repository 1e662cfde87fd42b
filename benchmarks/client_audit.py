"""Audits external simulators: whether a step is lost or repeated under faults, and whether slow clients contribute.

Clients number their steps and show the number in their observations, so the audit does not trust rollmq's own books.
"""

import argparse
import collections
import contextlib
import itertools
import multiprocessing
import os
import random
import threading
import time

import numpy as np
import psutil
from common import children, finish, until

import rollmq

SPACES = {
    "observation": {"type": "box", "shape": [2], "dtype": "float64"},
    "action": {"type": "discrete", "n": 5},
    "multi_agent": True,
}
PLAYERS = [("server", 1), ("server", 1), ("server", 8), ("client", 1), ("client", 4)]  # inference, and agents
FAULTS = {"gateway killed": 5, "gateway stopped": 1, "gateway frozen": 1, "broker killed": 3, "both killed": 1}
WORKER_TIMEOUT = 1


def play(address, number, stop, results):
    """An observation is the client's number and its count of steps. The reward repeats the action."""
    (inference, agents), actions, rng = PLAYERS[number], [], random.Random(number)

    def observations():
        return {str(agent): [number, len(actions) + agent] for agent in range(agents)}

    with rollmq.Client(address, inference=inference) as client:
        while not stop.is_set():
            episode = client.start_episode()
            for _ in range(rng.randrange(1, 300)):
                chosen = client.get_actions(episode, observations())
                client.add_reward(episode, {agent: float(action) for agent, action in chosen.items()})
                actions += map(int, chosen.values())
            client.end_episode(episode, observations())
        client.close(timeout=60)  # the last fault may outlast the usual 2 s, and only the client has its steps then
    results.put((number, actions))


def strike(fault):
    def process(word):
        return until(lambda: children(os.getpid(), word), word)[0]

    with contextlib.suppress(psutil.NoSuchProcess):
        if fault == "gateway frozen":
            (gateway := process("rollmq.workers")).suspend()
            time.sleep(2.5 * WORKER_TIMEOUT)
            gateway.resume()
        elif fault == "gateway stopped":
            process("rollmq.workers").terminate()
        else:
            words = {"gateway killed": ["rollmq.workers"], "broker killed": ["rollmq.brokers"]}
            for word in words.get(fault, ["rollmq.workers", "rollmq.brokers"]):
                process(word).kill()


def exactly_once(fault_count, seed):
    context, rng = multiprocessing.get_context("spawn"), random.Random(seed)
    stop, results, batches, played = context.Event(), context.Queue(), [], {}
    faults = rng.choices(list(FAULTS), FAULTS.values(), k=fault_count)

    def make_trouble():
        for fault in faults:
            seen = len(batches)
            until(lambda seen=seen: len(batches) > seen + 4, "the run to go on")
            time.sleep(rng.random())
            strike(fault)
        stop.set()
        played.update(results.get() for _ in PLAYERS)

    settings = {"listen": "127.0.0.1:0", "worker_timeout": WORKER_TIMEOUT, "max_lag": 10**6}
    with rollmq.Sampler(external=True, spaces_from=SPACES, **settings) as sampler:
        for number in range(len(PLAYERS)):
            context.Process(target=play, args=(sampler.address, number, stop, results), daemon=True).start()
        (trouble := threading.Thread(target=make_trouble, daemon=True)).start()
        while trouble.is_alive():
            with contextlib.suppress(rollmq.Timeout):
                batches.append(sampler.collect(512, timeout=1))
                sampler.publish()
        with contextlib.suppress(rollmq.Timeout):
            while True:
                batches.append(sampler.collect(1, timeout=3))
    return {"faults": dict(collections.Counter(faults))} | audit(batches, played)


def audit(batches, played):
    names = "obs", "next_obs", "action", "reward"
    obs, next_obs, action, reward = (np.concatenate([batch[name] for batch in batches]) for name in names)
    figures = collections.Counter(steps=0, lost=0, repeated=0, wrong=0)
    for number, (_, agents) in enumerate(PLAYERS):
        actions, own = np.array(played[number]), obs[:, 0] == number
        counts = obs[own, 1].astype(int)
        times = np.bincount(counts, minlength=len(actions))
        right = (action[own] == actions[counts]) & (reward[own] == action[own])
        right &= (next_obs[own] == obs[own] + [0, agents]).all(1)
        lost, repeated = int((times == 0).sum()), int(np.maximum(times - 1, 0).sum())
        figures.update(steps=len(actions), lost=lost, repeated=repeated, wrong=int((~right).sum()))
    return dict(figures)


def step_for_ever(address, names, seconds):
    def run(name):
        with rollmq.Client(address) as client:
            time.sleep(random.random() * seconds)
            episode = client.start_episode()
            for count in itertools.count():
                client.get_action(episode, [name, count], agent="a")
                time.sleep(seconds)

    for name in names:
        threading.Thread(target=run, args=(name,)).start()


def fairness(step_seconds, seconds, **settings):
    """Eight slow clients beside a quick one, with a learner whose update takes no time."""
    context, used, batches = multiprocessing.get_context("spawn"), collections.Counter(), 0
    with rollmq.Sampler(external=True, spaces_from=SPACES, listen="127.0.0.1:0", **settings) as sampler:
        groups = ([0], 0), (range(1, 9), step_seconds)
        processes = [context.Process(target=step_for_ever, args=(sampler.address, *group)) for group in groups]
        try:
            for process in processes:
                process.start()
            sampler.collect(128)
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                sampler.publish()
                used.update(sampler.collect(128)["obs"][:, 0].astype(int).tolist())
                batches += 1
        finally:
            for process in processes:
                process.kill()
    return {"batches": batches, "used_of_each_slow_client": [used[name] for name in range(1, 9)]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=25)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    audited = exactly_once(options.faults, options.seed)
    print(audited, flush=True)
    shares = {"0.5 s, lag 0": fairness(0.5, 15, lag=0), "2.5 s, stream": fairness(2.5, 30)}
    targets = {"no step is lost, repeated or wrong": not any(audited[key] for key in ("lost", "repeated", "wrong"))}
    targets |= {f"{name}: each contributes": all(one["used_of_each_slow_client"]) for name, one in shares.items()}
    finish("client_audit", {"exactly_once": audited, "fairness": shares}, targets)


if __name__ == "__main__":
    main()
