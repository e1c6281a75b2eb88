"""Logistic regressions of the outcome on the predicted logit, for many histograms at once.

Each takes the other classes' rows, the curve's own rows and the bins' logits, and gives [..., curve].
"""

import numpy as np
from scipy.special import expit

from fedstudy.arrays import Floats

_STEPS, _TOLERANCE = 60, 1e-8


def intercept(others: Floats, own: Floats, grid: Floats) -> Floats:
    """Returns calibration in the large: the shift of all logits that makes expected and observed cases agree."""
    others, own, grid = _occupied(others, own, grid)
    rows, cases = others + own, own.sum(axis=-1)
    defined = (cases > 0) & (others.sum(axis=-1) > 0)
    reach = np.abs(grid).max(initial=0) + 40
    shift, low, high = np.zeros_like(cases), np.full_like(cases, -reach), np.full_like(cases, reach)
    for _ in range(_STEPS):
        risk = expit(grid + shift[..., None])
        excess = np.where(defined, (rows * risk).sum(axis=-1) - cases, 0)
        step = excess / np.maximum((rows * risk * (1 - risk)).sum(axis=-1), 1e-100)
        low, high = np.where(excess < 0, shift, low), np.where(excess > 0, shift, high)
        # Newton's step overshoots where risks are extreme, so bisect when it leaves the bracket.
        shift = np.where((low <= shift - step) & (shift - step <= high), shift - step, (low + high) / 2)
        if np.abs(step).max() < _TOLERANCE:
            break
    return np.where(defined, shift, np.nan)


def slope(others: Floats, own: Floats, grid: Floats) -> Floats:
    """Returns the slope, or NaN where none is finite because the scores are constant or separate the classes."""
    others, own, grid = _occupied(others, own, grid)
    lowest = [np.where(side > 0, grid, np.inf).min(axis=-1, initial=np.inf) for side in (others, own)]
    highest = [np.where(side > 0, grid, -np.inf).max(axis=-1, initial=-np.inf) for side in (others, own)]
    overlap = (lowest[0] < highest[1]) & (lowest[1] < highest[0])
    slopes = np.full(overlap.shape, np.nan)
    slopes[overlap] = _newton((others + own)[overlap], own[overlap], np.broadcast_to(grid, own.shape)[overlap])
    return slopes


def intercept_gradient(others: Floats, own: Floats, grid: Floats) -> tuple[Floats, Floats]:
    """Returns what one more row of either side, in each bin, would add."""
    risk = expit(grid + intercept(others, own, grid)[..., None])
    information = ((others + own) * risk * (1 - risk)).sum(axis=-1, keepdims=True)
    return -risk / information, (1 - risk) / information


def slope_gradient(others: Floats, own: Floats, grid: Floats) -> tuple[Floats, Floats]:
    tilted = np.nan_to_num(slope(others, own, grid))[..., None] * grid
    risk = expit(tilted + intercept(others, own, tilted)[..., None])
    weight = (others + own) * risk * (1 - risk)
    away = grid - (weight * grid).sum(axis=-1, keepdims=True) / weight.sum(axis=-1, keepdims=True)
    lever = away / (weight * away**2).sum(axis=-1, keepdims=True)
    return -risk * lever, (1 - risk) * lever


def _newton(rows: Floats, cases: Floats, logits: Floats) -> Floats:
    """Returns the slope of each [fit, bin] histogram. Finished fits drop out, so a slow one costs little."""
    centred = logits - ((rows * logits).sum(axis=1) / rows.sum(axis=1))[:, None]
    level, tilt = np.log(cases.sum(axis=1) / (rows - cases).sum(axis=1)), np.zeros(len(rows))
    slopes, open_fits = np.full(len(rows), np.nan), np.arange(len(rows))
    for _ in range(_STEPS):
        risk = expit(level[:, None] + tilt[:, None] * centred)
        residual, weight = cases - rows * risk, rows * risk * (1 - risk)
        total = np.maximum(weight.sum(axis=1), 1e-100)
        middle = (weight * centred).sum(axis=1) / total
        away = centred - middle[:, None]
        spread = np.maximum((weight * away * away).sum(axis=1), 1e-100)
        turn = (residual * away).sum(axis=1) / spread
        # A step is cut short if it would move the typical logit by more than 1.
        damping = 1 / np.maximum(np.abs(turn) * np.sqrt(spread / total), 1)
        level, tilt = level + damping * (residual.sum(axis=1) / total - turn * middle), tilt + damping * turn
        done = np.abs(turn) <= _TOLERANCE * np.maximum(np.abs(tilt), 1)
        slopes[open_fits[done]] = tilt[done]
        if done.all():
            break
        if done.any():
            rows, cases, centred, level, tilt, open_fits = (
                array[~done] for array in (rows, cases, centred, level, tilt, open_fits)
            )
    return slopes


def _occupied(others: Floats, own: Floats, grid: Floats) -> tuple[Floats, Floats, Floats]:
    used = (others + own).reshape(-1, grid.shape[-1]).any(axis=0)
    return others[..., used], own[..., used], grid[..., used]
