"""A short run of each of the fuzzer's targets, and the kinds of input that long runs have found."""

import base64

import msgspec
import numpy as np
import onnx
import pytest
from msgspec import msgpack
from msgspec.structs import replace

import rollmq
from rollmq.schemas.env_arguments import TAG, decode_arguments
from rollmq.schemas.rows import policy_layouts
from rollmq.schemas.spaces.description import EnvSpaces, Space, Spaces
from rollmq.schemas.spaces.gymnasium_spaces import to_gym
from rollmq.schemas.spaces.spaces_file import read_spaces
from rollmq.schemas.wire import plain_values
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.inference.loading import load_network
from support.fuzzing import bounded_memory, fuzz
from support.fuzzing.targets import TARGETS
from support.native import kernels_or_skip
from support.paths import FIXTURES

INPUTS = {"messages to a running learner": 20, "spaces files": 100, "ONNX policies": 60, "torch policies": 100}
BOX = Space("box", "uint8", (1,), b"\0", b"\1")
WHOLE = Space("discrete", "int64", (), bytes(8), np.int64(2).tobytes())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", TARGETS)
def test_each_damaged_input_gives_a_value_or_an_error(name):
    if name == "MLP policies":
        kernels_or_skip()
    tally = fuzz(TARGETS[name](), range(INPUTS.get(name, 500)))
    assert not tally.faults and tally.read and tally.refused


def test_the_fuzzer_sees_another_exception_and_a_large_allocation():
    tally = fuzz(lambda rng: np.empty(rng.choice([-1, 1, 1 << 31]), np.uint8), range(20))
    assert tally.read and sorted(fault.split()[0] for fault in tally.faults) == ["MemoryError", "ValueError"]


@pytest.mark.parametrize(
    "space",
    [
        replace(BOX, dtype="(2,f4"),
        replace(BOX, low=b"\2"),
        replace(BOX, dtype="float16", low=np.float16("nan").tobytes(), high=bytes(2)),
        replace(BOX, kind="multi_binary", high=b"\7"),
        replace(WHOLE, shape=(2,)),
        replace(WHOLE, dtype="float64"),
        replace(WHOLE, low=np.int64(-(2**63)).tobytes()),
        Space("sequence", limit=1),
        Space("sequence", children=(replace(BOX, shape=(1 << 20,)),), limit=1 << 24),
        Space("dict", keys=("a", "a"), children=(BOX, BOX)),
        Space("tuple", keys=(1, 0), children=(BOX, BOX)),
        Space("tuple", keys=tuple(range(99)), children=(replace(BOX, shape=(1 << 24,)),) * 99),
    ],
)
def test_a_peers_space_that_cannot_exist_is_refused(space):
    with bounded_memory():
        with pytest.raises(rollmq.Error, match="malformed space"):
            to_gym(space)
        with pytest.raises(rollmq.Error, match="malformed space"):
            policy_layouts(EnvSpaces({"default": Spaces(space, WHOLE)}), RunSpec(slots=1))


@pytest.mark.parametrize(("dtype", "raw"), [("i4,(", bytes(4)), ("S999999999,", bytes(4)), ("<U1", b"\xff" * 4)])
def test_no_reader_lets_numpy_interpret_a_dtype_or_a_text(dtype, raw):
    with pytest.raises(rollmq.Error, match="malformed value"):
        plain_values.decode(msgpack.encode(msgpack.Ext(1, msgpack.encode((dtype, [1], raw)))))
    with pytest.raises(rollmq.Error, match="malformed"):
        decode_arguments({"a": {TAG: "array", "dtype": dtype, "shape": [1], "value": base64.b64encode(raw).decode()}})
    with pytest.raises(rollmq.Error, match="not a dtype"):
        read_spaces(
            {"observation": {"type": "box", "shape": [1], "dtype": dtype}, "action": {"type": "discrete", "n": 2}}
        )


def test_a_generator_that_would_read_beyond_its_buffer_is_refused():
    twister, philox = np.random.MT19937(0), np.random.Philox(0)
    twister.state = twister.state | {"state": twister.state["state"] | {"pos": -(2**30)}}
    philox.state = philox.state | {"buffer_pos": -(2**30)}
    for bits in (twister, philox):
        with pytest.raises(rollmq.Error, match="outside its buffer"):
            plain_values.decode(plain_values.encode(np.random.Generator(bits)))


@pytest.mark.parametrize("change", [{"block": 2**40}, {"block": -1}, {"state": 2**40}, {"state": 1}, {"epsilon": -1}])
def test_a_policy_whose_description_is_out_of_range_is_refused_when_it_is_loaded(change):
    model = onnx.load(FIXTURES / "run-1/policy.onnx")
    (entry,) = model.metadata_props
    entry.value = msgspec.json.encode(msgspec.json.decode(entry.value) | change).decode()
    with pytest.raises(rollmq.Error, match="the policy is damaged"):
        load_network(model.SerializeToString())
