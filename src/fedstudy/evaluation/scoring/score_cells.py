"""Merges the shared bins of a histogram into cells of enough patients, by asking only how many lie in wide ranges.

A range is halved only while it holds three times enough, so no patient's own score is ever closed in on. Classes
play no part in it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.outcomes.counts import FINE

FIRST_RANGES = 16
_ROOM = 3


class Cells(NamedTuple):
    """Merged bins, as [trial, curve, cell]. Unused cells begin at FINE, as all do in a trial of too few patients."""

    edges: Ints  # the first bin of each
    centres: Ints  # the bin that stands for it


def find_ranges(count: Callable[[Mask], Floats], trials: int, curves: int, least: int) -> Floats:
    """Halves ranges in up to nine questions. Returns [(patients, width), trial, curve, first bin of the range].

    `count` is told which of so many equal ranges are wanted [trial, curve, range], and gives the patients in each.
    """
    wanted, ranges = np.ones((trials, curves, FIRST_RANGES), dtype=bool), np.zeros((2, trials, curves, FINE))
    while wanted.any():
        width, patients = FINE // wanted.shape[-1], np.zeros(wanted.shape)
        patients[wanted] = count(wanted)
        np.copyto(ranges[0, ..., ::width], patients, where=wanted)
        np.copyto(ranges[1, ..., ::width], width, where=wanted)
        wanted = np.repeat((patients >= _ROOM * least) & (width > 1), 2, axis=-1)
    return ranges


def cells_of(ranges: Floats, least: int, most: int = FINE) -> Cells:
    """Joins neighbouring ranges into cells of `least` patients or more, and of no more than `most` to a curve."""
    patients, widths = ranges
    found = {at: _joined(patients[at], widths[at], least, most) for at in np.ndindex(patients.shape[:2])}
    shape = (*patients.shape[:2], max(1, *(len(edges) for edges, _ in found.values())))
    cells = Cells(np.full(shape, FINE), np.full(shape, FINE - 1))
    for at, (edges, centres) in found.items():
        cells.edges[at][: len(edges)], cells.centres[at][: len(edges)] = edges, centres
    return cells


def _joined(patients: Floats, widths: Floats, least: int, most: int) -> tuple[Ints, Ints]:
    used = np.flatnonzero(patients)
    firsts, gathered, enough = [0], 0.0, max(least, patients.sum() / most)
    for at, more in enumerate(patients[used].tolist(), 1):
        if (gathered := gathered + more) >= enough:
            firsts.append(at)
            gathered = 0
    # Those who are left over join the last cell.
    if not (firsts := firsts[:-1]):
        return used[:0], used[:0]
    # A cell's own mean score, less that of the ties in it, could be one patient's. So ranges stand in for scores.
    middles = used + (widths[used] - 1) / 2
    centres = np.add.reduceat(middles * patients[used], firsts) / np.add.reduceat(patients[used], firsts)
    return np.append(0, used[firsts[1:]]), np.rint(centres).astype(np.int64)
