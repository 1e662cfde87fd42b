"""From a torch module to an ONNX graph. A module is traced once; after that only its weights are swapped in."""

import copy
import io
import threading
import warnings
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import onnx
import torch
from torch import Tensor, nn

from rollmq.learner.normalise import Normalised
from rollmq.learner.policy import call, state_size
from rollmq.schemas import graphs
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.graphs import GraphInfo, Network
from rollmq.schemas.heads import heads
from rollmq.schemas.messages import Spaces
from rollmq.schemas.rows import Layouts
from rollmq.schemas.spaces import Arrays, Layout

PROBE_ROWS = 35
BLOCK = 16
TORCH_GLOBALS = threading.RLock()  # the exporter, the default generator and the thread count belong to the process
_MODULE_PLUMBING = frozenset(vars(nn.Module()))


class _Flattened(nn.Module):
    def __init__(self, policy: nn.Module, obs: Layout) -> None:
        super().__init__()
        self.policy, self._obs = policy, obs

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        count = len(self._obs.leaves)
        output = call(self.policy, self._obs.nest(inputs[:count]), *inputs[count:])
        return (output.params.float(), *([output.state.float()] if inputs[count:] else []))


@dataclass(frozen=True)
class _Template:
    # Bytes, because a protobuf message never frees what is overwritten in it.
    model: bytes | None  # None where swapping was seen to fail, so that each publish traces anew
    block: int
    held: list[Any]  # the objects whose ids are in the fingerprint


class Exporter:
    def __init__(self, spaces: Spaces) -> None:
        self._layouts = Layouts(spaces)
        self._templates: dict[tuple, _Template] = {}

    def __call__(self, policy: Any) -> bytes:
        if not isinstance(policy, nn.Module):
            raise UsageError(
                f"A policy is a torch.nn.Module or comes from rollmq.load; this is a {type(policy).__name__}."
            )
        weights = _weights(policy)
        for name, value in weights.items():
            # Buffers may hold infinite bounds.
            if value.dtype.kind == "f" and not np.isfinite(value).all() and _is_fault(policy, name, value):
                raise Error(f"The policy's {name} holds NaN or infinity, so it was not published.")
        fingerprint, held = _fingerprint(policy, weights)
        if fingerprint not in self._templates:
            if len(self._templates) >= 128:
                del self._templates[next(iter(self._templates))]
            self._templates[fingerprint] = self._study(policy, held)
        template = self._templates[fingerprint]
        model = self._trace(self._copy(policy)) if template.model is None else onnx.load_from_string(template.model)
        self._describe(model, policy, template.block)
        return model.SerializeToString() if template.model is None else _filled(model, weights)

    def _copy(self, policy: nn.Module) -> _Flattened:
        # A shallow memo for tensors that are results, such as cached activations, which deepcopy refuses.
        results = (v for m in policy.modules() for v in vars(m).values() if isinstance(v, Tensor) and not v.is_leaf)
        duplicate = copy.deepcopy(policy, {id(value): value.detach() for value in results})
        return _Flattened(duplicate, self._layouts.obs).cpu().eval()

    def _study(self, policy: nn.Module, held: list[Any]) -> _Template:
        """Exporters merge, fold and rename tensors, and workers would keep old weights unnoticed. So it is tried."""
        trial, rng = self._copy(policy), np.random.default_rng(0)
        inputs = self._probe(policy, rng)
        _perturb(trial, rng)
        model = self._trace(trial)
        network = Network(model.SerializeToString())
        if not _agrees(network, trial, inputs):
            raise UsageError(
                "The policy's ONNX export does not compute what torch does. Its forward must treat rows separately, "
                "draw no random numbers and not branch on values."
            )
        block = next(block for block in (0, BLOCK, 1) if block == 1 or _rows_are_independent(network, inputs, block))
        _perturb(trial, rng)
        swappable = _agrees(Network(_filled(model, _weights(trial.policy))), trial, inputs)
        return _Template(model.SerializeToString() if swappable else None, block, held)

    def _probe(self, policy: nn.Module, rng: np.random.Generator) -> Arrays:
        inputs = []
        for leaf in self._layouts.obs.leaves:
            shape = (PROBE_ROWS, *leaf.shape)
            if leaf.dtype.kind == "f":
                inputs.append(np.clip(rng.standard_normal(shape), leaf.low, leaf.high).astype(leaf.dtype))
            else:
                low, high = leaf.low.astype(np.float64).clip(-255), leaf.high.astype(np.float64)
                span = np.minimum(high - low, 255) + 1
                inputs.append(np.minimum(np.floor(low + rng.random(shape) * span), high).astype(leaf.dtype))
        width = state_size(policy)
        return inputs + ([rng.standard_normal((PROBE_ROWS, width), np.float32)] if width else [])

    def _trace(self, module: _Flattened) -> onnx.ModelProto:
        state, width = state_size(module.policy), heads(self._layouts.action)[-1].stop
        inputs = tuple(torch.from_numpy(array[:3]) for array in self._probe(module.policy, np.random.default_rng(0)))
        names, outputs = graphs.input_names(len(self._layouts.obs.leaves), state), graphs.OUTPUTS[: 1 + bool(state)]
        file = io.BytesIO()
        try:
            with TORCH_GLOBALS, torch.random.fork_rng([]), warnings.catch_warnings(), torch.no_grad():
                warnings.simplefilter("ignore")
                if (shape := tuple(_forward(module, inputs)[0].shape)) != (3, width):
                    raise UsageError(f"For 3 rows the policy returned params of shape {shape}, not (3, {width}).")
                # The TorchScript exporter, because it is a hundred times faster to start than the dynamo one.
                torch.onnx.export(
                    module,
                    inputs,
                    file,  # type: ignore[arg-type]
                    dynamo=False,
                    opset_version=17,
                    do_constant_folding=False,
                    input_names=names,
                    output_names=list(outputs),
                    dynamic_axes={name: {0: "rows"} for name in (*names, *outputs)},
                )
        except Error:
            raise
        except Exception as error:
            raise UsageError(
                f"The policy cannot be exported to ONNX: {type(error).__name__}: {error!s:.600}"
            ) from error
        model = onnx.load_from_string(file.getvalue())
        for node in model.graph.node:
            node.doc_string = ""  # these hold paths of this machine
        self._describe(model, module.policy, 0)
        return model

    def _describe(self, model: onnx.ModelProto, policy: nn.Module, block: int) -> None:
        epsilon, squash = (policy.epsilon, policy.squash) if isinstance(policy, Normalised) else (None, False)
        share = None if epsilon is None else min(epsilon.item(), 1.0)
        info = GraphInfo(graphs.FORMAT, self._layouts.spaces, state_size(policy), block, share, squash)
        onnx.helper.set_model_props(model, {graphs.METADATA_KEY: msgspec.json.encode(info).decode()})


def _forward(module: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
    try:
        return module(*inputs)
    except Error:
        raise
    except Exception as error:
        raise UsageError(f"The policy's forward raised {type(error).__name__}: {error!s:.600}") from error


def _weights(policy: nn.Module) -> dict[str, np.ndarray]:
    return {name: value.detach().cpu().numpy() for name, value in (*policy.named_parameters(), *policy.named_buffers())}


def _is_fault(policy: nn.Module, name: str, value: np.ndarray) -> bool:
    return bool(np.isnan(value).any()) or name in dict(policy.named_parameters())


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
        if value is None or isinstance(value, int | float | str | np.generic):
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
        parts += [type(module), *((k, mark(v)) for k, v in vars(module).items() if k not in _MODULE_PLUMBING)]
    return tuple(parts), held


def _perturb(module: nn.Module, rng: np.random.Generator) -> None:
    with torch.no_grad():
        for tensor in module.parameters():
            scale = 0.3 / np.sqrt(tensor[0].numel() if tensor.ndim else 1)
            tensor.add_(torch.as_tensor(rng.standard_normal(tensor.shape, np.float32) * scale, dtype=tensor.dtype))
        for buffer in module.buffers():
            if buffer.is_floating_point():  # upwards, so that variances stay positive
                buffer.add_(torch.as_tensor(rng.uniform(0.05, 0.2, buffer.shape), dtype=buffer.dtype))


def _agrees(network: Network, module: nn.Module, inputs: Arrays) -> bool:
    with torch.no_grad(), TORCH_GLOBALS, torch.random.fork_rng([]):
        expected = [tensor.numpy() for tensor in module(*map(torch.from_numpy, inputs))]
    for count in (PROBE_ROWS, 1):
        for got, wanted in zip(network.run([array[:count] for array in inputs]), expected, strict=True):
            size = np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-3)
            if got.shape != wanted[:count].shape or not np.allclose(got, wanted[:count], 1e-3, 1e-3 * size):
                return False
    return True


def _rows_are_independent(network: Network, inputs: Arrays, block: int) -> bool:
    """Whether a row's bits are the same in whatever company it is run."""

    def run(start: int, stop: int) -> Arrays:
        part = [array[start:stop] for array in inputs]
        return network.in_blocks(part, block) if block else network.run(part)

    whole = run(0, PROBE_ROWS)
    spans = [(count, 2 * count) for count in (1, 2, 3, 4, 5, 7, 8, 13, 16)] + [(34, 35), (1, 33)]
    return all(np.array_equal(a, b[i:j]) for i, j in spans for a, b in zip(run(i, j), whole, strict=True))
