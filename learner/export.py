"""From a torch module to an ONNX graph. A module is traced once; after that only its weights are swapped in."""

import io
import logging
import warnings
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import onnx
import torch
from torch import Tensor, nn

from rollmq.learner import study
from rollmq.learner.policy import Design, state_size
from rollmq.learner.study import PAD_ROWS, TORCH_GLOBALS, Flattened
from rollmq.schemas import graphs
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.graphs import OnnxNetwork
from rollmq.schemas.messages import Spaces
from rollmq.schemas.rows import Layouts
from rollmq.schemas.spaces import Arrays, Layout

log = logging.getLogger("rollmq")


@dataclass(frozen=True)
class _Template:
    # Bytes, because a protobuf message never frees what is overwritten in it.
    model: bytes | None  # None where swapping was seen to fail, so that each publish traces anew
    block: int
    held: list[Any]  # the objects whose ids are in the fingerprint


class Exporter:
    """A `wary` one is for a run that can do without ONNX. It also refuses a module that may branch on values."""

    def __init__(self, spaces: Spaces, wary: bool = False) -> None:
        self._layouts, self._wary, self._warned = Layouts(spaces), wary, False
        self._advice = "" if wary else " Workers can run it in torch instead, with --worker-device cpu."
        self._templates: dict[tuple, _Template] = {}

    def __call__(self, policy: Any) -> bytes:
        weights = study.checked_weights(policy)
        fingerprint, held = _fingerprint(policy, weights)
        if fingerprint not in self._templates:
            if len(self._templates) >= 128:
                del self._templates[next(iter(self._templates))]
            self._templates[fingerprint] = self._template(policy, held)
        template, obs = self._templates[fingerprint], self._layouts.obs
        if template.model is None:
            model = self._trace(study.trial_copy(policy, obs), study.probe(policy, obs, np.random.default_rng(0)))
        else:
            model = onnx.load_from_string(template.model)
        self._describe(model, policy, template.block)
        return model.SerializeToString() if template.model is None else _filled(model, weights)

    def _template(self, policy: nn.Module, held: list[Any]) -> _Template:
        """Exporters merge, fold and rename tensors, and workers would keep old weights unnoticed. So it is tried."""
        trial, rng = study.trial_copy(policy, self._layouts.obs), np.random.default_rng(0)
        inputs = study.probe(policy, self._layouts.obs, rng)
        study.perturb(trial, rng)
        study.check_width(trial, inputs, self._layouts)
        model = self._trace(trial, inputs)
        try:
            network = OnnxNetwork(model.SerializeToString())
            agrees = study.agrees(network, trial, inputs)
        except Error as error:
            raise UsageError(f"The policy's ONNX export does not run: {error!s:.600}.{self._advice}") from None
        if not agrees:
            raise UsageError(
                "The policy's ONNX export does not compute what torch does. Its forward must treat rows separately "
                f"and draw no random numbers. Does it branch on values?{self._advice}"
            )
        if not self._warned and study.looks_at_values(trial, inputs):
            problem = "The policy's forward turns its inputs into Python values, and ONNX keeps only one branch."
            if self._wary:
                raise UsageError(problem)
            self._warned = True
            log.warning("%s That is harmless for an assertion. Otherwise use torch.where.%s", problem, self._advice)
        block = study.steady_block(network, inputs, (0, PAD_ROWS))
        study.perturb(trial, rng)
        swappable = study.agrees(OnnxNetwork(_filled(model, study.arrays_of(trial.policy))), trial, inputs)
        return _Template(model.SerializeToString() if swappable else None, block, held)

    def _trace(self, module: Flattened, inputs: Arrays) -> onnx.ModelProto:
        state, file = state_size(module.policy), io.BytesIO()
        names, outputs = graphs.input_names(len(self._layouts.obs.leaves), state), graphs.OUTPUTS[: 1 + bool(state)]
        # The exporter turns its log on as it starts, and would print its whole graph to stdout on a failure.
        quiet = module.register_forward_pre_hook(lambda *_: torch._C._jit_set_onnx_log_enabled(False))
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
        info = study.graph_info(policy, self._layouts, block)
        onnx.helper.set_model_props(model, {graphs.METADATA_KEY: msgspec.json.encode(info).decode()})


def _filled(model: onnx.ModelProto, weights: dict[str, np.ndarray]) -> bytes:
    for tensor in model.graph.initializer:
        if (value := weights.get(tensor.name.removeprefix("policy."))) is not None:
            tensor.raw_data = value.tobytes()
    return model.SerializeToString()


def _fingerprint(policy: nn.Module, weights: dict[str, np.ndarray]) -> tuple[tuple, list[Any]]:
    """All that a trace bakes in: the structure, and attributes such as a temperature that users change as they go."""
    parts: list[Any] = [(name, value.shape, value.dtype) for name, value in weights.items()]
    held = []

    def mark(value: Any) -> Any:
        if value is None or isinstance(value, int | float | str | np.generic | Design):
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
        parts += [type(module), *((name, mark(value)) for name, value in study.attributes_of(module).items())]
    return tuple(parts), held
