"""Reduces a results folder to what may be sent to anyone.

Real hospitals have done that already. A simulation keeps its overall results, and is otherwise held to what real
hospitals with the default policy would have given.
"""

import numpy as np
import pandas as pd

from fedstudy.arrays import Floats
from fedstudy.evaluation.comparison.spread import spread_of
from fedstudy.federation.limits import MIN_COUNT, MIN_ROWS
from fedstudy.methods.method import ALL
from fedstudy.problems import Problem, StudyError
from fedstudy.report.sections.predictions.curve_sections import case_share
from fedstudy.report.table import groups_of
from fedstudy.report.view import View, views_of
from fedstudy.results.results_folder import DESCRIPTIONS, SHAREABLE, Results
from fedstudy.results.run_record import VariantRecord, read_record
from fedstudy.results.tables.subgroup_table import FEW
from fedstudy.study.study import MEAN

_GROUP = 3  # so many sites together hide each one's part
# Any table that is named in none of these is emptied.
_OF_ALL_SITES = ("optimism", "selection", "importance", "thresholds")
_BY_SITE = ("summary", "comparisons", "metrics", "pooled_sites")
_OF_MODELS = (
    "coefficients",
    "updates",
    "spline_curves",
    "joint_tests",
    "imputation",
    "heterogeneity",
    "proportional_hazards",
)
_OF_EFFECTS = ("effect", "balance", "overlap", "weighted_curves")


def shareable_views(results: Results) -> list[View]:
    """Raises StudyError if the results cannot be made safe to send."""
    views = views_of(results, read_record(results.folder))
    if any(view.record.disclosure is None for view in views):
        cause = "These results were made by a release that had no rules on small numbers."
        raise StudyError(Problem(str(results.folder), cause, "Run the study again, into a new folder."))
    return [view if view.real else _controlled(view) for view in views]


def keeps_rules(view: View) -> bool:
    """Whether its models, and any treatment's effect, were fitted under rules that hospitals accept."""
    rules = view.record.disclosure
    return view.real or (rules is not None and rules.min_rows >= MIN_ROWS and rules.min_count >= MIN_COUNT)


def _controlled(view: View) -> View:
    real, tables = view.record.shareable, view.tables.tables
    assert real, "a simulation has one wherever it has rules"
    too_few = sum(site.people for site in real.sites.values()) < MIN_ROWS
    if too_few or (view.tested and not any(real.sites[site].counted for site in view.tested)):
        cause = "It has so few patients that even its overall results could give one away."
        raise StudyError(Problem(f"variant {view.name}", cause, "Test more patients, or share only the study file."))
    showing, showing_risks = _showing(view, real, {"results"}), _showing(view, real, {"results", "risks"})
    of_risks = [name for name, metric in view.outcome.metrics.items() if metric.needs_risks]
    showing = showing_risks if view.metric in of_risks else showing

    kept = {name: table[:0] for name, table in tables.items()} | {name: tables[name] for name in _OF_ALL_SITES}
    for name in _BY_SITE:
        kept[name] = rows = tables[name][tables[name]["site"].isin([*showing, MEAN, ALL])].copy()
        hidden = rows["metric"].isin(of_risks) & ~rows["site"].isin([*showing_risks, MEAN, ALL])
        rows.loc[hidden, rows.select_dtypes("float").columns] = np.nan
    for name in (*_OF_MODELS, *_OF_EFFECTS) if keeps_rules(view) else ():
        kept[name] = tables[name][tables[name]["site"] == ALL] if "site" in tables[name] else tables[name]
    for table in DESCRIPTIONS:
        if (view.tables.folder / SHAREABLE / table.file).is_file():
            rows = table.read(view.tables.folder / SHAREABLE, ())
            kept[table.name] = rows[rows["variant"] == view.name]
    kept |= _subgroups(view) | _curves(view) | {"spread": _spread(view, kept["summary"], kept["pooled_sites"])}

    record = view.record.model_copy(
        update={"size": real.size, "notices": [one for one in view.record.notices if one.topic == "effect caution"]}
    )
    run = view.run.model_copy(update={"variants": view.run.variants | {view.name: record}})
    safe = View(view.planned, run, Results(view.tables.folder, **kept), list(view.arms), "")
    safe.looks, safe.showing, safe.listed, safe.hides_counts, safe.min_count = (
        view.looks,
        showing,
        showing,
        True,
        MIN_COUNT,
    )
    return safe


def _showing(view: View, real: VariantRecord, withheld: set[str]) -> list[str]:
    """Returns the sites whose own results are shown.

    The overall result less theirs is that of the rest, so the smallest of them joins a rest that is too small.
    """
    hidden = [site for site in view.tested if real.sites[site].withholds in withheld]
    shown = [site for site in view.tested if site not in hidden]
    if shown and hidden and (len(hidden) < _GROUP or not all(real.sites[site].counted for site in hidden)):
        shown.remove(min(shown, key=lambda site: real.sites[site].people))
    return shown


def _spread(view: View, summary: pd.DataFrame, pooled: pd.DataFrame) -> pd.DataFrame:
    """Pools only the results that are shown, since the pooled figures of all would give the others back."""
    rows, scaled = [], groups_of(pooled.dropna(), "method", "metric")
    for (arm, name), own in groups_of(summary[~summary["site"].isin([MEAN, ALL])], "method", "metric").items():
        large = scaled.get((arm, name), pooled[:0])[["estimate", "std_error"]].to_numpy(float)
        if found := spread_of(own["mean"].to_numpy(), large, view.outcome.metrics[name]):
            rows.append((view.name, arm, name, *found))
    return pd.DataFrame(rows, columns=view.tables.spread.columns)


def _subgroups(view: View) -> dict[str, pd.DataFrame]:
    """Keeps the overall results of the columns in which no level is small, since the others would give it away."""
    levels, differences = view.tables.subgroups, view.tables.subgroup_differences
    levels = levels[levels["site"] == MEAN]
    own = levels[levels["metric"].isin([view.metric, next(iter(view.outcome.metrics))])]
    small = own.loc[own["note"].str.contains(FEW) | ~(own["n"] >= MIN_ROWS), "column"]
    # A note names the sites that lack a class in a level.
    each = {"subgroups": levels.assign(note=""), "subgroup_differences": differences}
    return {name: table[~table["column"].isin(small)] for name, table in each.items()}


def _curves(view: View) -> dict[str, pd.DataFrame]:
    """Keeps the curves of all sites together, without their ends, and smooths every running count behind them."""
    curves, smooth = (table[table["site"] == ALL] for table in (view.tables.curves, view.tables.calibration))
    patients = sum(count or 0 for site in view.tested for count in view.record.sites[site].tested_patients)
    smooth = smooth[np.minimum(smooth["records_below"], 1 - smooth["records_below"]) * patients >= MIN_ROWS].copy()
    benefits = [curves[:0]]
    for (arm, name), own in groups_of(curves[curves["curve"] != "calibration"], "method", "class").items():
        lines = {curve: rows.copy() for (curve,), rows in groups_of(own, "curve").items()}
        if "sensitivity" not in lines:
            continue
        share, thresholds = case_share(own), lines["sensitivity"]["x"].to_numpy()
        found = 1 - smoothed(thresholds, 1 - lines["sensitivity"]["y"].to_numpy(), patients * share)
        spared = smoothed(thresholds, lines["specificity"]["y"].to_numpy(), patients * (1 - share))
        lines["sensitivity"]["y"], lines["specificity"]["y"] = found, spared
        lines["net_benefit"]["y"] = share * found - (1 - share) * (1 - spared) * thresholds / (1 - thresholds)
        if min(share, 1 - share) * patients >= MIN_ROWS:
            benefits += [lines[curve] for curve in ("sensitivity", "specificity", "net_benefit", "treat_all")]
        its = (smooth["method"] == arm) & (smooth["class"] == name)
        risks, below = smooth.loc[its, ["predicted", "cases_below"]].to_numpy().T
        smooth.loc[its, "cases_below"] = smoothed(risks, below, patients * share)
    return {"curves": pd.concat(benefits), "calibration": smooth}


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
    end = min(2 * last - before, 1) if last else 1
    corners = np.array([*kept, (end, 1.0)])
    return np.asarray(np.interp(risks, corners[:, 0], corners[:, 1]))
