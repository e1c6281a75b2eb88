"""The tests that take trials to be independent, for comparison with published studies."""

import math

from fedstudy.evaluation.comparison.classic import BONFERRONI, DUNN
from fedstudy.evaluation.comparison.intervals import ALPHA
from fedstudy.report.section import Section
from fedstudy.report.table import ARMS_ACROSS, Cell, Row, Table, groups_of, rows_of, undefined
from fedstudy.report.words import capital, p_value, score
from fedstudy.study.study import MEAN

_UNUSED = undefined("Not run: normality chose the other test, or too few trials have values that vary.")


class ClassicTests(Section):
    id, heading, reads = "classic", "Appendix: classic tests", "classic_tests"

    def by_site(self) -> tuple[dict[str, list[Table]], str]:
        """Returns the tables by site, and what must be said of any sites that are left out."""
        metrics, found, tables = list(self.table["metric"].unique()), groups_of(self.table, "site"), {}
        sites, cut = self.view.in_full(
            [site for site in self.view.result_rows if (site,) in found], "classic_tests.csv"
        )
        for site in sites:
            tests: dict[str, dict[str, dict[str, Cell]]] = {}  # by test, pair of arms and metric
            columns = "test", "method", "reference", "metric", "test_statistic", "p"
            for test, arm, reference, metric, statistic, p in rows_of(found[site,], *columns):
                pair = f"{arm} − {reference}" if arm else "All arms"
                tests.setdefault(test, {}).setdefault(pair, {})[metric] = _result(statistic, p)
            rows = []
            for test, pairs in tests.items():
                rows.append(Row(capital(test), []))
                rows += [Row(pair, [own.get(one, _UNUSED) for one in metrics], "inner") for pair, own in pairs.items()]
            tables[site] = [Table("", list(map(self.view.heading, metrics)), rows)]
        return tables, cut

    def matrix(self) -> list[Table]:
        """Returns the p-values between every two arms, overall and on the study's metric."""
        table, arms = self.table[self.table["site"] == MEAN], list(self.view.arms)
        own = table[(table["metric"] == self.view.metric) & table["test"].isin([BONFERRONI, DUNN])]
        if own.empty:
            return []
        found = {
            frozenset(pair): Cell(p_value(p), style="shade3" if p < ALPHA else "")
            for *pair, p in rows_of(own.dropna(subset="p"), "method", "reference", "p")
        }
        rows = [Row(arm, [found.get(frozenset((arm, other)), Cell("")) for other in arms]) for arm in arms]
        caption = f"{capital(own['test'].iloc[0])}: p for each pair of arms, on overall {self.view.title()}"
        return Table("", arms, rows, caption=caption).narrowed(ARMS_ACROSS + 2)


def _result(statistic: float, p: float) -> Cell:
    if math.isnan(p):
        return undefined("The values do not vary, so the test has no result.")
    return Cell(p_value(p), score(statistic) if math.isfinite(statistic) else "")
