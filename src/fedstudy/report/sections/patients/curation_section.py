"""The curation tables, from cohort.csv."""

import math

from fedstudy.data.cohort.outliers import FACTOR, IQRS, SDS
from fedstudy.evaluation.cohort.curation import HIGHLY_CORRELATED
from fedstudy.evaluation.cohort.image_copies import AT_OTHER_SITES
from fedstudy.methods.method import ALL
from fedstudy.problems import listing
from fedstudy.report.table import HIDDEN, Cell, Row, Table
from fedstudy.report.view import View, site_name
from fedstudy.report.words import percent
from fedstudy.results.curation_rows import COLUMN_COUNTS, COPY_COUNTS, ROW_COUNTS

KEY = (
    f"The first five counts are records. z-score: a number over {SDS:g} SDs from the site’s mean. IQR: a number over "
    f"{IQRS:g} interquartile ranges beyond a quartile. Density: a record far from its neighbours (local outlier factor "
    f"above {FACTOR:g}). Constant and duplicated count columns, and correlated counts pairs at {HIGHLY_CORRELATED:g} "
    "or more."
)
_MOST_COLUMNS = 200
_BY_COLUMN = {"missing": "Gaps", "zscore": "Outliers by z-score", "iqr": "Outliers by IQR"}


def removal(view: View) -> str:
    """Which keys acted on such findings."""
    sentences = []
    if view.settings["data"]["drop_duplicates"]:
        sentences.append("Duplicate rows had been left out already: the patient flow counts them.")
    for key, does in (
        ("outliers", "Outliers were left out of the training rows of {}, and never out of the test rows."),
        ("drop_correlated", "The later of two near-duplicate columns was dropped for {}."),
    ):
        if arms := [name for name, arm in view.arms.items() if arm.settings["preprocess"].get(key)]:
            sentences.append(does.format(view.named(arms)))
    return " ".join(sentences) or "Nothing here was removed."


def by_site(view: View) -> Table:
    curated, counts = view.curated, ROW_COUNTS | COLUMN_COUNTS
    rows = [
        Row(site, [_count(curated.count(statistic, site)) for statistic in ("included", *counts)])
        for site in curated.sites
    ]
    if len(rows) > 1:
        # A column that is constant at two sites is not two columns.
        totals = [_count(curated.count(statistic)) for statistic in ("included", *ROW_COUNTS)]
        rows.append(Row(site_name(ALL), totals + [Cell("")] * len(COLUMN_COUNTS), "total"))
    return Table("Site", ["Records", *counts.values()], rows)


def any_copies(view: View) -> bool:
    return any(map(view.curated.count, COPY_COUNTS))


def copies(view: View) -> Table:
    counts = {name: title for name, title in COPY_COUNTS.items() if not (view.real and name == AT_OTHER_SITES)}
    sites = view.curated.sites
    rows = [Row(site, [_count(view.curated.count(name, site)) for name in ("included", *counts)]) for site in sites]
    return Table("Site", ["Records", *counts.values()], rows)


def by_column(view: View) -> Table:
    curated = view.curated
    found = {name for statistic in _BY_COLUMN for name in curated.columns(statistic)}
    names = [name for name in view.settings["data"]["columns"] if name in found]

    def cell(statistic: str, name: str) -> Cell:
        count = curated.count(statistic, column=name)
        if not count or math.isnan(count):
            return _count(count)
        where = listing(curated.sites_with(statistic, name), most=2) if len(curated.sites) > 1 else ""
        return Cell(f"{count:,} ({percent(count, curated.count('included'))})", where)

    rows = [Row(name, [cell(statistic, name) for statistic in _BY_COLUMN]) for name in names[:_MOST_COLUMNS]]
    cut = f"The first {_MOST_COLUMNS} columns; cohort.csv has all" if len(names) > _MOST_COLUMNS else ""
    return Table("Column", list(_BY_COLUMN.values()), rows, caption=cut)


def _count(count: float) -> Cell:
    return HIDDEN if math.isnan(count) else Cell(f"{count:,.0f}", style="" if count else "quiet")
