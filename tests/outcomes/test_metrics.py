import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import logit, softmax
from sklearn import metrics as sk
from studies import marks_of, outcome_of

from fedstudy.outcomes.classes.class_metrics import METRICS
from fedstudy.outcomes.classes.curves import RATES, curves
from fedstudy.outcomes.counts import FINE, Counts


def scored(classes, rows=400, seed=0, ties=False, spread=1.0):
    rng = np.random.default_rng(seed)
    labels = rng.choice(classes, rows, p=softmax(-np.arange(classes) / 1.5))
    logits = (rng.normal(size=(rows, classes)) + np.eye(classes)[labels]) * spread
    if ties:
        logits = logits[rng.integers(12, size=rows)]
    return logits, labels


def measure(counts):
    return counts.layout.measure(counts)


def named(counts):
    return dict(zip(counts.layout.metrics, measure(counts), strict=True))


def bars(threshold, classes=2):
    return np.array([0, np.log(threshold / (1 - threshold))] if classes == 2 else [0] * classes)


def ours(logits, labels, threshold=0.5, **binning):
    return named(marks_of(logits, labels, bars(threshold, logits.shape[1]), **binning).count())


def theirs(logits, labels, threshold=0.5):
    risk, classes = softmax(logits, axis=1), logits.shape[1]
    called = (risk[:, 1] >= threshold).astype(int) if classes == 2 else risk.argmax(axis=1)
    curves, plain = ([1], "binary") if classes == 2 else (range(classes), "macro")
    fits = [((labels == at).astype(int), logit(risk[:, at])) for at in curves]
    expected = {
        "auroc": sk.roc_auc_score(labels, risk[:, 1] if classes == 2 else risk, multi_class="ovr"),
        "auprc": np.mean([sk.average_precision_score(*fit) for fit in fits]),
        "accuracy": sk.accuracy_score(labels, called),
        "balanced_accuracy": sk.balanced_accuracy_score(labels, called),
        "sensitivity": sk.recall_score(labels, called, average=plain),
        "specificity": np.mean([sk.recall_score(labels != at, called != at) for at in curves]),
        "mcc": sk.matthews_corrcoef(labels, called),
        "brier": sk.brier_score_loss(labels, risk[:, 1] if classes == 2 else risk),
        "loss": sk.log_loss(labels, risk),
        "calibration_slope": np.mean([sm.Logit(y, sm.add_constant(x)).fit(disp=0).params[1] for y, x in fits]),
        "calibration_intercept": np.mean(
            [sm.GLM(y, np.ones(len(y)), sm.families.Binomial(), offset=x).fit().params[0] for y, x in fits]
        ),
    }
    for name, score in {"precision": sk.precision_score, "recall": sk.recall_score, "f1": sk.f1_score}.items():
        for suffix, average in {"": plain, "_macro": "macro", "_weighted": "weighted"}.items():
            expected[name + suffix] = score(labels, called, average=average, zero_division=0)
    return expected | ({"observed_expected": labels.sum() / risk[:, 1].sum()} if classes == 2 else {})


@pytest.mark.parametrize("classes", [2, 3, 5])
@pytest.mark.parametrize(("ties", "spread"), [(False, 1), (True, 1), (False, 0.01), (False, 2.5)])
def test_every_metric_equals_scikit_learns_or_statsmodels(classes, ties, spread):
    rows = scored(classes, ties=ties, spread=spread)
    assert ours(*rows) == pytest.approx(theirs(*rows), rel=1e-6, abs=1e-8)


def test_the_threshold_moves_the_predictions():
    assert ours(*scored(2), threshold=0.2) == pytest.approx(theirs(*scored(2), threshold=0.2), rel=1e-6)


def test_summed_histograms_give_the_pooled_figures_on_a_rare_outcome():
    rng = np.random.default_rng(1)
    odds = rng.normal(-5, 1, 30_000)
    logits, labels = np.column_stack([0 * odds, odds]), (rng.logistic(size=len(odds)) < odds).astype(int)
    sites = [marks_of(logits[at::3], labels[at::3], bars(0.02), FINE, shared=True).count() for at in range(3)]
    found = named(Counts(sum(site.cells for site in sites), outcome_of(), sites[0].grid))
    expected = theirs(logits, labels, 0.02)
    assert found["auroc"] == pytest.approx(expected["auroc"], abs=1e-4)
    assert found == pytest.approx(expected, abs=1e-3)


def test_scores_too_extreme_for_probabilities_keep_their_order_and_a_finite_loss():
    found = ours(np.array([[0, 800.0], [0, 900], [0, 850], [0, 950]]), np.array([0, 0, 1, 1]))
    assert (found["auroc"], found["loss"]) == (0.75, 425)
    assert found["calibration_intercept"] == pytest.approx(-875)


def undefined(found):
    return {name for name, value in found.items() if np.isnan(value)}


def test_with_no_case_what_needs_one_is_undefined_with_the_reason():
    logits, labels = scored(2)
    found = ours(logits, 0 * labels)
    assert undefined(found) == {
        *("auroc", "auprc", "balanced_accuracy", "sensitivity", "recall", "mcc"),
        *("calibration_slope", "calibration_intercept"),
    }
    assert outcome_of().why_undefined("auroc", [True, False]) == "no test row of class 1"
    assert undefined(ours(logits[:0], labels[:0])) == set(outcome_of().metrics)


def test_with_two_of_three_classes_means_are_over_those_two():
    logits, labels = scored(3)
    labels = labels % 2
    found = ours(logits, labels)
    assert undefined(found) == {"auroc", "auprc", "calibration_slope", "calibration_intercept"}
    assert found["f1_macro"] == pytest.approx(sk.f1_score(labels, logits.argmax(1), labels=[0, 1], average="macro"))


def test_constant_or_separating_scores_have_no_calibration_slope():
    labels = np.array([0, 0, 0, 1])
    constant = ours(np.tile([0, -2.0], (4, 1)), labels)
    assert undefined(constant) == {"precision", "calibration_slope"}
    assert (constant["auroc"], constant["mcc"], constant["f1"]) == (0.5, 0, 0)
    assert constant["calibration_intercept"] == pytest.approx(2 + logit(0.25))
    assert undefined(ours(np.array([[0, -2.0], [0, -1], [0, 1], [0, 2]]), labels)) == {"calibration_slope"}


def test_a_recount_equals_counting_the_resampled_rows():
    logits, labels = scored(3, rows=150)
    drawn = np.random.default_rng(2).integers(150, size=(4, 150))
    found = measure(
        marks_of(logits, labels, np.zeros(logits.shape[1])).recount(
            np.array([np.bincount(one, minlength=150) for one in drawn])
        )
    )
    for replicate, rows in zip(found, drawn, strict=True):
        assert dict(zip(METRICS, replicate, strict=True)) == pytest.approx(theirs(logits[rows], labels[rows]), abs=1e-6)


def test_curves_equal_scikit_learns():
    from sklearn.calibration import calibration_curve

    logits, labels = scored(2, rows=397)
    risk = softmax(logits, axis=1)[:, 1]
    found = curves(marks_of(logits, labels, np.zeros(logits.shape[1])).count())
    false, true, _ = sk.roc_curve(labels, risk)
    np.testing.assert_allclose(found["roc"][0], np.interp(RATES, false, true))

    logits, labels = scored(2, rows=400)
    groups = curves(marks_of(logits, labels, np.zeros(logits.shape[1])).count())["risk_groups"][0]
    rows, expected, observed, _ = groups.reshape(4, 10, -1).sum(axis=-1)
    reference = calibration_curve(labels, softmax(logits, axis=1)[:, 1], n_bins=10, strategy="quantile")
    np.testing.assert_allclose([observed / rows, expected / rows], reference)


@pytest.mark.parametrize("classes", [2, 3])
def test_every_metric_declares_what_it_reads(classes):
    outcome = outcome_of(classes)
    assert {name: fault for name, metric in outcome.metrics.items() if (fault := metric.fault(outcome))} == {}
