"""One variant's rows of each result table."""

from collections.abc import Iterator, Mapping
from dataclasses import astuple
from itertools import product

import numpy as np
import pandas as pd

from fedstudy.data.codes import code
from fedstudy.data.records import Part
from fedstudy.evaluation.classic import CLASSIC_METRICS, classic_tests
from fedstudy.evaluation.counts import curve_classes
from fedstudy.evaluation.curves import FALSE_POSITIVE_RATES
from fedstudy.evaluation.intervals import metric_interval
from fedstudy.evaluation.metrics import METRICS, reason
from fedstudy.evaluation.scoring import Scores
from fedstudy.experiment.analysis import Analysis
from fedstudy.experiment.cohort_table import cohort_rows
from fedstudy.experiment.outcome import Outcome
from fedstudy.experiment.results import COLUMNS
from fedstudy.experiment.survey import Survey
from fedstudy.federation.wire import pick
from fedstudy.models.coefficients import coefficients
from fedstudy.models.logistic import Logistic
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.problems import listing
from fedstudy.study.study import MEAN

Rows = Iterator[tuple[object, ...]]


def tables_of(survey: Survey, outcomes: Mapping[str, Outcome]) -> dict[str, pd.DataFrame]:
    analysis = Analysis(survey, outcomes)
    rows = {
        "metrics": _metrics(analysis),
        "summary": _summary(analysis),
        "comparisons": map(astuple, analysis.comparisons()),
        "history": _history(analysis),
        "cohort": cohort_rows(survey),
        "curves": _curves(analysis),
        "confusion": _confusion(analysis),
        "coefficients": _coefficients(analysis),
        "classic_tests": _classic(analysis),
    }
    return {
        name: pd.DataFrame([(survey.variant.name, *row) for row in table], columns=COLUMNS[name])
        for name, table in rows.items()
    }


def _metrics(analysis: Analysis) -> Rows:
    variant, tested = analysis.survey.variant, analysis.survey.tested
    trials = variant.evaluation.trials()
    for (arm, outcome), site in product(analysis.outcomes.items(), analysis.sites):
        evidence = {metric: analysis.evidence(arm, site, metric) for metric in METRICS}
        values = {metric: analysis.estimate(found).values for metric, found in evidence.items()}
        for (at, trial), metric in product(enumerate(trials), METRICS):
            value, behind = values[metric][at], evidence[metric]
            if site == MEAN:
                gaps = [name for name, one in zip(tested, behind, strict=True) if np.isnan(one.values[at])]
                rows = sum(one.sizes[at] for one in behind if not np.isnan(one.values[at]))
                note = "no site has a value" if np.isnan(value) else f"without {listing(gaps)}" if gaps else ""
            elif behind:
                rows, confusion = behind[0].sizes[at], outcome.scores[site].confusion[at, Part.TEST]
                note = reason(metric, confusion, variant.schema.classes) if np.isnan(value) else ""
            else:
                rows, note = 0, "no test rows"
            yield arm, site, *trial.draw, metric, value, int(rows), note


def _summary(analysis: Analysis) -> Rows:
    for arm, site, metric in product(analysis.outcomes, analysis.sites, METRICS):
        evidence = analysis.evidence(arm, site, metric)
        found = analysis.estimate(evidence)
        yield arm, site, metric, found.mean, found.sd, *metric_interval(found, evidence, metric)


def _history(analysis: Analysis) -> Rows:
    trials = analysis.survey.variant.evaluation.trials()
    for arm, outcome in analysis.outcomes.items():
        for site, figures in outcome.history.items():
            for name, values in figures.items():
                for at, rounds in zip(*np.nonzero(~np.isnan(values.T)), strict=True):
                    yield arm, site, *trials[at].draw, rounds + 1, *name.split("/"), values[rounds, at]


def _scored(analysis: Analysis) -> Iterator[tuple[str, str, Scores]]:
    return (
        (arm, site, scores) for arm, outcome in analysis.outcomes.items() for site, scores in outcome.scores.items()
    )


def _curves(analysis: Analysis) -> Rows:
    classes = analysis.survey.variant.schema.classes
    for arm, site, scores in _scored(analysis):
        for curve, name in enumerate(classes[at] for at in curve_classes(len(classes))):
            if drawn := scores.summed["roc_drawn"][curve]:
                points = [
                    (0, 0),
                    *zip(FALSE_POSITIVE_RATES, scores.summed["roc"][curve] / drawn, strict=True),
                ]
                yield from ((arm, site, "roc", name, round(x, 2), y, scores.sizes.mean()) for x, y in points)
            for rows, expected, observed in scores.summed["risk_groups"][curve].T:
                if rows:
                    yield (
                        arm,
                        site,
                        "calibration",
                        name,
                        expected / rows,
                        observed / rows,
                        rows / len(scores.values),
                    )


def _confusion(analysis: Analysis) -> Rows:
    classes = analysis.survey.variant.schema.classes
    for (arm, site, scores), part in product(_scored(analysis), Part):
        matrix = scores.confusion[:, part].mean(axis=0)
        if matrix.any():
            cells = zip(product(classes, classes), matrix.ravel(), strict=True)
            yield from ((arm, site, part.name.lower(), *pair, count) for pair, count in cells)


def _coefficients(analysis: Analysis) -> Rows:
    variant, sites = analysis.survey.variant, sorted(analysis.survey.training, key=code)
    for name, outcome in analysis.outcomes.items():
        arm = variant.arms[name]
        for site, fit in outcome.regressions.items():
            assert isinstance(arm.model, Logistic)
            pipeline = Pipeline(variant.schema, arm.preprocess)
            terms = coefficients(arm.model, pipeline, pick(fit.preprocessing, 0), pick(fit.weights, 0), sites)
            yield from ((name, site, *term) for term in terms)


def _classic(analysis: Analysis) -> Rows:
    evaluation = analysis.survey.variant.evaluation
    metrics = dict.fromkeys([evaluation.metric, *CLASSIC_METRICS]) if evaluation.classic_tests else {}
    for site, metric in product(analysis.sites, metrics):
        values = {arm: analysis.estimate(analysis.evidence(arm, site, metric)).values for arm in analysis.outcomes}
        yield from ((site, metric, *test) for test in classic_tests(values))
