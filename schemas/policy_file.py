"""The format of a serialised policy, which is called its graph, and the interface of a network that runs one."""

import functools
from collections.abc import Collection

import msgspec
import numpy as np

from rollmq.schemas.errors import Error, ProtocolError, check_format
from rollmq.schemas.rows import check_spaces
from rollmq.schemas.spaces.critic_only import actor_spaces, hidden_keys
from rollmq.schemas.spaces.description import Space, Spaces
from rollmq.schemas.spaces.layout import Arrays, layout

FORMAT = 1
ACTOR_FORMAT = 2  # of a graph with `critic_only`, to which an older reader would give the wrong leaves
VARYING_FORMAT = 3  # of a graph whose observation has a text or a sequence
MAX_ROW_WIDTH = 1 << 24  # of the parameters, and of the state
MAX_BLOCK = 1 << 16
METADATA_KEY = "rollmq"
OUTPUTS = ("params", "next_state")
TORCH_PREFIX = b"tensors\n"  # begins a graph that is not ONNX, but the tensors of a torch module
MLP_PREFIX = b"mlp\n"  # begins an `MlpPolicy`, in MessagePack
_BIN_32 = b"\xc6"  # MessagePack's mark for bytes whose length has 32 bits


class GraphInfo(msgspec.Struct, frozen=True):
    format: int
    spaces: Spaces
    state: int = 0  # the width of the recurrent state
    block: int = 0  # when set, a row's result depends on the batch size, so always run this many rows
    epsilon: float | None = None  # when set, the parameters are Q-values, and this share of actions is random
    squash: bool = False  # a Gaussian sample goes through tanh onto its Box
    # The keys of the run's observation that only its critic saw, and that `spaces` therefore lacks.
    critic_only: tuple[str, ...] | msgspec.UnsetType = msgspec.UNSET

    def for_actor(self, critic_only: Collection[str]) -> "GraphInfo":
        """Of the same graph without inputs for these keys."""
        if not (keys := hidden_keys(self.spaces.observation, critic_only)):
            return self
        spaces = actor_spaces(self.spaces, keys)
        return msgspec.structs.replace(self, format=max(self.format, ACTOR_FORMAT), spaces=spaces, critic_only=keys)


def format_for(spaces: Spaces) -> int:
    return VARYING_FORMAT if spaces.observation.varies else FORMAT


class MlpPolicy(msgspec.Struct, frozen=True):
    """A built-in MLP for the native engine. docs/reference/wire-format.md has the layout of its arrays."""

    info: GraphInfo
    widths: tuple[int, ...]  # of the features, each hidden layer, and the parameters
    relu: bool
    normaliser: bytes
    weights: memoryview  # of bytes, so that large weights are not copied in and out
    units: bytes


def encode_mlp(policy: MlpPolicy) -> bytes:
    """The weights are joined in, as the encoder and the prefix would each copy them."""
    encode, weights = msgspec.msgpack.encode, policy.weights
    after = encode("units") + encode(policy.units)
    before = encode(msgspec.structs.replace(policy, weights=b"")).removesuffix(encode(b"") + after)
    return b"".join((MLP_PREFIX, before, _BIN_32, weights.nbytes.to_bytes(4), weights, after))


def decode_mlp(graph: bytes) -> MlpPolicy:
    try:
        policy = msgspec.msgpack.decode(memoryview(graph)[len(MLP_PREFIX) :], type=MlpPolicy)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Error(f"the policy is damaged: {error}") from None
    check_graph_info(policy.info)
    return policy


def input_names(leaves: int, state: int) -> list[str]:
    return [f"obs_{index}" for index in range(leaves)] + ["state"] * (state > 0)


class PolicyGraph:
    """A policy that is already a graph, and so can be published without torch."""

    def __init__(self, data: bytes, spaces: Spaces, *, critic_only: tuple[str, ...] = ()) -> None:
        self._data, self._spaces, self._critic_only = data, spaces, critic_only


def graph_of(policy: PolicyGraph) -> tuple[bytes, Spaces]:
    """A loaded policy is public, so these are not among its attributes."""
    return policy._data, policy._spaces


def can_act_in(policy: PolicyGraph, spaces: Spaces, critic_only: Collection[str]) -> bool:
    """The env's observation may have more keys, if they are for a critic: of the policy's run, or of this one."""
    own = policy._critic_only
    return any(
        graph_of(policy)[1] == actor_spaces(spaces, keys) for keys in ((), own, critic_only, (*own, *critic_only))
    )


class Network:
    """Its inputs are the leaves of the observation and any state; its outputs, the parameters and any next state."""

    data = b""  # its graph, where that is ONNX
    native = False  # whether the compiled kernels run it, and so sample its actions too

    def __init__(self, info: GraphInfo) -> None:
        self.info = info
        self.seconds = 0.0  # spent in `run`

    def __call__(self, inputs: Arrays) -> Arrays:
        return self.in_blocks(inputs, self.info.block) if self.info.block else self.run(inputs)

    def in_blocks(self, inputs: Arrays, block: int) -> Arrays:
        """Runs exactly `block` rows at a time, repeating rows to fill the last block."""
        count = len(inputs[0])
        blocks = [np.arange(start, start + block) % count for start in range(0, count, block)]
        results = [self.run([array[rows] for array in inputs]) for rows in blocks]
        return [np.concatenate(parts)[:count] for parts in zip(*results, strict=True)]

    def run(self, inputs: Arrays) -> Arrays:
        raise NotImplementedError


def read_graph_info(metadata: dict[str, str]) -> GraphInfo:
    try:
        fields = msgspec.json.decode(metadata[METADATA_KEY], type=dict)
        _check_format(fields["format"])
        info = msgspec.convert(fields, GraphInfo)
    except (KeyError, TypeError, RecursionError, msgspec.DecodeError):
        raise Error("the ONNX file was not written by rollmq: it does not record its spaces") from None
    check_graph_info(info)
    return info


def check_graph_info(info: GraphInfo) -> None:
    """Before any array gets a size that it names."""
    _check_format(info.format)
    try:
        check_spaces(info.spaces)
    except ProtocolError as error:
        raise Error(f"the policy is damaged: {error}") from None
    if not (0 <= info.state <= MAX_ROW_WIDTH and 0 <= info.block <= MAX_BLOCK and 0 <= (info.epsilon or 0) <= 1):
        raise Error("the policy is damaged: its state's width, its batch size or its epsilon is out of range")
    if _params_width(info.spaces.action) > MAX_ROW_WIDTH:
        raise Error(f"the policy's action space needs over {MAX_ROW_WIDTH:,} parameters. Shrink it.")


@functools.lru_cache(16)
def _params_width(action: Space) -> int:
    return layout(action, "action").params_width


def _check_format(found: int) -> None:
    check_format("the policy", found, VARYING_FORMAT)
