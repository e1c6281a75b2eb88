"""updates.csv: what updating changed in a given model."""

import numpy as np
from scipy.special import ndtri

from fedstudy.methods.given.updating import Updated, updated_terms
from fedstudy.results.analysis import Analysis
from fedstudy.results.tables.columns import METHOD, NOTE, Column
from fedstudy.results.tables.result_table import ResultTable, Rows, Sharing


def _updates(analysis: Analysis) -> Rows:
    for name, result in analysis.results.items():
        arm = analysis.variant.arms[name]
        for site, chosen in result.updates.items():
            fit, terms = Updated.of(chosen).pick(0), ["intercept", *updated_terms(arm)]
            each = list(zip(terms, fit.update_given, fit.update_estimates, fit.update_errors, strict=True))
            # A baseline hazard takes the place of an intercept.
            for term, given, estimate, error in each[not analysis.outcome.has_threshold :]:
                kept, reach = np.isnan(estimate), ndtri(0.975) * error
                ends = estimate - reach, estimate + reach
                yield name, site, term, given, given if kept else estimate, error, *ends, "kept as given" * int(kept)


UPDATES = ResultTable(
    "updates",
    "For the method `given` with `update`, the coefficients of the saved model before and after.",
    [
        METHOD,
        Column("site", str, "The site whose own update it is, or `all` for a shared one."),
        Column("term", str, "The intercept, the `linear predictor` of the given model, or a term of its formula."),
        Column("given", float, "The coefficient before the update."),
        Column("estimate", float, "The coefficient after it."),
        Column("std_error", float, "Its standard error."),
        Column("low", float, "The lower end of the 95% interval."),
        Column("high", float, "The upper end of that interval."),
        NOTE,
    ],
    _updates,
    Sharing(
        "It has the numbers of the saved models, which keep the rules on small numbers in a simulation too.",
        "It has the numbers of the saved models. A site's own update stays in its kit, and is not here.",
    ),
)
