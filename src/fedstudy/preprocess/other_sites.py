"""Applies the rules on small numbers to all sites but any one, for a model whose totals are sent back to the sites.

A site can take its own part from such a total. What is left must be of no patient, or of min_count.
"""

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask


def reached(counts: Ints, min_count: int) -> Ints:
    """Returns one site's marks [..., number] of the numbers from 1 to min_count that each of its counts reaches."""
    return np.asarray(counts[..., None] > np.arange(min_count), dtype=np.int64)


def is_exposed(sites: Floats) -> Mask:
    """Marks the groups with a few patients outside their largest site, from the total of `reached`."""
    outside = np.maximum(sites - 1, 0).sum(axis=-1)
    return np.asarray((outside > 0) & (outside < sites.shape[-1]))
