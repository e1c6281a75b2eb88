"""The performance of models that every row trained, before and after its correction for optimism."""

from collections.abc import Iterator

from fedstudy.report.section import Section
from fedstudy.report.statement import Statement
from fedstudy.report.table import Cell, Row, Table, groups_of, rows_of


class Optimism(Section):
    id, heading, reads = "optimism", "Correction for optimism", "optimism"

    def tables(self) -> Iterator[Table]:
        for (arm,), own in groups_of(self.table, "method").items():
            rows = []
            for metric, apparent, optimism, corrected, *ends in rows_of(
                own, "metric", "apparent", "optimism", "corrected", "low", "high"
            ):
                scale = self.view.scale(metric)
                cells = [Cell(scale.score(apparent)), Cell(scale.signed(optimism))]
                rows.append(
                    Row(self.view.heading(metric), [*cells, Cell(scale.score(corrected), scale.interval(*ends))])
                )
            yield Table(
                "Metric", ["Apparent", "Optimism", "Corrected"], rows, caption=f"Optimism of {self.view.label(arm)}"
            )

    def statements(self) -> Iterator[Statement]:
        yield Statement(
            "statistics",
            "Performance on the training records was corrected for optimism (Harrell, Lee and Mark 1996). The "
            f"preprocessing and the model were fitted again on each of {self.table['bootstraps'].max():,.0f} "
            "bootstrap resamples of each site’s patients.",
        )
