"""The columns that matter most to each model, from importance.csv."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fedstudy.explain.importance import SHAP_ROWS
from fedstudy.report.table import Cell, Row, Table, undefined
from fedstudy.report.view import View, rows_of
from fedstudy.report.words import capital, measured, metric_name

KINDS = {"permutation": "Permutation", "shap": "SHAP", "splits": "Split count", "gain": "Gain"}
MOST_COLUMNS = 25
_FIRST = 5  # what importance.csv's top_five counts
_SHADES = ((1, "shade5"), (3, "shade4"), (5, "shade3"), (10, "shade1"))
_ARMS_ACROSS = 10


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


@dataclass(frozen=True)
class Biomarkers:
    view: View

    @cached_property
    def weights(self) -> dict[str, dict[str, list[Weight]]]:
        """By arm, the best first, and then by kind. The most important column comes first."""
        found: dict[str, dict[str, list[Weight]]] = {}
        for arm, kind, *figures in rows_of(self.view.tables.importance, "method", "kind", *Weight._fields):
            found.setdefault(arm, {}).setdefault(kind, []).append(Weight(*figures))
        arms = [arm for arm in (self.view.ranked if self.view.tested else found) if arm in found]
        return {arm: {kind: found[arm][kind] for kind in KINDS if kind in found[arm]} for arm in arms}

    @cached_property
    def meanings(self) -> dict[str, str]:
        """Of the kinds that some arm has, by name."""
        view = self.view
        rows, scale = "test" if view.tested else "training", "log odds" if len(view.classes) == 2 else "class scores"
        meanings = {
            "permutation": f"How much worse {metric_name(view.metric)} gets when the column is shuffled among a site’s "
            f"{rows} records. At 0 or below, the model does as well without it.",
            "shap": f"How far the column moves a record’s {scale}, up or down, on average over up to {SHAP_ROWS} "
            f"{rows} records at each site.",
            "splits": "How often the trees split on the column. This favours columns with many distinct values, even "
            "useless ones.",
            "gain": "How much those splits improved the fit to the training rows, in total.",
        }
        return {
            KINDS[kind]: text for kind, text in meanings.items() if any(kind in own for own in self.weights.values())
        }

    @property
    def same_patients(self) -> bool:
        """Whether every trial trains and tests on the same split."""
        evaluation = self.view.settings["evaluation"]
        redrawn = any(site.test_set == "redrawn" for site in self.view.record.sites.values())
        return not (redrawn or evaluation["folds"] > 1 or (evaluation["validation"] and evaluation["repeats"] > 1))

    def across_arms(self) -> dict[str, list[Table]]:
        """By the name of each kind that several arms have: every arm's ranks, in the order of their mean."""
        tables = {}
        for kind, title in KINDS.items():
            arms = {arm: {one.feature: one for one in own[kind]} for arm, own in self.weights.items() if kind in own}
            if len(arms) > 1:
                names = list(self.view.settings["data"]["columns"])
                names.sort(key=lambda name: _mean_rank([own[name] for own in arms.values() if name in own]))
                rows = [Row(name, [_rank(own.get(name)) for own in arms.values()]) for name in names[:MOST_COLUMNS]]
                tables[title] = Table("Column", list(arms), rows, caption=f"{title}: each arm’s ranks").narrowed(
                    _ARMS_ACROSS
                )
        return tables

    def tables(self, arm: str) -> list[Table]:
        """One for each kind."""
        tables, varies = [], self.view.record.trials > 1
        for kind, weights in self.weights[arm].items():
            # Of five columns, all are always among the first five.
            columns = ["Rank", *(["Mean (SD)", "Rank in the trials"] if varies else ["Value"])]
            columns += ["Trials in the first five"] * (varies and len(weights) > _FIRST)
            rows = [Row(one.feature, _cells(one)[: len(columns)]) for one in weights[:MOST_COLUMNS]]
            tables.append(Table("Column", columns, rows, caption=f"{KINDS[kind]}, {arm}"))
        return tables

    def unranked(self, arm: str) -> list[str]:
        """The columns that some kind lacks, since they separate the classes."""
        ranked = set.intersection(*({one.feature for one in weights} for weights in self.weights[arm].values()))
        return [name for name in self.view.settings["data"]["columns"] if name not in ranked]

    def axis(self, kind: str) -> str:
        worsening = capital(f"worsening of {metric_name(self.view.metric)}")
        return {
            "permutation": worsening,
            "shap": "Mean size of the SHAP value",
            "splits": "Splits",
            "gain": "Total gain",
        }[kind]


def _mean_rank(weights: list[Weight]) -> float:
    return sum(one.rank for one in weights) / len(weights) if weights else math.inf


def _rank(one: Weight | None) -> Cell:
    if one is None:
        return undefined("Not ranked: the column separates the classes, so its effect has no finite size.")
    if one.value <= 0:
        return undefined("The column does nothing for this model: its value is 0 or less.")
    return Cell(f"{one.rank:.0f}", style=next((shade for most, shade in _SHADES if one.rank <= most), "shade0"))


def _cells(one: Weight) -> list[Cell]:
    # Equal values can have an SD of rounding error.
    sd = 0 if one.sd < 1e-9 * abs(one.value) else one.sd
    value = measured(one.value) + ("" if math.isnan(sd) else f" ({measured(sd)})")
    return [Cell(f"{one.rank:.0f}"), Cell(value), Cell(one.ranks), Cell(f"{one.top_five:.0%}")]
