"""Holds any kind of env to the same bytes, and the same counts, in a storm as in calm weather."""

import os

import torch
from memory import STORM, MemorySampler, fingerprint

import rollmq
from rollmq.schemas.policy_file import PolicyGraph

SEEDS = int(os.environ.get("ROLLMQ_STORM_SEEDS", "2"))


def network(sampler, seed=0, name=None, **options):
    """Its weights are large, so that observation and state matter to every action."""
    torch.manual_seed(seed)
    spaces = [space[name] if name else space for space in (sampler.observation_space, sampler.action_space)]
    policy = rollmq.Policy(*spaces, hidden=[8], **options)
    with torch.no_grad():
        policy.actor.head.weight.mul_(100)
    return policy


def frozen(sampler, seed=0, name=None, **options):
    key = name or "default"
    return PolicyGraph(
        sampler._sampler.serialise(key, network(sampler, seed, name, **options)), sampler._sampler.spaces.policies[key]
    )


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
        {name: frozen(sampler, seed, name, **options) for name in names} or frozen(sampler, seed, **options)
        for seed in (0, 1)
    )
    return [
        *({"steps": 7 * slots}, {"policy": first}, {"steps": 16 * slots}),
        *({"policy": second}, {"steps": slots}, {"steps": 9 * slots}),
        *({"tasks": tasks}, {"steps": 12 * slots}, {"episodes": 2 * slots - 1}),
        *({"steps": 5 * slots}, "flush", {"steps": 10 * slots}, {"steps": 10 * slots}),
    ]


def check_storms(env, script=None, seeds=SEEDS, tasks=None, **settings):
    settings = {"envs": 4, "reseed_steps": 12} | settings
    script = script or usual_script(env, settings, tasks)
    calm = MemorySampler(env, **settings)
    expected, crashes = play(calm, script), 0
    for seed in range(seeds):
        sampler = MemorySampler(env, workers=3 - seed % 3, weather=STORM, chaos=seed, **settings)
        for index, (got, wanted) in enumerate(zip(play(sampler, script), expected, strict=True)):
            differing = [name for name in got | wanted if got.get(name) != wanted.get(name)]
            assert not differing, f"chaos seed {seed}, batch {index}, {differing}: {sampler.drops}"
        assert sampler.drops == calm.drops, f"chaos seed {seed}: {sampler.drops}, not {calm.drops}"
        assert not sampler.drops.inexact_restarts and not sampler.fleet.exits
        crashes += sampler.fleet.crashes
    assert crashes
