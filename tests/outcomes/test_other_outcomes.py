"""The metrics of survival, numbers, counts and ordered classes equal independent answers, and so do influences."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from r import r
from scipy import stats
from scipy.special import expit, logit, softmax
from sklearn import metrics as sk
from studies import outcome_with

from fedstudy.outcomes.concordance import Ranked, pairs
from fedstudy.outcomes.counts import FINE, Counts, Scored
from fedstudy.outcomes.marks import Marks
from fedstudy.outcomes.metric import Metric, moved_by
from fedstudy.outcomes.survival.censoring import Censoring

SURVIVAL = {"time": "t", "classes": ["censored", "other", "event"]}
KINDS = {
    "survival": outcome_with("survival", [6], **SURVIVAL),
    "late": outcome_with("survival", [6], entry="s", **SURVIVAL),
    "number": outcome_with("number"),
    "count": outcome_with("count", exposure="e"),
    "ordinal": outcome_with("ordinal", classes=[0, 1, 2, 3]),
}


def generated(kind, rows=400, seed=0):
    """Times and scores both have ties."""
    rng = np.random.default_rng(seed)
    score, nothing = rng.normal(size=rows).round(1), np.zeros(rows, dtype=np.int64)
    if kind == "number":
        return Scored(3_200 + 2 * score[:, None], nothing, np.zeros(1), rng.normal(3_190 + score, 9)[:, None])
    if kind == "count":
        exposure = rng.uniform(0.5, 3, rows)
        values = np.column_stack([rng.poisson(exposure * np.exp(0.2 + 0.6 * score)), exposure])
        return Scored(score[:, None], nothing, np.zeros(1), values)
    if kind == "ordinal":
        labels = np.searchsorted([-1, 0, 1.5], score + rng.logistic(size=rows))
        return Scored(score[:, None] * [-1, -0.2, 0.3, 1], labels, np.zeros(4))
    ends = np.array([rng.uniform(0, 16, rows), rng.exponential(30, rows), rng.exponential(10 * np.exp(-score))])
    times = np.ceil(ends.min(axis=0))
    entries = np.floor(times * rng.uniform(-0.5, 1, rows)) * (kind == "late")
    values = np.column_stack([times, np.where(entries > 0, entries, -1)])
    logits = np.column_stack([rng.normal(size=rows), score])
    return Scored(logits, ends.argmin(axis=0), np.zeros(2), values, expit(score - 0.5)[:, None])


def measured(outcome, scored):
    return dict(zip(outcome.metrics, outcome.measure(Marks.of(outcome, scored).count()), strict=True))


def follow_up(times, labels, risks=0.3, entries=-1.0):
    values = np.column_stack(np.broadcast_arrays(np.array(times, dtype=float), entries))
    risks = np.broadcast_to(risks, len(times))[:, None]
    return Scored(np.tile(logit(risks), 2), np.array(labels, dtype=np.int64), np.zeros(2), values, risks)


@pytest.mark.parametrize("rows", [0, 1, 40, 400])
@pytest.mark.parametrize("kind", ["survival", "late", "ordinal"])
def test_each_rows_pairs_are_those_of_the_definition(kind, rows):
    ranked, expected = KINDS[kind].ranked(generated(kind, rows)), np.zeros((2, rows))
    for first, (score, time, _, event) in enumerate(zip(*ranked, strict=True)):
        later = (ranked.times > time) | ((ranked.times == time) & ~ranked.events)
        for other in np.flatnonzero(later & (ranked.entries < time) & event):
            credit = (score > ranked.scores[other]) + (score == ranked.scores[other]) / 2
            expected[:, [first, other]] += [[credit], [1]]
    np.testing.assert_array_equal(pairs(ranked), expected)


def test_many_rows_without_an_event_have_no_pairs():
    assert not np.any(pairs(Ranked(np.arange(200.0), np.ones(200), -np.ones(200), np.zeros(200, dtype=bool))))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["survival", "late"])
def test_survival_metrics_equal_rs(kind):
    scored = generated(kind)
    table = pd.DataFrame(np.hstack([scored.values, scored.logits, scored.risks]), columns=["t", "s", "a", "b", "risk"])
    script = """
        library(survival)
        lost <- function(cause, lp) {
            fit <- function(at) coxph(Surv(s, t, y == cause) ~ lp, d, ties = "breslow", init = at, iter.max = 0)
            fit(0)$loglik[1] - fit(1)$loglik[1]
        }
        ranks <- concordance(Surv(s, t, y == 2) ~ b, d, reverse = TRUE)
        curve <- survfit(Surv(s, t, factor(y)) ~ 1, d, id = seq_len(nrow(d)))
        found <- list(c_index = ranks$concordance, loss = (lost(1, d$a) + lost(2, d$b)) / sum(d$y > 0),
                      observed = summary(curve, times = 6)$pstate[3], error = sqrt(ranks$var))
        if (all(d$s < 0)) {
            library(prodlim)
            s <- riskRegression::Score(list(m = matrix(d$risk)), Hist(t, y) ~ 1, d, times = 6, cause = 2,
                                       null.model = FALSE, metrics = c("auc", "brier"))
            g <- prodlim(Hist(t, y > 0) ~ 1, d, reverse = TRUE)
            uncensored <- c(1, g$surv)[findInterval(pmin(d$t - 0.5, 6), g$time) + 1]
            w <- (d$t > 6 | d$y > 0) / uncensored
            slope <- coef(glm(I(y == 2 & t <= 6) ~ qlogis(risk), quasibinomial, d, weights = w))[[2]]
            found <- c(found, auroc_6 = s$AUC$score$AUC, brier_6 = s$Brier$score$Brier, calibration_slope_6 = slope)
        }
        found
    """
    expected, outcome = r(script, d=table.assign(y=scored.labels)), KINDS[kind]
    found, error = measured(outcome, scored), expected.pop("error")
    found["observed"] = Marks.of(outcome, scored).count().total("observed_6") / len(table)
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-6)
    assert len(expected) == (6 if kind == "survival" else 3)
    marks = Marks.of(outcome, scored)
    influence = moved_by(outcome.metrics.values(), marks.count(), marks.matrix())[:, 0]
    assert np.linalg.norm(influence) == pytest.approx(error, rel=1e-6)


def test_weights_on_paper():
    """One of the two who outlast time 2 is censored, so the other stands for both."""
    scored = follow_up([1, 2, 3, 9], [2, 1, 0, 0], [0.8, 0.1, 0.5, 0.4])
    weights = Censoring.of(scored.labels, scored.values, 6).weights(scored.labels, scored.values)
    assert weights.tolist() == [1, 1, 0, 2]
    found = measured(KINDS["survival"], scored)
    assert found["brier_6"] == pytest.approx((0.2**2 + 0.1**2 + 2 * 0.4**2) / 4)
    assert (found["auroc_6"], found["observed_expected_6"]) == pytest.approx((1, 1 / 1.8))


def test_follow_up_that_closes_on_the_horizon_still_has_non_cases():
    found = measured(KINDS["survival"], follow_up([1, 6, 6, 6], [2, 2, 0, 0], [0.8, 0.3, 0.5, 0.1]))
    assert (found["auroc_6"], found["brier_6"]) == pytest.approx((0.75, (0.04 + 0.49 + 0.25 + 0.01) / 4))


@pytest.mark.parametrize(
    ("scored", "undefined", "reason"),
    [
        (follow_up([1, 2, 5], [2, 0, 2]), "brier_6", "does not reach time 6"),
        (follow_up([1, 9], [2, 0], np.nan), "brier_6", "does not reach time 6"),
        (follow_up([1, 9, 9], [2, 0, 0], entries=[-1, 2, 2]), "brier_6", "does not reach time 6"),
        (follow_up([7, 9], [2, 0]), "auroc_6", "no test row has the event by time 6"),
        (follow_up([1, 2], [2, 2]), "auroc_6", "every test row"),
        (follow_up([1, 9], [1, 0]), "c_index", "no test row has the event"),
        (follow_up([1, 9], [0, 2]), "c_index", "nobody tested is followed beyond an event"),
        (follow_up([], []), "loss", "no test rows"),
    ],
)
def test_a_figure_that_the_rows_cannot_give_is_undefined_with_its_reason(scored, undefined, reason):
    outcome = KINDS["survival"]
    counts = Marks.of(outcome, scored).count()
    assert np.isnan(measured(outcome, scored)[undefined])
    assert reason in outcome.why_undefined(undefined, counts.confusion.sum(axis=1) > 0, outcome.known(counts))


def test_tiny_draws_weighted_by_their_cohort_add_up_to_the_cohorts_events():
    """By their own censoring, the draws in which nobody outlasts the horizon would be lost, and their events too."""
    outcome, whole = outcome_with("survival", [11], **SURVIVAL), generated("survival")
    draws = [whole.take(rows) for rows in np.arange(400).reshape(-1, 5)]

    def observed(each):
        counts = [Marks.of(outcome, one).count() for one in each]
        return sum(one.total("observed_11") for one in counts) / sum(one.total("followed_11") for one in counts)

    truth = observed([whole])
    assert observed([one._replace(cohort=(whole.labels, whole.values)) for one in draws]) == pytest.approx(truth)
    assert abs(observed(draws) - truth) > 0.03


def test_the_metrics_of_a_number():
    scored = generated("number")
    true, predicted = scored.values[:, 0], scored.logits[:, 0]
    assert measured(KINDS["number"], scored) == pytest.approx(
        {
            "rmse": sk.root_mean_squared_error(true, predicted),
            "mae": sk.mean_absolute_error(true, predicted),
            "r2": sk.r2_score(true, predicted),
            "loss": sk.mean_squared_error(true, predicted),
            "calibration_slope": stats.linregress(predicted, true).slope,
            "calibration_intercept": (true - predicted).mean(),
        }
    )
    assert np.isnan(measured(KINDS["number"], scored._replace(logits=0 * scored.logits + 3_191.3))["calibration_slope"])


def test_the_metrics_of_a_count():
    scored = generated("count")
    (true, exposure), logs = scored.values.T, scored.logits[:, 0]
    expected = exposure * np.exp(logs)
    fit = sm.GLM(true, sm.add_constant(logs), sm.families.Poisson(), exposure=exposure).fit()
    assert measured(KINDS["count"], scored) == pytest.approx(
        {
            "deviance": sk.mean_poisson_deviance(true, expected),
            "mae": sk.mean_absolute_error(true, expected),
            "loss": -stats.poisson.logpmf(true, expected).mean(),
            "observed_expected": true.sum() / expected.sum(),
            "calibration_slope": fit.params[1],
        }
    )
    assert np.isnan(measured(KINDS["count"], scored._replace(logits=0 * scored.logits + 0.3))["calibration_slope"])


def test_the_metrics_of_ordered_classes():
    scored = generated("ordinal")
    risks = softmax(scored.logits, axis=1)
    cuts = [(1 * (scored.labels >= cut), risks[:, cut:].sum(axis=1)) for cut in (1, 2, 3)]
    slopes = [sm.Logit(above, sm.add_constant(logit(risk))).fit(disp=0).params[1] for above, risk in cuts]
    shifts = [sm.Logit(above, np.ones(400), offset=logit(risk)).fit(disp=0).params[0] for above, risk in cuts]
    assert measured(KINDS["ordinal"], scored) == pytest.approx(
        {
            "c_index": (stats.somersd(scored.labels, scored.logits[:, -1]).statistic + 1) / 2,
            "brier": np.mean([sk.brier_score_loss(*cut) for cut in cuts]),
            "loss": sk.log_loss(scored.labels, risks),
            "calibration_slope": np.mean(slopes),
            "calibration_intercept": np.mean(shifts),
        }
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_rows_influence_is_what_leaving_it_out_changes(kind):
    outcome, scored = KINDS[kind], generated(kind, 1_000)
    marks, rows = Marks.of(outcome, scored), np.arange(0, 1_000, 25)
    found = moved_by(outcome.metrics.values(), marks.count(), marks.matrix())[rows]
    without = [outcome.measure(Marks.of(outcome, scored.take(np.arange(1_000) != row)).count()) for row in rows]
    changes = outcome.measure(marks.count()) - without
    errors = dict(
        zip(outcome.metrics, np.linalg.norm(found - changes, axis=0) / np.linalg.norm(changes, axis=0), strict=True)
    )
    # Those that are read from histograms take the weights as known.
    loose = {name for name, metric in outcome.metrics.items() if metric.gradient and metric.horizon}
    assert {name: error for name, error in errors.items() if error > (0.3 if name in loose else 0.05)} == {}


@pytest.mark.parametrize("kind", ["number", "count"])
def test_sites_counts_add_up_to_those_of_their_rows_together(kind):
    outcome, scored = KINDS[kind].about((3_200, 2)), generated(kind)
    parts = [Marks.of(outcome, scored.take(rows), FINE, True).count() for rows in np.split(np.arange(400), [30, 250])]
    total = Counts(sum(part.cells for part in parts), outcome, parts[0].grid)
    assert list(outcome.measure(total)) == pytest.approx(list(measured(outcome, scored).values()), rel=1e-3)
    sizes, expected, observed, _ = outcome.curve_sums(total)["risk_groups"][0].reshape(4, 10, -1).sum(axis=-1)
    assert (np.diff(expected / sizes) > 0).all() and observed.sum() == pytest.approx(scored.values[:, 0].sum())
    assert expected.sum() == pytest.approx(total.total("expected"), rel=1e-3)


def test_only_an_outcome_far_beyond_the_bulk_is_pulled_in_and_to_a_round_number():
    values = np.append(np.linspace(2_500, 4_000, 99), 31_234.5)[:, None]
    assert KINDS["number"].limited(values, values, 5)[:, 0].tolist() == [*values[:-1, 0], 6_144]


@pytest.mark.parametrize("kind", KINDS)
def test_a_plugins_metric_must_name_its_outcomes_and_what_it_reads(kind):
    outcome = KINDS[kind]

    def metric(**fields):
        return Metric("", "", lambda counts: counts.total(outcome.totals[-1]) / counts.records, "all", -1, **fields)

    assert "among its `outcomes`" in metric().fault(outcome)
    assert "`needs_risks`" in metric(outcomes=(outcome.kind,)).fault(outcome)
    assert metric(outcomes=(outcome.kind,), needs_risks=True).fault(outcome) == ""
