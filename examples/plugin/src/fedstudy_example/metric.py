"""A metric is a function of counts, so it serves for one site, for all together and for every resample."""

import numpy as np

from fedstudy.extend import Counts, Floats, Metric, ratio


def _f2(counts: Counts) -> Floats:
    """The confusion matrix is [..., true class, predicted class]. The last class counts as the cases."""
    confusion = counts.confusion
    found, cases, flagged = confusion[..., -1, -1], confusion[..., -1, :].sum(axis=-1), confusion[..., -1].sum(axis=-1)
    return np.asarray(ratio(5 * found, 4 * cases + flagged))


F2 = Metric(
    title="F2",
    meaning="a mean of precision and recall in which a missed case weighs four times as much as a false alarm",
    compute=_f2,
    rests_on="cases",
    direction=1,
)
