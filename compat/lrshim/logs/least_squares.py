"""Gauss-Newton least squares, for the few settings that are recovered from a log."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lrshim.schedule.curve import Floats

Function = Callable[[Floats], Floats]


def jacobian(function: Function, x: Floats) -> Floats:
    """Return the Jacobian of `function` at x, by forward differences."""
    here, sizes = function(x), 1e-7 * np.maximum(np.abs(x), 1)
    return np.column_stack(
        [(function(x + size * axis) - here) / size for size, axis in zip(sizes, np.eye(len(x)), strict=True)]
    )


def solve(misfit: Function, x: Floats) -> Floats:
    """Return the x that minimises the sum of squares of `misfit(x)`, starting from the given x.

    The search stops once the sum is within rounding, or no longer shrinks.
    """
    residuals = misfit(x)
    for _ in range(40 if len(x) else 0):
        cost, slopes = residuals @ residuals, jacobian(misfit, x)
        if cost < 1e-6 or not np.isfinite(slopes).all():
            break
        # A column that is only rounding noise must not be scaled up into a direction to move in.
        scales = np.maximum(np.abs(x), 1)
        move = np.linalg.lstsq(slopes * scales, -residuals, rcond=1e-8)[0] * scales
        tries = ((x + move / 2**halvings, misfit(x + move / 2**halvings)) for halvings in range(10))
        better = next(((point, r) for point, r in tries if r @ r < cost), None)
        if better is None:
            break
        x, residuals = better
        if residuals @ residuals > 0.995 * cost:
            break
    return x
