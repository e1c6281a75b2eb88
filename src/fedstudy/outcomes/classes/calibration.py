"""Logistic regressions of the outcome on the predicted logit, for many histograms at once.

Each takes the other classes' rows, the curve's own rows and the bins' logits, and gives [..., curve].
"""

import numpy as np
from scipy.special import expit

from fedstudy.arrays import Floats, Mask

# Newton's steps double the digits, so after a step that moves the logits this little, the error is near rounding.
_STEPS, _TOLERANCE = 60, 1e-6


def intercept(others: Floats, own: Floats, grid: Floats) -> Floats:
    """Returns calibration in the large: the shift of all logits that makes expected and observed cases agree."""
    rows, own, grid = _occupied(others + own, own, grid)
    cases = own.sum(axis=-1)
    defined = (cases > 0) & (others.sum(axis=-1) > 0)
    reach = np.abs(grid).max(initial=0) + 40
    shifts = np.full(cases.shape, np.nan)
    shifts[defined] = _shifts(rows[defined], cases[defined], _of_fits(grid, defined), reach)
    return shifts


def _shifts(rows: Floats, cases: Floats, logits: Floats, reach: float) -> Floats:
    """Returns the shift of each [fit, bin] histogram. Finished fits drop out, so a slow one costs little."""
    shift, low, high = np.zeros_like(cases), np.full_like(cases, -reach), np.full_like(cases, reach)
    shifts, open_fits, odds = shift.copy(), np.arange(len(rows)), _exp(-logits)
    for _ in range(_STEPS):
        # Within this reach no odds overflow, so the logits' own are found only once.
        risk = _risks(np.exp(-shift)[:, None] * odds if reach < 300 else _exp(-shift[:, None] - logits))
        expected = rows * risk
        excess = np.einsum("ij->i", expected) - cases
        step = excess / np.maximum(np.einsum("ij,ij->i", expected, np.subtract(1, risk, out=risk)), 1e-100)
        low, high = np.where(excess < 0, shift, low), np.where(excess > 0, shift, high)
        # Newton's step overshoots where risks are extreme, so bisect when it leaves the bracket.
        shift = np.where((low <= shift - step) & (shift - step <= high), shift - step, (low + high) / 2)
        shifts[open_fits], going = shift, np.abs(step) >= _TOLERANCE
        if not going.any():
            break
        if not going.all():
            rows, cases, shift, low, high, open_fits = (
                own[going] for own in (rows, cases, shift, low, high, open_fits)
            )
            logits, odds = (own[going] if own.ndim > 1 else own for own in (logits, odds))
    return shifts


def slope(others: Floats, own: Floats, grid: Floats) -> Floats:
    """Returns the slope, or NaN where none is finite because the scores are constant or separate the classes."""
    others, own, grid = _occupied(others, own, grid)
    lowest = [np.where(side > 0, grid, np.inf).min(axis=-1, initial=np.inf) for side in (others, own)]
    highest = [np.where(side > 0, grid, -np.inf).max(axis=-1, initial=-np.inf) for side in (others, own)]
    overlap = (lowest[0] < highest[1]) & (lowest[1] < highest[0])
    slopes = np.full(overlap.shape, np.nan)
    if overlap.any():
        slopes[overlap] = _newton((others + own)[overlap], own[overlap], _of_fits(grid, overlap))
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
    shared = logits.ndim == 1
    centred = logits - np.average(logits, axis=-1, weights=rows.sum(axis=0) if shared else rows, keepdims=True)
    powers = np.stack([np.ones_like(centred), centred, centred**2], axis=-2)

    def moments(weights: Floats) -> Floats:
        """Returns the sums [power, fit] of the weights times the powers of the logits."""
        return powers @ weights.T if shared else (powers @ weights[:, :, None])[..., 0].T

    observed = moments(cases)[:2].T
    level, tilt = np.log(observed[:, 0] / (rows - cases).sum(axis=1)), np.zeros(len(rows))
    slopes, open_fits = np.full(len(rows), np.nan), np.arange(len(rows))
    for _ in range(_STEPS):
        line = -np.column_stack([level, tilt])
        risk = _risks(_exp(line @ powers[:2] if shared else (line[:, None] @ powers[:, :2])[:, 0]))
        expected = rows * risk
        residual, tilted = observed.T - moments(expected)[:2]
        total, first, second = moments(np.multiply(expected, np.subtract(1, risk, out=risk), out=risk))
        total = np.maximum(total, 1e-100)
        middle = first / total
        spread = np.maximum(second - first * middle, 1e-100 + 1e-15 * second)
        turn = (tilted - residual * middle) / spread
        # A step is cut short if it would move the typical logit by more than 1.
        moved = np.abs(turn) * np.sqrt(spread / total)
        damping = 1 / np.maximum(moved, 1)
        level, tilt = level + damping * (residual / total - turn * middle), tilt + damping * turn
        done = np.maximum(moved, np.abs(residual) / total) <= _TOLERANCE
        slopes[open_fits[done]] = tilt[done]
        if done.all():
            break
        if done.any():
            rows, observed, level, tilt, open_fits = (own[~done] for own in (rows, observed, level, tilt, open_fits))
            powers = powers if shared else powers[~done]
    return slopes


def _exp(logs: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return np.exp(logs, out=logs)


def _risks(against: Floats) -> Floats:
    """Turns the odds against a case into risks, in place."""
    against += 1
    return np.reciprocal(against, out=against)


def _of_fits(grid: Floats, fits: Mask) -> Floats:
    """Returns the logits [fit, bin] of the marked fits, or just [bin] if all have the same."""
    if grid.size == grid.shape[-1]:
        return grid.ravel()
    return np.broadcast_to(grid, (*fits.shape, grid.shape[-1]))[fits]


def _occupied(one: Floats, other: Floats, grid: Floats) -> tuple[Floats, Floats, Floats]:
    axes = tuple(range(one.ndim - 1))
    used = one.any(axis=axes) | other.any(axis=axes)
    return (one, other, grid) if used.all() else (one[..., used], other[..., used], grid[..., used])
