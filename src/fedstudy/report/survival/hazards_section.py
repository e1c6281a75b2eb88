"""Cox regressions' tests of proportional hazards."""

import math
from collections.abc import Iterator

from fedstudy.evaluation.comparison.intervals import ALPHA
from fedstudy.methods.method import ALL
from fedstudy.models.survival.proportional_hazards import GLOBAL
from fedstudy.models.survival.site_baseline import LEAST_EVENTS, Stratified
from fedstudy.problems import listing
from fedstudy.report.section import Section
from fedstudy.report.statement import Statement
from fedstudy.report.table import Cell, Row, Table, groups_of, rows_of, undefined
from fedstudy.report.words import p_value, sentence


class ProportionalHazards(Section):
    id, heading, reads = "proportional-hazards", "Proportional hazards", "proportional_hazards"

    @property
    def shown(self) -> tuple[list[str], str]:
        """The sites whose fits get a table, which is ALL if any is shared, and what must be said of the rest."""
        sites = list(self.table["site"].unique())
        return self.view.in_full([ALL] if ALL in sites else sites, "proportional_hazards.csv")

    def tables(self) -> list[Table]:
        fits, tables = groups_of(self.table[self.table["site"].isin(self.shown[0])], "method", "site"), []
        for arm, site in sorted(fits, key=lambda key: self.view.role(key[0]) != "federated"):
            rows = []
            for (cause,), own in groups_of(fits[arm, site], "class").items():
                rows += [Row(cause, [])] * bool(cause)
                rows += [_row(*test) for test in rows_of(own, "term", "chi_square", "df", "p", "note")]
            caption = self.view.label(arm) + ("" if site == ALL else f" at {site}")
            tables.append(Table("Column", ["χ²", "Degrees of freedom", "p"], rows, caption=caption))
        return tables

    @property
    def doubted(self) -> list[str]:
        """The arms whose shared fit fails the global test."""
        tests = self.table[(self.table["site"] == ALL) & (self.table["term"] == GLOBAL) & (self.table["p"] < ALPHA)]
        return list(tests["method"].unique())

    @property
    def warning(self) -> str:
        return (
            f"In {listing(self.doubted)}, the global test says that some effects change with time. The hazard ratios "
            "of the columns with a small p are then averages over this follow-up."
        )

    def statements(self) -> Iterator[Statement]:
        models = {name: arm.model for name, arm in self.view.arms.items() if isinstance(arm.model, Stratified)}
        test = "Grambsch and Therneau’s score test, on the Kaplan-Meier scale of time"
        yield Statement("analyses", f"Proportional hazards were tested for each column and globally by {test}.")
        joint = {name: model for name, model in models.items() if not self.view.arms[name].method.is_solitary}
        if arms := [name for name, model in joint.items() if model.is_stratified]:
            text = (
                f"In {listing(arms)}, risks at a training site used that site’s own baseline hazard if it had at least "
                f"{LEAST_EVENTS} events, and otherwise that of all sites, scaled towards the site’s own event rate. "
                "The saved model holds that of all sites."
            )
            yield Statement("model", text, arms)
        gridded = [name for name, model in joint.items() if not model.is_stratified]
        if gridded and (least := max(self.view.arms[name].rules.min_count for name in gridded)) > 1:
            text = (
                f"For the shared baseline of {listing(gridded)}, the times of events, of censoring and of any late "
                f"entry were each gathered into groups of at least {least} patients, and moved to their group’s middle."
            )
            yield Statement("model", text, gridded)
        if self.doubted:
            yield Statement("cautions", self.warning, self.doubted)


def _row(term: str, chi_square: float, df: float, p: float, note: str) -> Row:
    cells = [Cell(f"{chi_square:,.2f}"), Cell(f"{df:.0f}"), Cell(p_value(p), note=sentence(note))]
    cells = [undefined(sentence(note))] * 3 if math.isnan(p) else cells
    return Row("All together", cells, "total") if term == GLOBAL else Row(term, cells)
