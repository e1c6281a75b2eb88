"""Every metric, from counts. An undefined value is NaN, and `reason` says why."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import digamma

from fedstudy.arrays import Floats
from fedstudy.outcomes.classes import calibration
from fedstudy.outcomes.classes.counts import Counts

Rate = Literal["precision", "recall", "f1", "specificity"]
Gradient = Callable[[Floats, Floats, Floats], tuple[Floats, Floats]]


def ratio(top: NDArray[Any], bottom: NDArray[Any]) -> Floats:
    shape = np.broadcast_shapes(np.shape(top), np.shape(bottom))
    result: Floats = np.divide(top, bottom, out=np.full(shape, np.nan), where=bottom > 0)
    return result


def class_rates(confusion: Floats, rate: Rate) -> Floats:
    """[..., class], each class against the rest."""
    hits, true, called = (
        np.diagonal(confusion, axis1=-2, axis2=-1),
        confusion.sum(axis=-1),
        confusion.sum(axis=-2),
    )
    if rate == "specificity":
        rest = true.sum(axis=-1, keepdims=True) - true
        return ratio(rest - (called - hits), rest)
    return ratio(hits, {"precision": called, "recall": true, "f1": (true + called) / 2}[rate])


def _averaged(counts: Counts, rate: Rate, weighted: bool = False) -> Floats:
    """Over the classes that the rows hold. One that is never predicted has precision 0."""
    true = counts.confusion.sum(axis=-1)
    weights = true if weighted else (true > 0).astype(np.float64)
    return ratio((np.nan_to_num(class_rates(counts.confusion, rate)) * weights).sum(axis=-1), weights.sum(axis=-1))


def _if_mixed(counts: Counts, values: Floats) -> Floats:
    return np.where((counts.confusion.sum(axis=-1) > 0).sum(axis=-1) > 1, values, np.nan)


def _plain(counts: Counts, rate: Rate) -> Floats:
    if counts.classes == 2:
        return class_rates(counts.confusion, rate)[..., 1]
    return _if_mixed(counts, _averaged(counts, rate)) if rate == "specificity" else _averaged(counts, rate)


def _mcc(counts: Counts) -> Floats:
    true, called = counts.confusion.sum(axis=-1), counts.confusion.sum(axis=-2)
    rows = true.sum(axis=-1)
    covariance = np.trace(counts.confusion, axis1=-2, axis2=-1) * rows - (true * called).sum(axis=-1)
    spreads = (rows**2 - (true**2).sum(axis=-1)) * (rows**2 - (called**2).sum(axis=-1))
    return _if_mixed(counts, np.nan_to_num(ratio(covariance, np.sqrt(np.maximum(spreads, 0)))))


def _auroc(others: Floats, own: Floats, grid: Floats) -> Floats:
    beaten = others.cumsum(axis=-1) - others / 2
    return ratio((own * beaten).sum(axis=-1), own.sum(axis=-1) * others.sum(axis=-1))


def _auroc_gradient(others: Floats, own: Floats, grid: Floats) -> tuple[Floats, Floats]:
    """DeLong's placements, less their mean."""
    value = _auroc(others, own, grid)[..., None]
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


@dataclass(frozen=True)
class Metric:
    compute: Callable[[Counts], Floats]
    # Whose number limits how sure it can be: everyone, the cases, the controls or the rarest class.
    rests_on: Literal["all", "cases", "controls", "rarest"]
    direction: Literal[1, -1, 0] = 1  # whether more is better, less is, or neither
    bounds: tuple[float, float] = (0, 1)
    needs_scores: bool = False
    needs_risks: bool = False  # each patient's own, and not only their order or their side of the threshold
    # Overall it is the sites' mean, or that of all their records. For a mean over records the two are the same.
    overall: Literal["sites", "records", "either"] = "records"
    # Of a metric that needs scores: what one more row of either side of each curve, in each bin, would add.
    gradient: Gradient | None = None


def _of_curves(
    compute: Callable[[Floats, Floats, Floats], Floats], gradient: Gradient, direction: Literal[1, 0] = 1
) -> Metric:
    return Metric(
        lambda counts: compute(*counts.histograms, counts.grid).mean(axis=-1),
        "rarest",
        direction,
        bounds=(0, 1) if direction else (-np.inf, np.inf),
        needs_scores=True,
        needs_risks=not direction,
        gradient=gradient,
    )


def _over_records(total: Callable[[Counts], Floats], worst: float = 0) -> Metric:
    """With a `worst` value it is an error of the risks."""
    return Metric(
        lambda counts: ratio(total(counts), counts.confusion.sum(axis=(-2, -1))),
        "all",
        -1 if worst else 1,
        bounds=(0, worst or 1),
        needs_risks=bool(worst),
        overall="either",
    )


_RATES: tuple[Rate, ...] = ("precision", "recall", "f1")

METRICS: dict[str, Metric] = {
    "auroc": replace(_of_curves(_auroc, _auroc_gradient), overall="sites"),
    "auprc": Metric(_auprc, "rarest", needs_scores=True, gradient=_auprc_gradient),
    "accuracy": _over_records(lambda counts: np.trace(counts.confusion, axis1=-2, axis2=-1)),
    "balanced_accuracy": Metric(lambda counts: _if_mixed(counts, _averaged(counts, "recall")), "rarest"),
    "sensitivity": Metric(partial(_plain, rate="recall"), "cases"),
    "specificity": Metric(partial(_plain, rate="specificity"), "controls"),
    **{rate: Metric(partial(_plain, rate=rate), "cases") for rate in _RATES},
    "mcc": Metric(_mcc, "rarest", bounds=(-1, 1)),
    "brier": _over_records(lambda counts: counts.squared_error, worst=2),
    "loss": _over_records(lambda counts: counts.log_loss, worst=np.inf),
    "calibration_slope": _of_curves(calibration.slope, calibration.slope_gradient, 0),
    "calibration_intercept": _of_curves(calibration.intercept, calibration.intercept_gradient, 0),
    **{f"{rate}_macro": Metric(partial(_averaged, rate=rate), "rarest") for rate in _RATES},
    **{f"{rate}_weighted": Metric(partial(_averaged, rate=rate, weighted=True), "all") for rate in _RATES},
}

# The metrics by which one model can be called better than another.
DIRECTED = [name for name, metric in METRICS.items() if metric.direction]
NEEDS_RISKS = np.array([metric.needs_risks for metric in METRICS.values()])
WITHIN_SITES = np.array([metric.overall == "sites" for metric in METRICS.values()])


def measure(counts: Counts) -> Floats:
    """[..., metric], in the order of METRICS."""
    return np.stack([metric.compute(counts) for metric in METRICS.values()], axis=-1)


def gradient(counts: Counts) -> Floats:
    """[cell, metric]: how each metric of one group changes with each cell. An undefined metric does not."""
    first, found = counts.classes**2 + 2, np.zeros((len(counts.cells), len(METRICS)))
    for at, metric in enumerate(METRICS.values()):
        if metric.gradient:
            with np.errstate(all="ignore"):
                found[first:, at] = np.ravel(metric.gradient(*counts.histograms, counts.grid)) / len(counts.grid)
    # The others are cheap enough to be differentiated by a small step, for so many cells at a time as fit in memory.
    used = np.flatnonzero(counts.cells[:first])
    for cells in np.array_split(used, 1 + len(used) * first // 1_000_000):
        steps = 1e-4 * counts.cells[cells]
        moves = (cells[:, None] == np.arange(first)) * steps[:, None]
        stepped = Counts(counts.cells[:first] + np.stack([moves, -moves]), counts.classes, counts.grid[:, :0])
        for at, metric in enumerate(METRICS.values()):
            if not metric.gradient:
                found[cells, at] = np.subtract(*metric.compute(stepped)) / (2 * steps)
    return np.where(np.isfinite(found).all(axis=0), found, 0)


def reason(metric: str, holds: Sequence[bool], classes: list[str]) -> str:
    """Why a metric has no value on rows that hold these classes."""
    absent = [name for name, held in zip(classes, holds, strict=True) if not held]
    if len(absent) == len(classes):
        return "no test rows"
    if metric == "precision":
        return f"no test row is predicted {classes[-1]}"
    if absent:
        return f"no test row of class {', '.join(absent)}"
    return "the scores are constant or separate the classes, so no slope is finite"
