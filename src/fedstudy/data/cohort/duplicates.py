"""Rows that repeat another, and columns that do."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Mask
from fedstudy.data.cohort.column_blocks import column_blocks
from fedstudy.data.cohort.sample import canonical, digests
from fedstudy.data.imaging.copies import repeated_images
from fedstudy.data.records import Records
from fedstudy.data.schema import Schema


def repeated_rows(records: Records, schema: Schema, hashes: NDArray[np.uint64] | None = None) -> Mask:
    """Marks the rows that equal an earlier one in features, outcome, fixed part and any patient id.

    `hashes` are the features' digests, if those are at hand.
    """
    if records.images is not None:
        return repeated_images(records.images, records.outcome_codes())
    repeated = np.zeros(len(records), dtype=bool)
    if schema.patient and len(records.by_patient()[0]) == len(records):
        return repeated
    hashes = digests(records.features) if hashes is None else hashes
    if np.diff(np.sort(hashes)).all():  # far quicker than finding their order
        return repeated
    keys = [
        hashes,
        records.outcome_codes(),
        records.parts,
        records.patients if schema.patient else None,
    ]
    known = [key for key in keys if key is not None]
    order = np.lexsort(known)
    alike = np.all([key[order[1:]] == key[order[:-1]] for key in known], axis=0)
    later, earlier = order[1:][alike], order[:-1][alike]
    # No patient is removed on the word of a digest.
    ours, theirs = records.features[later], records.features[earlier]
    repeated[later] = ((ours == theirs) | (np.isnan(ours) & np.isnan(theirs))).all(axis=1)
    return repeated


def repeated_columns(features: Floats, among: list[int]) -> dict[int, int]:
    """Maps each of these columns that equals an earlier one in every row, gaps included, to the first such."""
    firsts: dict[bytes, int] = {}
    each = (column for _, block in column_blocks(features, among) for column in canonical(block))
    found = {at: firsts.setdefault(hashlib.sha256(own).digest(), at) for at, own in zip(among, each, strict=True)}
    return {at: first for at, first in found.items() if first != at}
