"""Columns that would give the label away, since they were recorded with or after it."""

import numpy as np
from scipy.special import chdtrc, entr

from fedstudy.arrays import Floats, Ints, Mask

_CHANCE = 1e-4  # a pattern must be less likely than this, since every column is searched
_BINS = 20


def gives_away(values: Floats, labels: Ints, is_category: bool) -> str | None:
    """Returns why a column should be left out, if it should. The rows are those of the sites that record it."""
    recorded = ~np.isnan(values)
    by_gap = _counts(recorded, labels)
    explained, chance = _explained(by_gap)
    if (explained >= 0.5 and chance < _CHANCE) or _marks_a_class(by_gap):
        return "whether it is recorded nearly determines the label"
    if recorded.mean() < 0.2:
        reason = f"it is recorded in only {max(recorded.mean(), 0.01):.0%} of rows"
        return reason + (", and which rows is linked to the label" if chance < 0.01 else "")
    if len(np.unique(values[recorded])) < 2:
        return "it has only one value"
    by_value = _counts(_groups(values[recorded], labels[recorded], is_category), labels[recorded])
    explained, chance = _explained(by_value)
    if explained >= (0.7 if is_category else 0.9) and chance < _CHANCE:
        return "its values nearly determine the label"
    if is_category and _marks_a_class(by_value):
        return "one of its levels occurs with only one class, so it may record the outcome"
    return None


def is_suspect(values: Floats, labels: Ints, is_category: bool) -> bool:
    """Says whether a column predicts the label better than most that are known beforehand."""
    recorded = ~np.isnan(values)
    groups = _groups(values[recorded], labels[recorded], is_category)
    found = (_explained(_counts(groups, labels[recorded])), _explained(_counts(recorded, labels)))
    return any(
        explained >= least and chance < _CHANCE for (explained, chance), least in zip(found, (0.35, 0.15), strict=True)
    )


def _groups(values: Floats, labels: Ints, is_category: bool) -> Floats | Ints:
    if is_category:
        return values
    # If the label was made by cutting this column, the cuts are at the classes' shares from one end.
    shares = np.cumsum(np.bincount(labels))[:-1] / len(labels)
    even = np.linspace(0, 1, min(_BINS, len(values) // 20) + 2)[1:-1]
    edges = np.quantile(values, [*shares, *(1 - shares), *even])
    return np.searchsorted(np.unique(edges), values)


def _counts(groups: Floats | Ints | Mask, labels: Ints) -> Ints:
    """Counts the rows by group and class, with no empty group or class."""
    _, group = np.unique(groups, return_inverse=True)
    classes = int(labels.max()) + 1
    counts = np.bincount(group * classes + labels, minlength=(group.max() + 1) * classes).reshape(-1, classes)
    return counts[:, counts.any(axis=0)]


def _explained(counts: Ints) -> tuple[float, float]:
    """Returns the share of the label's entropy that the groups explain, and the G-test's p for it."""
    if min(counts.shape) < 2:
        return 0.0, 1.0
    shares = counts / counts.sum()
    whole = float(entr(shares.sum(axis=0)).sum())
    gain = max(0.0, whole + float(entr(shares.sum(axis=1)).sum() - entr(shares).sum()))
    freedom = (counts.shape[0] - 1) * (counts.shape[1] - 1)
    return gain / whole, float(chdtrc(freedom, 2 * counts.sum() * gain))


def _marks_a_class(counts: Ints) -> bool:
    """Says whether some group is all of one uncommon class, as a cause of death is."""
    shares = counts.sum(axis=0) / counts.sum()
    pure = (counts >= 0.99 * counts.sum(axis=1, keepdims=True)) & (shares <= 0.5)
    return bool((pure & (counts * np.log(shares) < 2 * np.log(_CHANCE))).any())
