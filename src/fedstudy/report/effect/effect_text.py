"""The words for a treatment's effect: its headline, its table and its part of a paper's methods."""

import math
from collections.abc import Iterator
from typing import Any

from fedstudy.effect.effect_keys import TARGETS, EffectKeys
from fedstudy.outcomes.survival.survival_outcome import SurvivalOutcome
from fedstudy.problems import listing
from fedstudy.report.table import Cell, Row, Table, groups_of, undefined
from fedstudy.report.view import View
from fedstudy.report.wording.survival_text import duration
from fedstudy.report.words import capital, estimated, joined, p_value, sentence
from fedstudy.results.regression.effect_tables import UNADJUSTED, WEIGHTED

_HOW = {
    "class": "The weighted risks were compared.",
    "ordinal": "The odds ratio was that of a weighted proportional odds regression on the treatment.",
    "number": "The weighted means were compared.",
    "count": "The weighted rates were compared.",
    "survival": "The marginal hazard ratio was that of a weighted Cox regression on the treatment, with one baseline "
    "and Efron’s rule for ties. Risks were weighted Aalen-Johansen estimates, which without competing events equal "
    "Kaplan-Meier’s. Only their errors took the weights as known.",
}


def _keys(view: View) -> EffectKeys:
    assert view.variant.effect and isinstance(view.variant.effect.method, EffectKeys)
    return view.variant.effect.method


class EffectText:
    def __init__(self, view: View) -> None:
        self.view, self.keys, self.rows = view, _keys(view), view.tables.effect
        self.control, self.treated = (f"{self.keys.treatment} “{level}”" for level in self.keys.groups)
        self.population = TARGETS[self.keys.estimand]

    def _name(self, row: Any) -> str:
        """Names a figure, as in "risk ratio of died “yes” by 12 months"."""
        outcome, name = self.view.outcome, str(row["measure"]).replace("_", " ")
        if row["class"] in ("", "a higher class"):
            name += f" of {'a higher ' * bool(row['class'])}{outcome.label}"
        else:
            name += f" of {outcome.label} “{row['class']}”"
        if isinstance(outcome, SurvivalOutcome) and not math.isnan(row["time"]):
            name += f" by {duration(outcome, row['time'])}"
        return name

    def _texts(self, row: Any) -> tuple[str, str]:
        """Writes an estimate and its interval. Risks are in percent, and their differences in percentage points."""
        in_percent = row["measure"] in ("risk", "risk_difference")
        middle, low, high = row[["estimate", "low", "high"]].to_numpy(float) * (100 if in_percent else 1)
        value, ends = estimated(middle, low, high, null=int(row["measure"].endswith("ratio")))
        unit = f" {self.view.schema.unit}" if self.view.schema.unit else ""
        units = {"risk": "%", "risk_difference": " points", "mean": unit, "mean_difference": unit}
        return value + units.get(row["measure"], ""), ends

    def headline(self) -> str:
        first = self.rows[(self.rows["analysis"] == WEIGHTED) & (self.rows["group"] == "")].iloc[0]
        if math.isnan(first["estimate"]):
            return f"No {self._name(first)} can be given: {first['note']}."
        value, ends = self._texts(first)
        interval = f" (95% interval {ends})" * bool(ends)
        return f"With {self.treated} against “{self.keys.control}”, the {self._name(first)} is {value}{interval}."

    def table(self) -> Table:
        """Returns the contrasts and then each group's figures, with and without the weights."""
        rows, figures = [], self.rows.assign(time=self.rows["time"].fillna(-1))
        for group, heading in (("", "Contrasts"), (self.keys.treated, self.treated), (self.keys.control, self.control)):
            rows.append(Row(capital(heading) if not group else heading, []))
            for own in groups_of(figures[figures["group"] == group], "measure", "class", "time").values():
                both = self.rows.loc[own.index].set_index("analysis")
                weighted, plain = both.loc[WEIGHTED], both.loc[UNADJUSTED]
                if both["measure"].iloc[0] == "patients":
                    sizes = [Cell(f"{weighted['estimate']:,.0f}", "effective"), Cell(f"{plain['estimate']:,.0f}")]
                    rows.append(Row("Patients", [sizes[0], Cell(""), sizes[1]]))
                else:
                    p = Cell("" if group else p_value(both["p"][WEIGHTED]))
                    rows.append(Row(capital(self._name(weighted)), [self._cell(weighted), p, self._cell(plain)]))
        return Table("", ["Weighted", "p", "Unadjusted"], rows, caption="Each estimate, above its 95% interval")

    def _cell(self, row: Any) -> Cell:
        return undefined(sentence(row["note"])) if math.isnan(row["estimate"]) else Cell(*self._texts(row))

    def adjusted_for(self) -> str:
        names = [*(self.keys.confounders or []), *["the site"] * self.keys.adjust_for_site]
        return listing(names, most=40) or "nothing"

    def methods(self) -> str:
        keys, view = self.keys, self.view
        terms = keys.term_words()
        limits = view.record.disclosure
        grid = view.outcome.kind == "survival" and limits and limits.min_count > 1
        return joined(
            f"The effect of {self.treated} against “{keys.control}” was estimated in {self.population}, by inverse "
            "probability weighting. The propensity score came from a logistic regression of the treatment on "
            f"{self.adjusted_for()}{f', with {listing(terms)}' * bool(terms)}, fitted across the sites from sums.",
            *self._exclusions(),
            f"Each group’s times were gathered into steps of {limits.min_count} patients or more."
            if limits and grid
            else "",
            _HOW[view.outcome.kind],
            "Standard errors were sandwich estimates, clustered by patient, that allowed for the estimation of the "
            "weights. Intervals used Student’s t for the smaller effective sample size. Balance was judged by "
            "standardised differences, with 0.1 as the limit.",
        )

    def _exclusions(self) -> Iterator[str]:
        yield "Records with neither treatment were left out, and a missing treatment was never imputed."
        if self.keys.adjust_for_site:
            yield "A site took part only if it gave both treatments."
        yield (
            "A missing confounder was filled with its mean or commonest level, and an indicator of the gap joined the "
            "model where enough patients had one."
        )
