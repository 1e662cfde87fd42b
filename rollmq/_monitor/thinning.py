"""Fewer points of a curve, for a chart: what it shows stays in place as the curve grows, and no spike is lost."""

import math

import numpy as np

from rollmq._monitor.curves import Curve


def thinned(curve: Curve, points: int, start: float = -math.inf, stop: float = math.inf) -> Curve:
    """At most about that many of its own points between two steps, and the next one on either side.

    They are the lowest and the highest of each bin. The bins begin at step 0 and are a power of two wide, so they
    change only when the curve has doubled its length, and then two become one.
    """
    if (np.diff(curve[:, 0]) < 0).any():  # in a file that was edited
        curve = curve[np.argsort(curve[:, 0], kind="stable")]
    first, last = np.searchsorted(curve[:, 0], [start, stop])
    curve = curve[max(first - 1, 0) : last + 1]
    if len(curve) <= points:
        return curve
    steps, values = curve.T
    width = 2.0 ** math.ceil(math.log2(max(steps[-2] - steps[1], 1) / (points // 2 - 4)))
    starts = np.flatnonzero(np.diff(np.floor(steps / width), prepend=-1))
    chosen = [np.array([0, len(curve) - 1])]
    for extreme in (np.minimum, np.maximum):
        matches = np.flatnonzero(
            values == np.repeat(extreme.reduceat(values, starts), np.diff(starts, append=len(curve)))
        )
        chosen.append(matches[np.searchsorted(matches, starts)])
    return curve[np.unique(np.concatenate(chosen))]


def smoothed(curve: Curve, window: float) -> Curve:
    """Each value becomes the mean of the last ones: as many as the largest power of two within `window`.

    It adds in pairs, because a running total would lose all later values to one huge spike.
    """
    width = 1 << int(math.log2(max(window, 1)))
    sums, counts, shift = curve[:, 1] / width, np.minimum(np.arange(1, len(curve) + 1), width), 1
    while shift < width:
        sums = np.concatenate([sums[:shift], sums[shift:] + sums[:-shift]])
        shift *= 2
    return np.array([curve[:, 0], sums * (width / counts)]).T
