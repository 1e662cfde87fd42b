"""Finds at which batch sizes a graph from elsewhere gives each row the same bits, whatever rows are beside it."""

import math

import numpy as np
import onnx
from onnx import numpy_helper

from rollmq.learner.export.imported.onnx_graphs import tensors
from rollmq.learner.export.imported.onnx_inputs import FLOATS
from rollmq.learner.export.probe_rows import PAD_ROWS, batch_invariant_block
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.policy_file import Network
from rollmq.schemas.spaces.layout import Arrays

_ROUNDING = 0.1  # of the largest parameter. Half precision and quantisation stay below this.


def one_by_one(network: Network, inputs: Arrays, rows: int) -> np.ndarray:
    """The parameters for each observation without any other in its batch. The graph is declared with `rows` rows."""
    alone = ([array[index : index + 1] for array in inputs] for index in range(len(inputs[0])))
    return np.concatenate([network.in_blocks(row, rows or 1)[0] for row in alone])


def safe_blocks(network: Network, inputs: Arrays, rows: int, blocks: tuple[int, ...] | None = None) -> tuple[int, ...]:
    """The first of `blocks` that passes the trial, and those after it. A block of 0 stands for any batch size.

    Most graphs that are declared with a fixed number of rows run with any, and are far quicker for it.
    """
    blocks = (0, PAD_ROWS, rows or 1) if blocks is None else blocks
    alone = one_by_one(network, inputs, rows)
    for place, block in enumerate(blocks):
        if block == 1:
            return (1,)
        try:
            (together,) = network.in_blocks(inputs, block) if block else network.run(inputs)
            agreeing = _share_that_agrees(together, alone)
            if agreeing == 1 and batch_invariant_block(network, inputs, (block,)) == block:
                return blocks[place:]
        except Error:  # it has its own number of rows built in
            continue
        if block == rows and agreeing < 0.5:
            raise UsageError(
                "The graph's result for one observation depends on the others in its batch. Its first axis must be the "
                "rows, and batch normalisation must be in evaluation mode."
            )
    raise UsageError(
        f"The graph takes {rows} rows at a time, and rounds each in its own way. Export it for 1 row or any."
    )


def _share_that_agrees(together: np.ndarray, alone: np.ndarray) -> float:
    if together.shape != alone.shape:
        return 0.0
    scale = np.abs(alone[np.isfinite(alone)]).max(initial=1e-3)
    return float(np.isclose(together, alone, rtol=0, atol=_ROUNDING * scale, equal_nan=True).all(1).mean())


def with_other_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """A last layer that starts at or near zero would hide what the layers before it do."""
    copy, rng = onnx.ModelProto(), np.random.default_rng(0)
    copy.CopyFrom(model)
    for tensor in tensors(copy.graph):
        if tensor.data_type in FLOATS[:3] and len(tensor.dims) > 1 and all(tensor.dims):
            old = numpy_helper.to_array(tensor)
            is_table = old.any() and (len(old) == 1 or (old == old.round()).all())  # as of a normaliser, or a mask
            if not is_table:
                new = rng.standard_normal(old.shape) / math.sqrt(max(len(old), old.size // len(old)))
                new = np.where(old == 0, new, np.copysign(new, old))
                tensor.CopyFrom(numpy_helper.from_array(new.astype(old.dtype), tensor.name))
    return copy
