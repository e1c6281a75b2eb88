"""Finds the patient column by what it does: it repeats, and other columns stay the same within it.

In a table that has no such column, it looks for rows that are one patient's all the same.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, islice

import numpy as np
from scipy.special import bdtrc

from fedstudy.arrays import Floats, Ints
from fedstudy.codes import code
from fedstudy.data.cells import fitting
from fedstudy.data.records import NO_LABEL
from fedstudy.draft import names
from fedstudy.draft.column_types import FEW, FREE_TEXT, IDENTIFIER, MANY_CODES, Guess, Seen, guess_column
from fedstudy.draft.whole_tables import File, seen_in

_WITNESSES = 100  # columns that are looked at for whether they stay the same
_PAIRS = 2_000
_MOSTLY = 0.9  # an age can change between stays, and a height can be mistyped
_STRONG = 3  # evidence: two strangers agree so far once in twenty
_BEYOND_CHANCE = 15  # over all pairs of rows
_USUAL_ROWS = 20  # the most that a patient usually has. Larger groups are more often wards or surgeons
_NAMELIKE = (IDENTIFIER, FREE_TEXT, MANY_CODES)
_VARIED = 8  # columns that are tried in twos and threes
_MOST_ROWS = 50_000  # only the first so many are searched
_CHANCE = 1e-8  # a pattern must be less likely than this, since many sets of columns are tried


def guess_patient(files: Sequence[File], taken: set[str]) -> Guess | None:
    """Returns the column that tells patients apart, if some have several rows."""
    spellings = {key: name for file in reversed(files) for key, name in file.spellings.items() if key not in taken}
    ranks = {key: names.patient_rank(name) for key, name in spellings.items()}
    named = [key for key in sorted(spellings, key=lambda key: -ranks[key]) if ranks[key] and _repeats(files, key)]
    if named and ranks[named[0]] == 2:
        return _taken(spellings[named[0]], files, "It repeats")
    # A stay's id lies within its patient's, so the one with the fewest groups is the patient.
    if found := [each for file in files for each in _groupings(file, spellings)]:
        return _taken(min(found)[-1], files, "It repeats, and other columns stay the same within it")
    if any(rank == 2 and _is_varied(files, key) for key, rank in ranks.items()) or not named:
        return None
    return _taken(spellings[named[0]], files, "It repeats")


def may_be_patient(guess: Guess, files: Sequence[File]) -> bool:
    """Says whether a column that was left out repeats as a patient's id would."""
    seen = seen_in(files, guess.name)
    filled = all(each.counts[each.filled].sum() > _MOSTLY * len(each.cells.rows) for each in seen)
    small = all(len(each.cells.rows) <= _USUAL_ROWS * each.filled.sum() for each in seen)
    return guess.left_out in _NAMELIKE and filled and small and _repeats(files, code(guess.name))


def _is_varied(files: Sequence[File], key: str) -> bool:
    """Says whether a column has enough values for ids. Five among 500 rows are groups of some other kind."""
    seen = seen_in(files, key)
    return any(each.filled.sum() > max(2, len(each.cells.rows) / 100) for each in seen)


def _repeats(files: Sequence[File], key: str) -> bool:
    seen = seen_in(files, key)
    return _is_varied(files, key) and any(each.counts[each.filled].max(initial=0) > 1 for each in seen)


def _taken(name: str, files: Sequence[File], because: str) -> Guess:
    seen = seen_in(files, name)
    unusable = [~each.filled | fitting(each.cells.texts, r".*[eE]\+\d+|#.*!|(?i:none)") for each in seen]
    if len(seen) < len(files) or any(map(np.any, unusable)):
        reason = "it looks like a patient id with repeats, but not every row has one. Fill it in and set "
        return Guess(name, left_out=reason + "`patient`, or a patient can be in both training and test")
    return Guess(name, checks=[f"{because}, so it is taken as the patient id: a patient's rows stay together."])


@dataclass(frozen=True)
class _Witness:
    """A column that may stay the same within a patient, and so show which column is their id."""

    key: str
    is_sex: bool
    values: Ints  # by row, and -1 for a gap
    chance: float  # the chance that two rows of one site agree

    @classmethod
    def of(cls, key: str, seen: Seen, sites: Ints) -> "_Witness":
        values = np.where(seen.filled[seen.cells.rows], seen.cells.rows, -1).astype(np.int64)
        at = sites[values >= 0]
        alike = np.unique(at * len(seen.filled) + values[values >= 0], return_counts=True)[1]
        sizes = np.bincount(at)
        chance = float((alike * (alike - 1)).sum() + 1) / float((sizes * (sizes - 1)).sum() + 1)
        return cls(key, names.is_sex(key), values, chance)


def _groupings(file: File, spellings: Mapping[str, str]) -> Iterator[tuple[bool, int, str]]:
    """Yields each column that groups rows as patients do, as (could be something else, groups, name)."""
    sites = np.zeros(len(file.table.lines), np.int64) if file.sites is None else file.sites
    witnesses = [_Witness.of(key, seen, sites) for key, seen in islice(file.columns.items(), _WITNESSES)]
    witnesses = [each for each in witnesses if each.chance < 0.97]
    table = np.array([each.values for each in witnesses]).reshape(len(witnesses), len(sites))
    for key, seen in file.columns.items():
        if key not in spellings or seen.filled.sum() <= FEW:
            continue
        rows = np.flatnonzero(seen.filled[seen.cells.rows])
        if (seen.cells.values[seen.filled] % 1 > 0).any() or seen.counts[seen.filled].max() < 2:
            continue
        # In the column's own order, where a band that was cut from it is one unbroken run.
        rank = np.argsort(np.lexsort([seen.cells.texts.to_numpy(zero_copy_only=False), seen.cells.values]))
        groups = rank[seen.cells.rows[rows]] * (sites.max() + 1) + sites[rows]
        _, first, group = np.unique(groups, return_index=True, return_inverse=True)
        others = np.flatnonzero(first[group] != np.arange(len(rows)))
        if not len(others):
            continue
        others = others[:: len(others) // _PAIRS + 1]
        one, other = rows[first[group[others]]], rows[others]
        agree = (table[:, one] == table[:, other]) | (table[:, one] < 0) | (table[:, other] < 0)
        # This sieve spares most of the work in a wide table.
        shares = zip(witnesses, agree.mean(axis=1), strict=True)
        likely = [each for each, share in shares if each.key != key and (share >= _MOSTLY or each.is_sex)]
        evidence = _evidence(likely, rows[first], one, other)
        large, weak = len(rows) > _USUAL_ROWS * len(first), evidence < _STRONG
        # A hospital number is a patient's, unless it is the hospital's.
        doubtful = (large or weak) if names.is_place_or_thing(spellings[key]) else (large and weak)
        if evidence * len(others) < _BEYOND_CHANCE or doubtful:
            continue
        values = np.unique(seen.cells.values[seen.filled])
        is_id = _is_counted(values) or guess_column(spellings[key], [seen]).left_out in _NAMELIKE
        # Scores and flags are worked out from small measurements, so those need more to show.
        dense = np.isnan(values[-1]) or 2 * len(values) > values[-1] - values[0]
        if is_id or np.median(values) >= 1_000 or (dense and evidence > _STRONG):
            yield not is_id, len(first), spellings[key]


def _evidence(witnesses: Sequence[_Witness], firsts: Ints, one: Ints, other: Ints) -> float:
    """Returns minus the log of the chance that two rows agree wherever the rows `one` and `other` do."""
    evidence = 0.0
    for witness in witnesses:
        values = witness.values
        both = (values[one] >= 0) & (values[other] >= 0)
        if both.sum() < max(3, len(one) / 4):
            continue
        if (values[one] == values[other])[both].mean() >= max(_MOSTLY, 1 - (1 - witness.chance) / 4):
            run = values[firsts][values[firsts] >= 0]
            if np.count_nonzero(np.diff(run)) >= len(np.unique(run)):
                evidence -= np.log(witness.chance)
        elif witness.is_sex:
            return 0.0
    return evidence


def _is_counted(values: Floats) -> bool:
    """Says whether values run on with no break, as ids do. A measurement would skip values in its tails."""
    return bool(len(values) >= 50 and not 1 < values[0] < 100 and (np.diff(values) == 1).mean() > 0.98)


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
