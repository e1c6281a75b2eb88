"""Cox's partial likelihood for one cause, with Efron's or Breslow's rule for ties, and its derivatives.

Every sum over risk sets is turned into one over rows, so a pass takes time in proportion to the rows. Only the part of
the Hessian that comes from the risk sets' means needs sums by step.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedstudy.arrays import Floats, Ints
from fedstudy.cores import cached_property
from fedstudy.preprocess.follow_up.risk_sets import RiskSets

_ROUNDING = 1e-11  # a variance this small beside its sum of squares is none


def step_sums(sets: RiskSets, weights: Floats, hazards: Floats) -> Floats:
    """Returns what `Ties` are made from. `hazards` [row] are the relative hazards times the weights."""
    counts = np.bincount(sets.event_steps, minlength=sets.steps)
    return np.stack([counts, sets.of_events(weights), sets.at_risk(hazards), sets.of_events(hazards)])


@dataclass(frozen=True)
class Ties:
    """What each step's events make of its risk set, as arrays [step].

    Under Efron's rule the events leave one after another. At each, a share `gone` of them has left, and the relative
    hazards of those who remain add up to `left`. Under Breslow's, none has gone.
    """

    weights: Floats  # of the events
    loss: float  # the sum of log(left)
    rise: Floats  # the sum of 1 / left, which is the baseline hazard's step
    spared: Floats  # the sum of gone / left: the part of that which the step's own events are spared
    scale: Floats  # the root of the sum of 1 / left²
    lean: Floats  # the mean of gone, weighted by 1 / left²
    spread: Floats  # the root of the sum of (gone - lean)² / left²

    @classmethod
    def of(cls, sums: Floats, efron: bool) -> Self:
        counts, (weights, at_risk, of_events) = np.rint(sums[0]).astype(np.int64), sums[1:]
        turns = counts if efron else np.minimum(counts, 1)
        step = np.repeat(np.arange(len(turns)), turns)
        gone = (np.arange(len(step)) - (turns.cumsum() - turns)[step]) / turns[step]
        each, left = weights[step] / turns[step], np.maximum(at_risk, of_events)[step] - gone * of_events[step]

        def summed(amounts: Floats) -> Floats:
            return np.bincount(step, amounts, len(turns)).astype(np.float64, copy=False)

        once, twice = each / left, each / left**2
        squares = summed(twice)
        lean = summed(twice * gone) / np.where(squares > 0, squares, 1)
        spread = np.sqrt(summed(twice * (gone - lean[step]) ** 2))
        return cls(weights, each @ np.log(left), summed(once), summed(once * gone), np.sqrt(squares), lean, spread)

    @cached_property
    def tied(self) -> Ints:
        """The steps in which some events leave before others."""
        return np.flatnonzero(self.spread)

    @cached_property
    def steps_of_means(self) -> Ints:
        """The step behind each row of `Stratum.means`."""
        return np.concatenate([np.arange(len(self.rise)), self.tied])


@dataclass(frozen=True)
class Stratum:
    """Rows that share a baseline hazard. The `ties` are of all such rows, some of which may be at other sites.

    A `trend` [step] multiplies each step's part of a sum.
    """

    sets: RiskSets
    columns: Floats  # [row, column]
    weights: Floats  # [row]
    linear: Floats  # [row]: the log relative hazard
    hazards: Floats  # [row]: the relative hazard, times the weight
    ties: Ties

    @property
    def loss_of_events(self) -> float:
        """The rows' own part of the negative log-likelihood. The rest is `Ties.loss`."""
        return -float(self.weights[self.sets.events] @ self.linear[self.sets.events])

    def expected(self, trend: Floats | float = 1.0) -> Floats:
        """Returns the events [row] that the model expects of each row."""
        sets, hazard = self.sets, self.sets.while_at_risk(self.ties.rise * trend)
        hazard[sets.events] -= (self.ties.spared * trend)[sets.event_steps]
        return hazard * self.hazards

    def residuals(self, trend: Floats | float = 1.0) -> Floats:
        """Returns the martingale residuals [row], times the weights."""
        sets, residuals = self.sets, -self.expected(trend)
        residuals[sets.events] += self.weights[sets.events] * np.broadcast_to(trend, sets.steps)[sets.event_steps]
        return residuals

    def gradient(self, trend: Floats | float = 1.0) -> Floats:
        return self.residuals(trend) @ self.columns

    def squares(self, trend: Floats | float = 1.0) -> Floats:
        """Returns the risk sets' second moments about 0, summed over the events."""
        return np.asarray(self.columns.T * self.expected(trend) @ self.columns)

    @cached_property
    def means(self) -> Floats:
        """The matrix whose cross product is taken from `squares` to give the Hessian. It adds up over sites."""
        ties, tied = self.ties, self.ties.tied
        at_risk = self.sets.columns_at_risk(self.hazards, self.columns)
        means = np.empty((len(at_risk) + len(tied), at_risk.shape[1]))
        if len(tied):
            of_events = self.sets.columns_of_events(self.hazards, self.columns, tied)
            at_risk[tied] -= ties.lean[tied, None] * of_events
            means[len(at_risk) :] = of_events * ties.spread[tied, None]
        np.multiply(at_risk, ties.scale[:, None], out=means[: len(at_risk)])
        return means

    def scores(self, means: Floats) -> Floats:
        """Returns the score residuals [row, column] times the weights, from the `means` of all sites."""
        sets, ties = self.sets, self.ties
        first, second = means[: sets.steps], np.zeros((sets.steps, means.shape[1]))
        second[ties.tied] = means[sets.steps :]
        scale, lean, spread, rise, spared, weights = (
            array[:, None] for array in (ties.scale, ties.lean, ties.spread, ties.rise, ties.spared, ties.weights)
        )
        of_events = second / np.where(spread > 0, spread, 1)
        at_risk = first / np.where(scale > 0, scale, 1) + lean * of_events
        centres = (rise * at_risk - spared * of_events) / np.where(weights > 0, weights, 1)
        passed = sets.while_at_risk(scale * first)
        passed[sets.events] -= (lean * scale * first - spread * second)[sets.event_steps]
        scores = self.residuals()[:, None] * self.columns + self.hazards[:, None] * passed
        scores[sets.events] -= self.weights[sets.events, None] * centres[sets.event_steps]
        return np.asarray(scores)


def information(squares: Floats, products: Floats) -> Floats:
    """Returns their difference, with exact zeros for a column that varies within no risk set."""
    difference = squares - products
    varies = np.diag(difference) > _ROUNDING * np.diag(squares)
    return np.asarray(difference * np.outer(varies, varies))


def strata(
    sets: RiskSets, columns: Floats, weights: Floats, linear: Floats, efron: bool
) -> Iterator[tuple[Ints | slice, slice, Stratum]]:
    """Yields whole risk sets as strata, each with the rows and the steps that it holds.

    There is only one, unless some risk sets are so small beside others that their sums would lose their digits. That
    happens under separation, and with late entry, where a risk set is the difference of two sums.
    """
    linear = linear - linear.max()
    hazards = weights * np.exp(linear)
    sums = step_sums(sets, weights, hazards)
    if sets.steps == 1 and (sets.stop > sets.first).all():
        smallest = 0.0
    else:
        smallest = hazards.sum() * (1e-6 if sets.first.any() else 1e-100)
    if not (sums[2] < smallest).any():
        yield slice(None), slice(0, sets.steps), Stratum(sets, columns, weights, linear, hazards, Ties.of(sums, efron))
        return
    for start, stop in ((0, sets.steps // 2), (sets.steps // 2, sets.steps)):
        if start < stop:
            rows, part = sets.between(start, stop)
            for inner, steps, stratum in strata(part, columns[rows], weights[rows], linear[rows], efron):
                yield rows[inner], slice(start + steps.start, start + steps.stop), stratum
