"""ROC and calibration curves of one trial, on axes that let trials be added."""

import numpy as np
from scipy.special import expit

from fedstudy.evaluation.counts import Counts
from fedstudy.federation.wire import State

FALSE_POSITIVE_RATES = np.linspace(0, 1, 101)
RISK_GROUPS = 10


def curves(counts: Counts) -> State:
    """`roc` [curve, rate] with `roc_drawn` [curve], and `risk_groups` [curve, (rows, expected, observed), group]."""
    roc = np.zeros((len(counts.grid), len(FALSE_POSITIVE_RATES)))
    drawn, groups = np.zeros(len(counts.grid)), np.zeros((len(counts.grid), 3, RISK_GROUPS))
    for curve, (others, own, logits) in enumerate(zip(*counts.histograms, counts.grid, strict=True)):
        rows = others + own
        if others.any() and own.any():
            false, true = (np.append(0, side[::-1].cumsum()) / side.sum() for side in (others, own))
            roc[curve], drawn[curve] = np.interp(FALSE_POSITIVE_RATES, false, true), 1
        if rows.any():
            group = np.minimum((rows.cumsum() - rows / 2) / rows.sum() * RISK_GROUPS, RISK_GROUPS - 1).astype(int)
            groups[curve] = [np.bincount(group, sums, RISK_GROUPS) for sums in (rows, rows * expit(logits), own)]
    return {"roc": roc, "roc_drawn": drawn, "risk_groups": groups}
