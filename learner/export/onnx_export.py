"""From a torch module to an ONNX graph. A module is traced once; after that only its weights are swapped in."""

import io
import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import onnx
import torch
from torch import Tensor, nn

from rollmq.learner.export import module_validation
from rollmq.learner.export.module_validation import PAD_ROWS, TORCH_GLOBALS, Flattened
from rollmq.learner.policies.interface import state_size
from rollmq.learner.policies.networks import Architecture
from rollmq.learner.torch_internals import silence_onnx_log
from rollmq.schemas import policy_file
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.policy_file import Network
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.spaces.description import Spaces
from rollmq.schemas.spaces.layout import Arrays, Layout

log = logging.getLogger("rollmq")


@dataclass(frozen=True)
class _Template:
    # Bytes, because a protobuf message never frees what is overwritten in it.
    model: bytes | None  # None where swapping was seen to fail, so that each publish traces anew
    block: int
    held: list[Any]  # the objects whose ids are in the fingerprint


class OnnxExporter:
    """An `optional` one is for a run that can do without ONNX. It also refuses a module that may branch on values."""

    def __init__(self, spaces: Spaces, load: Callable[[bytes], Network], optional: bool = False) -> None:
        self._load = load
        self._layouts, self._optional, self._warned = PolicyLayouts(spaces), optional, False
        self._advice = "" if optional else " Workers can run it in torch instead, with --worker-device cpu."
        self._templates: dict[tuple, _Template] = {}

    def __call__(self, policy: Any) -> bytes:
        weights = module_validation.checked_weights(policy)
        fingerprint, held = _fingerprint(policy, weights)
        if fingerprint not in self._templates:
            if len(self._templates) >= 128:
                del self._templates[next(iter(self._templates))]
            self._templates[fingerprint] = self._template(policy, held)
        template, obs = self._templates[fingerprint], self._layouts.obs
        if template.model is None:
            model = self._trace(
                module_validation.trial_copy(policy, obs),
                module_validation.probe(policy, obs, np.random.default_rng(0)),
            )
        else:
            model = onnx.load_from_string(template.model)
        self._describe(model, policy, template.block)
        return model.SerializeToString() if template.model is None else _with_weights(model, weights)

    def _template(self, policy: nn.Module, held: list[Any]) -> _Template:
        """Exporters merge, fold and rename tensors, and workers would keep old weights unnoticed. So it is tried."""
        trial, rng = module_validation.trial_copy(policy, self._layouts.obs), np.random.default_rng(0)
        inputs = module_validation.probe(policy, self._layouts.obs, rng)
        module_validation.perturb(trial, rng)
        module_validation.check_width(trial, inputs, self._layouts)
        model = self._trace(trial, inputs)
        try:
            network = self._load(model.SerializeToString())
            agrees = module_validation.agrees(network, trial, inputs)
        except Error as error:
            raise UsageError(f"The policy's ONNX export does not run: {error!s:.600}.{self._advice}") from None
        if not agrees:
            raise UsageError(
                "The policy's ONNX export does not compute what torch does. Its forward must treat rows separately "
                f"and draw no random numbers. Does it branch on values?{self._advice}"
            )
        if not self._warned and module_validation.looks_at_values(trial, inputs):
            problem = "The policy's forward turns its inputs into Python values, and ONNX keeps only one branch."
            if self._optional:
                raise UsageError(problem)
            self._warned = True
            log.warning("%s That is harmless for an assertion. Otherwise use torch.where.%s", problem, self._advice)
        block = module_validation.batch_invariant_block(network, inputs, (0, PAD_ROWS))
        module_validation.perturb(trial, rng)
        swappable = module_validation.agrees(
            self._load(_with_weights(model, module_validation.arrays_of(trial.policy))), trial, inputs
        )
        return _Template(model.SerializeToString() if swappable else None, block, held)

    def _trace(self, module: Flattened, inputs: Arrays) -> onnx.ModelProto:
        state, file = state_size(module.policy), io.BytesIO()
        names = policy_file.input_names(len(self._layouts.obs.leaves), state)
        outputs = policy_file.OUTPUTS[: 1 + bool(state)]
        # The exporter turns its log on as it starts, and would print its whole graph to stdout on a failure.
        quiet = module.register_forward_pre_hook(lambda *_: silence_onnx_log())
        try:
            with TORCH_GLOBALS, quiet, torch.random.fork_rng([]), warnings.catch_warnings(), torch.no_grad():
                warnings.simplefilter("ignore")
                # The TorchScript exporter, because it is a hundred times faster to start than the dynamo one.
                torch.onnx.export(
                    module,
                    tuple(torch.from_numpy(array[:3]) for array in inputs),
                    file,  # type: ignore[arg-type]
                    dynamo=False,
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
        for node in model.graph.node:
            node.doc_string = ""  # these hold paths of this machine
        self._describe(model, module.policy, 0)
        return model

    def _describe(self, model: onnx.ModelProto, policy: nn.Module, block: int) -> None:
        info = module_validation.graph_info(policy, self._layouts, block)
        onnx.helper.set_model_props(model, {policy_file.METADATA_KEY: msgspec.json.encode(info).decode()})


def _with_weights(model: onnx.ModelProto, weights: dict[str, np.ndarray]) -> bytes:
    for tensor in model.graph.initializer:
        if (value := weights.get(tensor.name.removeprefix("policy."))) is not None:
            tensor.raw_data = value.tobytes()
    return model.SerializeToString()


def _fingerprint(policy: nn.Module, weights: dict[str, np.ndarray]) -> tuple[tuple, list[Any]]:
    """All that a trace bakes in: the structure, and attributes such as a temperature that users change as they go."""
    parts: list[Any] = [(name, value.shape, value.dtype) for name, value in weights.items()]
    held = []

    def mark(value: Any) -> Any:
        if value is None or isinstance(value, int | float | str | np.generic | Architecture):
            return value
        if isinstance(value, list | tuple | dict):
            return tuple(map(mark, value.items() if isinstance(value, dict) else value))
        if isinstance(value, Tensor | np.ndarray):
            return hash((value.detach().cpu().numpy() if isinstance(value, Tensor) else value).tobytes())
        if isinstance(value, Layout):
            return value.space
        held.append(value)
        return id(value)

    for module in policy.modules():
        parts += [
            type(module),
            *((name, mark(value)) for name, value in module_validation.attributes_of(module).items()),
        ]
    return tuple(parts), held
