"""The paired differences between arms, with their intervals, tests and verdicts."""

import math
from collections.abc import Iterator

from fedstudy.evaluation.comparison.compare import Comparison
from fedstudy.report.figures.canvas import Picture
from fedstudy.report.figures.forest_plots import forests, pair_name
from fedstudy.report.section import Section
from fedstudy.report.sections.findings.answer_text import verdict_of
from fedstudy.report.table import Cell, Row, Table, undefined
from fedstudy.report.words import capital, p_value, signed
from fedstudy.study.study import MEAN


class Differences(Section):
    id, heading, reads = "differences", "Differences", "comparisons"

    def draw(self) -> Iterator[Picture]:
        return forests(self.view)

    def at(self, *sites: str) -> Table:
        """Returns every comparison at these sites, or overall if none is named."""
        view, rows = self.view, []
        for site in sites or [MEAN]:
            rows += [Row(site, [])] if sites else []
            rows += [Row(pair_name(pair), _cells(view.comparisons[site, pair])) for pair in view.pairs]
        return Table("Arms", ["Difference", "95% interval", "p", "Adjusted p", "Test", "Verdict"], rows)


def _cells(one: Comparison) -> list[Cell]:
    note = f"{capital(one.note)}." if one.note else ""
    figures = [
        (one.difference, signed(one.difference)),
        (one.low, f"{signed(one.low)} to {signed(one.high)}"),
        (one.p, p_value(one.p)),
        (one.p_adjusted, p_value(one.p_adjusted)),
    ]
    return [
        *(undefined(note) if math.isnan(value) else Cell(text) for value, text in figures),
        undefined(note) if note else Cell(one.test),
        Cell(verdict_of(one), note=note, style="" if one.verdict == "unclear" else "strong"),
    ]
