"""The coefficients of the regressions: as odds, hazard or rate ratios, or as differences."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from fedstudy.cores import cached_property
from fedstudy.methods.method import ALL
from fedstudy.models.mixed.random_intercepts import is_spread
from fedstudy.models.model import Ratio
from fedstudy.models.regression.coefficients import INTERCEPTS
from fedstudy.models.regression.regression import Regression
from fedstudy.problems import listing
from fedstudy.report.section import Section
from fedstudy.report.statement import Statement
from fedstudy.report.table import Cell, Row, Table, groups_of, rows_of, undefined
from fedstudy.report.view import View
from fedstudy.report.words import DASH, capital, estimated, grouped, measured, p_value, sentence

_MOST_TABLES = 24
MOST_ROWS, LISTED_ROWS = 1_000, 100  # a longer table lists only so many
_GAPS = {True: "allow for the imputed values, by Rubin’s rules", False: "take imputed values as known"}


class Fit(NamedTuple):
    shared: bool
    terms: Table
    extras: Table  # thresholds, and figures such as a dispersion. It may have no rows


class Coefficients(Section):
    id, reads = "coefficients", "coefficients"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        models = (arm.model for arm in view.arms.values())
        # The regressions of one outcome all have the same kind of ratio.
        self.ratio: Ratio | None = next((model.ratio for model in models if isinstance(model, Regression)), None)
        self.noun = self.ratio.replace("_", " ") if self.ratio else "coefficient"
        self.heading = f"{capital(self.noun)}s"
        self.has_sites = bool((self.table["kind"] == "site").any())
        self._fits = groups_of(self.table[self.table["kind"] != "extra"], "method", "site", "class")
        shared = sum(site == ALL for _, site, _ in self._fits)
        self.left_out = max(len(self._fits) - max(_MOST_TABLES, shared), 0)

    def statements(self) -> Iterator[Statement]:
        yield Statement("saved", f"{self.heading} are in coefficients.csv.")

    def gaps(self) -> str:
        """Says whether the intervals allow for the values that were filled in."""
        view, arms = self.view, [arm for arm in self.view.arms if arm in set(self.table["method"])]
        if not any(value for key, value in view.cohort.items() if key[:2] == (ALL, "feature") and key[4] == "missing"):
            return ""
        filling = [arm for arm in arms if view.arms[arm].preprocess.impute != "none"]
        ways = grouped((view.arms[arm].preprocess.imputes_by_models, arm) for arm in filling)
        whose = {pooled: "They" if own == arms else f"Those of {listing(own, 12)}" for pooled, own in ways.items()}
        return " ".join(f"{subject} {_GAPS[pooled]}." for pooled, subject in whose.items())

    def fits(self) -> list[Fit]:
        """Returns every shared fit, and then the sites' own while there is room. The event leads its competitors."""
        # The spread of random intercepts has a section of its own.
        figures = self.table[(self.table["kind"] == "extra") & ~self.table["term"].map(is_spread)]
        view, extras = self.view, groups_of(figures, "method", "site")
        first, fits = self.outcome_text.first_coefficients, [key[:2] for key in self._fits]

        def place(key: tuple[str, str, str]) -> tuple[bool, bool, int, bool]:
            arm, site, name = key
            return site != ALL, view.role(arm) != "federated", fits.index((arm, site)), name != first

        found = []
        for arm, site, name in sorted(self._fits, key=place)[: len(self._fits) - self.left_out]:
            own, where = self._fits[arm, site, name], "" if site == ALL else f" at {site}"
            caption = f"{view.label(arm)}{where}: {self.outcome_text.coefficients_of(name)}"
            others = extras.get((arm, site), own[:0])
            others = pd.concat([own[own["kind"] == "threshold"], others[others["class"].isin(["", name])]])
            found.append(Fit(site == ALL, self._terms(own, caption), _extras(others)))
        return found

    def _terms(self, fit: pd.DataFrame, caption: str) -> Table:
        # Results from before there were kinds of term have only their names.
        shown = fit[~fit["kind"].isin(["intercept", "threshold"]) & ~fit["term"].isin(INTERCEPTS)]
        # The sites may be hundreds, and must neither bury the slopes nor compete with them for room.
        slopes, sites, key = shown[shown["kind"] != "site"], shown[shown["kind"] == "site"], ""
        if len(slopes) > MOST_ROWS:
            key = f"{strongest(slopes, LISTED_ROWS)} coefficients.csv has all."
            slopes = slopes.loc[self.strengths(slopes).nlargest(LISTED_ROWS).index]
        terms = rows_of(pd.concat([slopes, sites]), "term", self.ratio or "estimate", "low", "high", "p", "note")
        rows = [Row(self.view.term_title(term), self._cells(*rest)) for term, *rest in terms]
        return Table("Term", [capital(self.noun), "95% interval", "p"], rows, caption=caption, key=key)

    def strengths(self, terms: pd.DataFrame) -> "pd.Series[float]":
        """Returns the terms' sizes in standard errors or, for a fit that has none, for one SD of their columns."""
        if terms["std_error"].notna().any():
            return (terms["estimate"] / terms["std_error"]).abs().fillna(0)
        return (terms["estimate"] * terms["term"].map(self._spreads).fillna(0.5)).abs().fillna(0)

    @cached_property
    def _spreads(self) -> dict[str, float]:
        """The SD of each number and level among all patients, by its term's name."""
        spreads, records = {}, self.view.flow("included")
        for (site, section, item, level, statistic), value in self.view.cohort.items():
            if site == ALL and section == "feature" and statistic == "sd":
                spreads[item] = value
            elif site == ALL and section == "feature" and statistic == "count":
                spreads[f"{item}={level}"] = math.sqrt(value * (records - value)) / records
        return spreads

    def _cells(self, value: float, low: float, high: float, p: float, note: str) -> list[Cell]:
        gap = undefined(sentence(note))
        if math.isnan(value):
            return [gap] * 3
        text, ends = estimated(value, low, high, null=1 if self.ratio else 0)
        return [Cell(text), Cell(ends, note=sentence(note)), Cell(p_value(p))] if ends else [Cell(text), gap, gap]


def strongest(terms: pd.DataFrame, count: int) -> str:
    """Says that only so many terms are shown, which have the highest `strengths`."""
    effects = "clearest effects" if terms["std_error"].notna().any() else "largest effects for one SD of their column"
    return f"Of {len(terms):,} terms, these are the {count} with the {effects}."


def _extras(figures: pd.DataFrame) -> Table:
    rows = []
    for term, kind, value, error, note in rows_of(figures, "term", "kind", "estimate", "std_error", "note"):
        text = DASH if math.isnan(value) else measured(value) + ("" if math.isnan(error) else f" ({measured(error)})")
        label = f"Cut {term}, in log odds" if kind == "threshold" else term
        rows.append(Row(label, [Cell(text, note=sentence(note))]))
    return Table("Also in this fit", ["Estimate (SE)"], rows)
