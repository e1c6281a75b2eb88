"""The tables about the models themselves: how their training went, and what they lean on."""

from itertools import product
from typing import get_args

import numpy as np

from fedstudy.arrays import Floats, Ints, pick
from fedstudy.codes import code
from fedstudy.explain.importance import MOST_VOID
from fedstudy.models.model import Coefficient, Ratio
from fedstudy.problems import listing
from fedstudy.results.analysis import Analysis
from fedstudy.results.tables.columns import METHOD, NOTE, SITE, TRIAL, VALUE, Column
from fedstudy.results.tables.result_table import OVERALL, ResultTable, Rows, Sharing


def _history(analysis: Analysis) -> Rows:
    for arm, result in analysis.results.items():
        for site, figures in result.history.items():
            for name, values in figures.items():
                for at, rounds in zip(*np.nonzero(~np.isnan(values.T)), strict=True):
                    yield arm, site, *analysis.trials[at].draw, rounds + 1, *name.split("/"), values[rounds, at]


def _ensemble(analysis: Analysis) -> Rows:
    for arm, tally in ((arm, result.tally) for arm, result in analysis.results.items() if result.tally):
        trials, copies = enumerate(analysis.trials), enumerate(tally.copies)
        for site, (at, trial), (place, copy) in product(tally.votes, trials, copies):
            yield arm, site, copy, *trial.draw, tally.scores[site][at, place], tally.votes[site][at, place]


def _coefficients(analysis: Analysis) -> Rows:
    variant, sites = analysis.variant, sorted(analysis.summary.training, key=code)
    for name, result in analysis.results.items():
        arm = variant.arms[name]
        for site, fit in result.regressions.items():
            pipeline = arm.pipeline(variant.schema)
            terms = arm.model.coefficients(pipeline, pick(fit.preprocessing, 0), pick(fit.weights, 0), sites)
            yield from ((name, site, *_cells(_noted(term, name, analysis))) for term in terms)


def _noted(row: Coefficient, arm: str, analysis: Analysis) -> Coefficient:
    """Says of a slope where the rules on small numbers have changed the rows that it rests on."""
    summary, notes = analysis.summary, [row.note]
    if row.kind == "slope" and not np.isnan(row.estimate):
        parts = row.term.split(" * ")
        if any(
            part.rstrip("'") == name or part.startswith(f"{name}=")
            for name in summary.recoded.get(arm, [])
            for part in parts
        ):
            notes.append("sites with few patients of a value counted them with a common one")
        if sites := summary.sitting_out.get(arm):
            notes.append(f"{listing(sites)} may be left out, for too few patients")
    return row._replace(note="; ".join(filter(None, notes)))


def _cells(row: Coefficient) -> tuple[object, ...]:
    """Puts the ratio in the column of its own name. The interval is the ratio's, if there is one."""
    with np.errstate(over="ignore"):
        value, low, high = np.exp([row.estimate, row.low, row.high]) if row.ratio else (np.nan, row.low, row.high)
    ratios = (value if row.ratio == name else np.nan for name in get_args(Ratio))
    return (
        row.term,
        row.estimate,
        row.std_error,
        *ratios,
        low,
        high,
        row.p,
        row.outcome,
        row.kind,
        row.note,
    )


def _importance(analysis: Analysis) -> Rows:
    for arm, result in analysis.results.items():
        for kind, values in result.importance.items():
            columns = analysis.variant.arms[arm].pipeline(analysis.variant.schema).sources
            ranked = _ranked(list(columns), values[~np.isnan(values).all(axis=1)])
            yield from ((arm, feature, kind, *figures) for feature, *figures in ranked)


def _ranked(features: list[str], values: Floats) -> Rows:
    """Yields each feature with its figures, the most important first, from values [trial, feature]."""
    if not values.size:
        return
    # A feature has no value in a trial where its effect had no finite size.
    known = np.flatnonzero(np.isnan(values).mean(axis=0) <= MOST_VOID)
    values = values[:, known]
    means, ranks = np.nanmean(values, axis=0), np.array([_ranks(trial) for trial in values])
    overall = _ranks(means)
    for at in np.argsort(-means, kind="stable"):
        own, places = (part[~np.isnan(values[:, at]), at] for part in (values, ranks))
        sd = own.std(ddof=1) if len(own) > 1 else np.nan
        best, worst = int(places.min()), int(places.max())
        yield features[known[at]], means[at], sd, overall[at], best, worst, (places <= 5).mean()


def _ranks(values: Floats) -> Ints:
    """Ranks from the largest, with NaN last. Ties share their worst rank, so those that never matter are not first."""
    return np.searchsorted(np.sort(-values), -values, side="right")


HISTORY = ResultTable(
    "history",
    "For networks, the training curves, from each round's last epoch.",
    [
        METHOD,
        SITE,
        *TRIAL,
        Column("round", int, "The round, counting from 1."),
        Column("part", str, "`train` or `validation`. A site's fine-tuning in an ensemble has the prefix `tuning_`."),
        Column("metric", str, "The metric. Here `loss` is the loss that is trained on."),
        VALUE,
    ],
    _history,
    Sharing(
        "It has the loss of each site's own models, however few patients it rests on. Review it before you share it.",
        "It has a site's own figures only for parts with `min_rows` patients, and `min_count` of each class.",
    ),
)
ENSEMBLE = ResultTable(
    "ensemble",
    "For an ensemble, each copy's score and weight.",
    [
        METHOD,
        Column("site", str, "The site whose validation rows gave the score, or `all` for the mean over sites."),
        Column("copy", str, "The site that fine-tuned the copy."),
        *TRIAL,
        Column("score", float, "The copy's macro F1."),
        Column("weight", float, "The copy's share of the vote."),
    ],
    _ensemble,
    Sharing(
        "It has scores on each site's validation rows, however few. Review it before you share it.",
        "It has scores on each site's validation rows, except where those are too few.",
    ),
)
COEFFICIENTS = ResultTable(
    "coefficients",
    "For a regression, the terms of the saved fit, in the study's units.",
    [
        METHOD,
        Column("site", str, "The site whose own fit it is, or `all` for a shared one."),
        Column("term", str, "The intercept, a column, a column's level, or a figure of the fit."),
        Column("estimate", float, "The coefficient: the logarithm of its ratio, or in the units of the outcome."),
        Column("std_error", float, "Its standard error."),
        Column("odds_ratio", float, "The odds ratio, in a logistic or ordinal regression."),
        Column("hazard_ratio", float, "The hazard ratio, in a Cox regression."),
        Column("rate_ratio", float, "The rate ratio, in a regression of counts."),
        Column("low", float, "The lower end of the 95% interval: the ratio's if there is one, or the estimate's."),
        Column("high", float, "The upper end of that interval."),
        Column("p", float, "The p-value of Wald's test, which for a linear regression is a t test."),
        Column("class", str, "The class whose odds against the first class these are, or the cause of the event."),
        Column("kind", str, "`intercept`, `threshold`, `site`, `slope`, or `extra` for a figure such as a dispersion."),
        NOTE,
    ],
    _coefficients,
    Sharing(
        "It has the numbers of the saved models, which keep the rules on small numbers in a simulation too.",
        "It has the numbers of the saved models. A site's own model stays in its kit, and is not here.",
    ),
)
IMPORTANCE = ResultTable(
    "importance",
    "With `[explain]`, how much each model leans on each column.",
    [
        METHOD,
        Column("feature", str, "The column."),
        Column("kind", str, "How importance is measured, such as `permutation` or `shap`."),
        Column("value", float, "The mean over trials."),
        Column("sd", float, "The standard deviation over trials."),
        Column("rank", int, "The rank of `value`, where 1 is the most important. Ties share their worst rank."),
        Column("rank_low", int, "The best rank in a trial."),
        Column("rank_high", int, "The worst rank in a trial."),
        Column("top_five", float, "The share of trials with a rank of 5 or better."),
    ],
    _importance,
    OVERALL,
)
