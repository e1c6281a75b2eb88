"""Columns in which only "yes" was typed, so that a blank may mean "no" and not a gap."""

import numpy as np

from fedstudy.arrays import Ints
from fedstudy.data.cells import Cells

NO_FOR_YES = {
    "1": "0",
    "yes": "no",
    "y": "n",
    "true": "false",
    "x": "no",
    "✓": "no",
    "✔": "no",
    "+": "-",
    "positive": "negative",
    "pos": "neg",
    "present": "absent",
    "checked": "unchecked",
    "ja": "nein",
    "j": "n",
    "oui": "non",
    "si": "no",
    "sí": "no",
    "sim": "não",
}
_NO = set(NO_FOR_YES.values())
_MOST_SPELLINGS = 12
_LEAST_BLANKS = 10
_MOST_OTHERS = 0.1  # for each yes


def blank_may_mean_no(cells: Cells, sites: Ints | None = None) -> bool:
    """Says whether yes and blank are common and no is not, in the whole column or at one of the `sites` of its rows."""
    if _is_a_measure(cells) or len(cells.texts) > _MOST_SPELLINGS:
        return False
    groups = np.zeros(len(cells.rows), np.int64) if sites is None else sites
    sizes = np.bincount(groups)

    def count(codes: set[str]) -> Ints:
        rows = np.isin(cells.rows, [*cells.find(codes, comma=False), *cells.find_labelled(codes)])
        by_site = np.bincount(groups[rows], minlength=len(sizes))
        return np.append(by_site, by_site.sum())

    blank = count({""})
    if blank[-1] < _LEAST_BLANKS:
        return False
    yes, no, known = count(set(NO_FOR_YES)), count(_NO), count({"", *NO_FOR_YES, *_NO})
    if len(cells.rows) - known[-1] > _MOST_OTHERS * yes[-1]:  # a grade or a count
        return False
    seldom = (2 * no < np.minimum(yes, blank)) | ((10 * no < blank) & (no < 2 * yes))
    # Among many sites, some have no "no" by chance. Where blanks stand for it, they are also commoner than elsewhere.
    others = np.maximum(len(groups) - sizes, 1)
    seldom[:-1] &= (no[:-1] == 0) & (blank[:-1] * others > sizes * (blank[-1] - blank[:-1] + no[-1] / 2))
    chance = ((yes[-1] - yes[:-1] + 1) / (yes[-1] - yes[:-1] + no[-1] + 2)) ** yes[:-1]
    seldom[:-1] &= chance * len(sizes) < 0.05
    return bool((seldom & (yes >= 5) & (blank >= _LEAST_BLANKS) & (5 * blank >= yes)).any())


def _is_a_measure(cells: Cells) -> bool:
    """Whether its numbers alone show that a column is no such one, which saves finding its spellings."""
    if cells.plain is None:
        return False
    values = cells.plain.values
    gaps, ones, zeros = (np.count_nonzero(each) for each in (np.isnan(values), values == 1, values == 0))
    return bool(gaps < _LEAST_BLANKS or len(values) - gaps - ones - zeros > _MOST_OTHERS * ones)
