"""site_signal.csv: how often a patient's site can be told from their images alone."""

import numpy as np
from scipy.special import ndtri

from fedstudy.evaluation.comparison.intervals import ALPHA
from fedstudy.results.analysis import Analysis
from fedstudy.results.tables.columns import Column
from fedstudy.results.tables.result_table import ResultTable, Rows, Sharing
from fedstudy.study.study import MEAN

_SHARING = "It has a share for each site, of ten patients or more, which says nothing of their outcomes."


def wilson_interval(right: int, tested: int) -> tuple[float, float]:
    squared = ndtri(ALPHA / 2) ** 2
    middle = (right + squared / 2) / (tested + squared)
    half = np.sqrt(squared * (right * (tested - right) / tested + squared / 4)) / (tested + squared)
    return middle - half if right else 0.0, middle + half if right < tested else 1.0


def _rows(analysis: Analysis) -> Rows:
    for arm, sites in analysis.site_signal.items():
        shares = np.array([one.right / one.tested for one in sites.values()])
        ends = np.array([wilson_interval(*one) for one in sites.values()])
        for (site, one), share, (low, high) in zip(sites.items(), shares, ends, strict=True):
            yield arm, site, share, low, high, 1 / len(sites), one.tested
        # The sites' Wilson intervals are combined by recovering a variance from each end (MOVER).
        below, above = np.sqrt(np.square(ends - shares[:, None]).sum(axis=0)) / len(sites)
        mean, tested = shares.mean(), sum(one.tested for one in sites.values())
        yield arm, MEAN, mean, mean - below, mean + above, 1 / len(sites), tested


SITE_SIGNAL = ResultTable(
    "site_signal",
    "For images, how often a patient's site was told from their colour, contrast and sharpness.",
    [
        Column("method", str, "The first of the arms that prepare their images in this way."),
        Column("site", str, "A site, or `mean` for the mean in which each site counts once."),
        Column("share", float, "The share of its tested patients that was assigned to the right site."),
        Column("low", float, "The lower end of the 95% interval."),
        Column("high", float, "The upper end of the 95% interval."),
        Column("chance", float, "The mean share that is expected if the sites' images are alike."),
        Column("patients", int, "The patients that were tested."),
    ],
    _rows,
    Sharing(_SHARING, _SHARING),
)
