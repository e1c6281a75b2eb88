"""comparisons.csv and classic_tests.csv: whether one arm is better than another."""

from dataclasses import astuple
from itertools import product

from fedstudy.evaluation.comparison.classic import CLASSIC_METRICS, classic_tests
from fedstudy.results.analysis import Analysis
from fedstudy.results.tables.columns import METHOD, METRIC, SITE_OR_MEAN, Column
from fedstudy.results.tables.result_table import SITE_RESULTS, ResultTable, Rows

_REFERENCE = Column("reference", str, "The arm that it is compared with.")
_P = Column("p", float, "The p-value.")


def _classic(analysis: Analysis) -> Rows:
    evaluation = analysis.variant.evaluation
    usual = [name for name in CLASSIC_METRICS if name in analysis.outcome.metrics]
    metrics = dict.fromkeys([evaluation.metric, *usual]) if evaluation.classic_tests else {}
    for site, metric in product(analysis.sites, metrics):
        values = {arm: analysis.figure(arm, site, metric).values for arm in analysis.available}
        yield from ((site, metric, *test) for test in classic_tests(values))


COMPARISONS = ResultTable(
    "comparisons",
    "Each arm against each reference on `evaluation.metric`, with a verdict.",
    [
        Column("site", str, "A site, or `mean` for the overall result."),
        METHOD,
        _REFERENCE,
        METRIC,
        Column("difference", float, "The arm's result minus the reference's."),
        Column("low", float, "The lower end of the difference's 95% interval."),
        Column("high", float, "The upper end of that interval."),
        _P,
        Column("p_adjusted", float, "The p-value after Holm's adjustment. `mean` is a family apart from the sites."),
        Column("test", str, "How the interval and the p-value were found."),
        Column("verdict", str, "`better`, `worse`, `equivalent` or `unclear`."),
        Column("note", str, "Why no verdict is possible, if none is."),
        Column("margin", float, "The difference within which the arms count as equivalent, in the metric's units."),
    ],
    lambda analysis: map(astuple, analysis.comparisons()),
    SITE_RESULTS,
)
CLASSIC_TESTS = ResultTable(
    "classic_tests",
    "With `evaluation.classic_tests`, tests that take trials for independent samples, and so overstate significance.",
    [
        SITE_OR_MEAN,
        METRIC,
        Column("test", str, "The name of the test."),
        Column("method", str, "The arm. It is empty for a test of all arms at once."),
        _REFERENCE,
        Column("test_statistic", float, "The test's statistic. Dunn's test gives none."),
        _P,
    ],
    _classic,
    SITE_RESULTS,
)
