"""What validation rows decided: the tables of [select]'s candidates, and of an ensemble's weights."""

import math
from collections.abc import Iterator

from fedstudy.methods.method import ALL
from fedstudy.report.sections.fitting.design_section import spelt
from fedstudy.report.table import Cell, Row, Table, undefined
from fedstudy.report.view import View, groups_of
from fedstudy.report.words import count, metric_name, score

_TESTED = ("accuracy", "precision", "recall", "f1", "auroc")


def _score(value: float, style: str = "") -> Cell:
    return undefined("The rows give no value.") if math.isnan(value) else Cell(score(value), style=style)


def selection_tables(view: View) -> Iterator[Table]:
    metrics = list(dict.fromkeys([view.metric, *_TESTED])) if view.tested else []
    columns = ["Epochs run", "Epoch kept", f"Validation {metric_name(view.metric)}"]
    columns += [f"Test {metric_name(metric)}" for metric in metrics]
    for (number, method), stage in groups_of(view.tables.selection, "stage", "method").items():
        rows = [
            Row(
                one["candidate"] + " (chosen)" * bool(one["chosen"]),
                [
                    *(Cell("" if math.isnan(one[name]) else count(one[name])) for name in ("epochs", "kept_epoch")),
                    _score(one["validation"])._replace(note=f"It could not win: {one['note']}")
                    if one["note"]
                    else _score(one["validation"]),
                    *(_score(one[f"test_{metric}"]) for metric in metrics),
                ],
                "total" if one["chosen"] else "",
            )
            for one in stage.to_dict("records")
        ]
        fixed = spelt(view.stages[number - 1]["set"])
        yield Table("Candidate", columns, rows, caption=f"Stage {number}: {method}{f', with {fixed}' if fixed else ''}")


def vote_tables(view: View) -> Iterator[Table]:
    for (arm,), own in groups_of(view.tables.ensemble, "method").items():
        means = own.groupby(["site", "copy"], sort=False)[["weight", "score"]].mean()
        copies, local = list(own["copy"].unique()), view.arms[arm].settings["method"]["weights"] == "local"
        rows = [
            Row(
                "Global" if site == ALL else f"Local at {site}",
                [_vote(*means.loc[site, copy].to_numpy()) for copy in copies],
                "total" if site == ALL else "" if local else "quiet",
            )
            for site in own["site"].unique()
        ]
        used = "local weights at training sites, and global ones elsewhere" if local else "the global weights"
        caption = f"{arm} uses {used}. Means over trials, by copy"
        yield from Table("Weights", copies, rows, caption=caption).narrowed(8)


def _vote(weight: float, f1: float) -> Cell:
    return Cell(score(weight), "no validation rows" if math.isnan(f1) else f"F1 {score(f1)}")
