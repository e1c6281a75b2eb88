"""A site's data in the study's terms, before and after exclusions."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Mask, Objects, first_rows
from fedstudy.data.cohort.sample import digests

NO_LABEL = -1
ELIGIBLE = -1
_WHOLE = 2.0**20


class Part(IntEnum):
    TRAIN = 0
    VALIDATION = 1
    TEST = 2


class Fault(IntEnum):
    """Why a recorded value became a gap."""

    NONE = 0
    OUT_OF_RANGE = 1
    UNDECLARED_LEVEL = 2


@dataclass(frozen=True)
class _ByRow:
    """Arrays that share their first axis."""

    def take(self, rows: Ints | Mask) -> Self:
        held = {field.name: getattr(self, field.name) for field in fields(self)}
        at = np.flatnonzero(rows) if rows.dtype == bool else rows
        return type(self)(**{name: None if array is None else array.take(at, axis=0) for name, array in held.items()})

    @classmethod
    def join(cls, pieces: Sequence[Self]) -> Self:
        """Joins several sites' rows as one site's, and renumbers the patients so that they stay apart."""
        joined = {}
        for field in fields(cls):
            arrays = [getattr(piece, field.name) for piece in pieces]
            if field.name == "patients":
                offsets = np.cumsum([0, *(patients.max(initial=-1) + 1 for patients in arrays[:-1])])
                arrays = [patients + offset for patients, offset in zip(arrays, offsets, strict=True)]
            joined[field.name] = None if arrays[0] is None else np.concatenate(arrays)
        return cls(**joined)


@dataclass(frozen=True)
class Parsed(_ByRow):
    """Every row of a file, in the file's order."""

    features: Floats  # [row, column]; NaN is a gap, and a category holds its level's position
    faults: NDArray[np.int8]  # [row, column] of Fault
    labels: Ints  # the class's position, or NO_LABEL
    lines: Ints  # the row's number as the user's own program shows it, for messages
    ids: NDArray[Any] | None = None  # patient ids as written, trimmed
    parts: Ints | None = None  # the fixed split, as Part
    sites: NDArray[Any] | None = None  # the column that names each row's site, as written; "" for a gap
    images: Objects | None = None  # of Image or Bag, or None where there is no label
    values: Floats | None = None  # [row, value]: the rest of the outcome, such as a time; NaN where there is no label
    meets: Mask | None = None  # [row, criterion]: whether it meets that inclusion criterion
    judged: Floats | None = None  # [row, criterion]: the value that it judged; NaN after the first that fails
    judged_faults: NDArray[np.int8] | None = None  # the same, of Fault
    pools: NDArray[Any] | None = None  # the column that `data.pool` names, as written, unless that is the patient's

    @property
    def unmet(self) -> Ints:
        """The place of the first inclusion criterion that each row fails, or ELIGIBLE."""
        if self.meets is None:
            return np.full(len(self.labels), ELIGIBLE)
        return np.where(self.meets.all(axis=1), ELIGIBLE, self.meets.argmin(axis=1))

    def unusable(self) -> NDArray[np.str_]:
        """Returns the reader's reason to leave out each labelled row, or "" if it has none."""
        if self.images is None:
            return np.full(len(self.labels), "")
        return np.array([image.entry.reason for image in self.images.tolist()], dtype=str)

    def sort_keys(self) -> list[NDArray[Any]]:
        """Returns what orders the rows apart from ids, first key first.

        Part and label come before the values, so a test row's values cannot move a training row.
        """
        digests = None if self.images is None else np.array([one.entry.digest for one in self.images.tolist()], "S64")
        values = () if self.values is None else self.values.T
        keys = (self.parts, self.labels, *values, digests, *self.features.T, *self.faults.T)
        return [key for key in keys if key is not None]


@dataclass(frozen=True)
class Records(_ByRow):
    """The rows that a study uses, in an order that owes nothing to the file's."""

    features: Floats
    faults: NDArray[np.int8]
    labels: Ints
    patients: Ints  # rises with the row; equal for one patient's records
    parts: Ints | None
    images: Objects | None = None  # of Image, or of Bag
    values: Floats | None = None
    # These two are as in `Parsed`. They let a site's own staff find a record, and no result rests on them.
    lines: Ints | None = None
    ids: NDArray[Any] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def has_masks(self) -> bool:
        """Whether the scans have masks. Within a source they all have one, or none has."""
        return self.images is not None and len(self.images) > 0 and self.images[0].files.mask is not None

    def image_digests(self) -> list[bytes]:
        """Returns a digest of what each record holds besides its columns, which is empty if it holds nothing."""
        return [b""] * len(self) if self.images is None else [one.entry.digest.encode() for one in self.images.tolist()]

    def outcome_codes(self) -> Ints:
        """Returns a number for each record, which is equal where their whole outcomes are."""
        if self.values is None:
            return self.labels
        # Sorting digests is far quicker than sorting rows.
        return digests(np.column_stack([self.labels, self.values])).astype(np.int64)

    def by_patient(self) -> tuple[Ints, Ints]:
        """Returns each patient's first row, and each row's patient counted from 0."""
        starts = np.diff(self.patients, prepend=-1) != 0
        return np.flatnonzero(starts), np.cumsum(starts) - 1

    def patient_strata(self) -> Ints:
        """Returns each patient's stratum: the last among their records, so that any case makes them a case."""
        first = first_rows(self.patients)
        return np.maximum.reduceat(self.labels, first) if len(first) < len(self) else self.labels.copy()


@dataclass(frozen=True)
class Rows(_ByRow):
    """One part of one split: what a fitted step or a model is shown."""

    features: Floats
    labels: Ints
    patients: Ints
    groups: Ints  # which cross-fitting group the row's patient is in
    sites: Ints  # its site's place among the training sites
    images: Objects | None = None  # of Image, or of Bag
    values: Floats | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def shares(self) -> Floats:
        """Each row's share of its patient. Any rows are of at least as many patients as their shares add up to.

        Shares are rounded up to a power of two's multiple, so that their sums are exact in any order.
        """
        return np.asarray(np.ceil(_WHOLE / np.bincount(self.patients)[self.patients]) / _WHOLE)
