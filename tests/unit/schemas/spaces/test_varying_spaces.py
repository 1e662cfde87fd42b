import json

import numpy as np
import pyarrow as pa
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from msgspec.structs import replace

import rollmq
from rollmq.schemas.arrow_columns import nested_from_arrow, nested_to_arrow
from rollmq.schemas.errors import ProtocolError
from rollmq.schemas.spaces.description import EnvSpaces
from rollmq.schemas.spaces.gymnasium_spaces import describe, describe_both, to_gym
from rollmq.schemas.spaces.json_values import read_value, write_value
from rollmq.schemas.spaces.layout import layout
from rollmq.schemas.spaces.spaces_file import read_spaces, write_spaces
from support.envs.varying import KIND, POINT, Mission, Traffic, scene

PAIRS = spaces.Sequence(spaces.Tuple([POINT, KIND]))
STACKED_PAIRS = spaces.Sequence(PAIRS.feature_space, stack=True)
POINTS = spaces.Sequence(POINT)


def layout_of(space, max_items=4):
    return layout(describe(space, "observation_space", max_items), "obs")


@pytest.mark.parametrize(
    ("space", "value"),
    [
        *((Traffic.observation_space, scene(draw)) for draw in (0, 1, 14)),
        (spaces.Text(3, charset="a☃"), "☃☃☃"),
        (PAIRS, ((np.float32([1, 2]), np.int64(3)), (np.float32([4, 5]), np.int64(2)))),
        (STACKED_PAIRS, (np.float32([[1, 2], [4, 5]]), np.int64([3, 2]))),
    ],
)
def test_a_value_survives_padding_json_and_arrow(space, value):
    obs = layout_of(space)
    assert describe(to_gym(obs.space), "obs") == obs.space
    arrays = obs.flatten(value)
    rows = [array[None] for array in arrays]
    assert data_equivalence(obs.each_value(rows)[0], value, exact=True)
    assert not any(leaf.forbids(array) for leaf, array in zip(obs.leaves, arrays, strict=True))
    texts = [json.dumps(write_value(obs, arrays, packed)) for packed in (False, True)]
    for given in (value, obs.nest(arrays), obs.readable(arrays), *map(json.loads, texts)):
        assert data_equivalence(read_value(obs, given), arrays, exact=True)
    assert data_equivalence(nested_from_arrow(obs, nested_to_arrow(obs.space, iter(rows))), rows, exact=True)


def test_padding_that_comes_from_outside_is_made_regular():
    given = {"mask": np.array([False, True]), "items": np.float32([[np.nan, 0], [2, 3]])}
    mask, items = read_value(layout_of(POINTS, 3), given)
    assert mask.tolist() == [True, False, False] and items.tolist() == [[2, 3], [1, 1], [1, 1]]


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (POINTS, np.ones((5, 2)), "obs has 5 items, and the limit is 4. Raise --max-items"),
        (POINTS, [[1, 1]] * 5, "obs has 5 items"),
        (POINTS, np.ones((2, 3)), r"obs\[:\] has shape \(2, 3\)"),
        (POINTS, None, "must be a tuple, a list or an array"),
        (POINTS, np.full((1, 2), np.nan), "NaN"),
        (STACKED_PAIRS, (np.ones((0, 2)), [2]), "have 0 and 1 items"),
        (spaces.Text(3), "abcd", "4 characters, and the limit is 3"),
        (spaces.Text(3), "a☃", "4 bytes, and the limit is 3"),
        (Mission(), "x" * 513, "limit is 512. Give its space a greater `max_length`"),
        (Mission(), "a\0", "NUL"),
        (Mission(), "\ud800", "not valid Unicode"),
        (Mission(), 5, "must be a string"),
        (Mission(), b"go", "must be a string"),
    ],
)
def test_a_value_that_does_not_fit_is_never_cut(space, value, message):
    with pytest.raises(rollmq.Error, match=message):
        read_value(layout_of(space), value)


@pytest.mark.parametrize(
    ("obs", "action", "message"),
    [
        (POINT, spaces.Text(3), "only observations may vary"),
        (POINT, spaces.Dict(a=POINTS), "only observations may vary"),
        (spaces.Sequence(spaces.Dict(a=POINTS)), KIND, "Sequence within a Sequence"),
        (spaces.Sequence(spaces.Dict(mask=KIND, items=KIND)), KIND, "Rename one"),
        (spaces.Sequence(spaces.Box(0, 1, (100_000,))), KIND, "lower --max-items"),
    ],
)
def test_spaces_that_cannot_be_carried_are_refused(obs, action, message):
    with pytest.raises(rollmq.Error, match=message):
        describe_both(obs, action)


def test_a_peers_values_and_spaces_are_checked():
    wide = layout_of(POINTS, 5)
    with pytest.raises(ProtocolError, match="5 items"):
        nested_from_arrow(layout_of(POINTS), nested_to_arrow(wide.space, iter(wide.flatten([np.ones((5, 2))], 1))))
    text = layout_of(spaces.Text(3))
    for value in ("abcd", "a\0"):
        with pytest.raises(ProtocolError, match="longer than its space allows, or holds"):
            nested_from_arrow(text, pa.array([value]))
    for space in (replace(text.space, limit=9), replace(wide.space, limit=0), replace(wide.space, children=())):
        with pytest.raises(ProtocolError, match="malformed space"):
            layout(space, "obs")


def test_a_spaces_file_has_texts_and_sequences():
    def read(observation):
        return read_spaces({"observation": observation, "action": {"type": "discrete", "n": 2}}, max_items=7)

    cars = {"type": "Sequence", "space": {"type": "text", "max_length": 5}}
    assert [read(given).policies["default"].observation.limit for given in (cars, cars | {"max_items": 3})] == [7, 3]
    both = EnvSpaces({"default": describe_both(Traffic.observation_space, KIND, 9)})
    written = json.loads(json.dumps(write_spaces(both)))
    assert written["format"] == 2 and read_spaces(written) == both
    for given, message in [
        (cars | {"max_items": 2.5}, "max_items must be a whole number"),
        (cars | {"stack": "yes"}, "true or false"),
        ({"type": "sequence"}, "lacks the key 'space'"),
        ({"type": "text", "max_length": [2]}, "whole numbers"),
        ({"type": "text", "max_length": 2, "min_length": 3}, "in that order"),
        ({"type": "text", "max_length": 2, "charset": ""}, "Leave it out"),
    ]:
        with pytest.raises(rollmq.Error, match=message):
            read(given)
