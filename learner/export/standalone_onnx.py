"""A policy's graph with the choice of the action added, so that its callers need nothing of ours."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
import onnx
from onnx import compose, helper, numpy_helper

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
    inputs = [_port(name, leaf.dtype, leaf.shape) for name, leaf in zip(obs, layouts.obs.leaves, strict=True)]
    outputs = [_port(name, x.dtype, x.shape) for name, x in zip(actions, layouts.env_action.leaves, strict=True)]
    params, next_state = (_INNER + name for name in policy_file.OUTPUTS)
    if info.state:
        inputs.append(_port("state", np.float32, [info.state]))
        outputs.append(_port("next_state", np.float32, [info.state]))
        _name(graph, next_state, "next_state")
    for port, inner in zip(inputs, policy_file.input_names(len(obs), info.state), strict=True):
        graph.node.insert(0, helper.make_node("Identity", [port.name], [_INNER + inner]))
    if masks:
        inputs.append(_port(MASK, np.bool_, [width]))
        params = _masked(graph, params, MASK)
    elif layouts.mask_leaf is not None:
        params = _masked(graph, params, _cast(graph, obs[layouts.mask_leaf], np.bool_))
    for name, head in zip(actions, layouts.env_action.heads, strict=True):
        action = _LIKELIEST[type(head)](graph, params, head, info.squash)
        _name(graph, _cast(graph, action, head.leaf.dtype), name)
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
    return _add(graph, "Where", mask, params, np.array(-np.inf, np.float32))


def _likeliest_gaussian(graph: onnx.GraphProto, params: str, head: GaussianHead, squash: bool) -> str:
    leaf = head.leaf
    dtype = np.result_type(leaf.dtype, np.float32)  # holds the bounds, and is no wider: some runtimes lack float64
    value = _first_columns(graph, params, head)
    value = _cast(graph, _add(graph, "Tanh", value) if squash else value, dtype)
    if squash:
        middle, half = (part.reshape(leaf.shape).astype(dtype) for part in head.ranges[1:])
        value = _add(graph, "Add", _add(graph, "Mul", value, half), middle)
    if leaf.dtype.kind != "f":
        value = _add(graph, "Round", value)
    return _add(graph, "Min", _add(graph, "Max", value, leaf.low.astype(dtype)), leaf.high.astype(dtype))


def _likeliest_categorical(graph: onnx.GraphProto, params: str, head: CategoricalHead, squash: bool) -> str:
    leaf = head.leaf
    # Short choices are padded with their last column, which cannot win: a tie goes to the first.
    columns = np.array([np.minimum(c.start + np.arange(max(leaf.counts)), c.stop - 1) for c in head.choices])
    logits = _add(graph, "Gather", params, columns.reshape(*leaf.shape, -1), axis=1)
    best = _add(graph, "ArgMax", logits, axis=len(leaf.shape) + 1, keepdims=0)
    return _add(graph, "Add", best, leaf.low.astype(np.int64))


def _likeliest_bernoulli(graph: onnx.GraphProto, params: str, head: BernoulliHead, squash: bool) -> str:
    return _add(graph, "Greater", _first_columns(graph, params, head), np.zeros((), np.float32))


_LIKELIEST: dict[type[Head], Callable[..., str]] = {
    GaussianHead: _likeliest_gaussian,
    CategoricalHead: _likeliest_categorical,
    BernoulliHead: _likeliest_bernoulli,
}


def _first_columns(graph: onnx.GraphProto, params: str, head: Head) -> str:
    """One for each entry of the head's leaf, in the leaf's shape."""
    return _add(graph, "Gather", params, (head.start + np.arange(head.leaf.size)).reshape(head.leaf.shape), axis=1)


def _add(graph: onnx.GraphProto, operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
    """Appends a node, whose inputs are names or constants, and returns the name of its result."""
    names = []
    for value in inputs:
        names.append(value if isinstance(value, str) else f"choice/constant_{len(graph.initializer)}")
        if not isinstance(value, str):
            graph.initializer.append(numpy_helper.from_array(np.asarray(value), names[-1]))
    result = f"choice/{operator}_{len(graph.node)}"
    graph.node.append(helper.make_node(operator, names, [result], **attributes))
    return result


def _cast(graph: onnx.GraphProto, value: str, dtype: Any) -> str:
    return _add(graph, "Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _name(graph: onnx.GraphProto, value: str, name: str) -> None:
    graph.node.append(helper.make_node("Identity", [value], [name]))


def _port(name: str, dtype: Any, shape: Sequence[int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["rows", *shape])
