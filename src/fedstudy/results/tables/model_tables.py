"""The tables about the models themselves: how their training went, and what they lean on."""

import math
import re
from itertools import product
from math import isnan
from typing import get_args

import numpy as np

from fedstudy.arrays import Floats, Ints, pick, ratio
from fedstudy.codes import code
from fedstudy.explain.importance import MOST_VOID
from fedstudy.models.model import Coefficient, Ratio
from fedstudy.problems import listing
from fedstudy.results.analysis import Analysis
from fedstudy.results.tables.columns import METHOD, NOTE, SITE, TRIAL, VALUE, Column
from fedstudy.results.tables.result_table import OVERALL, ResultTable, Rows, Sharing

_RATIOS = get_args(Ratio)


def _history(analysis: Analysis) -> Rows:
    for arm, result in analysis.results.items():
        for site, figures in result.history.items():
            for name, values in figures.items():
                part, metric = name.split("/")
                for trial, own in zip(analysis.trials, values.T.tolist(), strict=True):
                    first = arm, site, *trial.draw
                    yield from ((*first, at, part, metric, one) for at, one in enumerate(own, 1) if not isnan(one))


def _ensemble(analysis: Analysis) -> Rows:
    for arm, tally in ((arm, result.tally) for arm, result in analysis.results.items() if result.tally):
        trials, copies = enumerate(analysis.trials), enumerate(tally.copies)
        for site, (at, trial), (place, copy) in product(tally.votes, trials, copies):
            yield arm, site, copy, *trial.draw, tally.scores[site][at, place], tally.votes[site][at, place]


def _coefficients(analysis: Analysis) -> Rows:
    variant, sites = analysis.variant, sorted(analysis.summary.training, key=code)
    for name, result in analysis.results.items():
        arm, recoded = variant.arms[name], set(analysis.summary.recoded.get(name, []))
        absent = analysis.summary.sitting_out.get(name, [])
        for site, fit in result.regressions.items():
            pipeline = arm.pipeline(variant.schema)
            terms = arm.model.coefficients(pipeline, pick(fit.preprocessing, 0), pick(fit.weights, 0), sites)
            yield from ((name, site, *_cells(_noted(term, recoded, absent))) for term in terms)


def _noted(row: Coefficient, recoded: set[str], sitting_out: list[str]) -> Coefficient:
    """Says of a slope where the rules on small numbers have changed the rows that it rests on."""
    if row.kind != "slope" or math.isnan(row.estimate) or not (recoded or sitting_out):
        return row
    notes, parts = [row.note], row.term.split(" * ")
    columns = {part[: sign.start()] for part in parts for sign in re.finditer("=", part)}
    if recoded & {*columns, *(part.rstrip("'") for part in parts)}:
        notes.append("sites with few patients of a value counted them with a common one")
    if sitting_out:
        notes.append(f"{listing(sitting_out)} may be left out, for too few patients")
    return row._replace(note="; ".join(filter(None, notes)))


def _cells(row: Coefficient) -> tuple[object, ...]:
    """Puts the ratio in the column of its own name. The interval is the ratio's, if there is one."""
    value, low, high = np.nan, row.low, row.high
    if row.ratio:
        with np.errstate(over="ignore"):
            value, low, high = np.exp([row.estimate, low, high]).tolist()
    ratios = (value if row.ratio == name else np.nan for name in _RATIOS)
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
    has = ~np.isnan(values)
    sds = np.sqrt(ratio(np.nansum((values - means) ** 2, axis=0), has.sum(axis=0) - 1))
    best, worst = ranks.min(axis=0, where=has, initial=len(known)), ranks.max(axis=0, where=has, initial=0)
    figures = means, sds, _ranks(means), best, worst, np.mean(ranks <= 5, axis=0, where=has)
    order = np.argsort(-means, kind="stable")
    yield from zip((features[at] for at in known[order]), *(one[order].tolist() for one in figures), strict=True)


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
