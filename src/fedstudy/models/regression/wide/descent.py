"""The coordinator's half of one trial's fit from gradients: it chooses the penalties, and then fits all rows.

A fit is a generator that yields what to `Ask` of the sites and is sent their total, so that many trials share each
round trip. The folds' fits are minimised as one sum, so no fold has a loss of its own.
"""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedstudy.arrays import Floats, Mask
from fedstudy.data.cohort.splits import CROSS_FIT_GROUPS as FOLDS
from fedstudy.models.regression.wide.quasi_newton import Curvature, Penalty

KEPT_STEPS = 50  # for the folds, or under a lasso. A ridge on all rows is one fit, and has room for more
MOST_PASSES = 500  # for one trial, which a site holds the coordinator to
_CHOOSING_PASSES = 200  # of those, the most that choose the penalties
_CONVERGED, _SETTLED = 1e-13, 1e-8  # twice the gain in log-likelihood that one more step promises
_ROUGHLY = 2e-5  # the same for the folds' fits, as a share of their loss
_RIDGES, _LASSOS = 2, 4  # sizes to a decade. On a grid, rounding does not change the choice


class Ask(NamedTuple):
    points: Floats  # [fit, parameter]: one for each fold, or one for all rows
    widenings: int  # how often the family's bound on an overshoot has been lifted


class Answer(NamedTuple):
    loss: float
    gradient: Floats  # [fit, parameter]: the loss's
    held_out: float  # the loss of each patient under the fit that left them out
    beyond: bool  # whether the bound on an overshoot changed the loss


class Found(NamedTuple):
    point: Floats
    penalty: Penalty
    converged: bool
    passes: int


class _At(NamedTuple):
    point: Floats  # all fits' parameters, in one vector
    answer: Answer


@dataclass
class Descent:
    start: Floats  # [parameter]: the null model
    penalised: Mask
    restarted: Mask  # the dispersions, which would stay at 0 if the fit of all rows began there
    information: float  # about the second derivative of the loss by an intercept
    spread: float  # a row's squared inputs, added up, on average
    slopes: int  # in one linear predictor
    passes: int = 0
    widenings: int = 0

    def fit(self, l2: float | None, l1: float | None, has_folds: bool) -> Generator[Ask, Answer, Found]:
        """Chooses each penalty that is None. Without folds, it takes one that suits a weak signal."""
        if has_folds:
            penalty, folds = yield from self._chosen(l2, l1)
            point = np.where(self.restarted, self.start, folds.reshape(FOLDS, -1).mean(axis=0))
        else:
            # The first gradient has secret weights, so it only gives a direction.
            first = yield from self._at(self.start)
            usual = Penalty(_size(self._pilot, _RIDGES), _size(self._strongest_lasso(first) - 1, _LASSOS))
            penalty = Penalty(usual.l2 if l2 is None else l2, usual.l1 * (l2 is not None) if l1 is None else l1)
            step, _ = self._curvature(1, 0).step(self.start, first.answer.gradient.ravel(), penalty)
            point = self.start + step / self.slopes
        at, curvature = (yield from self._at(point)), self._curvature(1, KEPT_STEPS * (1 if penalty.l1 else 3))
        at, gain = yield from self._minimised(at, curvature, penalty, MOST_PASSES)
        converged = gain < _SETTLED and not at.answer.beyond
        return Found(at.point, penalty, converged, self.passes)

    @property
    def _pilot(self) -> int:
        """The place on the grid of a ridge that expects a linear predictor with an SD of about 1."""
        return _place(self.spread, _RIDGES)

    def _strongest_lasso(self, null: _At) -> int:
        """Returns the place on the grid of the strongest lasso that leaves a slope."""
        return _place(float(np.abs(null.answer.gradient[:, self.penalised]).max(initial=0)), _LASSOS)

    def _chosen(self, l2: float | None, l1: float | None) -> Generator[Ask, Answer, tuple[Penalty, Floats]]:
        """Returns the penalties with the lowest held-out loss, and the folds' fits under them."""
        null, curvature = (yield from self._at(np.tile(self.start, FOLDS))), self._curvature(FOLDS, KEPT_STEPS)
        tried: dict[Penalty, _At] = {}

        def best() -> Penalty:
            return min(tried, key=lambda one: tried[one].answer.held_out)

        def walk(at: _At, penalties: Iterable[Penalty], patience: int) -> Generator[Ask, Answer, None]:
            """Starts each fit from the last, until the held-out loss has stopped falling."""
            lowest, worse = at.answer.held_out if at is not null else np.inf, 0
            for penalty in penalties:
                if worse == patience or self.passes >= _CHOOSING_PASSES:
                    return
                at, _ = yield from self._minimised(at, curvature, penalty, _CHOOSING_PASSES, roughly=True)
                tried[penalty], falls = at, at.answer.held_out < lowest * (1 - 1e-3) - 1e-3
                lowest, worse = min(lowest, at.answer.held_out), 0 if falls else worse + 1

        if l2 is None:
            # The strongest ridge still leaves about one slope's worth, so a weak signal keeps its order of patients.
            top, pilot = _place(self.spread * self.information, _RIDGES), self._pilot
            weaker, stronger = (
                [Penalty(_size(place, _RIDGES), l1 or 0.0) for place in places]
                for places in (range(pilot, pilot - 6 * _RIDGES, -1), range(pilot + 1, top + 1))
            )
            yield from walk(null, weaker, patience=1)
            if best() == weaker[0]:
                yield from walk(tried[weaker[0]], stronger, patience=1)
        if l1 is None:
            # Beside a lasso, a ridge has less to do than it had alone.
            ridge, top = best().l2 / 10 if l2 is None else l2, self._strongest_lasso(null)
            places = range(top, top - 3 * _LASSOS, -1)
            yield from walk(null, (Penalty(ridge, _size(place, _LASSOS)) for place in places), patience=2)
        return best(), tried[best()].point

    def _curvature(self, fits: int, kept: int) -> Curvature:
        guess = self.information * np.where(self.penalised, self.spread / self.slopes, 1)
        return Curvature(np.tile(self.penalised, fits), np.tile(guess, fits), kept)

    def _at(self, point: Floats) -> Generator[Ask, Answer, _At]:
        self.passes += 1
        return _At(point, (yield Ask(point.reshape(-1, len(self.start)), self.widenings)))

    def _minimised(
        self, at: _At, curvature: Curvature, penalty: Penalty, most: int, roughly: bool = False
    ) -> Generator[Ask, Answer, tuple[_At, float]]:
        """Returns the last point that lowered the penalised loss, and twice the gain that is still promised."""
        penalised = np.tile(self.penalised, len(at.point) // len(self.start))

        def loss_of(one: _At) -> float:
            slopes = one.point[penalised]
            return float(one.answer.loss + penalty.l2 * (slopes @ slopes) / 2 + penalty.l1 * np.abs(slopes).sum())

        seen, last = at, np.inf  # `at` can lie between two points that the sites have seen
        while True:
            loss = loss_of(at)
            step, gain = curvature.step(at.point, at.answer.gradient.ravel(), penalty)
            # One short step can be chance, where the curvature is not yet known.
            is_done = max(gain, last) < (_ROUGHLY * abs(loss) if roughly else _CONVERGED) or gain < _CONVERGED**2
            if self.passes >= most or (is_done and (roughly or not at.answer.beyond)):
                return at, gain
            if is_done:
                self.widenings += 1
                at = seen = yield from self._at(at.point)
                last = np.inf
                continue
            # The loss of many rows has fewer right digits than their gradient.
            promised, rounding, after = gain, 1e-12 * abs(loss), (yield from self._at(at.point + step))
            change, rise = (after.answer.gradient - at.answer.gradient).ravel(), loss_of(after) - loss
            bend = float(step @ change + penalty.l2 * (step[penalised] @ step[penalised]))
            is_parabola = bend > 0 and abs(rise + gain - bend / 2) < 0.1 * min(bend, gain) + rounding
            if is_parabola and not (roughly or penalty.l1):
                # Its lowest point needs no pass of its own, and makes the steps conjugate.
                curvature.learn(step, change)
                at, seen, last = _between(at, after, min(gain / bend, 1.9)), after, gain
                continue
            if rise > rounding and at is not seen:
                at, last = seen, np.inf
                continue
            while rise > rounding - 1e-4 * promised:
                if self.passes >= most:
                    return at, gain
                share = min(max(promised / (2 * (rise + promised)), 0.05), 0.5)
                step, promised = step * share, promised * share
                after = yield from self._at(at.point + step)
                rise = loss_of(after) - loss
            curvature.learn(step, (after.answer.gradient - at.answer.gradient).ravel())
            at, seen, last = after, after, gain


def _between(start: _At, end: _At, share: float) -> _At:
    """Returns the point at this share of a step, with the loss and gradient that a parabola has there."""
    step, change = end.point - start.point, end.answer.gradient - start.answer.gradient
    loss = end.answer.loss + (share - 1) * step @ (end.answer.gradient + (share - 1) / 2 * change).ravel()
    answer = end.answer._replace(loss=float(loss), gradient=start.answer.gradient + share * change)
    return _At(start.point + share * step, answer)


def _place(size: float, to_a_decade: int) -> int:
    return int(np.floor(to_a_decade * np.log10(max(size, 1e-6)) + 1e-6))


def _size(place: int, to_a_decade: int) -> float:
    return float(10 ** (place / to_a_decade))
