"""From an `MlpPolicy` to the ONNX graph that its torch module would export to, without torch."""

from collections.abc import Callable

import msgspec
import numpy as np
import onnx
from onnx import helper

from rollmq.learner.export.onnx_nodes import OPSET, add_node, cast, name_value, port
from rollmq.learner.export.probe_rows import PAD_ROWS, batch_invariant_block, probe_observations
from rollmq.native.mlp import layer_places
from rollmq.schemas import policy_file
from rollmq.schemas.policy_file import MlpPolicy, Network
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.spaces.description import Spaces
from rollmq.schemas.spaces.layout import Layout
from rollmq.schemas.spaces.leaves import Leaf

IR_VERSION = 8


class MlpExporter:
    def __init__(self, spaces: Spaces, load: Callable[[bytes], Network]) -> None:
        self._obs, self._load = PolicyLayouts(spaces).obs, load
        self._block: int | None = None

    def __call__(self, policy: MlpPolicy) -> bytes:
        if self._block is None:
            rows = probe_observations(self._obs, np.random.default_rng(0))
            self._block = batch_invariant_block(self._load(_model(policy, self._obs, 0)), rows, (0, PAD_ROWS))
        return _model(policy, self._obs, self._block)


def _model(policy: MlpPolicy, obs: Layout, block: int) -> bytes:
    names = policy_file.input_names(len(obs.leaves), 0)
    inputs = [port(name, leaf.dtype, leaf.shape) for name, leaf in zip(names, obs.leaves, strict=True)]
    graph = helper.make_graph([], "policy", inputs, [port("params", np.float32, policy.widths[-1:])])

    normaliser, start, parts = np.frombuffer(policy.normaliser).reshape(3, -1), 0, []
    for name, leaf in zip(names, obs.leaves, strict=True):
        if leaf.feature_width:  # a text has none
            parts.append(_features(graph, name, leaf, normaliser[:, start : (start := start + leaf.feature_width)]))
    x = add_node(graph, "Concat", *parts, axis=1) if len(parts) > 1 else parts[0]

    weights = np.frombuffer(policy.weights, np.float32)
    for index, (weight, bias) in enumerate(layer_places(policy.widths)):
        x = add_node(graph, "Relu" if policy.relu else "Tanh", x) if index else x
        x = add_node(graph, "Gemm", x, weight.view(weights), bias.view(weights), transB=1)

    low, high, factor, offset = np.frombuffer(policy.units, np.float32).reshape(4, -1)
    if np.isfinite(low).any():
        x = add_node(graph, "Min", add_node(graph, "Max", x, low), high)
    if (factor != 1).any() or offset.any():
        x = add_node(graph, "Add", add_node(graph, "Mul", x, factor), offset)
    name_value(graph, x, "params")

    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    info = msgspec.json.encode(msgspec.structs.replace(policy.info, block=block))
    helper.set_model_props(model, {policy_file.METADATA_KEY: info.decode()})
    return model.SerializeToString()


def _features(graph: onnx.GraphProto, x: str, leaf: Leaf, normaliser: np.ndarray) -> str:
    mean, scale, limit = normaliser
    is_normalised = np.isfinite(limit).any()
    wide = is_normalised and leaf.dtype in (np.float64, np.int64)  # and only then, as some runtimes lack float64
    dtype = np.int64 if leaf.categorical else np.float64 if wide else np.float32
    x = add_node(graph, "Reshape", cast(graph, x, dtype), np.array([-1, leaf.size], np.int64))
    if leaf.categorical:
        entries, labels = (values.astype(np.int64) for values in leaf.one_hot_columns)
        return cast(graph, add_node(graph, "Equal", add_node(graph, "Gather", x, entries, axis=1), labels), np.float32)
    if not is_normalised:
        return add_node(graph, "Mul", x, scale.astype(dtype)) if leaf.is_image else x
    x = add_node(graph, "Mul", add_node(graph, "Sub", x, mean.astype(dtype)), scale.astype(dtype))
    return add_node(graph, "Clip", cast(graph, x, np.float32), np.float32(-limit[0]), np.float32(limit[0]))
