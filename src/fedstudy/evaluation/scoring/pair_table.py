"""The C-index of several sites' records, from a table of their numbers by band of time and cell of score.

All of a band's events are taken to happen at its centre. Two scores in one cell count as equal. Pairs of events within
one band are taken to be comparable, and concordant, as often as such pairs are within the sites.
"""

from typing import NamedTuple, Self

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, ratio
from fedstudy.outcomes.concordance import Ranked, pairs
from fedstudy.outcomes.counts import FINE, shared_bins

MOST_CELLS, MOST_BANDS = 20, 10  # so that a large study's table is far coarser than its records
_SHORTEST, _LONGEST = 1e-4, 1e8
_TIME_BINS = 512  # each 5.5% longer than the last, so no search can close in further on a time


def time_bins(times: Floats) -> Ints:
    """Returns each time's place among the FINE bins. The entry of a row that was there from the start has -1."""
    share = np.log(np.clip(times, _SHORTEST, _LONGEST) / _SHORTEST) / np.log(_LONGEST / _SHORTEST)
    return np.where(times < 0, -1, np.minimum(share * _TIME_BINS, _TIME_BINS - 1).astype(int) * (FINE // _TIME_BINS))


def searched_bins(rows: Ranked) -> Ints:
    """Returns the bins in which cells and bands are sought: every row's score, and each event's time."""
    return np.array([shared_bins(rows.scores, FINE), np.where(rows.events, time_bins(rows.times), -1)])


class Placed(NamedTuple):
    """One site's rows, as the table has them."""

    rows: Ranked
    cells: Ints  # [row]
    failing: Mask  # [band, row]
    outlasting: Mask  # [band, row]: it is at risk at the band's centre, and has no event in the band

    @classmethod
    def of(cls, rows: Ranked, edges: Ints, centres: Ints) -> Self:
        """`edges` and `centres` are [(scores, times), cell or band], as `cells_of` gives them."""
        scores, times = searched_bins(rows)
        cells, bands = (
            np.searchsorted(own, bins, "right") - 1 for own, bins in zip(edges, (scores, times), strict=True)
        )
        used = ((edges[1] < FINE)[:, None]) & (cells >= 0)
        failing, centre = bands == np.arange(edges.shape[1])[:, None], centres[1][:, None]
        at_risk = (time_bins(rows.entries) < centre) & (time_bins(rows.times) >= centre)
        return cls(rows, np.maximum(cells, 0), failing & used, at_risk & ~failing & used)

    def table(self) -> Floats:
        """Returns the rows as [(failing, outlasting), band, cell]."""
        size = len(self.failing)
        return np.array(
            [[np.bincount(self.cells, band, size) for band in side] for side in (self.failing, self.outlasting)]
        )

    def within_bands(self) -> Floats:
        """Counts the pairs of events that share a band: all, the comparable and the concordant."""
        found = np.zeros(3)
        for band in self.failing[self.failing.sum(axis=1) > 1]:
            concordant, comparable = pairs(self.rows.take(band))
            found += band.sum() * (band.sum() - 1) / 2, comparable.sum() / 2, concordant.sum() / 2
        return found

    def influences(self, effects: Floats) -> Floats:
        """Returns each row's influence, from that of one more row in each entry of the table."""
        return np.asarray((np.array([self.failing, self.outlasting]) * effects[..., self.cells]).sum(axis=(0, 1)))


def from_table(table: Floats, within_bands: Floats) -> tuple[float, Floats]:
    """Returns the C-index of all sites' table, and what a row in each entry adds to it."""
    failing, outlasting = table
    near, comparable, concordant = within_bands
    share, agreeing = (comparable + 0.5) / (near + 1), (concordant + 0.5) / (comparable + 1)
    events, others = failing.sum(axis=1, keepdims=True), outlasting.sum(axis=1, keepdims=True)
    beside = np.maximum(events - 1, 0) * share
    beaten, beating = outlasting.cumsum(axis=1) - outlasting / 2, events - failing.cumsum(axis=1) + failing / 2
    total = (events * (others + beside / 2)).sum()
    value = float(ratio((failing * (beaten + agreeing * beside / 2)).sum(), total))
    effects = np.array([beaten - value * others + (agreeing - value) * beside, beating - value * events])
    return value, np.nan_to_num(ratio(effects, total - np.array([others + beside, events])))
