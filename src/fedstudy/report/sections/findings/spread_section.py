"""How the study's metric differs between sites that no model was trained on, from spread.csv."""

import math

from fedstudy.evaluation.comparison.spread import Spread
from fedstudy.report.table import Cell, Row, Table, undefined
from fedstudy.report.view import View, rows_of
from fedstudy.report.words import capital, metric_name, score


def spreads(view: View) -> dict[str, Spread]:
    """By arm. Only results at sites that were not trained on say what a new site can expect."""
    table = view.tables.spread[view.tables.spread["metric"] == view.metric]
    wanted = view.leaves_sites_out or (view.external and len(view.tested) > 2)
    rows = rows_of(table, "method", *Spread._fields) if wanted else []
    return {arm: Spread(*figures) for arm, *figures in rows}


def spread_table(view: View) -> Table:
    rows = []
    for arm, one in spreads(view).items():
        values = {site: view.summary[arm, site, view.metric].mean for site in view.tested}
        ranked = sorted((site for site in values if not math.isnan(values[site])), key=values.__getitem__)
        unknown = "No site’s sampling error is known." if math.isnan(one.tau) else "This needs three sites."
        cells = [
            Cell(f"{one.sites:.0f}"),
            Cell(f"{score(one.mean)} ({score(one.sd)})"),
            Cell(score(one.lowest), ranked[0]),
            Cell(score(one.highest), ranked[-1]),
            undefined(unknown) if math.isnan(one.tau) else Cell(score(one.tau)),
            undefined(unknown) if math.isnan(one.low) else Cell(f"{score(one.low)} to {score(one.high)}"),
        ]
        rows.append(Row(arm, cells))
    columns = ["Sites", "Mean (SD)", "Lowest", "Highest", "SD beyond chance", "At a new site"]
    return Table("Arm", columns, rows, caption=capital(metric_name(view.metric)))
