"""A policy's graph with the choice of the action added, so that its callers need nothing of ours."""

from collections.abc import Callable

import msgspec
import numpy as np
import onnx
from onnx import compose, helper

from rollmq.learner.export.onnx_nodes import add_node, cast, name_value, port
from rollmq.schemas import policy_file
from rollmq.schemas.errors import UsageError
from rollmq.schemas.policy_file import GraphInfo
from rollmq.schemas.rows import MASK, PolicyLayouts
from rollmq.schemas.spaces.heads import BernoulliHead, CategoricalHead, GaussianHead, Head
from rollmq.schemas.spaces.layout import Layout
from rollmq.schemas.spaces.spaces_file import write_space

FORMAT = 1
METADATA_KEY = "rollmq.export"
_INNER = "policy/"  # before each name of the run's graph, so that none can meet ours


def standalone(data: bytes, info: GraphInfo, masks: bool) -> bytes:
    """It computes what the workers' action sampler does without noise. `masks` adds an input for one."""
    layouts, model = PolicyLayouts(info.spaces), compose.add_prefix(onnx.load_from_string(data), _INNER)
    graph, width = model.graph, layouts.action.mask_width
    if masks and not width:
        raise UsageError("Only Discrete and MultiDiscrete actions can have a mask. Leave out --masks.")
    obs, actions = _names("obs", layouts.obs), _names("action", layouts.action)
    inputs = [port(name, leaf.dtype, leaf.shape) for name, leaf in zip(obs, layouts.obs.leaves, strict=True)]
    outputs = [port(name, x.dtype, x.shape) for name, x in zip(actions, layouts.env_action.leaves, strict=True)]
    params, next_state = (_INNER + name for name in policy_file.OUTPUTS)
    if info.state:
        inputs.append(port("state", np.float32, [info.state]))
        outputs.append(port("next_state", np.float32, [info.state]))
        name_value(graph, next_state, "next_state")
    for outer, inner in zip(inputs, policy_file.input_names(len(obs), info.state), strict=True):
        graph.node.insert(0, helper.make_node("Identity", [outer.name], [_INNER + inner]))
    if masks:
        inputs.append(port(MASK, np.bool_, [width]))
        params = _masked(graph, params, MASK)
    elif layouts.mask_leaf is not None:
        params = _masked(graph, params, cast(graph, obs[layouts.mask_leaf], np.bool_))
    for name, head in zip(actions, layouts.env_action.heads, strict=True):
        action = _LIKELIEST[type(head)](graph, params, head, info.squash)
        name_value(graph, cast(graph, action, head.leaf.dtype), name)
    del graph.input[:], graph.output[:]
    graph.input.extend(inputs)
    graph.output.extend(outputs)
    spaces = {"observation": write_space(info.spaces.observation), "action": write_space(info.spaces.action)}
    helper.set_model_props(model, {METADATA_KEY: msgspec.json.encode({"format": FORMAT, **spaces}).decode()})
    return model.SerializeToString()


def is_standalone(data: bytes) -> bool:
    try:
        return any(entry.key == METADATA_KEY for entry in onnx.load_from_string(data).metadata_props)
    except Exception:  # protobuf's, which differ between its implementations
        return False


def _names(root: str, layout: Layout) -> list[str]:
    names = [".".join(map(str, (root, *leaf.path))) for leaf in layout.leaves]
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"Two parts of the space would both be called {name} in the file. Rename one's key.")
    return names


def _masked(graph: onnx.GraphProto, params: str, mask: str) -> str:
    return add_node(graph, "Where", mask, params, np.array(-np.inf, np.float32))


def _likeliest_gaussian(graph: onnx.GraphProto, params: str, head: GaussianHead, squash: bool) -> str:
    leaf = head.leaf
    dtype = np.result_type(leaf.dtype, np.float32)  # holds the bounds, and is no wider: some runtimes lack float64
    value = _first_columns(graph, params, head)
    value = cast(graph, add_node(graph, "Tanh", value) if squash else value, dtype)
    if squash:
        middle, half = (part.reshape(leaf.shape).astype(dtype) for part in head.ranges[1:])
        value = add_node(graph, "Add", add_node(graph, "Mul", value, half), middle)
    if leaf.dtype.kind != "f":
        value = add_node(graph, "Round", value)
    return add_node(graph, "Min", add_node(graph, "Max", value, leaf.low.astype(dtype)), leaf.high.astype(dtype))


def _likeliest_categorical(graph: onnx.GraphProto, params: str, head: CategoricalHead, squash: bool) -> str:
    leaf = head.leaf
    # Short choices are padded with their last column, which cannot win: a tie goes to the first.
    columns = np.array([np.minimum(c.start + np.arange(max(leaf.counts)), c.stop - 1) for c in head.choices])
    logits = add_node(graph, "Gather", params, columns.reshape(*leaf.shape, -1), axis=1)
    best = add_node(graph, "ArgMax", logits, axis=len(leaf.shape) + 1, keepdims=0)
    return add_node(graph, "Add", best, leaf.low.astype(np.int64))


def _likeliest_bernoulli(graph: onnx.GraphProto, params: str, head: BernoulliHead, squash: bool) -> str:
    return add_node(graph, "Greater", _first_columns(graph, params, head), np.zeros((), np.float32))


_LIKELIEST: dict[type[Head], Callable[..., str]] = {
    GaussianHead: _likeliest_gaussian,
    CategoricalHead: _likeliest_categorical,
    BernoulliHead: _likeliest_bernoulli,
}


def _first_columns(graph: onnx.GraphProto, params: str, head: Head) -> str:
    """One for each entry of the head's leaf, in the leaf's shape."""
    return add_node(graph, "Gather", params, (head.start + np.arange(head.leaf.size)).reshape(head.leaf.shape), axis=1)
