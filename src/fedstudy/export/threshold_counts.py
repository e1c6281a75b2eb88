"""Keeps an export from giving a small count of patients on either side of a threshold, or between two."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from fedstudy.arrays import Floats
from fedstudy.federation.limits import MIN_COUNT, MIN_ROWS
from fedstudy.methods.method import ALL
from fedstudy.report.sections.predictions.curve_sections import case_share
from fedstudy.report.sections.predictions.prediction_sections import ROUND_RISKS
from fedstudy.report.table import groups_of
from fedstudy.report.view import View
from fedstudy.study.study import MEAN

_WITHHELD = f"withheld, since it would give a count of under {MIN_COUNT} patients"
_ROUNDING = 1e-6


def without_small_cells(view: View) -> dict[str, pd.DataFrame]:
    """Withholds the rates from which a small cell of a confusion matrix follows.

    No count follows from a mean over test sets that were drawn anew.
    """
    cells = view.tables.confusion[view.tables.confusion["part"] == "test"]
    if view.evaluation.repeats > 1 and "redrawn" in view.test_sets:
        return {}
    small = cells[cells["count"].between(0, MIN_COUNT, "neither")]
    overall, anywhere = set(small.loc[small["site"] == ALL, "method"]), set(small["method"])
    rates = [name for name, metric in view.outcome.metrics.items() if metric.needs_threshold]

    def hidden(table: pd.DataFrame, arm: str) -> "pd.Series[bool]":
        # One site's rate could be had from the others' and the overall one, so all the sites' go together.
        at_a_site = ~table["site"].isin([MEAN, ALL])
        return table["metric"].isin(rates) & (table[arm].isin(overall) | (table[arm].isin(anywhere) & at_a_site))

    summary, metrics, comparisons = (view.tables.tables[name].copy() for name in ("summary", "metrics", "comparisons"))
    summary.loc[hidden(summary, "method"), "mean":] = np.nan
    metrics.loc[hidden(metrics, "method"), ["value", "note"]] = np.nan, _WITHHELD
    either = hidden(comparisons, "method") | hidden(comparisons, "reference")
    comparisons.loc[either, comparisons.select_dtypes("float").columns] = np.nan
    comparisons.loc[either, ["verdict", "note"]] = "unclear", _WITHHELD
    return {"summary": summary, "metrics": metrics, "comparisons": comparisons}


def coarse_curves(view: View) -> dict[str, pd.DataFrame]:
    """Keeps the curves of all sites together at fewer points, each of which keeps its true value."""
    curves, smooth = (table[table["site"] == ALL] for table in (view.tables.curves, view.tables.calibration))
    patients = sum(count or 0 for site in view.tested for count in view.record.sites[site].tested_patients)
    smooth = smooth[np.minimum(smooth["records_below"], 1 - smooth["records_below"]) * patients >= MIN_ROWS].copy()
    kept = [curves[:0]]
    for (arm, name), own in groups_of(curves[curves["curve"] != "calibration"], "method", "class").items():
        lines = {curve: rows for (curve,), rows in groups_of(own, "curve").items()}
        if "sensitivity" not in lines:
            continue
        share, thresholds = case_share(own), lines["sensitivity"]["x"].to_numpy()
        sizes = patients * np.array([share, 1 - share])
        below = np.column_stack([1 - lines["sensitivity"]["y"], lines["specificity"]["y"]]) * sizes
        # The paper also gives the rates at the model's own threshold.
        found, spared = (view.performance(arm, rate).mean for rate in ("sensitivity", "specificity"))
        given = [one for one in [np.array([1 - found, spared]) * sizes] if np.isfinite(one).all()]
        order = np.argsort(~np.isin(thresholds, ROUND_RISKS), kind="stable")
        shown = thresholds[far_apart(below, order, [np.zeros(2), *given, sizes])]
        if len(shown) > 1:
            kept += [lines[curve][lines[curve]["x"].isin(shown)] for curve in ("sensitivity", "specificity")]
            kept += [lines["net_benefit"][lines["net_benefit"]["x"].isin(shown)], lines["treat_all"]]
        its = (smooth["method"] == arm) & (smooth["class"] == name)
        risks, cases = smooth.loc[its, ["predicted", "cases_below"]].to_numpy().T
        smooth.loc[its, "cases_below"] = smoothed(risks, cases, sizes[0])
    return {"curves": pd.concat(kept), "calibration": smooth}


def far_apart(below: Floats, order: Iterable[int], fixed: list[Floats]) -> list[int]:
    """Picks rows of running counts [threshold, class], trying them in this order.

    Between any two that are picked or `fixed` lie some patients, and of each class none or at least MIN_COUNT.
    """
    picked: list[int] = []
    for at in order:
        between = np.abs(np.array([*fixed, *below[picked]]) - below[at])
        enough = between >= MIN_COUNT - _ROUNDING
        same = (between < _ROUNDING).all(axis=1)
        # A point may repeat one that the paper gives anyway, but not an end, which would show where the risks stop.
        same[[0, len(fixed) - 1]] = same[len(fixed) :] = False
        if (same | (enough | (between < _ROUNDING)).all(axis=1) & enough.any(axis=1)).all():
            picked.append(at)
    return sorted(picked)


def smoothed(risks: Floats, below: Floats, patients: float) -> Floats:
    """Takes the shares of so many patients that lie below rising risks, and joins some of them by straight lines.

    At least MIN_COUNT patients lie between two that are kept, and beyond the first and the last.
    """
    kept, least = [(0.0, 0.0)], MIN_COUNT / max(patients, 1) - 1e-9
    for risk, share in zip(risks, below, strict=True):
        if share - kept[-1][1] >= least and 1 - share >= least:
            kept.append((risk, share))
    # The last few patients are spread over as wide a range as those before them, so that none shows where it ends.
    (before, _), (last, _) = [kept[0], *kept][-2:]
    corners = np.array([*kept, (min(2 * last - before, 1) if last else 1, 1.0)])
    return np.asarray(np.interp(risks, corners[:, 0], corners[:, 1]))
