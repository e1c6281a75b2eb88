"""The columns that matter most to each model, by each kind of importance."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from fedstudy.cores import cached_property
from fedstudy.explain.importance import SHAP_ROWS
from fedstudy.report import canvas
from fedstudy.report.canvas import GREY, INK, Picture, fitted, write
from fedstudy.report.section import Section
from fedstudy.report.table import Cell, Row, Table, rows_of, undefined
from fedstudy.report.words import measured

_KINDS = {"permutation": "Permutation", "shap": "SHAP", "splits": "Split count", "gain": "Gain"}
_FIRST = 5  # what importance.csv's top_five counts
_SHADES = ((1, "shade5"), (3, "shade4"), (5, "shade3"), (10, "shade1"))
_ARMS_ACROSS = 10
_MOST_BARS = 12
_ROW, _HEAD, _FOOT, _RANKS = 13, 26, 40, 62  # points
_HALF = canvas.WIDTH / 2


class Weight(NamedTuple):
    feature: str
    value: float
    sd: float
    rank: float
    rank_low: float
    rank_high: float
    top_five: float

    @property
    def ranks(self) -> str:
        return " to ".join(dict.fromkeys(f"{rank:.0f}" for rank in (self.rank_low, self.rank_high)))


class Biomarkers(Section):
    id, heading, reads = "biomarkers", "Biomarkers", "importance"
    most_columns = 25  # a table lists only the most important columns

    @cached_property
    def weights(self) -> dict[str, dict[str, list[Weight]]]:
        """The columns by arm and kind of importance. The best arm and the most important column come first."""
        found: dict[str, dict[str, list[Weight]]] = {}
        for arm, kind, *figures in rows_of(self.table, "method", "kind", *Weight._fields):
            found.setdefault(arm, {}).setdefault(kind, []).append(Weight(*figures))
        arms = [arm for arm in (self.view.ranked if self.view.tested else found) if arm in found]
        return {arm: {kind: found[arm][kind] for kind in _KINDS if kind in found[arm]} for arm in arms}

    @cached_property
    def meanings(self) -> dict[str, str]:
        """What each kind of importance means, of those that some arm has."""
        view = self.view
        rows, scale = "test" if view.tested else "training", self.outcome_text.shap_scale
        meanings = {
            "permutation": f"How much worse {view.title()} gets when the column is shuffled among a site’s "
            f"{rows} records. At 0 or below, the model does as well without it.",
            "shap": f"How far the column moves a record’s {scale}, up or down, on average over up to {SHAP_ROWS} "
            f"{rows} records at each site.",
            "splits": "How often the trees split on the column. This favours columns with many distinct values, even "
            "useless ones.",
            "gain": "How much those splits improved the fit to the training rows, in total.",
        }
        present = set(self.table["kind"])
        return {_KINDS[kind]: text for kind, text in meanings.items() if kind in present}

    @property
    def same_patients(self) -> bool:
        """Whether every trial trains and tests on the same split."""
        evaluation, redrawn = self.view.evaluation, "redrawn" in self.view.test_sets
        return not (redrawn or evaluation.folds > 1 or (evaluation.validation and evaluation.repeats > 1))

    def across_arms(self) -> dict[str, list[Table]]:
        """Returns the arms' ranks side by side, in the order of their mean, for each kind that several arms have."""
        tables = {}
        for kind, title in _KINDS.items():
            arms = {arm: {one.feature: one for one in own[kind]} for arm, own in self.weights.items() if kind in own}
            if len(arms) > 1:
                names = list(self.view.schema.columns)
                names.sort(key=lambda name: _mean_rank([own[name] for own in arms.values() if name in own]))
                first = names[: self.most_columns]
                rows = [Row(name, [self._rank(own.get(name)) for own in arms.values()]) for name in first]
                table = Table("Column", list(arms), rows, caption=f"{title}: each arm’s ranks")
                tables[title] = table.narrowed(_ARMS_ACROSS)
        return tables

    def _rank(self, one: Weight | None) -> Cell:
        if one is None:
            return undefined(f"Not ranked: {self.outcome_text.no_finite_effect}, so its effect has no finite size.")
        if one.value <= 0:
            return undefined("The column does nothing for this model: its value is 0 or less.")
        return Cell(f"{one.rank:.0f}", style=next((shade for most, shade in _SHADES if one.rank <= most), "shade0"))

    def tables(self, arm: str) -> list[Table]:
        """Returns a table for each kind of importance."""
        tables, varies = [], self.view.record.trials > 1
        for kind, weights in self.weights[arm].items():
            # Of five columns, all are always among the first five.
            columns = ["Rank", *(["Mean (SD)", "Rank in the trials"] if varies else ["Value"])]
            columns += ["Trials in the first five"] * (varies and len(weights) > _FIRST)
            rows = [Row(one.feature, _cells(one)[: len(columns)]) for one in weights[: self.most_columns]]
            tables.append(Table("Column", columns, rows, caption=f"{_KINDS[kind]}, {arm}"))
        return tables

    def unranked(self, arm: str) -> list[str]:
        """Returns the columns that lack some kind of importance, since their effect has no finite size."""
        ranked = set.intersection(*({one.feature for one in weights} for weights in self.weights[arm].values()))
        return [name for name in self.view.schema.columns if name not in ranked]

    def draw(self) -> Iterator[Picture]:
        """Draws a figure for each arm of `weights`, in that order, with a panel for each kind."""
        varies, worsening = self.view.record.trials > 1, f"Worsening of {self.view.title()}"
        axis = dict(zip(_KINDS, [worsening, "Mean size of the SHAP value", "Splits", "Total gain"], strict=True))
        for name, kinds in self.weights.items():
            look, bars = self.view.looks[name], min(max(map(len, kinds.values())), _MOST_BARS)
            step = _HEAD + bars * _ROW + _FOOT
            figure = canvas.new_figure(step * -(-len(kinds) // 2))
            for at, (kind, weights) in enumerate(kinds.items()):
                x, y = at % 2 * _HALF, at // 2 * step
                write(figure, x + 2, y + 14, _KINDS[kind], weight="bold")
                if varies:
                    write(figure, x + _HALF - _RANKS + 6, y + 14, "Ranks", color=GREY)
                _bars(figure, x, y + _HEAD, look.colour, weights[:bars], axis[kind], varies)
            caption = f"The first {bars} columns by each kind. " if bars < len(weights) else ""
            caption += (
                "A bar is the mean over trials, with a line of ±1 SD. Beside it are the best and worst rank in a trial."
                if varies
                else "From one trial, so nothing here shows how stable the order is."
            )
            yield canvas.finished(figure, f"importance-{look.place + 1}", f"The columns that matter to {name}", caption)


def _bars(figure: Figure, x: float, top: float, colour: str, weights: list[Weight], axis: str, varies: bool) -> None:
    labels, height = [fitted(one.feature, 125) for one in weights], len(weights) * _ROW
    left = max(map(canvas.text_width, labels)) + 12
    width = _HALF - _RANKS - left
    axes = canvas.place(figure, x + left, top, width, height)
    values, sds = np.array([(one.value, one.sd) for one in weights]).T
    axes.barh(range(len(weights)), values, 0.7, color=colour, alpha=0.55)
    if varies:
        axes.hlines(range(len(weights)), values - sds, values + sds, color=INK, linewidth=0.8)
    axes.set(ylim=(len(weights) - 0.5, -0.5), yticks=[])
    axes.locator_params(axis="x", nbins=3, steps=[1, 2, 5, 10])
    for at, (label, one) in enumerate(zip(labels, weights, strict=True)):
        y = top + (at + 0.5) * _ROW
        write(figure, x + left - 5, y, label, ha="right")
        if varies:
            write(figure, x + _HALF - _RANKS + 6, y, one.ranks, color=GREY, size=8)
    write(figure, x + left + width / 2, top + height + 25, axis, ha="center")


def _mean_rank(weights: list[Weight]) -> float:
    return sum(one.rank for one in weights) / len(weights) if weights else math.inf


def _cells(one: Weight) -> list[Cell]:
    # Equal values can have an SD of rounding error.
    sd = 0 if one.sd < 1e-9 * abs(one.value) else one.sd
    value = measured(one.value) + ("" if math.isnan(sd) else f" ({measured(sd)})")
    return [Cell(f"{one.rank:.0f}"), Cell(value), Cell(one.ranks), Cell(f"{one.top_five:.0%}")]
