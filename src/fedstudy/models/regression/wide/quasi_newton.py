"""The steps of L-BFGS under a ridge, and of its proximal form under a lasso (Lee, Sun and Saunders 2014).

The curvature comes from how the gradient has changed over the last steps. It is kept without the penalty, so what one
penalty's fit has learnt serves the next. No step depends on the slopes' order, nor a ridge's on how they are turned.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask

_TURNS = 25  # of the lasso's inner loop, which needs no site. A step that is cut short still goes downhill
_ENTERING = 50  # the fewest slopes that may leave 0 in one step


class Penalty(NamedTuple):
    l2: float
    l1: float


class Curvature:
    """What the gradients have shown of one loss."""

    def __init__(self, penalised: Mask, guess: Floats, kept: int) -> None:
        """`guess` [parameter] is the size of each second derivative, roughly. It remembers `kept` steps."""
        self._penalised, self._guess = penalised, guess
        self._seen: deque[tuple[Floats, Floats]] = deque(maxlen=kept)
        self._pairs: deque[tuple[Floats, Floats, float]] = deque(maxlen=kept)
        self._l2 = 0.0

    def learn(self, step: Floats, change: Floats) -> None:
        """Takes in the change in the loss's gradient over a step."""
        self._seen.append((step, change))
        self._hold(step, change)

    def _hold(self, step: Floats, change: Floats) -> None:
        held = change + self._l2 * self._penalised * step
        if (bend := float(step @ held)) > 1e-10 * (step**2 @ self._guess):
            self._pairs.append((step, held, bend))

    def step(self, point: Floats, gradient: Floats, penalty: Penalty) -> tuple[Floats, float]:
        """Returns the step to the penalised minimum of the quadratic, and twice the gain that it promises."""
        if penalty.l2 != self._l2:
            self._l2 = penalty.l2
            self._pairs.clear()
            for step, change in self._seen:
                self._hold(step, change)
        gradient, lasso = gradient + penalty.l2 * self._penalised * point, np.where(self._penalised, penalty.l1, 0.0)
        diagonal = self._guess + penalty.l2 * self._penalised
        if self._pairs:
            last, change, bend = self._pairs[-1]
            diagonal = diagonal * ((change**2 / diagonal) @ (last != 0) / bend)
        if not penalty.l1:
            step = -self._solved(gradient, diagonal)
            return step, -float(gradient @ step)
        step = self._lasso_step(point, gradient, diagonal, lasso)
        return step, -_first_order(point, step, gradient, lasso)

    def _solved(self, gradient: Floats, diagonal: Floats) -> Floats:
        from scipy.linalg.blas import daxpy, ddot

        found, amounts = gradient.copy(), []
        for step, change, bend in reversed(self._pairs):
            amounts.append(ddot(step, found) / bend)
            found = daxpy(change, found, a=-amounts[-1])
        found /= diagonal
        for step, change, bend in self._pairs:
            found = daxpy(step, found, a=amounts.pop() - ddot(change, found) / bend)
        return found

    def _lasso_step(self, point: Floats, gradient: Floats, diagonal: Floats, lasso: Floats) -> Floats:
        """Moves the slopes that are not 0, and those of the rest that are pulled hardest."""
        free = (point != 0) | (lasso == 0)
        pulls = np.where(free, 0, np.abs(gradient) - lasso)
        entering = min(max(int(free.sum()), _ENTERING), len(point) - 1)
        # Copies of a column enter together, whatever the rounding.
        moving = np.flatnonzero(free | (pulls > max(np.partition(pulls, -entering - 1)[-entering - 1] * (1 - 1e-9), 0)))
        factors, signs = self._factors(diagonal, moving)
        step = np.zeros(len(point))
        step[moving] = _minimised(point[moving], gradient[moving], diagonal[moving], factors, signs, lasso[moving])
        return step

    def _factors(self, diagonal: Floats, moving: Ints) -> tuple[Floats, Floats]:
        """Returns F [factor, parameter] and signs such that BFGS's matrix is the diagonal + F' diag(signs) F."""
        seen = np.zeros(len(diagonal), dtype=bool)
        seen[moving] = True
        for step, _, _ in self._pairs:
            seen |= step != 0
        places = np.flatnonzero(seen)
        factors, signs = np.zeros((2 * len(self._pairs), len(places))), np.tile([1.0, -1.0], len(self._pairs))
        for at, (whole, change, bend) in enumerate(self._pairs):
            step, earlier = whole[places], factors[: 2 * at]
            pushed = diagonal[places] * step + (earlier @ step * signs[: 2 * at]) @ earlier
            if (expected := pushed @ step) > 0:
                factors[2 * at], factors[2 * at + 1] = change[places] / np.sqrt(bend), pushed / np.sqrt(expected)
        return factors[:, places.searchsorted(moving)], signs


def _first_order(point: Floats, step: Floats, gradient: Floats, lasso: Floats) -> float:
    """Returns the change in the loss's tangent plus the lasso. A tiny step keeps its digits."""
    stays = point * (point + step) > 0
    return float(gradient @ step + lasso @ np.where(stays, np.sign(point) * step, np.abs(point + step) - np.abs(point)))


def _minimised(
    point: Floats, gradient: Floats, diagonal: Floats, factors: Floats, signs: Floats, lasso: Floats
) -> Floats:
    """Returns the step to the minimum of a quadratic plus a lasso, by Newton's steps that stop each slope at 0."""

    def pushed(step: Floats) -> Floats:
        return np.asarray(diagonal * step + (factors @ step * signs) @ factors)

    step, gained = np.zeros(len(point)), 0.0
    for _ in range(_TURNS):
        at, slope = point + step, gradient + pushed(step)
        side = np.where(at != 0, np.sign(at), -np.sign(slope))
        free = (at != 0) | (np.abs(slope) > lasso)
        pull, own = np.where(free, -slope - lasso * side, 0) / diagonal, factors[:, free]
        scaled, move = own / diagonal[free], pull.copy()
        move[free] -= np.linalg.solve(np.diag(signs) + scaled @ own.T, own @ pull[free]) @ scaled
        for _ in range(30):
            crosses = ((at + move) * side < 0) & (lasso > 0)
            taken = np.where(crosses, -at, move)
            if (gain := -_first_order(at, taken, slope, lasso) - float(taken @ pushed(taken)) / 2) > 0:
                break
            move /= 2
        else:
            break
        step, gained = np.where(crosses, -point, step + taken), gained + gain
        if gain < 1e-3 * gained:
            break
    return step
