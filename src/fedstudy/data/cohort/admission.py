"""Makes a site's cohort: leaves rows out, and sorts the rest so that the file's order changes no result."""

import hmac
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Ints, Mask
from fedstudy.codes import code
from fedstudy.data.cohort.duplicates import repeated_rows
from fedstudy.data.cohort.sample import canonical
from fedstudy.data.criteria import reason_of
from fedstudy.data.records import ELIGIBLE, NO_LABEL, Parsed, Part, Records
from fedstudy.data.schema import Schema
from fedstudy.problems import Problem, StudyError, listing

# Rows left out, by reason.
Exclusions = dict[str, int]


@dataclass(frozen=True)
class Cohort:
    records: Records
    excluded: Exclusions
    salt: str = ""
    sparse: Records | None = None  # the rows that were left out for their gaps, which another unit may have made
    judged: Records | None = None  # what each criterion saw of every row, in which another unit would show too
    ineligible: Exclusions = field(default_factory=dict)  # the patients behind the rows that each criterion left out

    @property
    def trains(self) -> bool:
        parts = self.records.parts
        return len(self.records) > 0 and (parts is None or bool((parts == Part.TRAIN).any()))

    def fingerprint(self) -> str:
        """Returns a digest that changes with anything that the study reads, but not with how the file is saved.

        The salt keeps a hub from confirming a guess at the data.
        """
        records, digest = self.records, hmac.new(self.salt.encode(), repr(self.excluded).encode(), "sha256")
        for array in (records.features, records.faults, records.labels, records.by_patient()[1], records.parts):
            digest.update(b"" if array is None else array.tobytes())
        digest.update(b"".join(records.image_digests()))
        digest.update(b"" if records.values is None else records.values.tobytes())
        return digest.hexdigest()


def admit(parsed: Parsed, schema: Schema, file: Path) -> Cohort:
    if parsed.meets is None:
        return _admit_eligible(parsed, schema, file)
    assert parsed.judged is not None and parsed.judged_faults is not None
    patients, cohort = _bare(parsed).patients, _admit_eligible(parsed.take(parsed.unmet == ELIGIBLE), schema, file)
    failing = {reason_of(at): patients[parsed.unmet == at] for at in range(len(schema.criteria))}
    return replace(
        cohort,
        excluded={reason: len(rows) for reason, rows in failing.items()} | cohort.excluded,
        judged=Records(parsed.judged, parsed.judged_faults, parsed.labels, patients, None),
        ineligible={reason: len(np.unique(rows)) for reason, rows in failing.items()},
    )


def _admit_eligible(parsed: Parsed, schema: Schema, file: Path) -> Cohort:
    labelled = parsed.labels != NO_LABEL
    gaps = np.isnan(parsed.features).sum(axis=1)
    required = [at for at, name in enumerate(schema.columns) if name in schema.required]
    incomplete = labelled & np.isnan(parsed.features[:, required]).any(axis=1)
    sparse = (
        labelled & ~incomplete & (gaps > (len(schema.columns) if schema.max_missing is None else schema.max_missing))
    )
    rows = parsed.take(labelled & ~incomplete & ~sparse)
    reasons = rows.unusable()
    unusable = sorted(reasons[reasons != ""].tolist())
    rows = rows.take(reasons == "") if unusable else rows
    ids = None if rows.ids is None else ranks(rows.ids.tolist())
    if ids is not None and rows.parts is not None and (divided := straddling(ids, rows.parts)).any():
        cause = f"A patient is in more than one part of the split (rows {listing(rows.lines[divided].tolist())})."
        remedy = "Put all of a patient's records in one part, or remove data.split."
        raise StudyError(Problem(f"{file.name}, column {schema.split}", cause, remedy))

    order = _sorted([*([] if ids is None else [ids]), *rows.sort_keys()])
    rows = rows.take(order)
    patients = np.arange(len(order)) if ids is None else ids[order]
    records = Records(
        canonical(rows.features),
        rows.faults,
        rows.labels,
        patients,
        rows.parts,
        rows.images,
        rows.values,
        rows.lines,
        rows.ids,
    )
    excluded = {"no_label": int((~labelled).sum()), "too_many_gaps": int(sparse.sum()), **Counter(unusable)}
    excluded |= {"incomplete": int(incomplete.sum())} if required else {}
    if schema.drop_duplicates:
        repeated = repeated_rows(records, schema)
        records, excluded["duplicate"] = records.take(~repeated), excluded.get("duplicate", 0) + int(repeated.sum())
    return Cohort(records, excluded, sparse=_bare(parsed.take(incomplete | sparse)))


def _bare(rows: Parsed) -> Records:
    patients = np.arange(len(rows.labels)) if rows.ids is None else ranks(rows.ids.tolist())
    return Records(rows.features, rows.faults, rows.labels, patients, None)


def _sorted(keys: list[NDArray[Any]]) -> Ints:
    """Orders rows by these keys, the first key first. Only the rows that the first few leave tied need them all."""
    order, tied = np.lexsort(keys[:3][::-1]), np.ones(max(len(keys[0]) - 1, 0), dtype=bool)
    for key in (key[order] for key in keys[:3]):
        tied &= ~(key[:-1] < key[1:])  # a gap counts as tied, which only costs time
    again = np.flatnonzero(np.append(tied, False) | np.append(False, tied))
    order[again] = order[again][np.lexsort([key[order[again]] for key in keys[::-1]])]
    return order


def ranks(spellings: list[str]) -> Ints:
    """Returns each spelling's place among the sorted distinct codes."""
    codes = {spelling: code(spelling) for spelling in set(spellings)}
    place = {text: at for at, text in enumerate(sorted(set(codes.values())))}
    return np.array([place[codes[spelling]] for spelling in spellings], dtype=np.int64)


def straddling(patients: Ints, groups: Ints) -> Mask:
    """Marks the rows of the patients who are in more than one group."""
    pairs = np.unique(np.column_stack([patients, groups]), axis=0)
    return (np.bincount(pairs[:, 0]) > 1)[patients]
