"""The metrics of a class outcome."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
from scipy.special import digamma

from fedstudy.arrays import Floats, ratio
from fedstudy.outcomes.classes import calibration
from fedstudy.outcomes.counts import Counts
from fedstudy.outcomes.metric import Gradient, Metric, observed_over_expected

Rate = Literal["precision", "recall", "f1", "specificity"]
_OfHistograms = Callable[[Floats, Floats, Floats], Floats]


def class_rates(confusion: Floats, rate: Rate) -> Floats:
    """Returns a rate for each class against the rest, as [..., class]."""
    hits, true, called = confusion.diagonal(axis1=-2, axis2=-1), confusion.sum(axis=-1), confusion.sum(axis=-2)
    if rate == "specificity":
        rest = true.sum(axis=-1, keepdims=True) - true
        return ratio(rest - (called - hits), rest)
    return ratio(hits, {"precision": called, "recall": true, "f1": (true + called) / 2}[rate])


def _averaged(counts: Counts, rate: Rate, weighted: bool = False) -> Floats:
    """Returns a rate's mean over the classes that the rows hold. One that is never predicted has precision 0."""
    weights = counts.by_stratum if weighted else (counts.by_stratum > 0).astype(np.float64)
    return ratio(np.nansum(class_rates(counts.confusion, rate) * weights, axis=-1), weights.sum(axis=-1))


def _if_mixed(counts: Counts, values: Floats) -> Floats:
    return np.where((counts.by_stratum > 0).sum(axis=-1) > 1, values, np.nan)


def _plain(counts: Counts, rate: Rate) -> Floats:
    if len(counts.layout.strata) == 2:
        return class_rates(counts.confusion, rate)[..., 1]
    return _if_mixed(counts, _averaged(counts, rate)) if rate == "specificity" else _averaged(counts, rate)


def _mcc(counts: Counts) -> Floats:
    true, called, rows = counts.by_stratum, counts.confusion.sum(axis=-2), counts.records
    covariance = np.trace(counts.confusion, axis1=-2, axis2=-1) * rows - (true * called).sum(axis=-1)
    spreads = (rows**2 - (true**2).sum(axis=-1)) * (rows**2 - (called**2).sum(axis=-1))
    return _if_mixed(counts, np.nan_to_num(ratio(covariance, np.sqrt(np.maximum(spreads, 0)))))


def auroc(others: Floats, own: Floats, grid: Floats) -> Floats:
    beaten = others.cumsum(axis=-1) - others / 2
    return ratio((own * beaten).sum(axis=-1), own.sum(axis=-1) * others.sum(axis=-1))


def auroc_gradient(others: Floats, own: Floats, grid: Floats) -> tuple[Floats, Floats]:
    """DeLong's placements, less their mean."""
    value = auroc(others, own, grid)[..., None]
    controls, cases = others.sum(axis=-1, keepdims=True), own.sum(axis=-1, keepdims=True)
    beaten, beating = (others.cumsum(axis=-1) - others / 2) / controls, 1 - (own.cumsum(axis=-1) - own / 2) / cases
    return (beating - value) / controls, (beaten - value) / cases


def _auprc_gradient(others: Floats, own: Floats, grid: Floats) -> tuple[Floats, Floats]:
    """A row changes the precision of every case that scores no higher."""
    found, called = (side[..., ::-1].cumsum(axis=-1)[..., ::-1] for side in (own, others + own))
    cases, called = found[..., :1], np.maximum(called, 1)
    precision = found / called
    value = (own * precision).sum(axis=-1, keepdims=True) / cases
    lowered, raised = ((own * share / called).cumsum(axis=-1) for share in (precision, 1 - precision))
    return -lowered / cases, (precision + raised - value) / cases


def _auprc(counts: Counts) -> Floats:
    others, own = (side[..., ::-1] for side in counts.histograms)
    found, false, rows = own.cumsum(axis=-1), others.cumsum(axis=-1), others + own
    precision = found / np.maximum(found + false, 1e-100)
    if counts.untied:
        # The precision at a merged bin's end is too low for its cases. This is their mean over every order of its rows.
        before, density = found + false - rows, np.clip(np.nan_to_num(ratio(own - 1, rows - 1)), 0, 1)
        reciprocal = ratio(digamma(before + rows + 1) - digamma(before + 1), rows)
        expected = density + (found - own + 1 - density * (before + 1)) * reciprocal
        precision = np.where((own >= 1) & (rows <= counts.untied), expected, precision)
    return np.asarray(ratio((own * precision).sum(axis=-1), found[..., -1] * (false[..., -1] > 0)).mean(axis=-1))


def _of_curves(compute: _OfHistograms) -> Callable[[Counts], Floats]:
    return lambda counts: compute(*counts.histograms, counts.grid).mean(axis=-1)


def _calibration(name: str, meaning: str, compute: _OfHistograms, gradient: Gradient) -> Metric:
    risks = Metric(f"calibration {name}", meaning, _of_curves(compute), "rarest", 0, (-np.inf, np.inf))
    return replace(risks, needs_scores=True, needs_risks=True, gradient=gradient, stacks=True)


def _mean_rate(rate: Rate, weighted: bool) -> Metric:
    name, compute = _RATES[rate], partial(_averaged, rate=rate, weighted=weighted)
    if weighted:
        return Metric(f"weighted {name}", f"the classes' mean {name}, weighted by their sizes", compute, "all", 1)
    return Metric(f"macro {name}", f"the classes' mean {name}", compute, "rarest", 1)


def _over_records(title: str, meaning: str, total: Callable[[Counts], Floats], worst: float = 0) -> Metric:
    """Returns a mean over records. With a `worst` value, it is an error of the risks."""
    return Metric(
        title,
        meaning,
        lambda counts: ratio(total(counts), counts.records),
        "all",
        -1 if worst else 1,
        bounds=(0, worst or 1),
        needs_risks=bool(worst),
        overall="either",
    )


_RATES: dict[Rate, str] = {"precision": "precision", "recall": "recall", "f1": "F1"}
_FOUND = "the share of cases that are found"

METRICS: dict[str, Metric] = {
    "auroc": Metric(
        "AUROC",
        "how well a model ranks patients by risk: 0.5 is chance and 1 is perfect",
        _of_curves(auroc),
        "rarest",
        1,
        needs_scores=True,
        overall="sites",
        gradient=auroc_gradient,
        stacks=True,
    ),
    "auprc": Metric(
        "AUPRC",
        "the precision of a model, averaged over all levels of recall: 1 is perfect",
        _auprc,
        "rarest",
        1,
        needs_scores=True,
        gradient=_auprc_gradient,
        stacks=True,
    ),
    "accuracy": _over_records(
        "accuracy", "the share of records put in the right class", lambda counts: counts.confusion.trace(0, -2, -1)
    ),
    "balanced_accuracy": Metric(
        "balanced accuracy",
        "the share of each class that is recognised, averaged over the classes",
        lambda counts: _if_mixed(counts, _averaged(counts, "recall")),
        "rarest",
        1,
    ),
    "sensitivity": Metric("sensitivity", _FOUND, partial(_plain, rate="recall"), "cases", 1),
    "specificity": Metric(
        "specificity", "the share of non-cases that are cleared", partial(_plain, rate="specificity"), "controls", 1
    ),
    "precision": Metric(
        "precision", "the share of predicted cases that are cases", partial(_plain, rate="precision"), "flagged", 1
    ),
    "recall": Metric("recall", _FOUND, partial(_plain, rate="recall"), "cases", 1),
    "f1": Metric(
        "F1", "the harmonic mean of precision and recall: 1 is perfect", partial(_plain, rate="f1"), "cases", 1
    ),
    "mcc": Metric(
        "MCC", "the correlation of predicted and true classes: 0 is chance and 1 is perfect", _mcc, "rarest", 1, (-1, 1)
    ),
    "brier": _over_records(
        "Brier score", "the mean squared error of the predicted risks: 0 is perfect", lambda one: one.squared_error, 2
    ),
    "loss": _over_records("log loss", "a penalty for confident mistakes: 0 is perfect", lambda one: one.loss, np.inf),
    "calibration_slope": _calibration(
        "slope",
        "the slope of a logistic regression of the outcome on the predicted log odds: 1 is ideal",
        calibration.slope,
        calibration.slope_gradient,
    ),
    "calibration_intercept": _calibration(
        "intercept",
        "the shift of the predicted log odds that makes expected and observed cases agree: 0 is ideal",
        calibration.intercept,
        calibration.intercept_gradient,
    ),
    **{f"{rate}_macro": _mean_rate(rate, weighted=False) for rate in _RATES},
    **{f"{rate}_weighted": _mean_rate(rate, weighted=True) for rate in _RATES},
}

TWO_CLASS_METRICS = METRICS | {
    "observed_expected": Metric(
        "observed/expected",
        "the cases, divided by the sum of the predicted risks: 1 is ideal",
        lambda counts: observed_over_expected(counts.confusion[..., 1, :].sum(axis=-1), counts.total("expected")),
        "cases",
        0,
        bounds=(0, np.inf),
        needs_risks=True,
        log_scale=True,
    )
}
