"""selection.csv: the candidates of `[select]`."""

import math

import numpy as np

from fedstudy.results.analysis import Analysis, Candidate
from fedstudy.results.tables.columns import EACH_METRIC, METHOD, Column
from fedstudy.results.tables.result_table import OVERALL, ResultTable, Rows
from fedstudy.study.study import MEAN


def _selection(analysis: Analysis) -> Rows:
    for one in analysis.candidates:
        tested = [
            one.analysis.figure(one.method, MEAN, metric).mean if one.analysis and one.analysis.sites else math.nan
            for metric in analysis.outcome.metrics
        ]
        scores = analysis.variant.evaluation.metric, one.validation, *tested
        yield one.stage, one.method, one.label, int(one.chosen), *_epochs(one), *scores, one.note, one.share


def _epochs(candidate: Candidate) -> tuple[float, float]:
    """Returns the epochs that were run and those behind the kept model, as means over trials and sites' own models."""
    if candidate.analysis is None:
        return math.nan, math.nan
    arm, result = candidate.analysis.variant.arms[candidate.method], candidate.analysis.results[candidate.method]
    tuned = {site: own["tuning_train/loss"] for site, own in result.history.items() if "tuning_train/loss" in own}
    models = [site for site in result.epochs if site in (tuned or result.history)]
    if not models:
        return math.nan, math.nan
    losses = list(tuned.values()) or [result.history[site]["train/loss"] for site in models]
    most = arm.method.epochs_alone(arm)
    run = [np.minimum((~np.isnan(own)).sum(axis=0) * arm.training.local_epochs, most) for own in losses]
    return float(np.mean(run)), float(np.mean([result.epochs[site] for site in models]))


SELECTION = ResultTable(
    "selection",
    "With `[select]`, each candidate's validation score, and its test results, which played no part in the choice.",
    [
        Column("stage", int, "The stage, counting from 1."),
        METHOD,
        Column("candidate", str, "The candidate's settings."),
        Column("chosen", int, "1 for the stage's winner, and 0 for the others."),
        Column("epochs", float, "The mean number of epochs that were run."),
        Column("kept_epoch", float, "The mean number of epochs behind the model that was kept."),
        Column("metric", str, "The metric that the choice was made by."),
        Column("validation", float, "That metric on all sites' validation rows, as a mean over trials."),
        Column(f"test_{EACH_METRIC}", float, "The overall test result. There is one such column for each metric."),
        Column("note", str, "Why the candidate could not win, if it could not."),
        Column("share", float, "The share of the repeats, or of the left-out sites, that chose it for themselves."),
    ],
    _selection,
    OVERALL,
)
