"""Recurrent policies, in a storm."""

import pytest

from support.envs.kinds import ENV_KINDS
from support.storms import check_storms, usual_script


@pytest.mark.parametrize("kind", ENV_KINDS)
def test_a_storm_changes_no_byte(kind):
    env, settings = ENV_KINDS[kind]
    cell = "lstm" if kind in ("plain", "turns") else "gru"
    check_storms(env, usual_script(env, settings | {"envs": 4}, recurrent=cell), **settings)
