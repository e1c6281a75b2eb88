"""Rows that are one patient's, in a table with no column that says so."""

from itertools import combinations

import numpy as np
from scipy.special import bdtrc

from fedstudy.arrays import Floats, Ints
from fedstudy.data.records import NO_LABEL

_VARIED = 8  # columns that are tried in twos and threes
_MOST_ROWS = 50_000  # only the first so many are searched
_CHANCE = 1e-8  # a pattern must be less likely than this, since many sets of columns are tried


def repeated_in(features: Floats, labels: Ints) -> tuple[int, ...]:
    """Returns columns in which rows agree far more often than strangers would, and then agree in the label too."""
    features, labels = features[labels != NO_LABEL][:_MOST_ROWS], labels[labels != NO_LABEL][:_MOST_ROWS]
    size, same_label = len(labels), _agreeing(labels)
    chances = [_agreeing(column) if np.isnan(column).mean() < 0.5 else 1 for column in features.T]
    varied = [int(at) for at in np.argsort(chances, kind="stable")[:_VARIED] if chances[at] < 1]
    for columns in (*combinations(varied, 2), *combinations(varied, 3)):
        by_chance = np.prod([chances[at] for at in columns]) * size * size / 2
        if by_chance > size / 4:
            continue
        keys = features[:, columns]
        order = np.lexsort(keys.T)
        keys, ordered = keys[order], labels[order]
        repeats = (keys[1:] == keys[:-1]).all(axis=1)
        pairs, alike = int(repeats.sum()), int((ordered[1:] == ordered[:-1])[repeats].sum())
        # A patient has a few rows. Large groups are a common answer, such as all scores being normal.
        common = (repeats[1:] & repeats[:-1]).sum() > 0.85 * pairs
        if pairs < max(size / 10, 4 * by_chance) or common or pairs - alike > 0.3 * (1 - same_label) * pairs:
            continue
        if bdtrc(alike - 1, pairs, same_label) < _CHANCE:
            return tuple(sorted(columns))
    return ()


def _agreeing(values: Floats | Ints) -> float:
    """Returns the chance that two rows have the same value."""
    counts = np.unique(values[~np.isnan(values)], return_counts=True)[1]
    return float((counts * (counts - 1.0)).sum() / max(counts.sum() * (counts.sum() - 1.0), 1))
