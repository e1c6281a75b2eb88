"""Compares times to an event: the marginal hazard ratio, and each group's weighted cumulative incidence.

Each group's times go on a grid of its own, so its sums are of min_count patients. Each step of that grid is spread over
its times again, since two groups' steps would otherwise pass each other whole. The hazard ratio
is that of a weighted Cox regression on the group alone, with one baseline for all sites and Efron's rule for ties.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, State, pick, stack
from fedstudy.cores import cached_property
from fedstudy.data.records import Rows
from fedstudy.effect.measures.comparison import Cells, Comparer, Measure, Observed, contrasts
from fedstudy.outcomes.survival.survival_outcome import ENTRY, TIME, SurvivalOutcome
from fedstudy.preprocess.follow_up.grid_search import GridSearch
from fedstudy.preprocess.follow_up.risk_sets import RiskSets
from fedstudy.preprocess.follow_up.time_grid import SPREAD, TimeGrid

# The kinds of row. They are also the three runs of a table's cells, where the first holds those at risk.
CENSORED, COMPETING, EVENT = range(3)
_MOST_POINTS = 50
_MOST_LOG_RATIO = 20.0


@dataclass(frozen=True)
class _Steps:
    rows: Observed  # several copies of each row, which share its weight
    sets: RiskSets
    copies: int

    def table(self, weights: Floats) -> Floats:
        weights = np.tile(weights / self.copies, self.copies)

        def cells(own: Floats) -> Floats:
            ended = (self.sets.of_events(own * (self.rows.kinds == kind)) for kind in (COMPETING, EVENT))
            return np.concatenate([self.sets.at_risk(own), *ended])

        return np.stack([cells(weights * (self.rows.groups == group)) for group in (0, 1)])

    def influence(self, gradient: Floats) -> Floats:
        # A row's part is a running sum over the steps in which it is at risk, and one step's part for how it ends.
        table = np.pad(gradient.reshape(2, 3, -1), [(0, 0), (0, 0), (1, 0)])
        running = table[:, 0].cumsum(axis=1)
        table[:, CENSORED] = 0
        table += running[:, None]
        stops, firsts = self._places
        found = table.take(stops) - running.take(firsts) if self.sets.first.any() else table.take(stops)
        return np.asarray(found.reshape(self.copies, -1).mean(axis=0))

    @cached_property
    def _places(self) -> tuple[Ints, Ints]:
        """Each row's end in a table [group, kind, step], and its start in one [group, step]."""
        groups, sets = self.rows.groups, self.sets
        return (3 * groups + self.rows.kinds) * (sets.steps + 1) + sets.stop, groups * (sets.steps + 1) + sets.first


@dataclass(frozen=True)
class SurvivalComparer(Comparer):
    outcome: SurvivalOutcome

    @property
    def kind_count(self) -> int:
        return 3

    def kinds(self, groups: Ints, labels: Ints, values: Floats, patients: Ints) -> Ints:
        return np.where(labels == len(self.outcome.strata) - 1, EVENT, np.minimum(labels, COMPETING))

    def homes(self, common: Mask) -> Ints | None:
        return np.where(common, np.arange(3), CENSORED) if common[:, EVENT].all() else None

    def needs(self) -> str:
        return "with the event"

    def remarks(self, homes: Ints) -> Iterator[str]:
        if len(self.outcome.strata) > 2 and (homes[:, COMPETING] == CENSORED).any():
            yield f"In a group with under {self.rules.min_count} competing events, those count as censoring."

    @property
    def _search(self) -> GridSearch:
        return GridSearch(self.rules.min_count, replace(self.outcome, strata=["censored", "competing", "event"]))

    def search(self, total: Callable[[State], State]) -> State:
        """The two groups stand where a batch has its trials."""
        return self._search.fit({}, total)

    def searched(self, rows: Observed) -> Callable[[State], State]:
        search = self._search
        ordered = [search.ordered({}, own) for own in _by_group(self._as_seen(rows))]
        return lambda asked: stack([search.counted(pick(asked, at), own) for at, own in enumerate(ordered)])

    def _as_seen(self, rows: Observed) -> Observed:
        """A site whose part can be seen first gathers its times on grids of its own."""
        return _spread(rows, self._search.alone(_by_group(rows))) if self.rules.apart else rows

    def cells(self, rows: Observed, found: State) -> Cells:
        grids = TimeGrid.of(found)
        seen, steps = self._as_seen(rows) if self.rules.apart else _spread(rows, grids), _steps(grids)
        (times, entries), ended = seen.values.T[[TIME, ENTRY]], seen.kinds > 0
        stop = np.where(
            ended, ((steps[1:] + steps[:-1]) / 2).searchsorted(times) + 1, steps.searchsorted(times, "right")
        )
        # A copy may end before its row enters. It then counts against the risk sets, as the groups' sums imply.
        return _Steps(seen, RiskSets(len(steps), steps.searchsorted(entries, "right"), stop, ended), len(SPREAD))

    def measures(self, table: Floats, unweighted: Floats, homes: Ints, found: State) -> Iterator[Measure]:
        grids, event = TimeGrid.of(found), self.outcome.strata[-1]
        table, steps = table.reshape(2, 3, -1), _steps(grids)
        # Once a group has too few patients left, the order of the last events is not known.
        known = steps <= min(grid.supported for grid in grids.trials())
        value, gradient = _hazard_ratio(table * known, unweighted.reshape(2, 3, -1)[:, EVENT].sum(axis=0) * known)
        gradient *= known
        yield Measure("hazard_ratio", "log", value, gradient.reshape(2, -1), of=event)

        def risk(group: int, time: float) -> Measure:
            own = np.zeros_like(table)
            value, own[group] = _incidence(table[group], steps <= time)
            found = Measure("risk", "logit", value, own.reshape(2, -1), group, event, time)
            if time > grids.pick(group).supported:
                return found._replace(value=np.nan, note="a group has too few patients who were followed for so long")
            return found if 0 < value < 1 - 1e-12 else found._replace(scale="plain", gradient=0 * found.gradient)

        for time in self.outcome.horizons:
            yield from contrasts([risk(0, time), risk(1, time)], ("risk_difference", "plain"), ("risk_ratio", "log"))
        for group, grid in enumerate(grids.trials()):
            ends = grid.groups(EVENT)[2]
            times = ends[np.linspace(len(ends) - 1, 0, min(len(ends), _MOST_POINTS)).round().astype(int)]
            for time in np.unique(np.minimum([*times, np.inf], grid.supported)).tolist():
                yield from contrasts([risk(group, time)._replace(on_curve=True)])


def _by_group(rows: Observed) -> list[Rows]:
    nothing = np.zeros(len(rows.kinds), dtype=np.int64)
    whole = Rows(np.zeros((len(nothing), 0)), rows.kinds, rows.patients, nothing, nothing, values=rows.values)
    return [whole.take(rows.groups == group) for group in (0, 1)]


def _spread(rows: Observed, grids: TimeGrid) -> Observed:
    """Returns the copies of the rows that spread each step of their group's grid."""
    values = np.tile(rows.values, (len(SPREAD), 1, 1))
    for group, grid in enumerate(grids.trials()):
        own = rows.groups == group
        values[:, own] = grid.spread(rows.kinds[own], rows.values[own])
    copied = {name: np.tile(getattr(rows, name), len(SPREAD)) for name in ("groups", "kinds", "patients")}
    return rows._replace(values=np.concatenate(values), **copied)


def _steps(grids: TimeGrid) -> Floats:
    return np.unique(np.hstack([grid.spread_times(kind) for grid in grids.trials() for kind in (COMPETING, EVENT)]))


def _hazard_ratio(table: Floats, events: Floats) -> tuple[float, Floats]:
    """Returns the log hazard ratio and its gradient, from a table [group, kind, step] and the events [step]."""
    from scipy.optimize import brentq  # slow to import

    counts = np.maximum(np.rint(events), events > 1e-9).astype(np.int64)
    step = np.repeat(np.arange(len(counts)), counts)
    gone = (np.arange(len(step)) - (counts.cumsum() - counts)[step]) / counts[step]
    ended = table[:, EVENT, step]
    left, mean_weight = np.maximum(table[:, 0, step], ended) - gone * ended, ended.sum(axis=0) / counts[step]

    def treated_shares(log_ratio: float) -> Floats:
        return np.asarray(left[1] / (left[0] * np.exp(-log_ratio) + left[1]))

    def score(log_ratio: float) -> float:
        return float(table[1, EVENT].sum() - mean_weight @ treated_shares(log_ratio))

    gradient, rounding = np.zeros_like(table), 1e-6 * mean_weight.sum()
    if score(-_MOST_LOG_RATIO) < rounding or score(_MOST_LOG_RATIO) > -rounding:
        return np.nan, gradient
    log_ratio = brentq(score, -_MOST_LOG_RATIO, _MOST_LOG_RATIO, xtol=1e-13)
    shares, ratio = treated_shares(log_ratio), np.exp(log_ratio)
    for group, relative in enumerate((1.0, ratio)):
        by_risk = -mean_weight * (group - shares) * relative / (left[0] + ratio * left[1])
        gradient[group, 0] = np.bincount(step, by_risk, len(counts))
        gradient[group, EVENT] = np.bincount(step, (group - shares) / counts[step] - gone * by_risk, len(counts))
    return float(log_ratio), gradient / (mean_weight @ (shares * (1 - shares)))


def _incidence(table: Floats, reached: Mask) -> tuple[float, Floats]:
    """Returns Aalen and Johansen's risk over the `reached` steps and its gradient, from one group's [kind, step]."""
    at_risk = np.where(table[0] > 0, table[0], 1)
    hazards, leaving = table[EVENT] * reached / at_risk, np.minimum(table[1:].sum(axis=0) * reached / at_risk, 1)
    before = np.append(1, np.cumprod(1 - leaving)[:-1])
    risks = (before * hazards).cumsum()
    by_hazard, by_leaving = before * reached, (risks - risks[-1]) / np.maximum(1 - leaving, 1e-12)
    by_risk = -(by_hazard * hazards + by_leaving * leaving)
    return float(risks[-1]), np.stack([by_risk, by_leaving, by_hazard + by_leaving]) / at_risk
