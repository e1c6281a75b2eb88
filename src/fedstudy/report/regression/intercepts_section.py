"""How much the sites' random intercepts differ."""

import math
from collections.abc import Iterator

from fedstudy.cores import cached_property
from fedstudy.methods.method import ALL
from fedstudy.models.mixed.random_intercepts import is_spread
from fedstudy.report.section import Section
from fedstudy.report.statement import Statement
from fedstudy.report.table import Cell, Row, Table, groups_of, rows_of, undefined
from fedstudy.report.words import capital, measured, sentence


class InterceptSpread(Section):
    id, heading, reads = "intercepts", "Random intercepts", "coefficients"

    @cached_property
    def by_arm(self) -> dict[str, Table]:
        own = self.table[(self.table["site"] == ALL) & (self.table["kind"] == "extra")]
        tables = {}
        for (arm,), fit in groups_of(own[own["term"].map(is_spread).astype(bool)], "method").items():
            rows = [Row(capital(term), _cells(*rest)) for term, *rest in rows_of(fit, "term", *_FIGURES)]
            tables[arm] = Table("Measure", ["Estimate", "95% interval"], rows, caption=self.view.label(arm))
        return tables

    @property
    def applies(self) -> bool:
        return super().applies and bool(self.by_arm)

    def statements(self) -> Iterator[Statement]:
        arms = list(self.by_arm)
        yield Statement(
            "model",
            f"Under {self.view.named(arms)}, a training site’s patients were predicted with that site’s shrunken "
            "intercept. Predictions at any other site, and by the saved model, are averaged over the intercepts’ "
            "normal distribution.",
            arms,
        )
        yield Statement("by_site", "The SD of the sites’ intercepts is given with an approximate interval.", arms)


_FIGURES = "estimate", "low", "high", "note"


def _cells(value: float, low: float, high: float, note: str) -> list[Cell]:
    if math.isnan(value):
        return [undefined(sentence(note))] * 2
    return [Cell(measured(value)), Cell(f"{measured(low)} to {measured(high)}", note=sentence(note))]
