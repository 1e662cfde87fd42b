"""PettingZoo envs and self-play, in a storm."""

from functools import partial

import pytest

from support.envs.multi_agent import SPECIES, Play, Turns, two_species
from support.memory_fleet import MemorySampler
from support.policies import policy_graph
from support.storms import check_storms


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (two_species, {"agent_policies": SPECIES, "info_keys": ("step",)}),
        (partial(Play, jitter=3, listed=False), {"max_episode_steps": 6}),
        (partial(Turns, (0, 1, 4, 9)), {}),
    ],
)
def test_a_storm_changes_no_byte(env, settings):
    check_storms(env, tasks=[{"goal": 1}], **settings)


def test_a_storm_changes_no_byte_of_self_play():
    sampler = MemorySampler(env := partial(Turns, (3, 4, 9)), envs=1)
    own, opponent = policy_graph(sampler), policy_graph(sampler, 1, recurrent="gru")
    script = [{"policy": own}, {"steps": 20}, {"opponents": [None, opponent]}, {"steps": 100}, {"steps": 12}]
    check_storms(env, [*script, {"opponents": []}, {"steps": 20}, "flush", {"steps": 20}])
