"""Finds which part of the observation each input of a graph takes, and adds the nodes that feed it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper

from rollmq.learner.export.onnx_nodes import add_node, cast
from rollmq.schemas.policy_file import input_names
from rollmq.schemas.rows import MASK
from rollmq.schemas.spaces.layout import Layout
from rollmq.schemas.spaces.leaves import Leaf

FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


@dataclass(frozen=True)
class Feed:
    """What one input gets."""

    leaves: tuple[int, ...]  # several are joined
    one_hot: bool  # whether labels are encoded so
    shape: tuple[int, ...]  # in which -1 stands for the rows
    rows: int  # that the input is declared with, or 0 for any number


def match_inputs(ports: Sequence[onnx.ValueInfoProto], obs: Layout) -> dict[str, Feed]:
    """By the inputs' names. An input that fits nothing, or of which it is not clear what it means, is left out."""
    indices = range(len(obs.leaves))
    fits = {(port.name, i): feed for port in ports for i in indices if (feed := _feed(port, obs, (i,)))}
    names = [port.name for port in ports]
    named = _by_name(names, obs)
    if len(ports) == 1 and len(indices) > 1 and not fits.keys() & named.items():
        feed = _feed(ports[0], obs, joinable_leaves(obs))
        return {names[0]: feed} if feed else _by_shape(fits, {}, obs)
    if obs.space.kind == "tuple" and len(named) < len(indices) == len(ports):
        named = dict(zip(names, indices, strict=True))  # as the arguments of a function
    return {pair[0]: fits[pair] for pair in named.items() if pair in fits} | _by_shape(fits, named, obs)


def joinable_leaves(obs: Layout) -> tuple[int, ...]:
    """Those that one flat input holds, as for the built-in MLP. It has no text, and a sequence has no flat form."""
    return () if obs.masks else tuple(index for index, leaf in enumerate(obs.leaves) if leaf.feature_width)


def _by_name(names: list[str], obs: Layout) -> dict[str, int]:
    """An input may be called `goal`, `obs.goal`, `obs_goal` or `obs['goal']`."""

    def words(text: str) -> list[str]:
        return re.findall(r"[^\W_]+", re.sub(r":0$", "", text))

    keys, found = [words(input_name(leaf)) for leaf in obs.leaves], {}
    for name in names:
        endings = [index for index, key in enumerate(keys) if key and words(name)[-len(key) :] == key]
        longest = [index for index in endings if len(keys[index]) == max(len(keys[other]) for other in endings)]
        if len(longest) == 1:
            found[name] = longest[0]
    exact = {index for name, index in found.items() if words(name) == keys[index]}
    found = {name: index for name, index in found.items() if index not in exact or words(name) == keys[index]}
    found = {name: index for name, index in found.items() if list(found.values()).count(index) == 1}
    # Exporters number their inputs in ways of their own, so numbers count only if each leaf has its own.
    return {name: index for name, index in found.items() if len(found) == len(keys) or not keys[index][-1].isdigit()}


def _by_shape(fits: dict[tuple[str, int], Feed], named: dict[str, int], obs: Layout) -> dict[str, Feed]:
    """For the remaining leaves, if each of them has one input that fits it and nothing else.

    An action mask or a text needs no input.
    """
    pairs = [(name, index) for name, index in fits if name not in named and index not in named.values()]
    names, indices = [name for name, _ in pairs], [index for _, index in pairs]
    wanted = {index for index, leaf in enumerate(obs.leaves) if leaf.path != (MASK,) and leaf.feature_width}
    wanted -= set(named.values())
    if len(set(names)) < len(names) or len(set(indices)) < len(indices):
        pairs = [(name, index) for name, index in pairs if index in wanted]
    if len(dict(pairs)) == len({index for _, index in pairs}) == len(pairs) and wanted <= set(indices):
        return {pair[0]: fits[pair] for pair in pairs}
    return {}


def input_name(leaf: Leaf) -> str:
    return ".".join(map(str, leaf.path)) or "obs"


def _feed(port: onnx.ValueInfoProto, obs: Layout, indices: tuple[int, ...]) -> Feed | None:
    leaves, tensor = [obs.leaves[index] for index in indices], port.type.tensor_type
    if (
        not leaves
        or not port.type.HasField("tensor_type")
        or not all(_holds(tensor.elem_type, leaf) for leaf in leaves)
    ):
        return None
    forms = [(False, leaves[0].shape)] if len(leaves) == 1 else []
    if len(leaves) > 1 or leaves[0].categorical:
        forms.append((True, (sum(leaf.feature_width for leaf in leaves),)))
    if not tensor.HasField("shape"):
        return Feed(indices, forms[0][0], (-1, *forms[0][1]), 0)
    dims = [dim.dim_value if dim.dim_value > 0 else -1 for dim in tensor.shape.dim]
    readings = [(dims[1:], max(dims[0], 0))] if dims else []
    readings.insert(len(dims) and dims[0] <= 1, (dims, -1))  # as one observation, without an axis for the rows
    for declared, rows in readings:
        for one_hot, shape in forms:
            if (found := _as_declared(shape, declared)) is not None:
                return Feed(indices, one_hot, found if rows < 0 else (-1, *found), abs(rows))
    return None


def _as_declared(shape: tuple[int, ...], declared: list[int]) -> tuple[int, ...] | None:
    """Flattening it, or adding or removing axes of length 1, keeps its meaning. Another order of its axes does not."""
    flat = (math.prod(shape),)
    for form in (shape, flat):
        if len(form) == len(declared) and all(dim in (-1, size) for dim, size in zip(declared, form, strict=True)):
            return form
        if [dim for dim in declared if dim != 1] == [size for size in form if size != 1]:
            return tuple(declared)
    return None


def _holds(elem_type: int, leaf: Leaf) -> bool:
    if elem_type in FLOATS:
        return True
    dtype: np.dtype = helper.tensor_dtype_to_np_dtype(elem_type) if elem_type else np.dtype(object)
    if leaf.dtype.kind not in "biu" or dtype.kind not in "biu":
        return False
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= int(leaf.low.min()) and int(leaf.high.max()) <= high


def add_feed(graph: onnx.GraphProto, feed: Feed, obs: Layout, elem_type: int) -> str:
    names, parts = input_names(len(obs.leaves), 0), []
    for index in feed.leaves:
        leaf, value = obs.leaves[index], names[index]
        value = add_node(graph, "Reshape", value, np.array([-1, leaf.size], np.int64))
        if feed.one_hot and leaf.categorical:
            entries, labels = (values.astype(np.int64) for values in leaf.one_hot_columns)
            value = add_node(
                graph, "Equal", add_node(graph, "Gather", cast(graph, value, np.int64), entries, axis=1), labels
            )
        parts.append(add_node(graph, "Cast", value, to=elem_type))
    joined = add_node(graph, "Concat", *parts, axis=1) if len(parts) > 1 else parts[0]
    return add_node(graph, "Reshape", joined, np.array(feed.shape, np.int64))
