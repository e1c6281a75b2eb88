"""The candidates of [select], with the validation scores that chose among them."""

import math
from collections.abc import Iterator

from fedstudy.report.section import Section
from fedstudy.report.sections.fitting.design_section import spelt
from fedstudy.report.table import Cell, Row, Table, groups_of, undefined
from fedstudy.report.words import count, score


class Candidates(Section):
    id, heading, reads = "selection", "Selection", "selection"

    def tables(self) -> Iterator[Table]:
        """Yields a table for each stage."""
        view = self.view
        metrics = list(dict.fromkeys([view.metric, *self.outcome_text.candidate_metrics])) if view.tested else []
        columns = ["Epochs run", "Epoch kept", f"Validation {view.title()}"]
        columns += [f"Test {view.title(metric)}" for metric in metrics]
        for (number, method), stage in groups_of(self.table, "stage", "method").items():
            rows = []
            for one in stage.to_dict("records"):
                epochs = [Cell("" if math.isnan(one[name]) else count(one[name])) for name in ("epochs", "kept_epoch")]
                validation = _score(one["validation"], one["note"] and f"It could not win: {one['note']}")
                cells = [*epochs, validation, *(_score(one[f"test_{metric}"]) for metric in metrics)]
                chosen = bool(one["chosen"])
                rows.append(Row(one["candidate"] + " (chosen)" * chosen, cells, "total" * chosen))
            fixed = spelt(view.stages[number - 1].fixed)
            caption = f"Stage {number}: {method}" + (fixed and f", with {fixed}")
            yield Table("Candidate", columns, rows, caption=caption)


def _score(value: float, note: str = "") -> Cell:
    return undefined(note or "The rows give no value.") if math.isnan(value) else Cell(score(value), note=note)
