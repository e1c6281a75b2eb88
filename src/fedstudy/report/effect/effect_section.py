"""A treatment's effect, with the balance and overlap that it rests on."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib.ticker import PercentFormatter

from fedstudy.cores import cached_property
from fedstudy.effect.effect_result import POOR_BALANCE
from fedstudy.outcomes.survival.survival_outcome import SurvivalOutcome
from fedstudy.report import canvas
from fedstudy.report.canvas import GREY, PALE, Look, Picture
from fedstudy.report.effect.effect_text import EffectText
from fedstudy.report.section import Section, StudySection
from fedstudy.report.statement import Statement
from fedstudy.report.table import Cell, Row, Table, groups_of, rows_of, undefined
from fedstudy.report.words import measured
from fedstudy.results.regression.effect_tables import UNADJUSTED, WEIGHTED

_MOST_ROWS = 40
_FEW = undefined("Few patients have this or a related value, so it is not shown by group.")


class TreatmentEffect(Section):
    id, reads, needs_arms = "effect", "effect", False

    @cached_property
    def text(self) -> EffectText:
        return EffectText(self.view)

    def balance(self) -> Table:
        rows = []
        for name, level, *means, before, after in rows_of(
            self.view.tables.balance, *self.view.tables.balance.columns[1:]
        ):
            is_share = bool(level) or name not in self.view.schema.columns
            cells = [_FEW if math.isnan(one) else Cell(f"{one:.1%}" if is_share else measured(one)) for one in means]
            style = "strong" if abs(after) > POOR_BALANCE else ""
            differences = [_FEW if math.isnan(before) else Cell(_signed(before)), Cell(_signed(after), style=style)]
            rows.append(Row(_label(name, level), [*cells[:2], differences[0], *cells[2:], differences[1]]))
        control, treated = self.text.keys.groups
        columns = [
            control,
            treated,
            "Difference in SD",
            f"{control}, weighted",
            f"{treated}, weighted",
            "Difference in SD",
        ]
        return Table("Confounder", columns, rows)

    def draw(self) -> Iterator[Picture]:
        looks = [Look(level, at) for at, level in enumerate(self.text.keys.groups)]
        if isinstance(self.view.outcome, SurvivalOutcome):
            yield self._curves(self.view.outcome, looks)
        if len(self.view.tables.balance):
            yield self._love_plot()
        yield self._overlap(looks)

    def _love_plot(self) -> Picture:
        table = self.view.tables.balance
        worst = table.loc[
            table[["before", "after"]].abs().max(axis=1).sort_values(ascending=False, kind="stable").index
        ]
        # Whatever is still out of balance is drawn, however many confounders there are.
        worst = worst[
            worst.index.isin(worst["after"].abs().nlargest(_MOST_ROWS // 2).index)
            | (np.arange(len(worst)) < _MOST_ROWS // 2)
        ]
        labels = [canvas.fitted(_label(*key), 200) for key in rows_of(worst, "confounder", "level")]
        before, after = Look("", 3).hollow, Look("", 0).point
        after["linestyle"] = ""
        left, keys = max(map(canvas.text_width, labels)), {"Before weighting": before, "After weighting": after}
        x_label, height = "Standardised difference, treated less controls", 16 * len(labels) + 8
        figure, (axes,) = canvas.panels([""], x_label, height=height, left=left, gap=24, keys=keys, roomy=True)
        axes.set_ylim(len(labels) - 0.4, -0.6)
        axes.set_yticks(range(len(labels)), labels)
        axes.use_sticky_edges = False
        axes.axvspan(-POOR_BALANCE, POOR_BALANCE, color=PALE)
        axes.axvline(0, color=GREY, linewidth=0.6)
        axes.plot(worst["before"], range(len(labels)), **before)
        axes.plot(worst["after"], range(len(labels)), **after)
        caption = f"Within the band the groups differ by under {POOR_BALANCE:g} SD, which usually counts as balanced."
        caption += " Only the largest are drawn: see balance.csv." * (len(worst) < len(table))
        return canvas.finished(figure, "balance", "Balance of the confounders", caption)

    def _overlap(self, looks: list[Look]) -> Picture:
        keys, cells = {look.name: look.line | {"marker": ""} for look in looks}, self.view.tables.overlap
        x_label = canvas.fitted(f"Chance of {self.text.treated}", 280)
        figure, (axes,) = canvas.panels([""], x_label, "Density", height=150, keys=keys, roomy=True)
        for look in looks:
            own = cells[cells["group"] == look.name]
            heights, edges = own["share"] / (own["high"] - own["low"]), [*own["low"], 1]
            axes.stairs(heights, edges, fill=True, color=look.colour, alpha=0.2)
            axes.stairs(heights, edges, color=look.colour, linestyle=(0, look.line["dashes"]), linewidth=1.3)
        axes.set_xlim(0, 1)
        caption = (
            "The propensity scores before weighting. Where one group has patients and the other has none, nothing "
            "can be compared. A cell is widened until it holds enough patients, so a long low one may be mostly empty."
        )
        return canvas.finished(figure, "overlap", "Overlap of the groups", caption)

    def _curves(self, outcome: SurvivalOutcome, looks: list[Look]) -> Picture:
        keys = {look.name: look.line | {"marker": ""} for look in looks}
        x_label, y_label = f"Time ({outcome.unit})" if outcome.unit else "Time", "Risk of the event"
        figure, grid = canvas.panels(["Weighted", "Unadjusted"], x_label, y_label, height=190, keys=keys, roomy=True)
        table = self.view.tables.weighted_curves
        curves = groups_of(table, "analysis", "group")
        for axes, analysis in zip(grid, (WEIGHTED, UNADJUSTED), strict=True):
            for look in looks:
                times, risks, low, high = (
                    [0, *curves[analysis, look.name][name]] for name in ("time", "risk", "low", "high")
                )
                axes.fill_between(times, low, high, color=look.colour, alpha=0.15, linewidth=0)
                axes.plot(times, risks, color=look.colour, dashes=look.line["dashes"])
            axes.set(xlim=(0, None), ylim=(0, min(1.05 * np.nanmax(table[["risk", "high"]].to_numpy(float)), 1)))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        caption = "Each group’s cumulative incidence, joined between its grid’s times, with pointwise 95% intervals."
        return canvas.finished(figure, "weighted-curves", "Risk over time", caption)

    def statements(self) -> Iterator[Statement]:
        yield Statement("analyses", self.text.methods())


class EffectsByVariant(StudySection):
    id, needs_arms = "effects", False

    @property
    def applies(self) -> bool:
        return sum(bool(view.variant.effect) for view in self.views) > 1

    def answers(self) -> Table:
        rows = []
        for view in (view for view in self.views if view.variant.effect):
            text, doubts = EffectText(view), " ".join(view.notices("effect caution"))
            rows.append(Row(view.name, [Cell(text.headline(), f"In {text.population}", doubts, "prose")]))
        return Table("Variant", ["Effect"], rows)


def _label(confounder: str, level: str) -> str:
    return f"{confounder}={level}" if level else confounder


def _signed(difference: float) -> str:
    return f"{difference:z.2f}".replace("-", "−")
