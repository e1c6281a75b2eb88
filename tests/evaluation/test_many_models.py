"""A site with no model of its own is scored with the other sites', of which there may be hundreds."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from studies import marks_of, outcome_of

from fedstudy.evaluation.scoring import bootstrap
from fedstudy.evaluation.scoring.borrowed_models import Lending
from fedstudy.outcomes.counts import COARSE, Counts
from fedstudy.outcomes.marks import Marks
from fedstudy.outcomes.metric import gradient

OUTCOME = outcome_of()
SITE = SimpleNamespace(schema=SimpleNamespace(outcome=OUTCOME), name="north", place=None, seed_of=lambda place: 0)


def scorings(models, rows, seed=0):
    """Returns labels, and the logits of models that agree only in part."""
    rng = np.random.default_rng(seed)
    risk = rng.normal(size=rows) - 0.7
    each = rng.uniform(0.5, 2, (models, 1)) * (risk + rng.normal(size=(models, rows)))
    return (rng.random(rows) < expit(risk)).astype(int), np.stack([0 * each, each], axis=-1)


def test_a_stack_has_the_metrics_and_gradients_of_its_groups():
    each = [marks_of(logits[0], labels, np.zeros(2)).count() for labels, logits in map(scorings, [1] * 3, [4, 30, 50])]
    np.testing.assert_allclose(OUTCOME.measure_each(each), list(map(OUTCOME.measure, each)), atol=1e-9)
    alike = [marks_of(own, labels, np.zeros(2)).count() for labels, logits in [scorings(3, 40)] for own in logits]
    metrics = OUTCOME.metrics.values()
    np.testing.assert_allclose(
        gradient(metrics, Counts.stack(alike)), [gradient(metrics, one) for one in alike], atol=1e-9
    )


def test_added_marks_are_recounted_as_each_would_be():
    labels, logits = scorings(4, 30)
    each = [marks_of(own, labels, np.zeros(2), COARSE, True) for own in logits]
    repeats = np.random.default_rng(0).poisson(size=(5, 30)).astype(float)
    np.testing.assert_allclose(
        Marks.added(each).recount(repeats).cells, sum(one.recount(repeats).cells for one in each)
    )


@pytest.mark.slow
@pytest.mark.parametrize("rows", [40, 200])
def test_the_spread_of_many_models_mean_is_that_of_resampling_them_all(rows):
    labels, logits = scorings(40, rows)
    marks, patients = [marks_of(own, labels, np.zeros(2), COARSE) for own in logits], np.arange(rows)
    full, sampled = (bootstrap.site_deviations(SITE, marks, patients, models) for models in (1, len(marks)))
    full, sampled = (one["deviations"] / one["deviations_defined"] for one in (full, sampled))
    assert not np.array_equal(full, sampled)
    np.testing.assert_allclose(sampled.std(axis=0), full.std(axis=0), rtol=0.04)
    # Arms are compared resample by resample.
    assert np.corrcoef(full[:, 0], sampled[:, 0])[0, 1] > 0.99
    ((_, repeats),) = bootstrap.resamples(SITE, patients, 0)
    plain = [
        np.mean([roc_auc_score(labels, own[:, 1], sample_weight=times) for own in logits]) for times in repeats[:3]
    ]
    plain -= np.mean([roc_auc_score(labels, own[:, 1]) for own in logits])
    assert np.abs(full[:, :1] - plain).min(axis=0) == pytest.approx(0, abs=1e-12)


@pytest.mark.slow
def test_a_few_models_with_flat_scores_do_not_spoil_the_spread_of_the_mean_calibration_slope():
    (labels, logits), patients = scorings(60, 120), np.arange(120)
    logits[:6] /= 50
    marks = [marks_of(own, labels, np.zeros(2), COARSE) for own in logits]
    full, sampled = (bootstrap.site_deviations(SITE, marks, patients, models) for models in (1, len(marks)))
    full, sampled = (one["deviations"] / one["deviations_defined"] for one in (full, sampled))
    np.testing.assert_allclose(sampled.std(axis=0), full.std(axis=0), rtol=0.02)


def test_the_mean_sensitivity_of_many_models_on_a_few_cases_is_resampled_exactly():
    (_, logits), patients = scorings(21, 20), np.arange(20)
    labels = (patients < 3).astype(int)
    marks = [marks_of(own, labels, np.zeros(2), COARSE) for own in logits]
    found = bootstrap.site_deviations(SITE, marks, patients, len(marks))
    summed, defined = (found[name][:, OUTCOME.place_of("sensitivity")] for name in found)
    ((_, repeats),) = bootstrap.resamples(SITE, patients, 0)
    drawn, flagged = repeats[repeats[:, :3].any(axis=1), :3], (logits[:, :3, 1] > 0).mean(axis=0)
    wanted = drawn @ flagged / drawn.sum(axis=1) - flagged.mean()
    np.testing.assert_allclose(np.sort(summed[defined > 0] / defined[defined > 0]), np.sort(wanted), atol=1e-12)


@pytest.mark.parametrize(("models", "borrowers", "each"), [(100, 900, 100), (990, 10, 990), (500, 500, 100)])
def test_models_are_lent_evenly_and_all_of_them_where_they_or_the_borrowers_are_few(models, borrowers, each):
    owners, others = dict.fromkeys(f"a{at}" for at in range(models)), [f"b{at}" for at in range(borrowers)]
    lending = Lending(owners, others, seed=0)
    lent = [lending.lenders(site, owners) for site in others]
    assert {len(set(own)) for own in lent} == {each}
    assert set(Counter(site for own in lent for site in own).values()) == {each * borrowers // models}
