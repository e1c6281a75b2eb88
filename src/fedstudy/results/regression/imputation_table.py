"""The table of how much a regression's estimates owe to imputed values."""

import numpy as np

from fedstudy.results.analysis import Analysis
from fedstudy.results.regression.term_tables import saved_fits
from fedstudy.results.tables.columns import METHOD, Column
from fedstudy.results.tables.model_tables import COEFFICIENTS
from fedstudy.results.tables.result_table import ResultTable, Rows


def _rows(analysis: Analysis) -> Rows:
    for arm, site, _, _, fit in saved_fits(analysis):
        if not (pooling := fit.pooling):
            continue
        figures = np.column_stack([fit.std_errors, pooling.monte_carlo_errors, pooling.missing_information, fit.df])
        for one, own in zip(fit.estimands, figures, strict=True):
            # A site's own figures would tell of its few gaps.
            if np.isfinite(own).all() and one.kind != "site":
                yield arm.name, site, one.name, one.outcome, one.kind, pooling.imputations, *own


IMPUTATION = ResultTable(
    "imputation",
    'For a regression under `impute = "multiple"`, how much each term of the saved fit owes to imputed values.',
    [
        METHOD,
        Column("site", str, "The site whose own fit it is, or `all` for a shared one."),
        Column("term", str, "As in `coefficients`."),
        Column("class", str, "As in `coefficients`."),
        Column("kind", str, "As in `coefficients`."),
        Column("imputations", int, "The number of completed sets."),
        Column("std_error", float, "The standard error by Rubin's rules."),
        Column("monte_carlo_error", float, "The standard deviation of the estimate over new draws."),
        Column("missing_information", float, "The fraction of its information that the gaps have lost."),
        Column("df", float, "The Barnard-Rubin degrees of freedom of its interval and p-value."),
    ],
    _rows,
    COEFFICIENTS.sharing,
)
