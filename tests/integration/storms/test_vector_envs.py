"""Vector envs and entangled simulators, in a storm."""

import pytest

from support.envs.batched import GOALS, RESETS_ITSELF, SIMULATORS
from support.storms import check_storms


@pytest.mark.parametrize("name", ["NextStep", "SameStep", "wrapped", "lazy"])
def test_a_storm_changes_no_byte(name):
    check_storms(SIMULATORS[name], tasks=GOALS, envs_per_instance=2, info_keys=("step",))


@pytest.mark.parametrize("env", ["CartPole-v1", RESETS_ITSELF])
def test_a_storm_changes_no_byte_of_envs_that_reset_themselves(env):
    check_storms(env, tasks=None if isinstance(env, str) else GOALS[:2], envs_per_instance=2, max_episode_steps=5)
