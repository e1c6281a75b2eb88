"""The metrics of a time to an event."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from fedstudy.arrays import Floats, Mask, ratio
from fedstudy.outcomes.classes import calibration
from fedstudy.outcomes.classes.class_metrics import auroc, auroc_gradient
from fedstudy.outcomes.concordance import C_INDEX, c_index_metric
from fedstudy.outcomes.counts import Counts
from fedstudy.outcomes.metric import Gradient, Metric, observed_over_expected
from fedstudy.outcomes.survival.censoring import ENTRY, TIME

_LEAST_LOG = -300.0  # of a hazard relative to the highest, so that no risk set's sum is 0


def horizon_name(horizon: float) -> str:
    return f"{horizon:.12g}"


def partial_losses(logs: Floats, events: Mask, values: Floats) -> Floats:
    """Returns each row's influence on how far Breslow's log partial likelihood lies below the null model's.

    The influences add up to that distance.
    """
    times, ending = np.unique(values[events, TIME], return_counts=True)
    if not len(times):
        return np.zeros(len(logs))
    first, end = (np.searchsorted(times, values[:, column], "right") for column in (ENTRY, TIME))
    logs = np.maximum(logs - logs.max(), _LEAST_LOG)

    def over_risk_sets(amounts: Floats) -> Floats:
        left, entered = (np.bincount(at, amounts, len(times) + 1)[::-1].cumsum()[::-1][1:] for at in (end, first))
        return np.asarray(np.maximum(left - entered, np.bincount(end[events] - 1, amounts[events], len(times))))

    def expected(sizes: Floats) -> Floats:
        hazard = np.append(0, (ending / sizes).cumsum())
        return np.asarray(hazard[end] - hazard[first])

    hazards, patients = over_risk_sets(np.exp(logs)), over_risk_sets(np.ones(len(logs)))
    as_others_see = np.exp(logs) * expected(hazards) - expected(patients)
    return np.asarray(events * (np.log(hazards / patients)[end - 1] - logs) + as_others_see - as_others_see.mean())


def _of_curve(at: int, compute: Callable[[Floats, Floats, Floats], Floats]) -> Callable[[Counts], Floats]:
    def found(counts: Counts) -> Floats:
        one, (others, own) = slice(at, at + 1), counts.histograms
        return compute(others[..., one, :], own[..., one, :], counts.grid[..., one, :])[..., 0]

    return found


def _along_curve(at: int, gradient: Gradient) -> Gradient:
    def found(others: Floats, own: Floats, grid: Floats) -> tuple[Floats, Floats]:
        one, each = np.s_[..., at : at + 1, :], np.zeros((2, *grid.shape))
        # A gradient is averaged over the curves.
        each[one] = grid.shape[-2] * np.array(gradient(others[one], own[one], grid[one]))
        return each[0], each[1]

    return found


def _at_horizon(at: int, horizon: float, when: str) -> dict[str, Metric]:
    name = horizon_name(horizon)

    def brier(counts: Counts) -> Floats:
        return np.clip(ratio(counts.total(f"squared_error_{name}"), counts.total(f"followed_{name}")), 0, 1)

    found = {
        "auroc": Metric(
            "AUROC",
            f"how well a model ranks patients by their risk of the event by {when}: 0.5 is chance and 1 is perfect",
            _of_curve(at, auroc),
            "rarest",
            1,
            needs_scores=True,
            overall="sites",
            gradient=_along_curve(at, auroc_gradient),
            stacks=True,
        ),
        "brier": Metric(
            "Brier score",
            f"the mean squared error of the predicted risks by {when}: 0 is perfect",
            brier,
            "all",
            -1,
            needs_risks=True,
        ),
        "observed_expected": Metric(
            "observed/expected",
            f"the events by {when}, divided by those that the model expects: 1 is ideal",
            lambda counts: observed_over_expected(counts.total(f"observed_{name}"), counts.total(f"expected_{name}")),
            "cases",
            0,
            bounds=(0, np.inf),
            needs_risks=True,
            log_scale=True,
        ),
        "calibration_slope": Metric(
            "calibration slope",
            f"the slope of a logistic regression of the event by {when} on its predicted log odds: 1 is ideal",
            _of_curve(at, calibration.slope),
            "rarest",
            0,
            bounds=(-np.inf, np.inf),
            needs_scores=True,
            needs_risks=True,
            gradient=_along_curve(at, calibration.slope_gradient),
            stacks=True,
        ),
    }
    return {
        f"{kind}_{name}": replace(one, title=f"{one.title} at {when}", horizon=horizon) for kind, one in found.items()
    }


def time_text(horizon: float, unit: str | None) -> str:
    return f"{horizon:,.12g} {unit}" if unit else f"time {horizon:,.12g}"


@cache
def survival_metrics(horizons: tuple[float, ...], unit: str | None) -> dict[str, Metric]:
    found = {
        C_INDEX: c_index_metric("how often the patient with the higher predicted hazard has the event first"),
        "loss": Metric(
            "partial log loss",
            "how far Cox's log partial likelihood lies below that of a model with no columns, for each event: "
            "a useful model's is below 0",
            lambda counts: ratio(counts.loss, counts.confusion[..., 1:, :].sum(axis=(-2, -1))),
            "cases",
            -1,
            bounds=(-np.inf, np.inf),
            needs_risks=True,
        ),
    }
    for at, horizon in enumerate(horizons):
        found |= _at_horizon(at, horizon, time_text(horizon, unit))
    return found
