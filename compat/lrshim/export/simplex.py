"""Nelder-Mead minimisation, for the four numbers that an inexact export tunes.

scipy also has this algorithm, but would be by far lrshim's largest dependency.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lrshim.schedule.curve import Floats


def minimise(cost: Callable[[Floats], float], start: Floats, step: float, rounds: int) -> Floats:
    """Return the point of lowest cost found in at most `rounds` rounds, from a simplex of side `step` at `start`."""
    points = [start, *(start + step * axis for axis in np.eye(len(start)))]
    simplex = [(cost(point), point) for point in points]
    for _ in range(rounds):
        simplex.sort(key=lambda corner: corner[0])
        (lowest, best), (highest, worst) = simplex[0], simplex[-1]
        if highest - lowest <= 1e-3 * lowest:
            break
        centre = np.mean([point for _, point in simplex[:-1]], axis=0)
        mirrored = 2 * centre - worst
        tried = (cost(mirrored), mirrored)
        if not lowest <= tried[0] < simplex[-2][0]:
            point = 3 * centre - 2 * worst if tried[0] < lowest else (centre + worst) / 2
            tried = min(tried, (cost(point), point), key=lambda corner: corner[0])
        if tried[0] < highest:
            simplex[-1] = tried
        else:
            simplex = [(cost(point), point) for point in ((best + point) / 2 for _, point in simplex)]
    return min(simplex, key=lambda corner: corner[0])[1]
