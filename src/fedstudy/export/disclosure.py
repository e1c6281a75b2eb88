"""Reduces a results folder to what may be sent to anyone.

Real hospitals have done that already. A simulation keeps its overall results, and is otherwise held to what real
hospitals with the default policy would have given.
"""

import numpy as np
import pandas as pd

from fedstudy.evaluation.comparison.spread import spread_of
from fedstudy.export.threshold_counts import coarse_curves, without_small_cells
from fedstudy.federation.limits import MIN_COUNT, MIN_ROWS
from fedstudy.methods.method import ALL
from fedstudy.problems import Problem, StudyError
from fedstudy.report.table import groups_of, rows_of
from fedstudy.report.view import View, views_of
from fedstudy.results.regression.effect_tables import hidden_confounders
from fedstudy.results.results_folder import DESCRIPTIONS, SHAREABLE, Results
from fedstudy.results.run_record import VariantRecord, read_record
from fedstudy.results.tables.subgroup_table import FEW
from fedstudy.study.study import MEAN

_GROUP = 3  # so many sites together hide each one's part
# Any table that is named in none of these is emptied.
_OF_ALL_SITES = ("optimism", "selection", "importance", "thresholds", "site_signal")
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
    return [_with(view, without_small_cells(view)) for view in (one if one.real else _controlled(one) for one in views)]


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
    kept["confusion"] = tables["confusion"][tables["confusion"]["site"].isin([*showing, ALL])]
    # With few trials, the mean and SD give back each one's result, and so what one patient did to it.
    kept["summary"]["sd"] = np.nan
    for name in (*_OF_MODELS, *_OF_EFFECTS) if keeps_rules(view) else ():
        kept[name] = tables[name][tables[name]["site"] == ALL] if "site" in tables[name] else tables[name]
    for table in DESCRIPTIONS:
        if (view.tables.folder / SHAREABLE / table.file).is_file():
            rows = table.read(view.tables.folder / SHAREABLE, ())
            kept[table.name] = rows[rows["variant"] == view.name]
    kept |= _subgroups(view) | coarse_curves(view) | {"spread": _spread(view, kept["summary"], kept["pooled_sites"])}

    balance = kept["balance"] = kept["balance"].copy()
    hidden = balance["confounder"].isin(hidden_confounders(rows_of(kept["cohort"], *kept["cohort"].columns[1:])))
    balance.loc[hidden, "control":"before"] = np.nan

    notices = [*real.notices, *(one for one in view.record.notices if one.topic == "effect caution")]
    safe = _with(view, kept, view.record.model_copy(update={"size": real.size, "notices": notices}))
    safe.grouped = [site for site in view.tested if site not in showing]
    safe.showing, safe.listed, safe.hides_counts, safe.min_count = showing, showing, True, MIN_COUNT
    return safe


def _with(view: View, tables: dict[str, pd.DataFrame], record: VariantRecord | None = None) -> View:
    """Returns the view with these tables in place of its own."""
    run = view.run.model_copy(update={"variants": view.run.variants | {view.name: record or view.record}})
    new = View(view.planned, run, Results(view.tables.folder, **view.tables.tables | tables), list(view.arms), "")
    for name in ("looks", "showing", "grouped", "listed", "hides_counts", "min_count"):
        setattr(new, name, getattr(view, name))
    return new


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
