"""Finds and recodes values that too few patients have. A sum over them would show those patients' own values."""

from itertools import compress

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, State, count_distinct, first_rows
from fedstudy.data.cohort.column_blocks import cell_counts, variety_of
from fedstudy.data.records import Records, Rows
from fedstudy.data.schema import Column, Schema
from fedstudy.outcomes.amounts.amount_outcomes import AMOUNT
from fedstudy.outcomes.outcome import Outcome
from fedstudy.preprocess.fitted import MergedLevels

# For each column that changes: the rows that change, and their new values.
Recodings = dict[int, tuple[Ints, Floats]]

_GLANCE = 20_000  # rows, beyond which a sample is looked at first


def patients_by(groups: Ints, size: int, patients: Ints) -> Ints:
    """Counts the patients who have a row in each group. `patients` must be sorted."""
    if (patients[1:] == patients[:-1]).any():
        pairs = np.sort(patients * size + groups)
        groups = pairs[np.diff(pairs, prepend=-1) > 0] % size
    return np.bincount(groups, minlength=size)


def level_patients(values: Floats, levels: int, patients: Ints) -> Ints:
    """Counts the patients at each level, followed by those who have a gap."""
    return patients_by(np.where(np.isnan(values), levels, values).astype(np.int64), levels + 1, patients)


def commonest(values: Floats, patients: Ints) -> tuple[float, Ints]:
    """Returns a number's commonest value, and counts of the patients with that value, another value and a gap."""
    usual, having, away, lacking, _ = variety_of(values[:, None], [0], patients)
    return float(usual[0]), np.concatenate([having, away, lacking])


def homes(patients: Floats | Ints, min_count: int, ordered: bool) -> Ints:
    """Returns the level that each counts as: itself if common, else its nearest common neighbour or the commonest."""
    places = np.arange(len(patients))
    common = places[patients >= min_count]
    common = common[np.argsort(-patients[common], kind="stable")]
    if not len(common):
        return places
    others = common[np.abs(places[:, None] - common).argmin(axis=1)] if ordered else common[0]
    return np.where(patients >= min_count, places, others)


def merged(schema: Schema, state: State, features: Floats) -> Floats:
    """Replaces each rare level by the one that it counts as."""
    if not (levels := MergedLevels.find(state)):
        return features
    starts, filed = schema.level_starts, levels.merged
    moved = np.flatnonzero(filed != np.arange(len(filed)) - np.repeat(starts[:-1], np.diff(starts)))
    features = features.copy() if len(moved) else features
    for at in np.unique(np.searchsorted(starts, moved, side="right") - 1):
        recorded = ~np.isnan(features[:, at])
        features[recorded, at] = filed[starts[at] + features[recorded, at].astype(np.int64)]
    return features


def groups_of(rows: Rows, strata: int, by_stratum: bool) -> list[Mask]:
    """Returns the groups of rows whose sums can be seen: each stratum, or all rows together."""
    return [rows.labels == label for label in range(strata)] if by_stratum else [np.ones(len(rows), dtype=bool)]


def recodings(schema: Schema, rows: Rows, min_count: int, by_stratum: bool) -> Recodings:
    """Returns the changes that make every value common among these rows.

    A rare gap is recoded too if what fills it could be rare here. Where no value is common, all become gaps.
    """
    if len(rows) > _GLANCE and not _doubtful(schema, _some_patients(rows), min_count, by_stratum):
        return {}
    found, groups = {}, groups_of(rows, len(schema.outcome.strata), by_stratum)
    columns = list(schema.columns.values())
    for at in _doubtful(schema, rows, min_count, by_stratum):
        values, column = rows.features[:, at], columns[at]
        if column.levels:
            new = _common_levels(values, rows.patients, column, min_count)
        else:
            new = values.copy()
            for group in groups:
                new[group] = _common_numbers(values[group], rows.patients[group], min_count)
        if len(changed := np.flatnonzero((new != values) & ~(np.isnan(values) & np.isnan(new)))):
            found[at] = changed, new[changed]
    return found


def _some_patients(rows: Rows) -> Rows:
    """Returns one row each of some patients. What is common among those is common among all."""
    return rows.take(first_rows(rows.patients)[:: 2 * len(rows) // _GLANCE])


def _doubtful(schema: Schema, rows: Rows, min_count: int, by_stratum: bool) -> list[int]:
    """Returns the columns that may have something rare. Most have not, which is found for all at once."""
    numbers, categories = schema.numbers, schema.categories
    groups = groups_of(rows, len(schema.outcome.strata), by_stratum)
    varieties = [variety_of(rows.features, numbers, rows.patients, np.flatnonzero(group)) for group in groups]
    thin = np.any([one.away < min_count for one in varieties], axis=0)
    sizes = np.diff(schema.level_starts)[categories]
    counts = np.delete(cell_counts(rows.features[:, categories], sizes, rows.patients)[1], np.cumsum(sizes + 1) - 1)
    return sorted({*compress(numbers, thin), *np.repeat(categories, sizes)[counts < min_count].tolist()})


def _common_levels(values: Floats, patients: Ints, column: Column, min_count: int) -> Floats:
    counts = level_patients(values, len(column.levels), patients)
    if counts[:-1].max() < min_count:
        return np.full(len(values), np.nan)
    filed = homes(counts[:-1], min_count, column.has_neighbours)[np.nan_to_num(values).astype(np.int64)]
    exposed = counts[-1] < min_count and counts[:-1].min() < min_count
    return np.where(np.isnan(values), counts[:-1].argmax() if exposed else np.nan, filed)


def _common_numbers(values: Floats, patients: Ints, min_count: int) -> Floats:
    usual, (having, away, lacking) = commonest(values, patients)
    if away >= min_count:
        return values
    return np.where((np.isnan(values) & (lacking >= min_count)) | (having < min_count), np.nan, usual)


def differing(rows: Rows | Records, outcome: Outcome) -> int:
    """Counts the patients whose number or count is not the commonest. Like cases, few of them would stand out.

    An outcome with strata of its own gives 0.
    """
    if rows.values is None or len(outcome.strata) > 1:
        return 0
    return int(commonest(rows.values[:, AMOUNT], rows.patients)[1][1])


def are_enough(rows: Rows, outcome: Outcome, min_rows: int, min_count: int) -> bool:
    """Whether the rows are of min_rows patients, and of min_count in each group of the outcome that they hold."""
    strata = patients_by(rows.labels, len(outcome.strata), rows.patients)
    each = np.append(strata[outcome.guarded], differing(rows, outcome))
    return count_distinct(rows.patients) >= min_rows and not ((each > 0) & (each < min_count)).any()


def describe_groups(outcome: Outcome) -> str:
    """Completes "It needs five patients ...", for the groups that `are_enough` counts."""
    if len(outcome.strata) == 1:
        return "whose outcome is not the commonest if any is"
    return "of each class that it holds" if outcome.guarded.all() else "with each kind of event that it has"
