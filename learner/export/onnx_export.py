"""From a torch module to an ONNX graph. While its function stays the same, only new weights are swapped in."""

import contextlib
import io
import logging
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import onnx
import torch
from torch import Tensor, nn

from rollmq.learner.export import module_validation
from rollmq.learner.export.module_validation import DRIFT, TORCH_GLOBALS, Flattened
from rollmq.learner.export.onnx_weights import weight_name, with_weights
from rollmq.learner.export.probe_rows import PAD_ROWS, batch_invariant_block
from rollmq.learner.export.trace_key import trace_key
from rollmq.learner.policies.dtypes import widened
from rollmq.learner.policies.interface import state_size
from rollmq.learner.torch_internals import silence_onnx_log
from rollmq.schemas import policy_file
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.policy_file import GraphInfo, Network
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.spaces.critic_only import hidden_keys, leaf_indices
from rollmq.schemas.spaces.description import Spaces
from rollmq.schemas.spaces.layout import Arrays

log = logging.getLogger("rollmq")

SPARE_TEMPLATES = 4  # besides the newest of each module that still exists
LARGE_BYTES = 32 << 20  # of weights, above which they are kept from the exporter, which would make five copies


@dataclass(frozen=True)
class _Swappable:
    """A graph without its weights."""

    model: bytes  # bytes, because a protobuf message never frees what is overwritten in it
    names: list[str]  # of those weights
    network: Network  # takes them as inputs, so that checking new ones loads nothing
    leaves: int

    def run(self, inputs: Arrays, weights: dict[str, np.ndarray]) -> Arrays:
        given = [weights[name] for name in self.names]
        return self.network.run([*inputs[: self.leaves], *given, *inputs[self.leaves :]])


@dataclass(frozen=True)
class _Template:
    graph: _Swappable | None  # None where swapping was seen to fail, so that each publish traces anew
    block: int
    source: weakref.ref[nn.Module]
    held: list[Any]  # the objects whose ids are in its key
    built_in: bool = False
    tolerance: float = 0.0  # a greater difference from torch means that the module's function has changed


class OnnxExporter:
    """An `optional` one is for a run that can do without ONNX. It also refuses a module that may branch on values."""

    def __init__(
        self,
        spaces: Spaces,
        load: Callable[[bytes], Network],
        optional: bool = False,
        critic_only: Collection[str] = (),
    ) -> None:
        self._load, self._critic_only = load, hidden_keys(spaces.observation, critic_only)
        self._layouts, self._optional, self._warned = PolicyLayouts(spaces), optional, False
        self._advice = "" if optional else " Workers can run it in torch instead, with --worker-device cpu."
        self._templates: dict[tuple, _Template] = {}
        self._check_rows = module_validation.CheckRows(self._layouts.obs)

    def __call__(self, policy: Any) -> bytes:
        weights = module_validation.checked_weights(policy)
        key, held = trace_key(policy, weights)
        with _plain_attention():
            template = self._templates.get(key)
            if template is None or not self._still_fits(template, policy, weights):
                self._keep(key, template := self._template(policy, weights, held))
            if template.graph is None:
                return self._traced_as_it_is(policy, template.block)
        model = onnx.load_from_string(template.graph.model)
        self._finish(model, policy, template.block)
        return with_weights(model, weights)

    def _still_fits(self, template: _Template, policy: nn.Module, weights: dict[str, np.ndarray]) -> bool:
        """No key can show all that a forward depends on, so the graph is compared with torch at every publish."""
        if template.graph is None:
            return True
        rows = self._check_rows(policy)
        module = module_validation.safe_to_run(policy, self._layouts.obs, template.built_in)
        wanted = module_validation.outputs(module, rows)
        return module_validation.difference(template.graph.run(rows, weights), wanted) <= template.tolerance

    def _keep(self, key: tuple, template: _Template) -> None:
        self._templates.pop(key, None)
        self._templates[key] = template
        newest = {
            id(module): its_key for its_key, one in self._templates.items() if (module := one.source()) is not None
        }
        for spare in [one for one in self._templates if one not in newest.values()][:-SPARE_TEMPLATES]:
            del self._templates[spare]

    def _traced_as_it_is(self, policy: nn.Module, block: int) -> bytes:
        trial, rng = module_validation.trial_copy(policy, self._layouts.obs), np.random.default_rng(0)
        model = self._trace(trial, module_validation.probe(policy, self._layouts.obs, rng))
        network = self._load(_as_traced(model, trial))
        for _ in range(2):  # rounding can tip an argmax on some row, which must not end a run
            rows = module_validation.probe(policy, self._layouts.obs, rng)
            if _close(network.run(rows), module_validation.outputs(trial, rows)):
                self._finish(model, policy, block)
                return _as_traced(model, trial)
        raise self._disagreement()

    def _disagreement(self) -> UsageError:
        return UsageError(
            "The policy's ONNX export does not compute what torch does. Its forward must treat rows separately "
            f"and draw no random numbers. Does it branch on values?{self._advice}"
        )

    def _template(self, policy: nn.Module, weights: dict[str, np.ndarray], held: list[Any]) -> _Template:
        """Exporters merge, fold and rename tensors, and workers would keep old weights unnoticed. So it is tried."""
        rng = np.random.default_rng(0)
        inputs = module_validation.probe(policy, self._layouts.obs, rng)
        model, block = self._checked_trace(policy, inputs, rng)
        if self._can_swap(model, policy, inputs, rng):
            graph, rows = self._without_weights(model, weights), self._check_rows(policy)
            got = graph.run(rows, weights)
            wanted = module_validation.outputs(module_validation.trial_copy(policy, self._layouts.obs), rows)
            if _close(got, wanted):  # some modules round so coarsely that they would be traced at each publish
                tolerance = min(max(DRIFT, 4 * module_validation.difference(got, wanted)), 100 * DRIFT)
                return _Template(
                    graph, block, weakref.ref(policy), held, module_validation.is_built_in(policy), tolerance
                )
        return _Template(None, block, weakref.ref(policy), held)

    def _perturbed_copy(self, policy: nn.Module, rng: np.random.Generator) -> Flattened:
        module_validation.perturb(trial := module_validation.trial_copy(policy, self._layouts.obs), rng)
        return trial

    def _checked_trace(
        self, policy: nn.Module, inputs: Arrays, rng: np.random.Generator
    ) -> tuple[onnx.ModelProto, int]:
        """The model, and the size of the blocks that it must be run in."""
        trial = self._perturbed_copy(policy, rng)
        module_validation.check_width(trial, inputs, self._layouts)
        model = self._trace(trial, inputs)
        graph, expected = _as_traced(model, trial), module_validation.outputs(trial, inputs)
        looks_at_values = not self._warned and module_validation.looks_at_values(trial, inputs)
        del trial  # the runtime makes two more copies of the weights as it loads them
        try:
            network = self._load(graph)
            agrees = module_validation.gives(network, inputs, expected)
        except Error as error:
            raise UsageError(f"The policy's ONNX export does not run: {error!s:.600}.{self._advice}") from None
        if not agrees:
            raise self._disagreement()
        if looks_at_values:
            problem = "The policy's forward turns its inputs into Python values, and ONNX keeps only one branch."
            if self._optional:
                raise UsageError(problem)
            self._warned = True
            log.warning("%s That is harmless for an assertion. Otherwise use torch.where.%s", problem, self._advice)
        return model, batch_invariant_block(network, inputs, (0, PAD_ROWS))

    def _can_swap(self, model: onnx.ModelProto, policy: nn.Module, inputs: Arrays, rng: np.random.Generator) -> bool:
        """Whether the model, given other weights than it was traced with, computes what torch does with those."""
        trial = self._perturbed_copy(policy, rng)
        graph = with_weights(model, module_validation.arrays_of(trial.policy))
        expected = module_validation.outputs(trial, inputs)
        del trial
        return module_validation.gives(self._load(graph), inputs, expected)

    def _without_weights(self, model: onnx.ModelProto, weights: dict[str, np.ndarray]) -> _Swappable:
        graph, leaves = model.graph, len(self._layouts.obs.leaves)
        swapped = [tensor for tensor in graph.initializer if weight_name(tensor) in weights]
        for tensor in swapped:
            tensor.raw_data = b""
        bare, names = model.SerializeToString(), [weight_name(tensor) for tensor in swapped]
        for port, tensor in zip(policy_file.input_names(leaves + len(swapped), 0)[leaves:], swapped, strict=True):
            graph.input.append(onnx.helper.make_tensor_value_info(port, tensor.data_type, list(tensor.dims)))
            graph.node.insert(0, onnx.helper.make_node("Identity", [port], [tensor.name]))
            graph.initializer.remove(tensor)
        return _Swappable(bare, names, self._load(model.SerializeToString()), leaves)

    def _trace(self, module: Flattened, inputs: Arrays) -> onnx.ModelProto:
        state, file = state_size(module.policy), io.BytesIO()
        names = policy_file.input_names(len(self._layouts.obs.leaves), state)
        outputs = policy_file.OUTPUTS[: 1 + bool(state)]
        # The exporter turns its log on as it starts, and would print its whole graph to stdout on a failure.
        quiet = module.register_forward_pre_hook(lambda *_: silence_onnx_log())
        try:
            with TORCH_GLOBALS, quiet, torch.random.fork_rng([]), warnings.catch_warnings(), torch.no_grad():
                warnings.simplefilter("ignore")
                _make_buffers_persistent(module)
                tensors = module.state_dict()
                leaves_out = _may_leave_out(tensors, module)
                # The TorchScript exporter, because it is a hundred times faster to start than the dynamo one.
                torch.onnx.export(
                    module,
                    tuple(widened(torch.from_numpy(array[:3])) for array in inputs),
                    file,  # type: ignore[arg-type]
                    dynamo=False,
                    export_params=not leaves_out,
                    opset_version=17,
                    do_constant_folding=False,
                    input_names=names,
                    output_names=list(outputs),
                    dynamic_axes={name: {0: "rows"} for name in (*names, *outputs)},
                )
        except Exception as error:
            problem = f"{type(error).__name__}: {error!s:.600}".rstrip(". \n")
            raise UsageError(f"The policy cannot be exported to ONNX: {problem}.{self._advice}") from error
        model = onnx.load_from_string(file.getvalue())
        if leaves_out:
            _inputs_to_initializers(model.graph, names, tensors)
        for node in model.graph.node:
            node.doc_string = ""  # these hold paths of this machine
        _restore_input_types(model.graph, dict(zip(names, inputs, strict=True)))
        _describe(model, module_validation.graph_info(module.policy, self._layouts, 0))
        return model

    def _finish(self, model: onnx.ModelProto, policy: nn.Module, block: int) -> None:
        """Describes the graph that is published, whose inputs are numbered as the actor's leaves are."""
        info, obs = (
            module_validation.graph_info(policy, self._layouts, block).for_actor(self._critic_only),
            self._layouts.obs,
        )
        _describe(model, info)
        if not self._critic_only:
            return
        names, seen = policy_file.input_names(len(obs.leaves), 0), leaf_indices(obs.space, info.spaces.observation)
        # The exporter has dropped the value, and with it every input that no other output needs.
        for port in [port for port in model.graph.input if port.name in names]:
            if (index := names.index(port.name)) not in seen:
                raise module_validation.actor_sees([str(obs.leaves[index].path[0])])
            _rename_input(model.graph, port.name, names[seen.index(index)])
            port.name = names[seen.index(index)]


def _describe(model: onnx.ModelProto, info: GraphInfo) -> None:
    onnx.helper.set_model_props(model, {policy_file.METADATA_KEY: msgspec.json.encode(info).decode()})


@contextlib.contextmanager
def _plain_attention() -> Iterator[None]:
    """In eval mode torch's transformer layers take a fused path, which ONNX lacks and training does not use."""
    with TORCH_GLOBALS:
        before = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(before)


def _close(got: Arrays, wanted: Arrays) -> bool:
    return all(module_validation.close(*pair, 1e-3, equal_nan=True) for pair in zip(got, wanted, strict=True))


def _make_buffers_persistent(trial: nn.Module) -> None:
    """The exporter takes any other buffer for a constant, which would keep the trial's perturbed value for ever."""
    saved = trial.state_dict()
    for name, buffer in list(trial.named_buffers(remove_duplicate=False)):
        if name not in saved and buffer.is_floating_point():
            path, _, own_name = name.rpartition(".")
            trial.get_submodule(path).register_buffer(own_name, buffer)


def _restore_input_types(graph: onnx.GraphProto, given: dict[str, np.ndarray]) -> None:
    """The exporter knows no unsigned integers but uint8, so it saw them widened. The graph now does that itself."""
    for port in graph.input:
        traced, wanted = port.type.tensor_type.elem_type, onnx.helper.np_dtype_to_tensor_dtype(given[port.name].dtype)
        if traced != wanted:
            _rename_input(graph, port.name, wide := f"{port.name}_widened")
            graph.node.insert(0, onnx.helper.make_node("Cast", [port.name], [wide], to=traced))
            port.type.tensor_type.elem_type = wanted


def _rename_input(graph: onnx.GraphProto, old: str, new: str) -> None:
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        for attribute in node.attribute:
            _rename_input(attribute.g, old, new)


def _may_leave_out(tensors: Mapping[str, Any], module: Flattened) -> bool:
    """Whether the tensors are large, and each can be put back later as it is and under its name."""
    own = {f"policy.{name}" for name in module_validation.tensors_of(module.policy)}
    plain = tensors.keys() == own and all(tensor.dtype != torch.bfloat16 for tensor in tensors.values())
    return plain and sum(tensor.nbytes for tensor in tensors.values()) > LARGE_BYTES


def _inputs_to_initializers(graph: onnx.GraphProto, names: Collection[str], tensors: Mapping[str, Tensor]) -> None:
    """An export without parameters has an input for each. They become initializers that have no data yet."""
    for port in [port for port in graph.input if port.name not in names]:
        dims, data_type = tensors[port.name].shape, port.type.tensor_type.elem_type
        graph.initializer.add(name=port.name, dims=dims, data_type=data_type)
        graph.input.remove(port)


def _as_traced(model: onnx.ModelProto, trial: Flattened) -> bytes:
    """With the values that it was traced with, also where the exporter was told to leave them out."""
    empty = {weight_name(tensor) for tensor in model.graph.initializer if not tensor.HasField("raw_data")}
    arrays = module_validation.arrays_of(trial.policy)
    return with_weights(model, {name: value for name, value in arrays.items() if name in empty})
