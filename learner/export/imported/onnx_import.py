"""From any ONNX model that maps observations to distribution parameters, to a graph that workers run."""

import functools
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from rollmq.learner.export import standalone_onnx
from rollmq.learner.export.imported import batch_trial, onnx_graphs
from rollmq.learner.export.imported.onnx_inputs import FLOATS, Feed, add_feed, input_name, joinable_leaves, match_inputs
from rollmq.learner.export.imported.onnx_outputs import Selection, add_params, describe_params, select_outputs
from rollmq.learner.export.onnx_nodes import cast, name_value, port
from rollmq.learner.export.probe_rows import PROBE_ROWS, probe_observations
from rollmq.schemas import policy_file
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.policy_file import GraphInfo, Network, PolicyGraph, format_for
from rollmq.schemas.rows import MASK, PolicyLayouts
from rollmq.schemas.spaces.description import Spaces
from rollmq.schemas.spaces.heads import BernoulliHead
from rollmq.schemas.spaces.layout import Arrays
from rollmq.schemas.spaces.leaves import Leaf

log = logging.getLogger("rollmq")

IR_VERSION = 10  # exporters write the newest, which ONNX Runtime often does not know yet
OLDEST_OPSET = 9
_INNER = "model/"  # before each name of the given graph, so that none can meet ours
_RESHAPING = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


@dataclass(frozen=True)
class _Given:
    """The model. The names in its graph have the prefix, and the keys here do not."""

    model: onnx.ModelProto
    inputs: dict[str, onnx.ValueInfoProto]
    outputs: dict[str, onnx.ValueInfoProto]
    feeds: dict[str, Feed]

    def needed_for(self, *outputs: str) -> tuple[list[onnx.NodeProto], list[str]]:
        """The nodes and the inputs."""
        nodes, names = onnx_graphs.needed_for(self.model.graph, [_INNER + name for name in outputs])
        return nodes, [name for name in self.inputs if _INNER + name in names]

    def operators(self, output: str) -> set[str]:
        return {node.op_type for node in onnx_graphs.with_inner_nodes(self.needed_for(output)[0])}

    def feeds_for(self, *outputs: str) -> list[Feed]:
        return [self.feeds[name] for name in self.needed_for(*outputs)[1]]

    def rows(self, *outputs: str) -> int:
        return max((feed.rows for feed in self.feeds_for(*outputs)), default=0)


class OnnxImporter:
    def __init__(self, spaces: Spaces, load: Callable[[bytes], Network], critic_only: Collection[str] = ()) -> None:
        self._load, self._info = load, GraphInfo(format_for(spaces), spaces).for_actor(critic_only)
        self._layouts = PolicyLayouts(self._info.spaces)
        self._probes = probe_observations(self._layouts.obs, np.random.default_rng(0))
        self._tried: dict[tuple, tuple[int, ...]] = {}  # the safe blocks of each structure, with other weights
        self._told: set[str] = set()

    def __call__(self, source: Any, from_weights: bool = False) -> PolicyGraph:
        """A model `from_weights` is one that rollmq has made of an MLP's arrays, and which scales its images."""
        model = onnx_graphs.read_model(source)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        if standalone_onnx.METADATA_KEY in metadata:
            raise UsageError(
                "A file from `rollmq export` gives actions, and no distribution. Use the run's policy.onnx."
            )
        if policy_file.METADATA_KEY in metadata:
            _check_weights(model.graph)
            info = self._load(graph := model.SerializeToString()).info
        else:
            graph, info = self._adapted(self._matched(model), from_weights), self._info
        return PolicyGraph(graph, info.spaces, critic_only=info.critic_only or ())

    def _matched(self, model: onnx.ModelProto) -> _Given:
        if not (opset := onnx_graphs.opset_of(model)):
            model.opset_import.append(helper.make_opsetid("", OLDEST_OPSET))
        elif opset != (runnable := min(max(opset, OLDEST_OPSET), _newest_opset(self._load, self._info))):
            model = onnx_graphs.with_opset(model, runnable)
        constants = onnx_graphs.constant_names(model.graph)  # which older exporters list as inputs too
        inputs = {one.name: one for one in model.graph.input if one.name not in constants}
        outputs = {one.name: one for one in model.graph.output}
        feeds = match_inputs(list(inputs.values()), self._layouts.obs)
        onnx_graphs.add_prefix(model.graph, _INNER)
        return _Given(model, inputs, outputs, feeds)

    def _adapted(self, given: _Given, from_weights: bool) -> bytes:
        selection = self._select(given)
        model, rows = self._wrapped(given, selection.outputs, selection), given.rows(*selection.outputs)
        network = self._load(model.SerializeToString())
        try:
            params = batch_trial.one_by_one(network, self._probes, rows)
        except Error as error:
            raise self._misfit(given, f"it does not run ({error!s:.400})") from None
        # Made-up observations may lie outside the domain of a logarithm, say.
        if not len(usable := np.flatnonzero((params < np.inf).all(1) & (params > -np.inf).any(1))):
            raise Error("The graph gives NaN or infinity for every test observation, so it was not published.")
        probes = [array[np.resize(usable, PROBE_ROWS)] for array in self._probes]
        block = batch_trial.safe_blocks(network, probes, rows, self._blocks_to_try(model, probes, rows))[0]
        self._report(given, selection, block, from_weights)
        return _described(model, msgspec.structs.replace(self._info, block=block)).SerializeToString()

    def _blocks_to_try(self, model: onnx.ModelProto, probes: Arrays, rows: int) -> tuple[int, ...]:
        nodes = tuple((node.op_type, *node.input) for node in model.graph.node)
        key = rows, nodes, tuple(tuple(tensor.dims) for tensor in onnx_graphs.tensors(model.graph))
        if key not in self._tried:
            other = self._load(batch_trial.with_other_weights(model).SerializeToString())
            self._tried = dict(list(self._tried.items())[-7:]) | {key: batch_trial.safe_blocks(other, probes, rows)}
        return self._tried[key]

    def _select(self, given: _Given) -> Selection:
        floats = [name for name, one in given.outputs.items() if _may_be_floats(one)]
        lacking = {name: [one for one in given.needed_for(name)[1] if one not in given.feeds] for name in floats}
        random = {name: onnx_graphs.random_operators(given.model.graph, given.needed_for(name)[0]) for name in floats}
        usable = [name for name in floats if not lacking[name] and not random[name]]
        rows, action = given.rows(*usable) or 1, self._layouts.action
        results = self._results(given, usable, rows) if usable else {}
        with_exp = [name for name in usable if given.operators(name) & {"Softmax", "Exp"}]
        found = select_outputs(results, rows, action, with_exp)
        if len(found) > 1:
            names = " and ".join(dict.fromkeys(repr(name) for one in found for name in one.outputs))
            raise self._misfit(
                given, f"each of its outputs {names} could be the parameters. Call the right one `params`"
            )
        if found:
            last = [node.op_type for node in given.needed_for(*found[0].outputs)[0] if node.op_type not in _RESHAPING]
            if last[-1:] == ["Sigmoid"] and all(isinstance(head, BernoulliHead) for head in action.heads):
                raise self._misfit(given, "it gives probabilities. Leave out its last sigmoid")
            return found[0]
        if unknown := sorted({repr(name) for names in lacking.values() for name in names}):
            raise self._misfit(given, f"it is not clear which part of the observation is for {', '.join(unknown)}")
        if operators := sorted(set().union(*random.values())):
            raise UsageError(
                f"The graph draws random numbers in {', '.join(operators)}, so runs could not be repeated. Export it "
                "in evaluation mode, and return the distribution's parameters. Workers sample the action."
            )
        shapes = ", ".join(f"{name!r} gave {value.shape}" for name, value in results.items())
        raise self._misfit(
            given, "no output has the parameters" + f" (for {rows} row{'s' * (rows > 1)}, {shapes})" * bool(shapes)
        )

    def _results(self, given: _Given, outputs: list[str], rows: int) -> dict[str, np.ndarray]:
        """Declared shapes are often missing or wrong, so the graph is run."""
        try:
            network = self._load(self._wrapped(given, outputs).SerializeToString())
            results = network.run([array[np.arange(rows) % PROBE_ROWS] for array in self._probes])
        except Error as error:
            raise self._misfit(given, f"it does not run ({error!s:.400})") from None
        return dict(zip(outputs, results, strict=True))

    def _wrapped(self, given: _Given, outputs: Sequence[str], selection: Selection | None = None) -> onnx.ModelProto:
        """With our inputs, and only what these outputs need. With a selection, its one output is `params`."""
        obs, inner = self._layouts.obs, given.model.graph
        names, (nodes, inputs) = policy_file.input_names(len(obs.leaves), 0), given.needed_for(*outputs)
        read = sorted({index for feed in given.feeds_for(*outputs) for index in feed.leaves})
        graph = helper.make_graph(
            [], "policy", [port(names[i], obs.leaves[i].dtype, obs.leaves[i].shape) for i in read], []
        )
        for name in inputs:
            fed = add_feed(graph, given.feeds[name], obs, given.inputs[name].type.tensor_type.elem_type)
            name_value(graph, fed, _INNER + name)
        used = onnx_graphs.needed_for(inner, [_INNER + name for name in outputs])[1]
        graph.node.extend(nodes)
        graph.initializer.extend(tensor for tensor in inner.initializer if tensor.name in used)
        graph.sparse_initializer.extend(tensor for tensor in inner.sparse_initializer if tensor.values.name in used)
        values = [cast(graph, _INNER + name, np.float32) for name in outputs]
        if selection:
            _check_weights(graph)
            name_value(graph, add_params(graph, values, selection.are_probabilities, self._layouts.action), "params")
            values = ["params"]
        graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in values)
        return _described(
            helper.make_model(graph, opset_imports=given.model.opset_import, ir_version=IR_VERSION), self._info
        )

    def _misfit(self, given: _Given, problem: str) -> UsageError:
        obs, action = self._layouts.obs, self._layouts.action
        wanted = ", ".join(f"{input_name(leaf)!r} {leaf.dtype} {_shape('rows', *leaf.shape)}" for leaf in obs.leaves)
        if len(obs.leaves) > 1:
            wanted += " under those names"
            if joinable_leaves(obs):
                wanted += f", or all of them flattened to {_shape('rows', obs.feature_width)}"
        inputs, outputs = (
            ", ".join(map(_port, *zip(*ports.items(), strict=True))) if ports else "nothing"
            for ports in (given.inputs, given.outputs)
        )
        return UsageError(
            f"The ONNX graph does not fit the env: {problem}. It takes {inputs:.600} and gives {outputs:.600}. "
            f"It must take {wanted}, and give floats of shape {_shape('rows', action.params_width)}: "
            f"{describe_params(action)}."
        )

    def _report(self, given: _Given, selection: Selection, block: int, from_weights: bool) -> None:
        def tell(level: int, text: str) -> None:
            if text not in self._told:
                self._told.add(text)
                log.log(level, "%s", text)

        leaves, inputs = self._layouts.obs.leaves, given.needed_for(*selection.outputs)[1]
        read = {index: name for name in inputs for index in given.feeds[name].leaves}
        if not from_weights:
            fed = ", ".join(f"{leaves[index].name} to {name!r}" for index, name in read.items())
            outputs = " and ".join(map(repr, selection.outputs)) + " as probabilities" * selection.are_probabilities
            tell(logging.INFO, f"Workers feed {fed or 'nothing'}, and read {outputs}")
        if block == 1:
            tell(logging.INFO, "Workers run the graph one row at a time")
        for index, leaf in enumerate(leaves):
            if index not in read and leaf.path != (MASK,):
                tell(logging.WARNING, f"The ONNX graph does not read {_described_leaf(leaf)}")
            elif index in read and leaf.is_image and not from_weights and _may_be_floats(given.inputs[read[index]]):
                tell(logging.WARNING, f"The graph gets {leaf.name} as floats from 0 to 255, and must scale them itself")


@functools.lru_cache(8)
def _newest_opset(load: Callable[[bytes], Network], info: GraphInfo) -> int:
    """ONNX Runtime lags behind the exporters, and has no public way to say by how much."""
    graph = helper.make_graph([], "trial", [port("obs_0", np.float32, [])], [port("params", np.float32, [])])
    name_value(graph, "obs_0", "params")
    for opset in range(onnx.defs.onnx_opset_version(), OLDEST_OPSET, -1):
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=IR_VERSION)
        try:
            load(_described(model, info).SerializeToString())
        except Error:
            continue
        return opset
    return OLDEST_OPSET


def _described_leaf(leaf: Leaf) -> str:
    """The mask of a sequence has the sequence's own name."""
    return f"the mask of {leaf.name}" if leaf.in_sequence and "[:]" not in leaf.name else leaf.name


def _described(model: onnx.ModelProto, info: GraphInfo) -> onnx.ModelProto:
    helper.set_model_props(model, {policy_file.METADATA_KEY: msgspec.json.encode(info).decode()})
    return model


def _check_weights(graph: onnx.GraphProto) -> None:
    for tensor in onnx_graphs.tensors(graph):
        if tensor.data_type in FLOATS[:3] and _is_spoilt(numpy_helper.to_array(tensor)):
            name = tensor.name.removeprefix(_INNER) or "constant"
            raise Error(f"The policy's {name} holds NaN or infinity, so it was not published.")


def _is_spoilt(values: np.ndarray) -> bool:
    """A single NaN may be an operator's filler. Infinity may be a bound, or stand beside zeros in a mask."""
    if values.size == 1 or (finite := np.isfinite(values)).all():
        return False
    return bool(np.isnan(values).any() or (values.squeeze().ndim > 1 and values[finite].any()))


def _may_be_floats(value: onnx.ValueInfoProto) -> bool:
    kind = value.type.WhichOneof("value")
    return kind is None or (kind == "tensor_type" and value.type.tensor_type.elem_type in (0, *FLOATS))


def _shape(*dims: object) -> str:
    return f"({', '.join(map(str, dims))}{',' * (len(dims) == 1)})"


def _port(name: str, value: onnx.ValueInfoProto) -> str:
    tensor = value.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else "of no declared type"
    dims = _shape(*(dim.dim_value or dim.dim_param or "?" for dim in tensor.shape.dim))
    return f"{name!r} {dtype} {dims}" if tensor.HasField("shape") else f"{name!r} {dtype}"
