"""Leaves out the knots and products that would rest on too few patients, before any sum over them is asked for.

Each knot needs min_count patients whose value is nearer to it than to any other knot. No spline but 0 is 0 at a point
of every such stretch, so each sum over a spline is of that many patients. `cell_rules` has the rule for products.
Only recorded values are counted, so the decisions hold however gaps are filled.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Floats, Mask, State, count_distinct, pick, stack
from fedstudy.cores import cached_property
from fedstudy.data.records import Rows
from fedstudy.models.regression.design_matrix import Design
from fedstudy.models.regression.terms.cell_rules import Axis, Crossing
from fedstudy.models.regression.terms.knot_search import LANDMARKS, Knots, searched_columns
from fedstudy.models.regression.terms.spline_basis import FEWEST_KNOTS
from fedstudy.models.regression.terms.term_keys import TermKeys, slopes_of
from fedstudy.preprocess.fitted import Scaling
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.rare import merged
from fedstudy.preprocess.step import Step, Total, trials_in

# Where a site's part can be seen by itself, sites that cannot carry a term sit out while they hold at most this share
# of the patients. They are chosen by their columns and not by their outcomes, so this biases no coefficient.
MOST_SITTING_OUT = 0.2
_KEPT, _ASKED, _SAT_OUT = "kept_products", "terms_asked", "sat_out_of_terms"
_STRETCHES, _CELLS, _PATIENTS = range(3)


@dataclass(frozen=True)
class TermScreening(Step):
    """Thins out the `Knots`, and marks the products that are kept. Every `state` here is one trial's."""

    keys: TermKeys
    pipeline: Pipeline

    sums: ClassVar = "counts of patients near each knot of a spline and in each cell of an interaction"
    of_learnt_rows: ClassVar = True

    def design(self, state: State, intercepts: int = 1) -> Design:
        """Returns the design with the knots and products that the state has settled on so far."""
        outline, scaling = self.keys.outline(self.pipeline, intercepts), Scaling.of(state)
        if inputs := [source for source, _, _ in outline.splines]:
            knots = (Knots.of(state).knots - scaling.centre[inputs, None]) * scaling.factor[inputs, None]
            outline = replace(outline, knots=knots)
        return replace(outline, kept_products=state.get(_KEPT, outline.kept_products))

    def summarise(self, state: State, rows: Rows) -> State:
        """Sends counts. A site that can be seen by itself sends only its size, for each term that it cannot carry."""
        patients, apart = count_distinct(rows.patients), self.pipeline.rules.apart
        sums = {"patients": np.array(patients)}
        if state[_ASKED] == _STRETCHES:
            near = self._near_knots(state, rows)
            sums["near"] = patients * self._thin(state, near) if apart else self._counted(near)
            return sums | ({"lost": sums["near"].max(axis=1)} if apart else {})
        if state[_ASKED] == _CELLS and apart:
            return sums | {"lost": patients * ~self._safe(state, self._tables(state, rows), at_one_site=True)}
        tables = self._tables(state, rows) if state[_ASKED] == _CELLS else {}
        return sums | {name: self._counted(table) for name, table in tables.items()}

    def _counted(self, patients: Floats) -> Floats:
        """Where totals are sent back, a site's count is capped and halved, so that the other sites must have enough."""
        rules = self.pipeline.rules
        return np.minimum(patients, rules.min_count) / 2 if rules.sent_back else patients

    def fit(self, fitted: State, total: Total) -> State:
        trials, rules = trials_in(fitted), self.pipeline.rules
        if rules.min_count == 1:
            return fitted
        found, everyone = self._screened(fitted, total, np.full(trials, MOST_SITTING_OUT, dtype=np.float64))
        if not rules.apart:
            return found
        left = _ask(total, found, _PATIENTS)["patients"]
        if (too_few := left < np.maximum((1 - MOST_SITTING_OUT) * everyone, self.pipeline.least_patients)).any():
            found = self._screened(fitted, total, np.where(too_few, 0.0, MOST_SITTING_OUT))[0]
        return found | {_SAT_OUT: (left < everyone) & ~too_few}

    def crossed(self) -> list[tuple[int, int]]:
        places = list(self.pipeline.schema.columns)
        return [(places.index(one), places.index(other)) for one, other in self.keys.interactions]

    def admitted(self, state: State, rows: Rows) -> Rows:
        """Returns no rows if this site's part can be seen by itself, and it cannot carry every term."""
        if not (self.pipeline.rules.apart and _KEPT in state):
            return rows
        safe = self._safe(state, self._tables(state, rows), at_one_site=True)
        thin = self.keys.splines and self._thin(state, self._near_knots(state, rows)).any()
        return rows if (safe == state[_KEPT]).all() and not thin else rows.take(rows.labels[:0])

    def remarks(self, fitted: State) -> Iterator[str]:
        rules, states = self.pipeline.rules, [pick(fitted, at) for at in range(trials_in(fitted))]
        patients = f"{rules.min_count} training patients" + " at a site whose part can be seen" * rules.apart
        for at, spline in enumerate(self.keys.splines):
            fewest = min(len(np.unique(Knots.of(state).knots[at])) for state in states)
            if fewest < spline.count:
                result = "is a straight line" if fewest < FEWEST_KNOTS else f"has fewer than {spline.count} knots"
                yield (
                    f"The spline of {spline.column} {result} in some or all fits, since each knot needs a value of "
                    f"its own with {patients} near it."
                )
        for (one, other), own in zip(self.keys.interactions, self._products, strict=True):
            if _KEPT in fitted and not fitted[_KEPT][:, own].all():
                yield (
                    f"Products of {one} and {other} are left out in some or all fits, where they would rest on "
                    f"under {patients}. Those patients share the effect of their neighbours or of the reference."
                )
        if np.any(fitted.get(_SAT_OUT, False)):
            yield (
                f"A site's part can be seen by itself, so it needs {rules.min_count} training patients near each knot "
                "and in each cell of an interaction. In some or all fits nothing is learnt from the sites that lack "
                f"them, which hold at most {MOST_SITTING_OUT:.0%} of the patients."
            )

    def _screened(self, fitted: State, total: Total, tolerated: Floats) -> tuple[State, Floats]:
        """Returns the state with its decisions, and the patients [trial]. A `tolerated` share of them may sit out."""
        trials, sums = range(trials_in(fitted)), State()
        while self.keys.splines:
            sums = _ask(total, fitted, _STRETCHES)
            knots = np.stack([self._fewer_knots(pick(fitted, at), pick(sums, at), tolerated[at]) for at in trials])
            if (knots == Knots.of(fitted).knots).all():
                break
            fitted = fitted | {"knots": knots}
        if not self.keys.interactions:
            return fitted | {_KEPT: np.zeros((len(trials), 0), dtype=bool)}, sums["patients"]
        sums = _ask(total, fitted, _CELLS)
        if self.pipeline.rules.apart:
            everywhere = stack([self._tables(pick(fitted, at), None) for at in trials])
            kept = np.stack([self._safe(pick(fitted, at), pick(everywhere, at)) for at in trials])
            kept &= sums["lost"] <= (tolerated * sums["patients"])[:, None]
        else:
            kept = np.stack([self._safe(pick(fitted, at), pick(sums, at)) for at in trials])
        return fitted | {_KEPT: kept}, sums["patients"]

    def _fewer_knots(self, state: State, sums: State, tolerated: float) -> Floats:
        """Returns the knots without the one in each spline that most lacks patients, if any does."""
        knots = Knots.of(state).knots.copy()
        if self.pipeline.rules.apart:
            lack = sums["near"] * (sums["lost"] > tolerated * sums["patients"])[:, None]
        else:
            lack = (self.pipeline.rules.min_count - sums["near"]) * self._thin(state, sums["near"])
        for at in np.flatnonzero(lack.any(axis=1)):
            rest = np.delete(np.unique(knots[at]), lack[at].argmax())
            knots[at] = np.pad(rest, (0, knots.shape[1] - len(rest)), "edge")
        return knots

    def _near_knots(self, state: State, rows: Rows) -> Floats:
        """Counts the patients [spline, distinct knot] in each stretch."""
        near, places = np.zeros(Knots.of(state).knots.shape), list(self.pipeline.schema.columns)
        for own, knots, spline in zip(near, Knots.of(state).knots, self.keys.splines, strict=True):
            values = rows.features[:, places.index(spline.column)]
            cells = Axis("spline", np.unique(knots)).cells(values)
            own += np.bincount(cells, rows.shares * ~np.isnan(values), len(own))
        return near

    def _thin(self, state: State, near: Floats) -> Mask:
        """Marks the stretches with too few patients. A straight line has none, and nor have rows without a value."""
        distinct = np.array([len(np.unique(knots)) for knots in Knots.of(state).knots])[:, None]
        curved = (np.arange(near.shape[1]) < distinct) & (distinct >= FEWEST_KNOTS) & near.any(axis=1, keepdims=True)
        return np.asarray(curved & (near < self.pipeline.rules.min_count))

    def _tables(self, state: State, rows: Rows | None) -> State:
        """Counts the patients in each interaction's cells. With no rows, every cell is taken to have enough."""
        schema, tables = self.pipeline.schema, State()
        stretches = max([LANDMARKS, *(spline.count for spline in self.keys.splines)])
        for at, pair in enumerate(self.keys.interactions):
            shape = [len(schema.columns[name].levels) or stretches for name in pair]
            table = tables[f"cells_{at}"] = np.full(shape, float(self.pipeline.rules.min_count * (rows is None)))
            if rows is not None:
                values = merged(schema, state, rows.features)[:, [list(schema.columns).index(name) for name in pair]]
                each = zip(pair, np.nan_to_num(values).T, strict=True)
                cells = tuple(self._axis(state, name).cells(own) for name, own in each)
                np.add.at(table, cells, rows.shares * ~np.isnan(values).any(axis=1))
        return tables

    def _safe(self, state: State, tables: State, at_one_site: bool = False) -> Mask:
        """Marks the products that the tables allow, among those that the state has not left out."""
        design = self.design(state)
        safe = design.kept_products.copy()
        for at, ((one, other), own) in enumerate(zip(self.keys.interactions, self._products, strict=True)):
            axes = self._axis(state, one), self._axis(state, other)
            first, second = self._terms_at(state, design, one, axes[0]), self._terms_at(state, design, other, axes[1])
            patients = tables[f"cells_{at}"][: len(first), : len(second)]
            varies = np.outer(np.ptp(second, axis=0), np.ptp(first, axis=0)).ravel() > 0
            wanted, least = safe[own] & varies, self.pipeline.rules.min_count
            safe[own] = Crossing(axes, first, second).safe_products(patients, least, wanted, at_one_site)
        return safe

    def _axis(self, state: State, column: str) -> Axis:
        if levels := self.pipeline.schema.columns[column].levels:
            return Axis("levels", np.arange(len(levels), dtype=np.float64))
        found, at = Knots.of(state), searched_columns(self.keys, self.pipeline.schema).index(column)
        if at < len(found.knots) and len(knots := np.unique(found.knots[at])) >= FEWEST_KNOTS:
            return Axis("spline", knots)
        return Axis("line", np.unique(found.landmarks[at]))

    def _terms_at(self, state: State, design: Design, column: str, axis: Axis) -> Floats:
        """Returns the column's own terms [point, term]."""
        features = np.zeros((len(axis.points), len(self.pipeline.schema.columns)))
        features[:, list(self.pipeline.schema.columns).index(column)] = axis.points
        return design.slope_columns(self.pipeline.of_columns(state, features))[
            :, slopes_of(design, self.pipeline, column)
        ]

    @cached_property
    def _products(self) -> list[slice]:
        """Each interaction's places among the products."""
        outline = self.keys.outline(self.pipeline)
        sizes = [[len(slopes_of(outline, self.pipeline, name)) for name in pair] for pair in self.keys.interactions]
        ends = np.cumsum([0, *(first * second for first, second in sizes)]).tolist()
        return list(map(slice, ends, ends[1:]))


def _ask(total: Total, fitted: State, question: int) -> State:
    return total(fitted | {_ASKED: np.full(trials_in(fitted), question)})
