"""Holds any kind of env to the same bytes, and the same counts, in a storm as without faults."""

import collections
import os

from support.memory_fleet import STORM, MemorySampler, fingerprint
from support.policies import policy_graph

SEEDS = int(os.environ.get("ROLLMQ_STORM_SEEDS", "2"))


def play(sampler, script):
    """Each item of the script is a dict of keywords for `publish` or `collect`, or "flush"."""
    batches = []
    for item in script:
        if item == "flush":
            sampler.flush()
        elif item.keys() & {"steps", "episodes"}:
            batches.append(fingerprint(sampler.collect(**item)))
        else:
            sampler.publish(**item)
    return batches


def usual_script(env, settings, tasks=None, **options):
    sampler, slots = MemorySampler(env, **settings), settings["envs"]
    names = set(settings.get("agent_policies", {}).values())
    first, second = (
        {name: policy_graph(sampler, seed, name, **options) for name in names} or policy_graph(sampler, seed, **options)
        for seed in (0, 1)
    )
    return [
        *({"steps": 7 * slots}, {"policy": first}, {"steps": 16 * slots}),
        *({"policy": second}, {"steps": slots}, {"steps": 9 * slots}),
        *({"tasks": tasks}, {"steps": 12 * slots}, {"episodes": 2 * slots - 1}),
        *({"steps": 5 * slots}, "flush", {"steps": 10 * slots}, {"steps": 10 * slots}),
    ]


def check_fast_path(fleets, killed=True):
    """The storms must have met the fast path at work. Only many seeds are sure to kill a worker there."""
    events = sum((fleet.fast_path_events for fleet in fleets), collections.Counter())
    assert events["several turns in a call"] and events["cut in mid-order"], events
    assert events["killed in mid-order"] or not killed, events


def check_storms(env, script=None, seeds=SEEDS, tasks=None, **settings):
    """Returns the storms' fleets."""
    settings = {"envs": 4, "reseed_steps": 12} | settings
    script = script or usual_script(env, settings, tasks)
    calm = MemorySampler(env, **settings)
    expected, fleets = play(calm, script), []
    for seed in range(seeds):
        sampler = MemorySampler(env, workers=3 - seed % 3, faults=STORM, fault_seed=seed, **settings)
        for index, (got, wanted) in enumerate(zip(play(sampler, script), expected, strict=True)):
            differing = [name for name in got | wanted if got.get(name) != wanted.get(name)]
            assert not differing, f"fault seed {seed}, batch {index}, {differing}: {sampler.drops}"
        assert sampler.drops == calm.drops, f"fault seed {seed}: {sampler.drops}, not {calm.drops}"
        assert not sampler.drops.inexact_restarts and not sampler.fleet.exits
        fleets.append(sampler.fleet)
    assert any(fleet.crashes for fleet in fleets)
    return fleets
