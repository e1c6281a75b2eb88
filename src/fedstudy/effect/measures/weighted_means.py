"""Compares classes, ordered classes, numbers and counts, by each group's weighted means."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import logit

from fedstudy.arrays import Floats, Ints, Mask, State
from fedstudy.effect.measures.comparison import Cells, Comparer, Measure, Observed, Scale, contrasts, rescaled
from fedstudy.outcomes.amounts.amount_outcomes import AMOUNT, EXPOSURE
from fedstudy.preprocess.rare import commonest, homes
from fedstudy.problems import listing


@dataclass(frozen=True)
class _Sums:
    groups: Ints
    amounts: Floats  # [row, cell]

    def table(self, weights: Floats) -> Floats:
        return np.asarray((np.eye(2)[self.groups].T * weights) @ self.amounts)

    def influence(self, gradient: Floats) -> Floats:
        return np.asarray((gradient[self.groups] * self.amounts).sum(axis=1))


def _ratios(table: Floats, top: Floats, bottom: Floats, name: str, scale: Scale, of: str = "") -> list[Measure]:
    """Returns each group's ratio of two sums of its cells."""
    found = []
    for group, cells in enumerate(table):
        value, gradient = cells @ top / (cells @ bottom), np.zeros_like(table)
        gradient[group] = (top - value * bottom) / (cells @ bottom)
        found.append(Measure(name, scale, float(value), gradient, group, of))
    return found


class ClassComparer(Comparer):
    """A cell holds a class's weight. A class that is rare in either group is merged in both."""

    @property
    def kind_count(self) -> int:
        return len(self.outcome.strata)

    def kinds(self, groups: Ints, labels: Ints, values: Floats, patients: Ints) -> Ints:
        return labels

    def homes(self, common: Mask) -> Ints | None:
        both = common[0] & common[1]
        return np.tile(self._homes(both), (2, 1)) if both.sum() > 1 else None

    def _homes(self, common: Mask) -> Ints:
        return homes(common * 1, 1, ordered=False)

    def needs(self) -> str:
        return "in each of two classes"

    def remarks(self, homes: Ints) -> Iterator[str]:
        strata = self.outcome.strata
        if merged := [f'"{strata[at]}" into "{strata[home]}"' for at, home in enumerate(homes[0]) if home != at]:
            least = self.rules.min_count
            yield f"Classes with under {least} patients in a group are merged: {listing(merged, most=20)}."

    def cells(self, rows: Observed, found: State) -> Cells:
        return _Sums(rows.groups, np.eye(self.kind_count)[rows.kinds])

    def _risks(self, table: Floats, homes: Ints, at: int) -> list[Measure]:
        name = " or ".join(np.array(self.outcome.strata)[homes[0] == at].tolist())
        return _ratios(table, np.eye(self.kind_count)[at], np.ones(self.kind_count), "risk", "logit", name)

    def measures(self, table: Floats, unweighted: Floats, homes: Ints, found: State) -> Iterator[Measure]:
        for at in np.unique(homes)[int(self.kind_count == 2) :]:
            scales: list[tuple[str, Scale]] = [("risk_difference", "plain"), ("risk_ratio", "log")]
            yield from contrasts(self._risks(table, homes, at), *scales, ("odds_ratio", "logit"))


class OrderComparer(ClassComparer):
    """Gives the common odds ratio of a higher class, as a weighted proportional odds regression does."""

    def _homes(self, common: Mask) -> Ints:
        return homes(common * 1, 1, ordered=True)

    def measures(self, table: Floats, unweighted: Floats, homes: Ints, found: State) -> Iterator[Measure]:
        held, gradient = np.unique(homes), np.zeros_like(table)
        value, gradient[:, held] = _proportional_odds(table[:, held])
        yield Measure("odds_ratio", "log", value, gradient, of="a higher class")
        yield from (rescaled(one, "logit") for at in held for one in self._risks(table, homes, at))


def _class_scores(parameters: Floats) -> Floats:
    """Returns the log-likelihood's derivatives [group, class, parameter], by the thresholds and then the effect."""
    cuts = len(parameters) - 1
    design = np.stack([np.column_stack([np.eye(cuts), np.full(cuts, -group)]) for group in (0, 1)])
    below = 1 / (1 + np.exp(-design @ parameters))
    slopes = np.diff((below * (1 - below))[..., None] * design, axis=1, prepend=0, append=0)
    return np.asarray(slopes / np.diff(below, prepend=0, append=1)[..., None])


def _proportional_odds(table: Floats) -> tuple[float, Floats]:
    """Returns the log odds ratio and its gradient, from weights [group, class] that are all positive."""
    from scipy.optimize import root  # slow to import

    shares = table / table.sum()

    def score(parameters: Floats) -> Floats:
        return np.asarray(np.tensordot(shares, _class_scores(parameters)))

    def hessian(parameters: Floats) -> Floats:
        # A complex step gives derivatives that are right to rounding.
        return np.array([score(parameters + 1e-30j * step).imag * 1e30 for step in np.eye(len(parameters))])

    cuts = logit(table.cumsum(axis=1)[:, :-1] / table.sum(axis=1, keepdims=True))
    effect = np.mean(cuts[0] - cuts[1])
    fit = root(score, np.append(cuts.mean(axis=0) + effect / 2, effect), jac=hessian, tol=1e-12)
    if np.abs(score(fit.x)).max() > 1e-9:
        return np.nan, 0 * table
    return float(fit.x[-1]), _class_scores(fit.x) @ np.linalg.inv(-hessian(fit.x))[-1] / table.sum()


class NumberComparer(Comparer):
    """The cells hold the weighted outcome, and the weight. The kinds are a site's commonest value, and any other."""

    @property
    def kind_count(self) -> int:
        return 2

    def kinds(self, groups: Ints, labels: Ints, values: Floats, patients: Ints) -> Ints:
        """A value that only one patient has is no usual one, so a group of one takes that of the whole site."""
        amounts, usual = values[:, AMOUNT], []
        for own in (groups == 0, groups == 1):
            found = commonest(amounts[own], patients[own]), commonest(amounts, patients)
            usual.append(next((value for value, (having, *_) in found if having > 1), np.nan))
        return np.asarray(amounts != np.array(usual)[groups], dtype=np.int64)

    def homes(self, common: Mask) -> Ints | None:
        return np.zeros((2, 2), dtype=np.int64) if common[:, 1].all() else None

    def needs(self) -> str:
        return "whose outcome is not its commonest value"

    def cells(self, rows: Observed, found: State) -> Cells:
        return _Sums(rows.groups, np.column_stack([rows.values[:, AMOUNT], np.ones(len(rows.groups))]))

    def measures(self, table: Floats, unweighted: Floats, homes: Ints, found: State) -> Iterator[Measure]:
        top, bottom = np.eye(2)
        return contrasts(_ratios(table, top, bottom, "mean", "plain"), ("mean_difference", "plain"))


class CountComparer(NumberComparer):
    """The cells hold the weighted count, and the weighted exposure."""

    def cells(self, rows: Observed, found: State) -> Cells:
        return _Sums(rows.groups, rows.values[:, [AMOUNT, EXPOSURE]])

    def measures(self, table: Floats, unweighted: Floats, homes: Ints, found: State) -> Iterator[Measure]:
        top, bottom = np.eye(2)
        rates = _ratios(table, top, bottom, "rate", "log")
        return contrasts(rates, ("rate_ratio", "log"), ("rate_difference", "plain"))
