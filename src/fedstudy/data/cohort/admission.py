"""From the rows of a file to a site's cohort: exclusions, then an order that the file has no say in."""

import hmac
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Ints
from fedstudy.codes import code
from fedstudy.data.cohort.duplicates import repeated_rows
from fedstudy.data.cohort.sample import canonical
from fedstudy.data.imaging.cache import digests
from fedstudy.data.records import NO_LABEL, Parsed, Part, Records
from fedstudy.data.schema import Schema
from fedstudy.problems import Problem, StudyError, listing

# Rows left out, by reason.
Exclusions = dict[str, int]


@dataclass(frozen=True)
class Cohort:
    records: Records
    excluded: Exclusions
    salt: str = ""
    origins: NDArray[Any] | None = None  # [record]: its patient's id as written, or else its row in the file

    @property
    def trains(self) -> bool:
        parts = self.records.parts
        return len(self.records) > 0 and (parts is None or bool((parts == Part.TRAIN).any()))

    def fingerprint(self) -> str:
        """Changes with anything that the study reads, and not with how the file is saved.

        The salt keeps a hub from confirming a guess at the data.
        """
        records, digest = self.records, hmac.new(self.salt.encode(), repr(self.excluded).encode(), "sha256")
        for array in (
            records.features,
            records.faults,
            records.labels,
            records.by_patient()[1],
            records.parts,
            None if records.images is None else digests(records.images),
        ):
            digest.update(b"" if array is None else array.tobytes())
        return digest.hexdigest()


def admit(parsed: Parsed, schema: Schema, file: Path) -> Cohort:
    labelled = parsed.labels != NO_LABEL
    gaps = np.isnan(parsed.features).sum(axis=1)
    sparse = labelled & (gaps > (len(schema.columns) if schema.max_missing is None else schema.max_missing))
    kept, unusable = parsed.take(labelled & ~sparse), []
    if kept.images is not None:
        reasons = np.array([image.entry.reason for image in kept.images.tolist()], dtype=str)
        kept, unusable = kept.take(reasons == ""), sorted(filter(None, reasons.tolist()))
    ids = None if kept.ids is None else ranks(kept.ids.tolist())
    if ids is not None and kept.parts is not None:
        _refuse_patients_in_two_parts(ids, kept.parts, kept.lines, f"{file.name}, column {schema.split}")

    # Part and label come before the values, so a test row's values cannot move a training row.
    leading = [key for key in (ids, kept.parts, kept.labels) if key is not None]
    leading += [] if kept.images is None else [np.unique(digests(kept.images), return_inverse=True)[1]]
    order = np.lexsort([*kept.faults.T[::-1], *kept.features.T[::-1], *leading[::-1]])
    kept = kept.take(order)
    records = Records(
        features=canonical(kept.features),
        faults=kept.faults,
        labels=kept.labels,
        patients=np.arange(len(order)) if ids is None else ids[order],
        parts=kept.parts,
        images=kept.images,
    )
    excluded = {"no_label": int((~labelled).sum()), "too_many_gaps": int(sparse.sum()), **Counter(unusable)}
    origins = kept.lines if kept.ids is None else kept.ids
    if schema.drop_duplicates:
        repeated = repeated_rows(records, schema)
        records, origins, excluded["duplicate"] = records.take(~repeated), origins[~repeated], int(repeated.sum())
    return Cohort(records, excluded, origins=origins)


def ranks(spellings: list[str]) -> Ints:
    """Each spelling's place among the sorted distinct codes."""
    codes = {spelling: code(spelling) for spelling in set(spellings)}
    place = {text: at for at, text in enumerate(sorted(set(codes.values())))}
    return np.array([place[codes[spelling]] for spelling in spellings], dtype=np.int64)


def straddlers(patients: Ints, groups: Ints) -> Ints:
    """The patients whose rows are in more than one group."""
    pairs = np.unique(np.column_stack([patients, groups]), axis=0)
    return np.flatnonzero(np.bincount(pairs[:, 0]) > 1)


def _refuse_patients_in_two_parts(ids: Ints, parts: Ints, lines: Ints, where: str) -> None:
    rows = lines[np.isin(ids, straddlers(ids, parts))].tolist()
    if rows:
        raise StudyError(
            Problem(
                where,
                f"A patient is in more than one part of the split (rows {listing(rows)}).",
                "Put all of a patient's records in one part, or remove data.split.",
            )
        )
