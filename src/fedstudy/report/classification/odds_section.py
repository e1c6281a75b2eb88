"""The odds ratios of the models that give coefficients."""

import math

from fedstudy.methods.method import ALL
from fedstudy.models.regression.coefficients import INTERCEPTS
from fedstudy.report.section import Section
from fedstudy.report.table import Cell, Row, Table, groups_of, rows_of, undefined
from fedstudy.report.words import estimated, p_value, sentence

_MOST_TABLES = 24


class OddsRatios(Section):
    id, heading, reads = "odds", "Odds ratios", "coefficients"

    def tables(self) -> list[Table]:
        """Returns a table for every shared fit, and then for the sites' own while there is room."""
        view, fits, tables = self.view, groups_of(self.table, "method", "site", "class"), []
        for arm, site, name in sorted(fits, key=lambda key: (key[1] != ALL, view.role(key[0]) != "federated")):
            terms = rows_of(fits[arm, site, name], "term", "odds_ratio", "low", "high", "p", "note")
            rows = [Row(self._label(term), _cells(*rest)) for term, *rest in terms if term not in INTERCEPTS]
            where = "" if site == ALL else f" at {site}"
            caption = f"{view.label(arm)}{where}: odds of {name} against {view.outcome.strata[0]}"
            tables.append(Table("Term", ["Odds ratio", "95% interval", "p"], rows, caption=caption))
        return tables[: max(_MOST_TABLES, sum(site == ALL for _, site, _ in fits))]

    def _label(self, term: str) -> str:
        column = self.view.schema.columns.get(term)
        return f"{term} ({column.unit})" if column and column.unit else term


def _cells(ratio: float, low: float, high: float, p: float, note: str) -> list[Cell]:
    gap = undefined(sentence(note))
    if math.isnan(ratio):
        return [gap] * 3
    text, ends = estimated(ratio, low, high)
    return [Cell(text), Cell(ends), Cell(p_value(p))] if ends else [Cell(text), gap, gap]
