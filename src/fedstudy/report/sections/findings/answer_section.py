"""The arms in the order of their overall result, for a study that is a contest of models."""

import math

from fedstudy.report.sections.findings.answer_text import verdict_of
from fedstudy.report.sections.findings.results_section import estimate
from fedstudy.report.table import Cell, Row, Table
from fedstudy.report.view import View, site_name
from fedstudy.report.words import capital, metric_name, signed
from fedstudy.study.study import MEAN

_MOST_SITES = 3


def ranking(view: View) -> Table:
    sites = view.with_overall(MEAN) if len(view.showing) <= _MOST_SITES else [MEAN]
    reference, rows = view.record.references[0], []
    for arm in view.ranked:
        cells = [estimate(view, arm, site, view.metric) for site in sites]
        if arm == reference:
            cells.append(Cell("the reference", style="quiet"))
        else:
            one = view.against(MEAN, arm, reference)
            size = "" if math.isnan(one.difference) else signed(one.difference)
            cells.append(Cell(verdict_of(one), size, style="" if one.verdict == "unclear" else "strong"))
        rows.append(Row(arm, cells))
    spread = "mean (SD over trials)" if view.record.trials > 1 else "from one trial,"
    caption = f"{capital(metric_name(view.metric))}, {spread} above its 95% interval"
    caption += "" if view.higher_is_better else ". Lower is better"
    return Table("Arm", [*map(site_name, sites), f"Overall, against {reference}"], rows, caption=caption)
