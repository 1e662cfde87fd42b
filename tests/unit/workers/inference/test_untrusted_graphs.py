"""An ONNX graph may read no file and choose no options."""

import contextlib
import json
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

import rollmq
from rollmq.workers.inference.onnx_external_data import has_external_data
from rollmq.workers.inference.onnx_network import OnnxNetwork
from support.paths import FIXTURES


def model(place=None, name="weight"):
    """It adds a tensor to its input. Given a place, that tensor's bytes are in the file `private`."""
    Path("private").write_bytes(np.float32([7]).tobytes())
    tensor, value = numpy_helper.from_array(np.float32([7]), name), helper.make_tensor_value_info
    if place:
        onnx.external_data_helper.set_external_data(tensor, "private")
        tensor.ClearField("raw_data")
    nodes, initializers = [helper.make_node("Add", ["obs_0", name], ["params"])], []
    if place == "constant":
        nodes.insert(0, helper.make_node("Constant", [], [name], value=tensor))
    elif place == "branch":
        branch = helper.make_graph(
            [helper.make_node("Identity", [name], ["b"])], "b", [], [value("b", 1, [1])], [tensor]
        )
        nodes = [helper.make_node("If", ["yes"], ["params"], then_branch=branch, else_branch=branch)]
        initializers = [numpy_helper.from_array(np.array(True), "yes")]
    else:
        initializers = [tensor]
    graph = helper.make_graph(nodes, "g", [value("obs_0", 1, [1])], [value("params", 1, [1])], initializers)
    result = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    stored = onnx.load(FIXTURES / "run-1/policy.onnx")
    result.metadata_props.extend(stored.metadata_props)
    return result


@pytest.mark.parametrize("place", ["initializer", "constant", "branch"])
def test_a_graph_reads_no_file(place):
    with pytest.raises(rollmq.Error, match="keeps tensors in other files"):
        OnnxNetwork(model(place).SerializeToString())


def test_a_graph_chooses_no_options_and_no_library(monkeypatch):
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    graph = model(name="location")
    assert OnnxNetwork(graph.SerializeToString())([np.float32([1])])[0].tolist() == [8]
    graph.graph.node[0].domain = graph.opset_import.add(domain="libplugin.so", version=1).domain
    with pytest.raises(rollmq.Error, match="not a registered function/op"):
        OnnxNetwork(graph.SerializeToString())
    graph.metadata_props.add(key="ort_config", value=json.dumps({"session_options": {"enable_profiling": 1}}))
    with pytest.raises(rollmq.Error, match="may choose no options"):
        OnnxNetwork(graph.SerializeToString())


def test_no_changed_graph_hides_a_file_that_protobuf_would_find():
    rng, data, found = random.Random(0), model("constant").SerializeToString(), 0
    for _ in range(3000):
        changed = bytearray(data)
        changed[rng.randrange(200)] = rng.randrange(256)
        try:
            refused = has_external_data(bytes(changed))
        except DecodeError:
            refused = True
        with contextlib.suppress(DecodeError):
            tensors = [a.t for node in onnx.load_from_string(bytes(changed)).graph.node for a in node.attribute]
            if any(entry.key == "location" for tensor in tensors for entry in tensor.external_data):
                found += 1
                assert refused
    assert found > 500
