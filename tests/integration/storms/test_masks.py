"""Action masks, in a storm."""

from functools import partial

import pytest

from support.envs.batched import Masked
from support.storms import check_fast_path, check_storms

RARE = partial(Masked, when=[6])


@pytest.mark.parametrize("env", [RARE, partial(Masked, in_obs=True)])
def test_a_storm_changes_no_byte(env):
    fleets = check_storms(env)
    if env is RARE:
        check_fast_path(fleets, killed=False)
