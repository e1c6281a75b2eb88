"""Searches one node's histogram for its best split, by XGBoost's rules."""

from typing import NamedTuple

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.compiling.compiler import compiled


class Rule(NamedTuple):
    """In the fixed point of the gradients."""

    l2: float
    lightest: float  # the least sum of hessians on either side
    longest_step: float  # or 0 for none


@compiled
def _fit(gradient: float, curvature: float, longest: float) -> float:
    """Returns twice the loss that a leaf saves with its best step, within the longest that is allowed."""
    if not longest:
        return gradient * gradient / curvature
    step = min(abs(gradient) / curvature, longest)
    return step * (2 * abs(gradient) - step * curvature)


@compiled
def _score(left: complex, total: complex, rule: Rule, best: float) -> float:
    """Returns how well the two sides fit, or 0 if one is too light or they fit clearly worse than `best`."""
    right, l2, longest = total - left, rule.l2, rule.longest_step
    if min(left.imag, right.imag) < rule.lightest:
        return 0.0
    ours, theirs = left.imag + l2, right.imag + l2
    # This spares most cuts the divisions.
    if left.real * left.real * theirs + right.real * right.real * ours < 0.999_999 * best * ours * theirs:
        return 0.0
    return _fit(left.real, ours, longest) + _fit(right.real, theirs, longest)


@compiled
def best_cut(
    sums: Floats, ends: Mask, starts: Ints, sizes: Ints, total: complex, rule: Rule
) -> tuple[float, int, int, bool, complex]:
    """Returns the gain, the input, the first code that goes right, whether gaps go left, and the left side's sums.

    Only the last bin of a cell is cut after, so it does not matter in which of its bins a cell's sums stand. A tie goes
    to the first input, the lowest cut, and gaps going left.
    """
    best, found = 0.0, (0, 0, True, 0j)
    for column in range(len(starts)):
        own, can_cut = sums[starts[column] : starts[column] + sizes[column]], ends[starts[column] :]
        left, gaps = 0j, complex(own[0, 0], own[0, 1]) * can_cut[0]
        for code in range(len(own)):
            left += complex(own[code, 0], own[code, 1])
            if not can_cut[code]:
                continue
            score = _score(left, total, rule, best)
            if score > best:
                best, found = score, (column, code + 1, True, left)
            score = _score(left - gaps, total, rule, best) if gaps != 0 else 0.0
            if score > best:
                best, found = score, (column, code + 1, False, left - gaps)
    return best - _fit(total.real, total.imag + rule.l2, rule.longest_step), found[0], found[1], found[2], found[3]
