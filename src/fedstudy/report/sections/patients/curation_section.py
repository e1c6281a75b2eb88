"""The gaps, outliers, duplicates and correlated columns that each site found in its records."""

import math

from fedstudy.data.cohort.outliers import FACTOR, IQRS, SDS
from fedstudy.data.imaging.copies import AT_OTHER_SITES
from fedstudy.evaluation.cohort.curation import HIGHLY_CORRELATED
from fedstudy.methods.method import ALL
from fedstudy.problems import listing
from fedstudy.report.section import Section
from fedstudy.report.table import Cell, Row, Table, count_cell, site_row
from fedstudy.report.words import percent
from fedstudy.results.curation_rows import COLUMN_COUNTS, COPY_COUNTS, ROW_COUNTS

_KEY = (
    f"The first five counts are records. z-score: a number over {SDS:g} SDs from the site’s mean. IQR: a number over "
    f"{IQRS:g} interquartile ranges beyond a quartile. Density: a record far from its neighbours (local outlier factor "
    f"above {FACTOR:g}). Constant and duplicated count columns, and correlated counts pairs at {HIGHLY_CORRELATED:g} "
    "or more."
)
_MOST_COLUMNS = 200
_BY_COLUMN = {"missing": "Gaps", "zscore": "Outliers by z-score", "iqr": "Outliers by IQR"}


class CurationCounts(Section):
    id, heading, key = "curation", "Curation", _KEY
    needs_arms = False

    def removal(self) -> str:
        """Says which of these findings the study acted on."""
        view, sentences = self.view, []
        if view.schema.drop_duplicates:
            sentences.append("Duplicate rows had been left out already: the patient flow counts them.")
        if arms := view.named(view.arms_where(lambda arm: arm.preprocess.outliers)):
            sentences.append(f"Outliers were left out of the training rows of {arms}, and never out of the test rows.")
        if arms := view.named(view.arms_where(lambda arm: arm.preprocess.drop_correlated)):
            sentences.append(f"The later of two near-duplicate columns was dropped for {arms}.")
        return " ".join(sentences) or "Nothing here was removed."

    def by_site(self) -> Table:
        table = self._at_sites(ROW_COUNTS | COLUMN_COUNTS)
        if len(table.rows) > 1:
            # Counts of columns have no total, since a column that is constant at two sites is not two columns.
            totals = [_count(self.view.curated.count(statistic)) for statistic in ("included", *ROW_COUNTS)]
            table.rows.append(site_row(ALL, totals + [Cell("")] * len(COLUMN_COUNTS)))
        return table

    @property
    def any_copies(self) -> bool:
        return any(map(self.view.curated.count, COPY_COUNTS))

    def copies(self) -> Table:
        real = self.view.real
        return self._at_sites({key: title for key, title in COPY_COUNTS.items() if key != AT_OTHER_SITES or not real})

    def by_column(self) -> Table:
        found = {name for statistic in _BY_COLUMN for name in self.view.curated.columns(statistic)}
        names = [name for name in self.view.schema.columns if name in found]
        rows = [Row(name, [self._cell(statistic, name) for statistic in _BY_COLUMN]) for name in names[:_MOST_COLUMNS]]
        cut = f"The first {_MOST_COLUMNS} columns; cohort.csv has all" if len(names) > _MOST_COLUMNS else ""
        return Table("Column", list(_BY_COLUMN.values()), rows, caption=cut)

    def _at_sites(self, titles: dict[str, str]) -> Table:
        curated, statistics = self.view.curated, ("included", *titles)
        rows = [Row(site, [_count(curated.count(one, site)) for one in statistics]) for site in curated.sites]
        return Table("Site", ["Records", *titles.values()], rows)

    def _cell(self, statistic: str, name: str) -> Cell:
        curated = self.view.curated
        count = curated.count(statistic, column=name)
        if not count or math.isnan(count):
            return _count(count)
        where = listing(curated.sites_with(statistic, name), most=2) if len(curated.sites) > 1 else ""
        return Cell(f"{count:,} ({percent(count, curated.count('included'))})", where)


def _count(count: float) -> Cell:
    return count_cell(count, "" if count else "quiet")
