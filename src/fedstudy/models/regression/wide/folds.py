"""Decides from counts of patients what cross-validation may sum, so that each fold's fit keeps the disclosure rules.

A fold is one of the groups into which a site deals its training patients, in secret and by stratum.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, count_distinct, first_rows, rows_of_each
from fedstudy.data.cohort.splits import CROSS_FIT_GROUPS as FOLDS
from fedstudy.data.records import Rows
from fedstudy.federation.limits import Limits
from fedstudy.federation.state import TypedState
from fedstudy.outcomes.outcome import Outcome
from fedstudy.preprocess.rare import differing, patients_by


@dataclass(frozen=True)
class FoldCounts(TypedState):
    """The patients whom each fold's fit learns from. A site counts no further than the rules need."""

    patients: Ints  # [fold]
    strata: Ints  # [fold, stratum]
    differing: Ints  # [fold]: those whose number or count is not their site's commonest
    away: Ints  # [fold, slope]: those who differ from most of their site's in this column
    all_strata: Ints  # [stratum], of all folds

    @classmethod
    def among(cls, rows: Rows, slopes: Floats, outcome: Outcome, limits: Limits) -> Self:
        """Counts one site's rows, or the pool's site by site. `slopes` are the design's columns [row, slope]."""
        strata, bare = len(outcome.strata), replace(rows, features=rows.features[:, :0])
        patients, others = np.zeros((2, FOLDS), dtype=np.int64)
        by_stratum, away = (np.zeros((FOLDS, size), dtype=np.int64) for size in (strata, slopes.shape[1]))
        for _, own in rows_of_each(rows.sites):
            for fold in range(FOLDS):
                kept = bare.take(own[rows.groups[own] != fold])
                patients[fold] += min(count_distinct(kept.patients), limits.min_rows)
                by_stratum[fold] += np.minimum(patients_by(kept.labels, strata, kept.patients), limits.min_count)
                others[fold] += min(differing(kept, outcome), limits.min_count)
            if limits.min_count > 1:
                away += np.minimum(_away(slopes[own], rows.patients[own], rows.groups[own]), limits.min_count)
        return cls(patients, by_stratum, others, away, patients_by(rows.labels, strata, rows.patients))


def _away(slopes: Floats, patients: Ints, groups: Ints) -> Ints:
    # A value that most rows have is their median.
    usual = np.partition(slopes.T, len(slopes) // 2)[:, len(slopes) // 2]
    firsts = first_rows(patients)
    differs = np.logical_or.reduceat(slopes != usual, firsts)
    return np.array([differs[groups[firsts] != fold].sum(axis=0) for fold in range(FOLDS)])


@dataclass(frozen=True)
class Folds(TypedState):
    """What the folds' fits may rest on. The fit of all rows is not changed by it."""

    held_strata: Mask  # a patient of any other stratum is in every fit. With none, there is no cross-validation
    common_slopes: Mask  # the other columns are left out of the folds' fits

    @classmethod
    def allowed(cls, counts: FoldCounts, outcome: Outcome, limits: Limits) -> Self:
        least = limits.min_count
        held = ((counts.strata.min(axis=0) >= least) | ~outcome.guarded) & (counts.all_strata > 0)
        if len(held) == 1:
            tells = counts.differing.min() >= least
        else:
            tells = held.sum() > 1 if outcome.guarded.all() else held[-1]
        enough = counts.patients.min() >= limits.min_rows and counts.all_strata[held].sum() >= max(limits.min_rows, 3)
        return cls(held & bool(tells and enough), (counts.away.min(axis=0) >= least) | ~counts.away.any(axis=0))

    def within(self, other: "Folds") -> "Folds":
        """Returns what both allow."""
        return Folds(self.held_strata & other.held_strata, self.common_slopes & other.common_slopes)

    def left_out(self, rows: Rows) -> Mask:
        """Marks [fold, row] the rows that each fit is scored on. A patient's rows stay together."""
        stays = np.isin(rows.patients, rows.patients[~self.held_strata[rows.labels]])
        return np.asarray((rows.groups == np.arange(FOLDS)[:, None]) & ~stays)
