"""The tables of a regression's joint tests, and of its splines' curves."""

from collections.abc import Iterator

import numpy as np

from fedstudy.arrays import State, pick
from fedstudy.codes import code
from fedstudy.methods.method import Arm
from fedstudy.models.regression.estimates import Estimates
from fedstudy.models.regression.regression import Regression
from fedstudy.models.regression.terms.joint_tests import joint_tests
from fedstudy.models.regression.terms.spline_curves import spline_curves
from fedstudy.results.analysis import Analysis
from fedstudy.results.tables.columns import METHOD, NOTE, Column
from fedstudy.results.tables.model_tables import COEFFICIENTS
from fedstudy.results.tables.result_table import ResultTable, Rows

_SITE = Column("site", str, "The site whose own fit it is, or `all` for a shared one.")


def saved_fits(analysis: Analysis, splined: bool = False) -> Iterator[tuple[Arm, str, Regression, State, Estimates]]:
    """Yields each saved regression with its arm, site and fitted preprocessing, or only those with splines."""
    sites = sorted(analysis.summary.training, key=code)
    for name, result in analysis.results.items():
        arm = analysis.variant.arms[name]
        for site, fit in result.regressions.items():
            if isinstance(model := arm.model, Regression) and (model.splines or not splined):
                pipeline, preprocessing = arm.pipeline(analysis.variant.schema), pick(fit.preprocessing, 0)
                estimates = model.estimates(pipeline, preprocessing, pick(fit.weights, 0), sites)
                yield arm, site, model, preprocessing, estimates


def _tests(analysis: Analysis) -> Rows:
    for arm, site, _, _, estimates in saved_fits(analysis):
        for test in joint_tests(estimates):
            yield arm.name, site, test.subject, test.hypothesis, test.outcome, *test.wald, test.note


def _curves(analysis: Analysis) -> Rows:
    for arm, site, model, preprocessing, estimates in saved_fits(analysis, splined=True):
        for curve in spline_curves(model, arm.pipeline(analysis.variant.schema), preprocessing, estimates):
            shown = np.array([curve.estimates, curve.estimates - curve.reach, curve.estimates + curve.reach])
            with np.errstate(over="ignore"):
                shown = np.exp(shown) if estimates.ratio else shown
            head = arm.name, site, curve.column, curve.given, curve.outcome, estimates.ratio or "difference"
            for value, knot, *figures in zip(curve.values, curve.is_knot, *shown, curve.std_errors, strict=True):
                yield *head, curve.reference, value, int(knot), *figures


JOINT_TESTS = ResultTable(
    "joint_tests",
    "For a regression, Wald's tests of each column with several terms, of each spline's curvature and of each "
    "interaction.",
    [
        METHOD,
        _SITE,
        Column("subject", str, "A column, or an interaction as `A * B`."),
        Column("test", str, "`overall` (with its products), `nonlinear` or `interaction`."),
        Column("class", str, "The class or cause. It is empty for a test of all of them together."),
        Column("statistic", float, "Chi-squared, or F if there is a `denominator_df`."),
        Column("df", float, "The number of terms that are tested."),
        Column("denominator_df", float, "The second degrees of freedom of an F test."),
        Column("p", float, "The p-value."),
        NOTE,
    ],
    _tests,
    COEFFICIENTS.sharing,
)
SPLINE_CURVES = ResultTable(
    "spline_curves",
    "For a regression with `splines`, each column's effect against its median, from the 2.5th to the 97.5th centile.",
    [
        METHOD,
        _SITE,
        Column("column", str, "The splined column."),
        Column("given", str, "The values of the columns that it interacts with."),
        Column("class", str, "The class or cause, where the regression has a set of terms for each."),
        Column("measure", str, "`odds_ratio`, `hazard_ratio`, `rate_ratio`, or `difference` in the outcome's units."),
        Column("reference", float, "The value that the effect is against."),
        Column("value", float, "The column's value."),
        Column("knot", int, "1 if the value is a knot, and otherwise 0."),
        Column("effect", float, "The ratio or the difference."),
        Column("low", float, "The lower end of its 95% interval, at this value alone."),
        Column("high", float, "The upper end of that interval."),
        Column("std_error", float, "The standard error of the difference, or of the ratio's logarithm."),
    ],
    _curves,
    COEFFICIENTS.sharing,
)
