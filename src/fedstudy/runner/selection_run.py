"""[select]: trains each stage's candidates, takes the best on validation rows, and only then tests them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedstudy.outcomes.metric import Metric
from fedstudy.problems import Problem, StudyError
from fedstudy.results.analysis import Analysis
from fedstudy.results.arm_result import ArmResult
from fedstudy.runner.fitting import Fitting
from fedstudy.runner.planning.starts import too_small
from fedstudy.study.study import MEAN, Stage, Step, Variant

Row = tuple[object, ...]


class Selected(NamedTuple):
    variant: Variant  # with the winners
    rows: list[Row]  # of selection.csv


def candidate_name(number: int, label: str) -> str:
    return f"select {number}: {label}"


def candidate_names(variant: Variant) -> list[str]:
    stages = variant.selection.stages if variant.selection else []
    return [candidate_name(number, label) for number, stage in enumerate(stages, 1) for label in stage.candidates]


def selected(variant: Variant, opened: Callable[[Variant, str], Fitting]) -> Selected:
    """`opened` gives the sites for a candidate, and is told its name."""
    selection, choices, rows = variant.selection, tuple[int, ...](), list[Row]()
    if selection is None:
        return Selected(variant, rows)
    metric = variant.evaluation.metric
    for number, stage in enumerate(selection.stages, 1):
        later = (0,) * (len(selection.stages) - number)
        labels, candidates, notes = list(stage.candidates), dict[int, Variant](), list[str]()
        for at in range(len(labels)):
            try:
                notes.append(too_small(selection.at(Step((*choices, at, *later)))))
                candidates[at] = selection.at(Step((*choices, at), True))
            except StudyError as error:
                notes[at:] = [f"It does not go with the earlier winners. {error.problems[0].cause}"]
        if all(notes):
            raise StudyError(Problem(stage.key, f"No candidate can win. {notes[0]}", "Change this stage's keys."))
        names = [candidate_name(number, label) for label in labels]
        scores = {at: opened(one, names[at]).validation(one.arms[stage.method]) for at, one in candidates.items()}
        metrics = next(iter(candidates.values())).schema.outcome.metrics
        # As under keep_best, the loss breaks ties and stands in for an undefined metric.
        ranks = {at: [_worse(own[name], metrics[name]) for name in (metric, "loss")] for at, own in scores.items()}
        winner = min(ranks, key=lambda at: (bool(notes[at]), ranks[at]))
        for at, label in enumerate(labels):
            if (candidate := candidates.get(at)) is None:
                untried = (math.nan, math.nan, metric, *[math.nan] * (1 + len(metrics)))
                rows.append((number, stage.method, label, 0, *untried, notes[at]))
                continue
            fitting = opened(candidate, names[at])
            outcome = fitting.outcome(candidate.arms[stage.method], shown=at == winner)
            figures = (
                *_epochs(candidate, stage, outcome),
                metric,
                scores[at][metric],
                *_tested(fitting, stage, outcome),
            )
            rows.append((number, stage.method, label, int(at == winner), *figures, notes[at]))
        choices = (*choices, winner)
    return Selected(selection.at(Step(choices)), rows)


def _worse(score: float, metric: Metric) -> float:
    return math.inf if math.isnan(score) else -score * metric.direction


def _epochs(candidate: Variant, stage: Stage, outcome: ArmResult) -> tuple[float, float]:
    """Those that were run, and those behind the kept model: means over trials and any sites' own models."""
    training = candidate.arms[stage.method].training
    tuned = [figures[name] for figures in outcome.history.values() if (name := "tuning_train/loss") in figures]
    models = [site for site in outcome.kept if not tuned or name in outcome.history.get(site, {})]
    if not models:
        return math.nan, math.nan
    losses = tuned or [outcome.history[site]["train/loss"] for site in models]
    most = candidate.arms[stage.method].method.epochs_alone(candidate.arms[stage.method])
    run = [np.minimum((~np.isnan(own)).sum(axis=0) * training.local_epochs, most) for own in losses]
    return float(np.mean(run)), float(np.mean([outcome.kept[site] for site in models]))


def _tested(fitting: Fitting, stage: Stage, outcome: ArmResult) -> list[float]:
    if not fitting.survey.tested:
        return [math.nan] * len(fitting.survey.variant.schema.outcome.metrics)
    analysis = Analysis(fitting.survey, {stage.method: outcome})
    return [
        analysis.estimate(analysis.evidence(stage.method, MEAN, metric)).mean for metric in analysis.outcome.metrics
    ]
