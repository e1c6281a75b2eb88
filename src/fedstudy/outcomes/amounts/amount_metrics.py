"""The metrics of a number and of a count."""

from collections.abc import Callable

import numpy as np

from fedstudy.arrays import Floats, ratio
from fedstudy.outcomes.counts import Counts
from fedstudy.outcomes.metric import Metric, observed_over_expected

_ROUNDING = 1e-12  # a variance below this share of the mean square is taken to be 0
_STEPS, _TOLERANCE = 100, 1e-9
_ANY = -np.inf, np.inf


def _mean(total: str) -> Callable[[Counts], Floats]:
    return lambda counts: ratio(counts.total(total), counts.records)


def _error(title: str, meaning: str, compute: Callable[[Counts], Floats], in_unit: bool = False) -> Metric:
    meaning = f"{meaning}: 0 is perfect"
    return Metric(
        title,
        meaning,
        compute,
        "all",
        -1,
        (0, np.inf),
        needs_risks=True,
        relative=True,
        in_unit=in_unit,
        log_scale=True,
    )


def squares_about_mean(counts: Counts, name: str) -> Floats:
    """Returns the sum of squares of the `observed` or `expected` numbers about their mean."""
    squares = counts.total(f"{name}_squared")
    about_mean = squares - counts.total(name) * _mean(name)(counts)
    return np.where(about_mean > _ROUNDING * squares, about_mean, 0)


def _linear_slope(counts: Counts) -> Floats:
    """Regresses the errors on the predictions, which loses fewer digits than regressing the numbers would."""
    errors = counts.total("observed") - counts.total("expected")
    products = counts.total("expected_times_error") - errors * _mean("expected")(counts)
    return 1 + ratio(products, squares_about_mean(counts, "expected"))


def _tilted(exposure: Floats, logs: Floats, slope: Floats) -> tuple[Floats, Floats, Floats]:
    """Returns each bin's share of the expected events for an exposure of 1, and the mean and variance of their logs."""
    tilt = np.where(exposure > 0, slope[..., None] * logs, -np.inf)
    rates = np.exp(np.minimum(slope[..., None] * logs - np.nan_to_num(tilt.max(axis=-1, keepdims=True)), 0))
    rates = ratio(rates, (rates * exposure).sum(axis=-1, keepdims=True))
    mean = (rates * exposure * logs).sum(axis=-1)
    return rates, mean, (rates * exposure * (logs - mean[..., None]) ** 2).sum(axis=-1)


def poisson_slope(exposure: Floats, events: Floats, logs: Floats) -> Floats:
    """Returns the slope of a Poisson regression on the log rate, as [..., curve], or NaN where none is finite."""
    target = ratio((events * logs).sum(axis=-1), events.sum(axis=-1))
    lowest, highest = np.where(exposure > 0, logs, np.inf).min(axis=-1), np.where(exposure > 0, logs, -np.inf).max(-1)
    defined = (lowest + _TOLERANCE < target) & (target < highest - _TOLERANCE)
    slope, low, high = np.zeros(target.shape), np.full(target.shape, -np.inf), np.full(target.shape, np.inf)
    with np.errstate(all="ignore"):
        for _ in range(_STEPS):
            _, mean, variance = _tilted(exposure, logs, slope)
            low, high = np.where(mean < target, slope, low), np.where(mean > target, slope, high)
            # A step is cut short if it would move the typical log rate by more than 1, and bisects if it overshoots.
            step = np.where(defined, np.clip((target - mean) / variance, -(variance**-0.5), variance**-0.5), 0)
            slope = np.where((low <= slope + step) & (slope + step <= high), slope + step, (low + high) / 2)
            if not (np.abs(step) > _TOLERANCE).any():
                break
    return np.where(defined, slope, np.nan)


def _poisson_slope_gradient(exposure: Floats, events: Floats, logs: Floats) -> tuple[Floats, Floats]:
    rates, mean, variance = _tilted(exposure, logs, poisson_slope(exposure, events, logs))
    lever = (logs - mean[..., None]) / variance[..., None]
    return -rates * lever, lever / events.sum(axis=-1, keepdims=True)


_MAE = _error("mean absolute error", "the mean distance of a prediction from the truth", _mean("absolute_error"), True)

NUMBER_METRICS: dict[str, Metric] = {
    "rmse": _error(
        "RMSE",
        "the root of the mean squared error",
        lambda counts: np.sqrt(np.abs(_mean("squared_error")(counts))),
        True,
    ),
    "mae": _MAE,
    "r2": Metric(
        "R²",
        "the share of the test rows' variance that a model explains: 0 is no better than their mean and 1 is perfect",
        lambda counts: 1 - ratio(counts.squared_error, squares_about_mean(counts, "observed")),
        "all",
        1,
        bounds=(-np.inf, 1),
        needs_risks=True,
        log_scale=True,
    ),
    "loss": _error("mean squared error", "the mean squared error", _mean("squared_error")),
    "calibration_slope": Metric(
        "calibration slope",
        "the slope of a linear regression of the number on its prediction: 1 is ideal",
        _linear_slope,
        "all",
        0,
        bounds=_ANY,
        needs_risks=True,
    ),
    "calibration_intercept": Metric(
        "calibration intercept",
        "the mean of the numbers less the mean of their predictions: 0 is ideal",
        lambda counts: _mean("observed")(counts) - _mean("expected")(counts),
        "all",
        0,
        bounds=_ANY,
        needs_risks=True,
        in_unit=True,
    ),
}

COUNT_METRICS: dict[str, Metric] = {
    "deviance": _error("deviance", "the mean Poisson deviance, which weighs an error by its count", _mean("deviance")),
    "mae": _MAE,
    "loss": Metric(
        "log loss",
        "the mean negative log likelihood of the counts under a Poisson distribution",
        _mean("loss"),
        "all",
        -1,
        bounds=(0, np.inf),
        needs_risks=True,
        log_scale=True,
    ),
    "observed_expected": Metric(
        "observed/expected",
        "the sum of the counts, divided by the sum that the model expects: 1 is ideal",
        lambda counts: observed_over_expected(counts.total("observed"), counts.total("expected")),
        "all",
        0,
        bounds=(0, np.inf),
        needs_risks=True,
        log_scale=True,
    ),
    "calibration_slope": Metric(
        "calibration slope",
        "the slope of a Poisson regression of the count on the predicted log rate: 1 is ideal",
        lambda counts: poisson_slope(*counts.histograms, counts.grid)[..., 0],
        "all",
        0,
        bounds=_ANY,
        needs_scores=True,
        needs_risks=True,
        gradient=_poisson_slope_gradient,
        stacks=True,
    ),
}
