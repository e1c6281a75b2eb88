"""What outlier removal and balancing did to the training rows."""

import math
from collections.abc import Iterator
from typing import Any

from fedstudy.methods.method import ALL
from fedstudy.problems import listing
from fedstudy.report.section import Section
from fedstudy.report.table import HIDDEN, Cell, Row, Table, groups_of, rows_of, site_row, undefined
from fedstudy.report.wording.outcome_text import OutcomeText
from fedstudy.report.words import count, grouped, percent, score

_WELL_MATCHED = 0.1  # the usual bound on a standardised difference
_DIFFERENCE = "standardised_difference"
_NO_DIFFERENCE = "No figure: a class has too few values, they do not vary, or a site hides its counts."


class FilteredRows:
    """The counts before and after each step, for some arms that all trained on the same rows."""

    def __init__(self, text: OutcomeText, arms: list[str], rows: list[tuple[Any, ...]]) -> None:
        self.view, self.title, self._arm, self._text = text.view, text.view.named(arms), text.view.arms[arms[0]], text
        # The keys are the site, step, item, level and statistic.
        self.figures: dict[tuple[str, ...], tuple[float, ...]] = {row[:5]: row[5:] for row in rows}
        self._sites = [site for site in dict.fromkeys(key[0] for key in self.figures) if site != ALL]
        self._terms = [(key[2], key[3]) for key in self.figures if key[0] == ALL and key[4] == _DIFFERENCE]

    def sentences(self) -> Iterator[str]:
        balance, detectors = self._arm.training.balance, self._arm.preprocess.outliers
        if detectors:
            before, after = self._total("outliers")
            some = "a hidden number of training records"
            if not math.isnan(before):
                removed = before - after
                some = f"{count(removed)} of {count(before)} training records ({percent(removed, before)})"
            yield f"Outlier removal ({listing(detectors)}) left out {some}."
        if not balance:
            return
        before, after = self._total("balance")
        yield f"Each site balanced its classes {balance.describe_how()}, aiming at {balance.ratio:g} : 1."
        if not math.isnan(before):
            yield f"That turned {count(before)} records into {count(after)}."
        yield (
            "The prior correction moves predicted risks back to the classes’ true shares."
            if balance.prior_correction
            else "The prior correction is off, so predicted risks are those of the balanced rows, not of real patients."
        )

    def counts(self) -> Table:
        strata, label = self.view.outcome.strata, self.view.outcome.label
        steps = {"outliers": "less outliers", "balance": "balanced"}
        columns = [
            (step, name) for step in steps for name in strata if (ALL, step, label, name, "records") in self.figures
        ]

        def cell(site: str, step: str, name: str) -> Cell:
            before, after = self.figures[site, step, label, name, "records"]
            if math.isnan(before):
                return HIDDEN
            real = self.figures.get((site, step, label, name, "distinct_records"), (before, after))[1]
            return Cell(f"{count(before)} → {count(after)}", f"from {count(real)} distinct" if real < after else "")

        rows = []
        for site in (*self._sites, ALL):
            cells = [cell(site, *column) for column in columns]
            if self._terms:
                cells.append(self._largest({(site, *term): _term_name(*term) for term in self._terms}))
            rows.append(site_row(site, cells))
        names = [f"{self._text.stratum(name)}, {steps[step]}" for step, name in columns]
        return Table("Site", names + ["Largest difference left"] * bool(self._terms), rows)

    def matching(self) -> Table:
        rows = []
        for term in self._terms:
            overall = map(_difference, self.figures[ALL, "balance", *term, _DIFFERENCE])
            largest = self._largest({(site, *term): site for site in self._sites})
            rows.append(Row(_term_name(*term), [*overall, largest]))
        return Table("Matched on", ["Before", "After", "Largest at a site, after"], rows)

    def _largest(self, names: dict[tuple[str, str, str], str]) -> Cell:
        """Returns the largest difference left among some keys of site, item and level, with its name in `names`."""
        found = [
            (self.figures[site, "balance", item, level, _DIFFERENCE][1], name)
            for (site, item, level), name in names.items()
        ]
        # A binary column's two levels tie but for rounding.
        known = sorted((one for one in found if not math.isnan(one[0])), key=lambda one: -round(abs(one[0]), 9))
        if not known:
            return undefined(_NO_DIFFERENCE)
        value, name = known[0]
        return _difference(value, name if abs(value) > 1e-9 else "")

    def _total(self, step: str) -> tuple[float, float]:
        outcome = self.view.outcome
        each = (self.figures[ALL, step, outcome.label, name, "records"] for name in outcome.strata)
        before, after = zip(*each, strict=True)
        return sum(before), sum(after)


class TrainingRows(Section):
    id, heading, reads = "training-rows", "Training rows", "training_rows"
    well_matched = _WELL_MATCHED

    def groups(self) -> list[FilteredRows]:
        columns, arms = ("site", "step", "item", "level", "statistic", "before", "after"), self.view.arms
        rows = {arm: rows_of(own, *columns) for (arm,), own in groups_of(self.table, "method").items()}
        alike = grouped(
            (repr((arms[arm].training.balance, arms[arm].preprocess.outliers, own)), arm) for arm, own in rows.items()
        )
        return [FilteredRows(self.outcome_text, names, rows[names[0]]) for names in alike.values()]


def _term_name(item: str, level: str) -> str:
    return f"{item} = {level}" if level else item


def _difference(value: float, below: str = "") -> Cell:
    if math.isnan(value):
        return undefined(_NO_DIFFERENCE)
    return Cell(score(value), below, style="strong" if abs(value) > _WELL_MATCHED else "")
