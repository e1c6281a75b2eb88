"""Restricted cubic splines, which are cubic between their knots and straight beyond the outer two."""

import numpy as np

from fedstudy.arrays import Floats

FEWEST_KNOTS = 3  # with fewer, a restricted cubic spline is a straight line


def knot_quantiles(knots: int) -> Floats:
    """Returns the quantiles at which Harrell's rms places so many knots."""
    outer = 0.1 if knots == FEWEST_KNOTS else 0.05 if knots < 7 else 0.025
    return np.linspace(outer, 1 - outer, knots)


def pieces(values: Floats, knots: Floats, count: int) -> Floats:
    """Returns the spline's terms after the straight one, as [..., piece], on the scale that rms gives them.

    Knots that repeat count once. There are two pieces fewer than knots, and any others up to `count` are 0.
    """
    knots, found = np.unique(knots), np.zeros((*values.shape, count))
    if len(knots) >= FEWEST_KNOTS:
        cubes = np.maximum(values[..., None] - knots, 0) ** 3
        reach = (knots[-1] - knots[:-2]) / (knots[-1] - knots[-2])
        bends = cubes[..., :-2] - cubes[..., -2:-1] * reach + cubes[..., -1:] * (reach - 1)
        found[..., : len(knots) - 2] = bends / (knots[-1] - knots[0]) ** 2
    return found
