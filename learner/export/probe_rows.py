"""Made-up observations on which an export is tried, and the trial of whether a row's bits depend on its batch."""

import numpy as np

from rollmq.schemas.policy_file import Network
from rollmq.schemas.spaces.layout import Arrays, Layout

PROBE_ROWS = 35
PAD_ROWS = 16


def probe_observations(obs: Layout, rng: np.random.Generator) -> Arrays:
    inputs = []
    for leaf in obs.leaves:
        shape = (PROBE_ROWS, *leaf.shape)
        if leaf.dtype.kind == "f":
            inputs.append(np.clip(rng.standard_normal(shape), leaf.low, leaf.high).astype(leaf.dtype))
        else:
            low, high = leaf.low.astype(np.float64).clip(-255), leaf.high.astype(np.float64)
            span = np.minimum(high - low, 255) + 1
            inputs.append(np.minimum(np.floor(low + rng.random(shape) * span), high).astype(leaf.dtype))
    return inputs


def batch_invariant_block(network: Network, inputs: Arrays, blocks: tuple[int, ...]) -> int:
    """The first of these batch sizes, 0 being any, at which a row's bits do not depend on its company; or else 1."""

    def run(start: int, stop: int, block: int) -> Arrays:
        part = [array[start:stop] for array in inputs]
        return network.in_blocks(part, block) if block else network.run(part)

    spans = [(count, 2 * count) for count in (1, 2, 3, 4, 5, 7, 8, 13, 16)] + [(34, 35), (1, 33)]
    for block in blocks:
        whole = run(0, PROBE_ROWS, block)
        if all(np.array_equal(a, b[i:j]) for i, j in spans for a, b in zip(run(i, j, block), whole, strict=True)):
            return block
    return 1
