"""Reads an ONNX model that another program wrote, and walks, renames and prunes its graph."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, inliner, numpy_helper, version_converter

from rollmq.schemas.errors import UsageError

STANDARD_DOMAINS = ("", "ai.onnx")
_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


def read_model(source: Any) -> onnx.ModelProto:
    """From a path, bytes or a model. The result is a copy, and holds the tensors that lay in other files."""
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if path and path.is_dir():
        raise UsageError(f"{path} is a folder. Give an ONNX file, or for a run's policy rollmq.load(FOLDER).")
    try:
        if path:
            model = onnx.load(path, format="protobuf")
        else:
            model = onnx.load_from_string(source.SerializeToString() if hasattr(source, "graph") else bytes(source))
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from None
    except (onnx.checker.ValidationError, ValueError) as error:
        raise UsageError(f"Cannot read the data files that must lie beside {path}: {error!s:.300}") from None
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output:
        raise UsageError(f"{path or 'The policy'} is not an ONNX model, or is not whole.")
    if any(map(external_data_helper.uses_external_data, tensors(model.graph))):
        raise UsageError("The model keeps its weights in other files. Publish its path, so that they can be found.")
    return inliner.inline_local_functions(model) if model.functions else model


def opset_of(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), default=0)


def with_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    try:
        return version_converter.convert_version(model, opset)
    except Exception as error:  # the converter's errors share no other base
        raise UsageError(
            f"The model has opset {opset_of(model)}, which ONNX Runtime does not run, and cannot be converted: "
            f"{error!s:.300}. Export it with opset {opset}."
        ) from None


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """This one, and the bodies of its loops and branches."""
    yield graph
    for node in graph.node:
        for body in _bodies(node):
            yield from graphs(body)


def _bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    for one in graphs(graph):
        yield from one.initializer
        yield from (attribute.t for node in one.node for attribute in node.attribute if attribute.HasField("t"))


def constant_names(graph: onnx.GraphProto) -> set[str]:
    return {tensor.name for tensor in graph.initializer} | {sparse.values.name for sparse in graph.sparse_initializer}


def add_prefix(graph: onnx.GraphProto, prefix: str) -> None:
    """To the name of every value. It also removes the exporter's notes, which hold paths of its machine."""
    for one in graphs(graph):
        sparse = [tensor.values for tensor in one.sparse_initializer]
        named: list[Any] = [*one.input, *one.output, *one.value_info, *one.initializer, *sparse]
        for value in named:
            value.name = prefix + value.name
        for node in one.node:
            node.input[:] = [name and prefix + name for name in node.input]
            node.output[:] = [name and prefix + name for name in node.output]
            node.ClearField("doc_string")
            node.ClearField("metadata_props")


def needed_for(graph: onnx.GraphProto, outputs: Sequence[str]) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that compute these outputs, in the graph's order, and the names of all values that are involved."""
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    kept, names, pending = set(), set(), list(outputs)
    while pending:
        names.add(name := pending.pop())
        if name in producers and producers[name] not in kept:
            kept.add(producers[name])
            pending += (read for node in with_inner_nodes([graph.node[producers[name]]]) for read in node.input)
    return [graph.node[index] for index in sorted(kept)], names


def random_operators(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> set[str]:
    """Among these nodes of the graph. A dropout counts if its third input, `training_mode`, is true."""
    found = set()
    for node in with_inner_nodes(nodes):
        if node.op_type in _RANDOM or (node.op_type == "Dropout" and any(_is_true(graph, x) for x in node.input[2:])):
            found.add(node.op_type)
    return found


def _is_true(graph: onnx.GraphProto, flag: str) -> bool:
    nodes, names = needed_for(graph, [flag])
    constants = [tensor for tensor in graph.initializer if tensor.name in names]
    constants += [attribute.t for node in nodes for attribute in node.attribute if attribute.HasField("t")]
    return any(numpy_helper.to_array(tensor).any() for tensor in constants)


def with_inner_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        yield from (inner for body in _bodies(node) for graph in graphs(body) for inner in graph.node)
