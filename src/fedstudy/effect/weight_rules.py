"""The disclosure rules that weights need: a cap on a patient who outweighs the rest, and cells of enough patients."""

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.federation.limits import Rules

_STEPS = 2  # bands of weight to a doubling
_BANDS = np.arange(-30 * _STEPS, 30 * _STEPS)
_MIDDLES = 2.0 ** ((_BANDS + 0.5) / _STEPS)


def weight_bands(weights: Floats) -> Ints:
    """Counts the patients whose weight lies in each band."""
    bands = np.clip(np.floor(_STEPS * np.log2(weights) + 1e-9), _BANDS[0], _BANDS[-1]) - _BANDS[0]
    return np.bincount(bands.astype(np.int64), minlength=len(_BANDS))


def weight_cap(bands: Floats | Ints, min_count: int) -> float:
    """Returns the largest weight that a patient of one group may have, or infinity if nobody's is too large.

    A weighted mean is close to the record of a patient who has most of the weight. So nobody may have over one part in
    min_count of it, nor over half of the squared weight that the standard errors rest on.
    """
    if min_count == 1 or not bands.any():
        return np.inf
    held = np.flatnonzero(bands)
    caps = _MIDDLES[held[0] : held[-1] + 1]
    capped = np.minimum(_MIDDLES, caps[:, None])
    allowed = (caps * min_count <= capped @ bands) & (2 * caps**2 <= capped**2 @ bands)
    return np.inf if allowed[-1] else float(caps[allowed].max(initial=caps[0]))


def runs(patients: Floats, min_count: int) -> list[slice]:
    """Joins neighbouring bins into runs that each have min_count patients, and that together cover all the bins."""
    ends, count = [0], 0.0
    for at, more in enumerate(patients, 1):
        count += more
        if count >= min_count:
            ends, count = [*ends, at], 0.0
    ends[max(len(ends) - 1, 1) :] = [len(patients)]
    return list(map(slice, ends, ends[1:]))


def gathered(patients: Floats, min_count: int) -> Floats:
    """Moves each run's patients to its middle bin, for a site whose own counts can be seen."""
    moved = np.zeros_like(patients)
    for run in runs(patients, min_count):
        reached = patients[run].cumsum()
        moved[run.start + reached.searchsorted(reached[-1] / 2)] = reached[-1]
    return moved


def counted(patients: Floats | Ints, rules: Rules) -> Floats:
    """Returns counts to add up, as [(patients, sites with few), ...]. A site that can be seen sends no small count."""
    few = (patients > 0) & (patients < rules.min_count) & rules.apart
    return np.stack([np.where(few, 0, patients), few]).astype(np.float64)


def are_few(total: Floats, rules: Rules) -> Mask:
    """Marks where the total of `counted` stands for a group that is neither empty nor large enough."""
    return np.asarray(((total[0] > 0) & (total[0] < rules.min_count)) | (total[1] > 0))
