"""An env gets its arguments with the types that they were given in."""

import enum
import json
import math
import shutil
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest

import rollmq
from rollmq.schemas.env_arguments import decode_arguments, encode_arguments, left_out
from support.envs.single_agent import Counter
from support.paths import FIXTURES

Colour = enum.IntEnum("Colour", "RED")
DATA = [
    *(None, True, 3, 2.5, "é", [1, [2]], {"a": {"b": 1}}, (1, (2, [3])), {3, 1}, frozenset("a"), b"\0\xff", 2**70),
    *(-math.inf, math.nan, 1j, {1: "a", (2, 3): None}, OrderedDict(b=1, a=2), Path("maps/a.txt"), np.float32(0.1)),
    *(np.float64(2), np.array([3.0, 4.0]), np.arange(6, dtype=np.uint8).reshape(2, 3).T, np.array(["a", "bc"])),
    *(np.zeros((0, 2)), np.array(1), [np.array([True])]),
]


@pytest.mark.parametrize("value", DATA, ids=lambda value: type(value).__name__)
def test_data_comes_back_from_json_as_it_was(value):
    stored = json.loads(json.dumps(encode_arguments({"x": value}), allow_nan=False))
    assert repr(decode_arguments(stored)) == repr({"x": value})
    assert encode_arguments(stored) == stored and not left_out({"x": value})


@pytest.mark.parametrize(
    "value", [len, Colour.RED, [object()], np.array([None]), np.zeros(1 << 20), "\udc80"], ids=type
)
def test_anything_else_is_left_out_and_is_refused_by_name_where_it_is_missing(value):
    assert list(left_out({"x": value, "y": 1})) == ["x"]
    with pytest.raises(rollmq.UsageError, match=r"env_args\['x'\] is not data"):
        decode_arguments(encode_arguments({"x": value}))


def test_a_resumed_run_gets_its_arrays_back_and_asks_for_its_functions():
    seen, settings = [], {"envs": 1, "horizon": 4, "out": "run"}

    def make(prices, pay):
        seen.append(repr(pay(prices * 2)))
        return Counter()

    arguments = {"prices": np.array([3.0, 4.0]), "pay": abs}
    rollmq.train(make, iterations=1, env_args=arguments, **settings)
    with pytest.raises(rollmq.Error, match=r"env_args\['pay'\].*Pass it there again"):
        rollmq.train(make, iterations=2, resume=True, **settings)
    result = rollmq.train(make, iterations=2, resume=True, env_args=dict(reversed(arguments.items())), **settings)
    assert not [reason for reason in result.inexact_reasons if "arguments" in reason]
    assert seen == ["array([6., 8.])"] * 2


def test_a_run_of_settings_format_2_resumes():
    shutil.copytree(FIXTURES / "run-2", "run")
    stored = json.loads(Path("run/settings.json").read_text())
    assert repr(decode_arguments(stored["env_args"])) == "{'g': np.float32(9.5)}"
    values = json.loads(Path("run/fingerprint.json").read_text())["values"]
    assert rollmq.train(resume=True, out="run", iterations=2).iterations == 2
    after = json.loads(Path("run/fingerprint.json").read_text())["values"]
    assert after.items() >= values.items()  # stored hashes keep their meaning


def test_a_run_that_began_with_a_list_for_a_tuple_resumes_with_it(caplog):
    def make(size):
        return Counter(size[0] if type(size) is list else pytest.fail("The run began with a list."))

    settings = {"envs": 1, "horizon": 4, "out": "run"}
    rollmq.train(make, iterations=1, env_args={"size": [3]}, **settings)
    rollmq.train(make, iterations=2, resume=True, env_args={"size": [3]}, **settings)
    assert "plain lists" not in caplog.text
    assert rollmq.train(make, iterations=3, resume=True, env_args={"size": (3,)}, **settings).bit_exact
    assert "began with plain lists" in caplog.text
