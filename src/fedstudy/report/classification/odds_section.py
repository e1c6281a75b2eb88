"""The logistic models' odds ratios."""

import math

from fedstudy.methods.method import ALL
from fedstudy.models.regression.coefficients import INTERCEPTS
from fedstudy.report.table import Cell, Row, Table, undefined
from fedstudy.report.view import View, groups_of, rows_of
from fedstudy.report.words import capital, p_value

_MOST_TABLES = 24


def odds_ratios(view: View) -> dict[str, Table]:
    """By name, shared fits first."""
    fits = groups_of(view.tables.coefficients, "method", "site", "class")
    tables = {}
    for arm, site, outcome in sorted(fits, key=lambda key: (key[1] != ALL, view.arms[key[0]].kind != "federated")):
        terms = rows_of(fits[arm, site, outcome], "term", "odds_ratio", "low", "high", "p", "note")
        name = f"{view.arms[arm]}{'' if site == ALL else f' at {site}'}: odds of {outcome} against {view.classes[0]}"
        rows = [Row(_label(view, term), _cells(*rest)) for term, *rest in terms if term not in INTERCEPTS]
        tables[name] = Table("Term", ["Odds ratio", "95% interval", "p"], rows, caption=name)
    return dict(list(tables.items())[: max(_MOST_TABLES, sum(site == ALL for _, site, _ in fits))])


def _label(view: View, term: str) -> str:
    unit = view.settings["data"]["columns"].get(term, {}).get("unit")
    return f"{term} ({unit})" if unit else term


def _cells(ratio: float, low: float, high: float, p: float, note: str) -> list[Cell]:
    gap = undefined(f"{capital(note)}.")
    if math.isnan(ratio):
        return [gap] * 3
    # A ratio for one small unit lies near 1, where it needs more digits.
    width = abs(ratio - 1) if math.isnan(low) else high - low
    digits = 2 if not 0 < width < 0.1 else min(1 - math.floor(math.log10(width)), 8)
    ratio_text, low_text, high_text = (
        f"{value:.{digits}f}" if 0.01 <= value < 1e4 else f"{value:.2g}" for value in (ratio, low, high)
    )
    if math.isnan(low):
        return [Cell(ratio_text), gap, gap]
    return [Cell(ratio_text), Cell(f"{low_text} to {high_text}"), Cell(p_value(p))]
