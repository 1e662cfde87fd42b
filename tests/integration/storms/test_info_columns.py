"""Columns from `info`, in a storm."""

from functools import partial

from support.envs.batched import Counter
from support.storms import check_storms


def test_a_storm_changes_no_byte():
    check_storms(partial(Counter, 0), info_keys=("step", "score"))
