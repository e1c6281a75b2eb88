"""One variant's rows of each result table."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import astuple
from itertools import product

import numpy as np
import pandas as pd

from fedstudy.arrays import Floats, State, pick
from fedstudy.codes import code
from fedstudy.data.records import Part
from fedstudy.evaluation.cohort.withholding import Withheld
from fedstudy.evaluation.comparison.classic import CLASSIC_METRICS, classic_tests
from fedstudy.evaluation.comparison.intervals import metric_interval
from fedstudy.evaluation.comparison.spread import spread
from fedstudy.evaluation.scoring.scores import Scores
from fedstudy.explain.importance import MOST_VOID
from fedstudy.methods.method import ALL
from fedstudy.models.regression.coefficients import coefficients
from fedstudy.models.regression.logistic import Logistic
from fedstudy.outcomes.classes.curves import RATES, RISK_THRESHOLDS, net_benefit
from fedstudy.outcomes.counts import Counts
from fedstudy.problems import listing
from fedstudy.results.analysis import Analysis
from fedstudy.results.arm_result import ArmResult
from fedstudy.results.results_folder import COLUMNS
from fedstudy.results.site_summary import SiteSummary
from fedstudy.results.tables.cohort_table import cohort_rows
from fedstudy.results.tables.privacy_table import privacy_rows
from fedstudy.results.tables.subgroup_table import subgroup_rows
from fedstudy.results.tables.training_rows_table import sifting_rows
from fedstudy.study.study import MEAN

Rows = Iterator[tuple[object, ...]]

APPROXIMATE = "approximate: scores were merged into groups of min_count patients"
WITHHELD = "withheld, since the site’s own results could give a patient away"
RISKS_WITHHELD = "withheld, since it would show the risks of the few test patients of one class"
NO_RESULTS = "withheld, since the tested sites have too few patients even together"
SMALL_SITES = "the small sites"


def tables_of(
    survey: SiteSummary, outcomes: Mapping[str, ArmResult], selection: Iterable[tuple[object, ...]] = ()
) -> dict[str, pd.DataFrame]:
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
        "spread": _spread(analysis),
        "thresholds": _thresholds(analysis),
        "training_rows": _training_rows(analysis),
        "importance": _importance(analysis),
        "privacy": (row for arm in outcomes for row in privacy_rows(survey, survey.variant.arms[arm])),
        "classic_tests": _classic(analysis),
        "validation": _validation(analysis),
        "ensemble": _ensemble(analysis),
        "selection": selection,
        "subgroups": subgroup_rows(analysis),
    }
    return {
        name: pd.DataFrame([(survey.variant.name, *row) for row in table], columns=COLUMNS[name])
        for name, table in rows.items()
    }


def _metrics(analysis: Analysis) -> Rows:
    survey, variant = analysis.survey, analysis.survey.variant
    trials, unavailable = variant.evaluation.trials(), survey.unavailable
    members = [*survey.showing, *[SMALL_SITES] * bool(survey.group)]
    left_out = [site for site in survey.tested if site not in survey.counted]
    for (arm, outcome), site in product(analysis.outcomes.items(), analysis.sites):
        evidence = {metric: analysis.evidence(arm, site, metric) for metric in analysis.outcome.metrics}
        values = {metric: analysis.estimate(found).values for metric, found in evidence.items()}
        sources = {metric: analysis.source(site, metric) for metric in analysis.outcome.metrics}
        reasons = {
            metric: unavailable.get(arm) or survey.lacks(variant.arms[arm], group) or _withheld(analysis, group, metric)
            for metric, group in sources.items()
        }
        for (at, trial), metric in product(enumerate(trials), analysis.outcome.metrics):
            value, behind, group = values[metric][at], evidence[metric], sources[metric]
            if reasons[metric]:
                rows, note = 0, reasons[metric]
            elif group == MEAN:
                gaps = [name for name, one in zip(members, behind, strict=True) if np.isnan(one.values[at])] + left_out
                rows = sum(one.sizes[at] for one in behind if not np.isnan(one.values[at]))
                none = "too few sites have a value" if survey.group else "no site has a value"
                note = none if np.isnan(value) else f"without {listing(gaps)}" if gaps else ""
            elif behind:
                rests_on_scores = not analysis.outcome.metrics[metric].needs_threshold
                rows, note = (
                    behind[0].sizes[at],
                    APPROXIMATE * (group == ALL and survey.approximate and rests_on_scores),
                )
                if group == ALL and left_out:
                    note = "; ".join(filter(None, [note, f"without {listing(left_out)}"]))
                if np.isnan(value):
                    note = analysis.outcome.why_undefined(metric, outcome.scores[group].holds[at])
            else:
                rows, note = 0, "no test rows"
            yield arm, site, *trial.draw, metric, value, round(rows), note


def _withheld(analysis: Analysis, site: str, metric: str) -> str:
    """Why real sites give no such figure, if so."""
    survey = analysis.survey
    if not survey.real:
        return ""
    if site in (MEAN, ALL):
        if not survey.counted:
            return NO_RESULTS
        return _withheld(analysis, survey.counted[0], metric) if len(survey.counted) == 1 else ""
    withheld = survey.sites[site].withheld if survey.sites[site].has(Part.TEST) else Withheld.NOTHING
    if withheld == Withheld.RISKS:
        return RISKS_WITHHELD if analysis.outcome.metrics[metric].needs_risks else ""
    return WITHHELD if withheld else ""


def _summary(analysis: Analysis) -> Rows:
    for arm, site, metric in product(analysis.outcomes, analysis.sites, analysis.outcome.metrics):
        evidence = analysis.evidence(arm, site, metric)
        found = analysis.estimate(evidence)
        yield (
            arm,
            site,
            metric,
            found.mean,
            found.sd,
            *metric_interval(found, evidence, analysis.outcome.metrics[metric]),
        )


def _history(analysis: Analysis) -> Rows:
    trials = analysis.survey.variant.evaluation.trials()
    for arm, outcome in analysis.outcomes.items():
        for site, figures in outcome.history.items():
            for name, values in figures.items():
                for at, rounds in zip(*np.nonzero(~np.isnan(values.T)), strict=True):
                    yield arm, site, *trials[at].draw, rounds + 1, *name.split("/"), values[rounds, at]


def _scored(analysis: Analysis) -> Iterator[tuple[str, str, Scores]]:
    return (
        (arm, site, scores)
        for arm, outcome in analysis.outcomes.items()
        for site, scores in outcome.scores.items()
        if scores.summed
    )


def _curves(analysis: Analysis) -> Rows:
    strata = analysis.survey.variant.schema.outcome.strata
    for arm, site, scores in _scored(analysis):
        for curve, name in enumerate(strata[at] for at in analysis.outcome.curves):
            sums = {name: part[curve] for name, part in scores.summed.items() if not name.startswith("deviations")}
            for kind, xs, ys in _lines(sums):
                yield from (
                    (arm, site, kind, name, round(x, 2), y, scores.sizes.mean()) for x, y in zip(xs, ys, strict=True)
                )
            for rows, expected, observed in sums["risk_groups"].T:
                if rows:
                    yield arm, site, "calibration", name, expected / rows, observed / rows, rows / len(scores.values)


def _lines(sums: State) -> Iterator[tuple[str, Floats, Floats]]:
    if sums["mixed"]:
        yield "roc", np.append(0, RATES), np.append(0, sums["roc"] / sums["mixed"])
        yield "pr", RATES, sums["precision"] / sums["mixed"]
    if rows := sums["rows"].sum():
        yield "net_benefit", RISK_THRESHOLDS, net_benefit(sums["flagged"], rows)
        yield "treat_all", RISK_THRESHOLDS, net_benefit(sums["rows"], rows)


def _spread(analysis: Analysis) -> Rows:
    for arm, metric in product(analysis.available, analysis.outcome.metrics):
        sites = [analysis.estimate(analysis.evidence(arm, site, metric)) for site in analysis.survey.showing]
        if found := spread(sites, analysis.outcome.metrics[metric]):
            yield arm, metric, *found


def _thresholds(analysis: Analysis) -> Rows:
    variant = analysis.survey.variant
    for (arm, outcome), site in product(analysis.outcomes.items(), analysis.survey.tested):
        if analysis.outcome.has_threshold and not analysis.survey.lacks(variant.arms[arm], site):
            each = zip(variant.evaluation.trials(), outcome.scores[site].thresholds, strict=True)
            yield from (
                (arm, site, *trial.draw, round(threshold, 12)) for trial, threshold in each if not np.isnan(threshold)
            )


def _training_rows(analysis: Analysis) -> Rows:
    variant = analysis.survey.variant
    for arm, outcome in analysis.outcomes.items():
        yield from sifting_rows(variant.arms[arm], variant.schema, outcome.sifted)


def _importance(analysis: Analysis) -> Rows:
    if not any(outcome.importance for outcome in analysis.outcomes.values()):
        return
    from scipy.stats import rankdata  # slow to import

    features = list(analysis.survey.variant.schema.columns)
    for arm, outcome in analysis.outcomes.items():
        for kind, values in outcome.importance.items():
            values = values[~np.isnan(values).all(axis=1)]
            if not values.size:
                continue
            # A feature has no value in a trial where its effect had no finite size.
            known = np.flatnonzero(np.isnan(values).mean(axis=0) <= MOST_VOID)
            values = values[:, known]
            # Tied features share the worst of their ranks, so that those which never matter are not among the first.
            means, ranks = np.nanmean(values, axis=0), rankdata(-values, "max", axis=1, nan_policy="omit")
            overall = rankdata(-means, "max")
            for at in np.argsort(-means, kind="stable"):
                own, places = (part[~np.isnan(values[:, at]), at] for part in (values, ranks))
                sd = own.std(ddof=1) if len(own) > 1 else np.nan
                stability = int(places.min()), int(places.max()), (places <= 5).mean()
                yield arm, features[known[at]], kind, means[at], sd, overall[at], *stability


def _confusion(analysis: Analysis) -> Rows:
    strata = analysis.survey.variant.schema.outcome.strata
    for (arm, site, scores), part in product(_scored(analysis), Part):
        matrix = scores.confusion[:, part].mean(axis=0)
        if matrix.any() and not np.isnan(matrix).any():
            cells = zip(product(strata, strata), matrix.ravel(), strict=True)
            yield from ((arm, site, part.name.lower(), *pair, count) for pair, count in cells)


def _validation(analysis: Analysis) -> Rows:
    """The metrics that follow from the confusion matrix of all sites' validation rows."""
    variant = analysis.survey.variant
    for arm, site, scores in _scored(analysis):
        matrices = scores.confusion[:, Part.VALIDATION]
        if site == ALL and matrices.any() and not np.isnan(matrices).any():
            counts = Counts(matrices.reshape(len(matrices), -1), analysis.outcome, np.zeros((0, 0)))
            for name in (
                name
                for name, metric in analysis.outcome.metrics.items()
                if metric.direction > 0 and not metric.needs_scores
            ):
                each = zip(variant.evaluation.trials(), analysis.outcome.metrics[name].compute(counts), strict=True)
                yield from ((arm, *trial.draw, name, value) for trial, value in each)


def _ensemble(analysis: Analysis) -> Rows:
    trials = analysis.survey.variant.evaluation.trials()
    for arm, tally in ((arm, outcome.tally) for arm, outcome in analysis.outcomes.items() if outcome.tally):
        for site, (at, trial), (place, copy) in product(tally.votes, enumerate(trials), enumerate(tally.copies)):
            yield arm, site, copy, *trial.draw, tally.scores[site][at, place], tally.votes[site][at, place]


def _coefficients(analysis: Analysis) -> Rows:
    variant, sites = analysis.survey.variant, sorted(analysis.survey.training, key=code)
    for name, outcome in analysis.outcomes.items():
        arm = variant.arms[name]
        for site, fit in outcome.regressions.items():
            assert isinstance(arm.model, Logistic)
            pipeline = arm.pipeline(variant.schema)
            terms = coefficients(arm.model, pipeline, pick(fit.preprocessing, 0), pick(fit.weights, 0), sites)
            yield from ((name, site, *term) for term in terms)


def _classic(analysis: Analysis) -> Rows:
    evaluation = analysis.survey.variant.evaluation
    metrics = dict.fromkeys([evaluation.metric, *CLASSIC_METRICS]) if evaluation.classic_tests else {}
    for site, metric in product(analysis.sites, metrics):
        values = {arm: analysis.estimate(analysis.evidence(arm, site, metric)).values for arm in analysis.available}
        yield from ((site, metric, *test) for test in classic_tests(values))
