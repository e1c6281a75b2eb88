"""What outlier removal and balancing did to the training rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from fedstudy.methods.method import ALL, Arm
from fedstudy.problems import listing
from fedstudy.report.section import Section
from fedstudy.report.table import HIDDEN, Cell, Row, Table, groups_of, rows_of, site_row, undefined
from fedstudy.report.view import View
from fedstudy.report.words import count, percent, score

_WELL_MATCHED = 0.1  # the usual bound on a standardised difference
_DIFFERENCE = "standardised_difference"
_NO_DIFFERENCE = "No figure: a class has too few values, they do not vary, or a site hides its counts."


@dataclass(frozen=True)
class FilteredRows:
    """The counts before and after each step, for some arms that all trained on the same rows."""

    view: View
    arms: list[Arm]
    figures: dict[tuple[str, str, str, str, str], tuple[float, float]]  # by site, step, item, level and statistic

    @property
    def title(self) -> str:
        return self.view.named([arm.name for arm in self.arms])

    def sentences(self) -> Iterator[str]:
        balance, detectors = self.arms[0].training.balance, self.arms[0].preprocess.outliers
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
        names = [f"Class {name}, {steps[step]}" for step, name in columns]
        return Table("Site", names + ["Largest difference left"] * bool(self._terms), rows)

    def matching(self) -> Table:
        rows = []
        for term in self._terms:
            overall = map(_difference, self.figures[ALL, "balance", *term, _DIFFERENCE])
            rows.append(
                Row(_term_name(*term), [*overall, self._largest({(site, *term): site for site in self._sites})])
            )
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

    @cached_property
    def _sites(self) -> list[str]:
        return [site for site in dict.fromkeys(key[0] for key in self.figures) if site != ALL]

    @cached_property
    def _terms(self) -> list[tuple[str, str]]:
        return [key[2:4] for key in self.figures if key[0] == ALL and key[4] == _DIFFERENCE]


class TrainingRows(Section):
    id, heading, reads = "training-rows", "Training rows", "training_rows"
    well_matched = _WELL_MATCHED

    def groups(self) -> list[FilteredRows]:
        groups: dict[str, FilteredRows] = {}
        for (name,), own in groups_of(self.table, "method").items():
            arm = self.view.arms[name]
            rows = rows_of(own, "site", "step", "item", "level", "statistic", "before", "after")
            same = repr((arm.training.balance, arm.preprocess.outliers, rows))
            groups.setdefault(same, FilteredRows(self.view, [], {row[:5]: row[5:] for row in rows})).arms.append(arm)
        return list(groups.values())


def _term_name(item: str, level: str) -> str:
    return f"{item} = {level}" if level else item


def _difference(value: float, below: str = "") -> Cell:
    if math.isnan(value):
        return undefined(_NO_DIFFERENCE)
    return Cell(score(value), below, style="strong" if abs(value) > _WELL_MATCHED else "")
