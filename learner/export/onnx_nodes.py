"""Appends nodes and ports to an ONNX graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 17  # of the graphs that are built from these nodes


def add_node(graph: onnx.GraphProto, operator: str, *inputs: str | np.ndarray | np.generic, **attributes: Any) -> str:
    """Appends a node, whose inputs are names or constants, and returns the name of its result."""
    names = []
    for value in inputs:
        names.append(value if isinstance(value, str) else f"constant_{len(graph.initializer)}")
        if not isinstance(value, str):
            graph.initializer.append(numpy_helper.from_array(np.asarray(value), names[-1]))
    result = f"{operator}_{len(graph.node)}"
    graph.node.append(helper.make_node(operator, names, [result], **attributes))
    return result


def cast(graph: onnx.GraphProto, value: str, dtype: Any) -> str:
    return add_node(graph, "Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def name_value(graph: onnx.GraphProto, value: str, name: str) -> None:
    graph.node.append(helper.make_node("Identity", [value], [name]))


def port(name: str, dtype: Any, shape: Sequence[int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["rows", *shape])
