"""From the arrays of an MLP to a policy that the native engine or ONNX Runtime runs."""

import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from rollmq.learner.policies.specification import DEFAULT_ACTIVATION, actor_columns
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.policy_file import GraphInfo, MlpPolicy
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.spaces.layout import Arrays, Layout
from rollmq.schemas.spaces.sequences import SequenceLayout

if TYPE_CHECKING:
    import onnx

_LAYOUTS = "in_out", "out_in"


@dataclass(frozen=True, eq=False)
class Weights:
    """An MLP to publish: `[W1, b1, W2, b2, ...]`, and then for `Box` actions any log standard deviations.

    `layout` is "in_out" if a layer computes `x @ W + b`, and "out_in" if it computes `x @ W.T + b`. Without it, the
    shapes must allow only one of the two.
    """

    arrays: Sequence[Any]
    _: KW_ONLY
    activation: Literal["tanh", "relu"] = DEFAULT_ACTIVATION
    layout: Literal["in_out", "out_in"] | None = None

    def __post_init__(self) -> None:
        if self.activation not in ("tanh", "relu"):
            raise UsageError(f'`activation` is "tanh" or "relu", not {self.activation!r}. For others, publish ONNX.')
        if self.layout not in (None, *_LAYOUTS):
            raise UsageError(f'`layout` is "in_out" for x @ W, or "out_in" for x @ W.T, and not {self.layout!r}.')


def is_array_list(value: Any) -> bool:
    """As opposed to a list of policies."""
    return isinstance(value, list | tuple) and any(hasattr(item, "shape") for item in value)


@dataclass(frozen=True, eq=False)
class Mlp:
    """Checked weights. Each matrix is (inputs, outputs), and the last layer gives all the parameters."""

    info: GraphInfo
    layers: list[tuple[np.ndarray, np.ndarray]]
    relu: bool

    @property
    def widths(self) -> tuple[int, ...]:
        return len(self.layers[0][0]), *(len(bias) for _, bias in self.layers)


def checked_mlp(weights: Weights, info: GraphInfo) -> Mlp:
    layouts, arrays = PolicyLayouts(info.spaces), _as_arrays(weights.arrays)
    if sequences := [part.name for part in layouts.obs.parts if isinstance(part, SequenceLayout)]:
        raise UsageError(f"An MLP cannot read {sequences[0]}, whose size varies. Publish an ONNX file or a module.")
    action, own = layouts.action, actor_columns(layouts.action)
    log_stds = arrays[-1].ravel() if len(arrays) % 2 and len(own) < action.params_width else None
    in_layers = arrays if log_stds is None else arrays[:-1]
    ends = layouts.obs.feature_width, action.params_width if log_stds is None else len(own)
    readings = [
        layers
        for layout in _LAYOUTS
        if weights.layout in (None, layout) and (layers := _layers(in_layers, layout, *ends))
    ]
    if not readings or (log_stds is not None and len(log_stds) != action.params_width - len(own)):
        raise _misfit(arrays, weights.layout, layouts)
    if len(readings) > 1 and any(matrix.size > 1 for matrix in in_layers[::2]):
        raise UsageError(
            "All these matrices are square, so their shapes do not show which way round they are. Publish "
            'rollmq.Weights(arrays, layout="in_out") if a layer is x @ W + b, or layout="out_in" if it is x @ W.T + b.'
        )
    layers = readings[0]
    if log_stds is not None:  # they become outputs that have only a bias
        matrix = np.zeros((len(layers[-1][0]), action.params_width), np.float32)
        bias = np.zeros(action.params_width, np.float32)
        matrix[:, own], bias[own] = layers[-1]
        bias[np.setdiff1d(np.arange(action.params_width), own)] = log_stds
        layers[-1] = matrix, bias
    return Mlp(info, layers, weights.activation == "relu")


def _as_arrays(given: Any) -> Arrays:
    if not isinstance(given, list | tuple) or not all(hasattr(item, "shape") for item in given):
        raise UsageError("The weights must be one flat list of arrays: [W1, b1, W2, b2, ...].")
    arrays = []
    for index, item in enumerate(given):
        try:
            with np.errstate(over="ignore"):
                arrays.append(np.asarray(item).astype(np.float32, casting="same_kind"))
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(f"Array {index} of the weights cannot be read as floats: {error!s:.300}") from None
        if not np.isfinite(arrays[-1]).all():
            raise Error(f"Array {index} of the weights holds NaN or infinity, so they were not published.")
    return arrays


def _layers(arrays: Arrays, layout: str, inputs: int, outputs: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Empty unless the arrays make such a network in this layout."""
    matrices, biases = [array.T if layout == "out_in" else array for array in arrays[::2]], arrays[1::2]
    widths = [inputs, *(bias.size for bias in biases)]
    fit = [matrix.shape for matrix in matrices] == list(itertools.pairwise(widths)) and all(
        bias.ndim == 1 for bias in biases
    )
    return list(zip(matrices, biases, strict=True)) if fit and widths[-1] == outputs and min(widths) else []


def _misfit(arrays: Arrays, layout: str | None, layouts: PolicyLayouts) -> UsageError:
    inputs, width, outputs = layouts.obs.feature_width, layouts.action.params_width, len(actor_columns(layouts.action))
    first, last = (f"(H, {inputs})", f"({outputs}, H)") if layout == "out_in" else (f"({inputs}, H)", f"(H, {outputs})")
    text = (
        f"The arrays have the shapes {', '.join(str(array.shape) for array in arrays):.600}, which do not fit the env. "
    )
    text += (
        f"It needs one flat list with each layer's matrix and then its bias: {first}, (H,), ..., {last}, ({outputs},)"
    )
    text += "." if layout else ", or the same with every matrix transposed."
    if outputs < width:
        text += f" The log standard deviations follow as ({width - outputs},), unless the last layer gives all "
        text += f"{width} parameters."
    return UsageError(text)


def _feature_scales(obs: Layout) -> np.ndarray:
    return np.concatenate([np.full(leaf.feature_width, 1 / 255 if leaf.is_image else 1.0) for leaf in obs.leaves])


def for_native_engine(mlp: Mlp) -> MlpPolicy:
    from rollmq.native.mlp import layer_places, mlp_size  # the kernels may not have been built

    flat = np.zeros(mlp_size(mlp.widths), np.float32)
    for (matrix, bias), places in zip(mlp.layers, layer_places(mlp.widths), strict=True):
        places[0].view(flat)[:], places[1].view(flat)[:] = matrix.T, bias
    scales = _feature_scales(PolicyLayouts(mlp.info.spaces).obs)
    normaliser = np.stack([np.zeros_like(scales), scales, np.full_like(scales, np.inf)])
    units = np.array([[-np.inf], [np.inf], [1], [0]], np.float32).repeat(mlp.widths[-1], 1)
    return MlpPolicy(mlp.info, mlp.widths, mlp.relu, normaliser.tobytes(), flat.view(np.uint8).data, units.tobytes())


def as_onnx(mlp: Mlp) -> "onnx.ModelProto":
    """Like a model from elsewhere that takes flattened observations."""
    from onnx import helper

    from rollmq.learner.export.onnx_nodes import OPSET, add_node, name_value, port

    inputs, outputs = [port("features", np.float32, mlp.widths[:1])], [port("params", np.float32, mlp.widths[-1:])]
    graph = helper.make_graph([], "mlp", inputs, outputs)
    x = add_node(graph, "Mul", "features", _feature_scales(PolicyLayouts(mlp.info.spaces).obs).astype(np.float32))
    for index, (matrix, bias) in enumerate(mlp.layers):
        x = add_node(graph, "Relu" if mlp.relu else "Tanh", x) if index else x
        x = add_node(graph, "Gemm", x, matrix, bias)
    name_value(graph, x, "params")
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)])
