"""Finds the distribution's parameters among the outputs of a graph, and adds the nodes that make `params` of them."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from rollmq.learner.export.onnx_nodes import add_node
from rollmq.schemas.spaces.heads import CategoricalHead, GaussianHead
from rollmq.schemas.spaces.layout import Layout

_PARAMS = re.compile(r"params|parameters|logits?|dist_inputs")
_OTHER = re.compile(r"(?<![a-z])(?<!q_)(values?|vf|critic|log_?p(rob)?s?|entropy)(?![a-z])")
_MEANS = re.compile(r"(?<![a-z])(means?|mu|loc)(?![a-z])")
_LOG_STDS = re.compile(r"log_?(std|sigma|scale)")
_LEAST_PROBABILITY = 1e-37


@dataclass(frozen=True)
class Selection:
    outputs: tuple[str, ...]  # the parameters, or the means and the log standard deviations
    are_probabilities: bool = False


def select_outputs(
    results: Mapping[str, np.ndarray], rows: int, action: Layout, with_exp: Collection[str]
) -> list[Selection]:
    """Every reading that is as good as the best one.

    `results` has what each output gave for so many rows. Those in `with_exp` may have passed through a softmax.
    """
    shapes: list[tuple[int, ...]] = [(rows, action.params_width)]
    head, *more = action.heads
    if isinstance(head, CategoricalHead) and not more and len(set(head.leaf.counts)) == 1:
        shapes.append((rows, head.leaf.size, head.leaf.counts[0]))
    fitting = [
        Selection((name,), name in with_exp and _are_probabilities(value.reshape(rows, -1), action))
        for name, value in results.items()
        if _has_shape(value, *shapes)
    ]
    if not fitting and isinstance(head, GaussianHead) and not more:
        shapes = [(rows, head.leaf.size), (rows, *head.leaf.shape)]
        means = [name for name, value in results.items() if _MEANS.search(name.lower()) and _has_shape(value, *shapes)]
        shapes += [shape[1:] for shape in shapes]  # these may be the same for all rows
        stds = [
            name for name, value in results.items() if _LOG_STDS.search(name.lower()) and _has_shape(value, *shapes)
        ]
        return [Selection((mean, std)) for mean in means for std in stds]

    def rank(one: Selection) -> tuple[bool, ...]:
        name = one.outputs[0].lower()
        return name == "params", bool(_PARAMS.search(name)), not _OTHER.search(name), not one.are_probabilities

    return [one for one in fitting if rank(one) == max(map(rank, fitting))]


def _has_shape(value: np.ndarray, *shapes: tuple[int, ...]) -> bool:
    return any(value.squeeze().shape == tuple(size for size in shape if size != 1) for shape in shapes)


def _are_probabilities(values: np.ndarray, action: Layout) -> bool:
    choices = [choice for head in action.heads if isinstance(head, CategoricalHead) for choice in head.choices]
    sums = [values[:, choice].sum(1) for choice in choices]
    return bool(action.mask_width and (values >= 0).all() and np.allclose(sums, 1, atol=2e-3))


def add_params(graph: onnx.GraphProto, values: list[str], are_probabilities: bool, action: Layout) -> str:
    shape = np.array([-1, action.params_width // len(values)], np.int64)
    params, *log_stds = (add_node(graph, "Reshape", value, shape) for value in values)
    if log_stds:
        for_each_row = add_node(graph, "Expand", log_stds[0], add_node(graph, "Shape", params))
        return add_node(graph, "Concat", params, for_each_row, axis=1)
    if are_probabilities:
        return add_node(graph, "Log", add_node(graph, "Add", params, np.float32(_LEAST_PROBABILITY)))
    return params


def describe_params(action: Layout) -> str:
    """For messages."""
    parts = []
    for head in action.heads:
        size, whose = head.leaf.size, f" for {head.leaf.name}" * (len(action.heads) > 1)
        gaussian = f"{size} mean{'s' * (size > 1)} and then {size} log standard deviation{'s' * (size > 1)}"
        parts.append(
            (gaussian if isinstance(head, GaussianHead) else f"{head.width} logit{'s' * (head.width > 1)}") + whose
        )
    return ", then ".join(parts)
