"""What updating changed in a given model."""

import math
from collections.abc import Iterator

from fedstudy.methods.method import ALL
from fedstudy.report.section import Section
from fedstudy.report.statement import Statement
from fedstudy.report.table import Cell, Row, Table, groups_of, rows_of
from fedstudy.report.words import capital, estimated, sentence


class Updates(Section):
    id, heading, reads = "updates", "Updates to the existing model", "updates"

    def tables(self, shared: bool) -> Iterator[Table]:
        for (arm,), own in groups_of(self.table[(self.table["site"] == ALL) == shared], "method").items():
            rows = []
            for site, term, given, estimate, low, high, note in rows_of(
                own, "site", "term", "given", "estimate", "low", "high", "note"
            ):
                value, ends = (f"{estimate:g}", "") if math.isnan(low) else estimated(estimate, low, high, null=0)
                label = self.view.term_title(term) + f", at {site}" * (not shared)
                rows.append(Row(capital(label), [Cell(f"{given:g}"), Cell(value, ends, sentence(note))]))
            key = "Coefficients of the saved model, above their 95% intervals."
            yield Table("Term", ["As given", "Updated"], rows, caption=f"The update of {arm}", key=key)

    def statements(self) -> Iterator[Statement]:
        yield Statement("saved", "The coefficients before and after updating are in updates.csv.")
