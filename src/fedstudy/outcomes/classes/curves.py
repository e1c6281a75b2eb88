"""One trial's curves, on axes that let trials be added."""

import numpy as np
from scipy.special import expit, logit

from fedstudy.arrays import Floats, State
from fedstudy.outcomes.counts import Counts

RATES = np.linspace(0, 1, 101)  # of false positives for ROC, and of recall for precision
RISK_THRESHOLDS = np.append(np.arange(1, 10) / 1000, np.arange(1, 100) / 100)
RISK_GROUPS = 200


def curves(counts: Counts) -> State:
    """Returns the sums behind the ROC, precision, decision and calibration plots, with the curve as first axis.

    `roc` and `precision` [rate] count only where `mixed`. `flagged` [(controls, cases), risk threshold] has
    `rows` [(controls, cases)] behind it. `risk_groups` is as that function gives it.
    """
    each = [_curve(*histogram) for histogram in zip(*counts.histograms, counts.grid, strict=True)]
    return {name: np.array([curve[name] for curve in each]) for name in each[0]}


def _curve(others: Floats, own: Floats, logits: Floats) -> State:
    rows, mixed = others + own, others.any() and own.any()
    false, true = (np.append(0, side[::-1].cumsum()) for side in (others, own))
    roc, precision = np.zeros_like(RATES), np.zeros_like(RATES)
    if mixed:
        roc = np.interp(RATES, false / false[-1], true / true[-1])
        # The precision at the first threshold that reaches each recall, as average precision takes it.
        reached = np.searchsorted(true / true[-1], np.maximum(RATES, 1e-9) - 1e-12)
        precision = true[reached] / (true + false)[reached]
    # Empty bins hold no score, and are no part of the rising order.
    rising = np.maximum.accumulate(np.where(rows > 0, logits, -np.inf))
    above = len(logits) - np.searchsorted(rising, logit(RISK_THRESHOLDS))
    return {
        "roc": roc,
        "precision": precision,
        "mixed": np.array(float(mixed)),
        "flagged": np.array([false[above], true[above]]),
        "rows": np.array([false[-1], true[-1]]),
        "risk_groups": risk_groups(rows, logits, expit(logits), own),
    }


def risk_groups(rows: Floats, scores: Floats, predicted: Floats, observed: Floats) -> Floats:
    """Joins rising bins into groups of about equal size, as sums [(rows, expected, observed, scores), group]."""
    if not rows.any():
        return np.zeros((4, RISK_GROUPS))
    group = np.minimum((rows.cumsum() - rows / 2) / rows.sum() * RISK_GROUPS, RISK_GROUPS - 1).astype(int)
    return np.array(
        [np.bincount(group, sums, RISK_GROUPS) for sums in (rows, rows * predicted, observed, rows * scores)]
    )


def net_benefit(flagged: Floats, rows: float) -> Floats:
    """Vickers and Elkin's net benefit: cases found, less controls flagged times the threshold's odds, per record."""
    controls, cases = flagged
    return np.asarray((cases - controls * RISK_THRESHOLDS / (1 - RISK_THRESHOLDS)) / rows)
