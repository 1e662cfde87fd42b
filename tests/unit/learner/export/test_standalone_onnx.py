"""The ONNX file that needs nothing of rollmq."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

import rollmq
from rollmq._cli.commands.export import export
from support.envs.single_agent import NESTED
from support.policies import samples, save_policy

BOX, CHOICE, ROWS = spaces.Box(-1, 1, (4,)), spaces.Discrete(4, start=2), 64
UNEVEN = spaces.Box(np.float32([-np.inf, 2, -3]), np.float32([np.inf, 6, np.inf]))


def batch(space):
    return concatenate(space, samples(space, ROWS), create_empty_array(space, ROWS))


def named(value, name):
    if not isinstance(value, dict | tuple):
        return {name: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for step, part in items for key, leaf in named(part, f"{name}.{step}").items()}


def run(file, inputs):
    onnx.checker.check_model(file, full_check=True)
    session = onnxruntime.InferenceSession(file)
    assert {port.name for port in session.get_inputs()} == inputs.keys()
    return dict(zip((port.name for port in session.get_outputs()), session.run(None, inputs), strict=True))


@pytest.mark.parametrize(
    ("obs", "action", "options"),
    [
        (NESTED, NESTED, {}),
        (BOX, CHOICE, {"epsilon": 0.9}),
        (BOX, spaces.Dict(force=UNEVEN, gear=spaces.Box(1, 9, (2,), np.uint8)), {"squash": True}),
        (BOX, spaces.Tuple([UNEVEN, spaces.Box(-1, 1, (2,), np.float16), spaces.Box(0, 1, (2,), bool)]), {}),
        (spaces.Discrete(9, start=3), spaces.MultiDiscrete([[2, 7], [3, 1]], np.int8, start=[[0, -4], [1, 5]]), {}),
    ],
)
def test_the_file_acts_as_the_loaded_policy_does(obs, action, options):
    file, seen = export(save_policy("run", obs, action, **options), None, None), batch(obs)
    got, wanted = run(file, named(seen, "obs")), named(rollmq.load("run").act(seen), "action")
    assert got.keys() == wanted.keys()
    for name, values in wanted.items():
        assert (got[name].dtype, got[name].shape) == (values.dtype, values.shape) and len(np.unique(values)) > 1
        np.testing.assert_allclose(got[name].astype(float), values.astype(float), atol=1e-5)


def test_it_takes_a_mask_and_a_state():
    action, rng = spaces.MultiDiscrete([3, 2]), np.random.default_rng(0)
    file = export(save_policy("run", BOX, action, recurrent="lstm"), None, None, masks=True)
    policy, state, seen = rollmq.load("run"), np.zeros((ROWS, 64), np.float32), batch(BOX)
    for _ in range(3):
        mask = np.hstack([~np.eye(count, dtype=bool)[rng.integers(count, size=ROWS)] for count in action.nvec])
        got = run(file, {"obs": seen, "action_mask": mask, "state": state})
        np.testing.assert_array_equal(got["action"], policy.act(seen, mask=mask))
        np.testing.assert_allclose(state := got["next_state"], policy._state, atol=1e-6)


def test_it_obeys_the_observations_own_mask():
    folder = save_policy("run", spaces.Dict(seen=BOX, action_mask=spaces.MultiBinary(4)), CHOICE)
    got = run(export(folder, None, None), {"obs.seen": batch(BOX)[:4], "obs.action_mask": np.eye(4, dtype=np.int8)})
    assert got["action"].tolist() == [2, 3, 4, 5]


def test_one_of_several_policies_is_named():
    for name, action in (("thief", CHOICE), ("guard", BOX)):
        folder = save_policy("run", BOX, action, name)
    file = export(folder, None, "thief")
    assert file == Path("run/export-thief.onnx")
    (entry,) = onnx.load(file).metadata_props
    assert entry.key == "rollmq.export" and json.loads(entry.value) == {
        "format": 1,
        "observation": {"type": "box", "shape": [4], "low": -1, "high": 1, "dtype": "float32"},
        "action": {"type": "discrete", "n": 4, "start": 2},
    }
    with pytest.raises(rollmq.UsageError, match="Choose from: guard, thief"):
        export(folder, None, None)
    with pytest.raises(rollmq.UsageError, match="Leave out --masks"):
        export(folder, None, "guard", masks=True)


def test_parts_that_would_share_a_name_are_refused():
    obs = spaces.Dict({"a.b": BOX, "a": spaces.Dict(b=BOX)})
    with pytest.raises(rollmq.UsageError, match=r"both be called obs\.a\.b"):
        export(save_policy("run", obs, CHOICE), None, None)
