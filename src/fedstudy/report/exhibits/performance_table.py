"""The table of each arm's overall performance."""

import math
from collections.abc import Iterator

from fedstudy.report.table import ARMS_ACROSS, Cell, Row, Table, undefined
from fedstudy.report.view import View
from fedstudy.report.wording.outcome_text import OutcomeText
from fedstudy.report.words import joined
from fedstudy.study.study import MEAN


def performance_table(view: View, text: OutcomeText) -> Iterator[Table]:
    calibration = [name for name in text.calibration_metrics() if name]
    others = (name for name in (view.metric, *text.card_metrics) if name in view.metrics and name not in calibration)
    metrics = [*list(dict.fromkeys(others))[: ARMS_ACROSS - len(calibration)], *calibration]
    arms = [arm for arm in view.arms if view.tested or arm in set(view.tables.optimism["method"])]
    if not arms:
        return
    rows = [
        Row(view.label(arm), [_cell(view, arm, metric) for metric in metrics], "total" * (arm == view.lead))
        for arm in sorted(arms, key=lambda arm: arm != view.lead)
    ]
    trials = f" Each is the mean of {view.record.trials} trials." * (view.record.trials > 1)
    thresholded = view.outcome.has_threshold and any(view.outcome.metrics[name].needs_threshold for name in metrics)
    key = joined(f"Estimates are above their 95% intervals.{trials}", text.rule() * thresholded)
    where = "on test records" if view.tested else "on all records, corrected for optimism"
    yield Table("Arm", list(map(view.heading, metrics)), rows, caption=f"Performance {where}", key=key)


def _cell(view: View, arm: str, metric: str) -> Cell:
    found, scale = view.performance(arm, metric), view.scale(metric)
    note = view.estimate(arm, MEAN, metric).note if view.tested else ""
    if math.isnan(found.mean):
        return undefined(note or "Too few resamples have a value.")
    return Cell(scale.score(found.mean), scale.interval(found.low, found.high), note)
