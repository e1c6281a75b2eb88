"""The table of Cox regressions' tests of proportional hazards."""

from fedstudy.arrays import pick
from fedstudy.models.survival.proportional_hazards import Proportional
from fedstudy.results.analysis import Analysis
from fedstudy.results.tables.columns import METHOD, NOTE, SITE, Column
from fedstudy.results.tables.result_table import ResultTable, Rows, Sharing

_UNTESTABLE = "no test: it has no finite estimate, or the events fall in too few steps of time"
_REPEATED = "approximate: it takes a patient's rows to be independent"


def _tests(analysis: Analysis) -> Rows:
    for name, result in analysis.results.items():
        arm = analysis.variant.arms[name]
        if not isinstance(model := arm.model, Proportional):
            continue
        for site, fit in result.regressions.items():
            state = pick(fit.weights, 0)
            for test in model.trend_tests(arm.pipeline(analysis.variant.schema), pick(fit.preprocessing, 0), state):
                yield name, site, *test, _REPEATED * bool(state["clustered"]) if test.df else _UNTESTABLE


PROPORTIONAL_HAZARDS = ResultTable(
    "proportional_hazards",
    "For each saved Cox regression, score tests of whether its effects change with time.",
    [
        METHOD,
        SITE,
        Column("class", str, "The cause, if several compete."),
        Column("term", str, "A column with all its levels or pieces, an interaction, or `GLOBAL` for all together."),
        Column("chi_square", float, "The statistic, for a trend on the Kaplan-Meier scale of time."),
        Column("df", int, "Its degrees of freedom."),
        Column("p", float, "A small value says that the hazard ratio is not the same at all times."),
        NOTE,
    ],
    _tests,
    Sharing(
        "It has tests of the saved models, and of any site's own. It holds no time and no count.",
        "It has tests of the shared models. It holds no time and no count.",
    ),
    applies=lambda outcome: outcome.kind == "survival",
)
