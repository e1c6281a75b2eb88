"""Cox's sums where each site has its own baseline. They rest on the site's own risk sets, so no time leaves it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import Floats, Ints, rows_of_each
from fedstudy.models.regression.derivatives import Derivatives, Point, summed
from fedstudy.models.summed import TrainingRows
from fedstudy.models.survival.partial_likelihood import Stratum, information, strata
from fedstudy.models.survival.proportional_hazards import TrendSums
from fedstudy.outcomes.survival.survival_outcome import ENTRY, TIME
from fedstudy.preprocess.follow_up.baseline_hazard import TimeScale
from fedstudy.preprocess.follow_up.risk_sets import RiskSets


@dataclass(frozen=True)
class BySite:
    """One site's rows, or the pool's, at one point."""

    point: Point
    columns: Floats
    rows: TrainingRows
    efron: bool

    def derivatives(self) -> Derivatives:
        point, rows, (causes, width) = self.point, self.rows, self.point.parameters.shape
        gradient, hessian, loss = np.zeros((causes, width)), np.zeros((causes, width, causes, width)), 0.0
        scores = np.zeros((len(self.columns), causes, width)) if point.clustered else None
        for cause, own, _, stratum in self._strata(self._weights * (1 if point.passes else rows.secret_weights())):
            held = information(stratum.squares(), stratum.means.T @ stratum.means)
            hessian[cause, :, cause] += held
            gradient[cause] += stratum.gradient() * (np.diag(held) > 0)
            loss += stratum.loss_of_events + stratum.ties.loss
            if scores is not None:
                scores[own, cause] += stratum.scores(stratum.means)
        if not point.passes:
            loss = sum(stratum.loss_of_events + stratum.ties.loss for *_, stratum in self._strata(self._weights))
        size = causes * width
        by_row = None if scores is None else scores.reshape(len(scores), size)
        return summed(rows, loss, gradient.ravel(), hessian.reshape(size, size), by_row)

    def trends(self, scale: TimeScale) -> TrendSums:
        sums = TrendSums.none(*self.point.parameters.shape)
        for cause, _, times, stratum in self._strata(self._weights):
            trend, means = scale.at(cause, times), stratum.means
            sums.trend_scores[cause] += [stratum.gradient(), stratum.gradient(trend)]
            for power in range(3):
                products = means.T * trend[stratum.ties.steps_of_means] ** power @ means
                sums.trend_information[cause, power] += information(stratum.squares(trend**power), products)
        return sums

    @property
    def _weights(self) -> Floats:
        return np.ones(len(self.columns)) if self.rows.weights is None else self.rows.weights

    def _strata(self, weights: Floats) -> Iterator[tuple[int, Ints, Floats, Stratum]]:
        """Yields each cause's strata, with their rows and the times of their steps. A site with no event has none."""
        rows, each = self.rows, rows_of_each(self.rows.sites)
        assert rows.values is not None
        for _, numbers in each:
            own = numbers if len(each) > 1 else slice(None)
            (times, entries), labels = rows.values[own].T[[TIME, ENTRY]], rows.labels[own]
            # Any origin gives the same sums, and the site's own mean keeps the most digits.
            columns = self.columns[own] - self.columns[own].mean(axis=0)
            for cause, slopes in enumerate(self.point.parameters):
                if (events := labels == cause + 1).any():
                    steps = np.unique(times[events])
                    sets = RiskSets.at(steps, times, entries, events)
                    for part, span, stratum in strata(sets, columns, weights[own], columns @ slopes, self.efron):
                        yield cause, numbers[part], steps[span], stratum
