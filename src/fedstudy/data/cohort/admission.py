"""Makes a site's cohort: leaves rows out, and sorts the rest so that the file's order changes no result."""

import hmac
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedstudy.arrays import Ints, Mask, count_distinct, row_blocks
from fedstudy.codes import code
from fedstudy.cores import cached_property
from fedstudy.data.cells import fitting, texts_of
from fedstudy.data.cohort.duplicates import repeated_rows
from fedstudy.data.cohort.sample import canonical
from fedstudy.data.criteria import reason_of
from fedstudy.data.memory import Memory
from fedstudy.data.records import ELIGIBLE, NO_LABEL, Parsed, Part, Records
from fedstudy.data.schema import Schema
from fedstudy.problems import Problem, StudyError, listing

# Rows left out, by reason.
Exclusions = dict[str, int]

_FEW_ROWS = 20  # so few are sorted by all their keys at once
_SPARSE = 64  # so many packed numbers for each row leave few ties, and one more key still fits in 63 bits
_PLAIN_ID = r"[0-9]+|[!-~]*[!-*,/:-~][!-~]*|[0-9]+-[!-~]*"  # ASCII with no spaces, and no signed or decimal number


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

    @cached_property
    def memory(self) -> Memory:
        """Holds small findings about the whole cohort, which a check, a run and its rehearsal all need."""
        return Memory()

    def fingerprint(self) -> str:
        """Returns a digest that changes with anything that the study reads, but not with how the file is saved.

        The salt keeps a hub from confirming a guess at the data.
        """
        records, digest = self.records, hmac.new(self.salt.encode(), repr(self.excluded).encode(), "sha256")
        for array in (records.features, records.faults, records.labels, records.by_patient()[1], records.parts):
            digest.update(b"" if array is None else np.ascontiguousarray(array).ravel().data)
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
        ineligible={reason: count_distinct(rows) for reason, rows in failing.items()},
    )


def _admit_eligible(parsed: Parsed, schema: Schema, file: Path) -> Cohort:
    labelled = parsed.labels != NO_LABEL
    required = [at for at, name in enumerate(schema.columns) if name in schema.required]
    incomplete = labelled & np.isnan(parsed.features[:, required]).any(axis=1)
    sparse = labelled & ~incomplete & _has_more_gaps(parsed, schema.max_missing)
    kept = labelled & ~incomplete & ~sparse
    rows = parsed if kept.all() else parsed.take(kept)
    reasons = rows.unusable()
    unusable = sorted(reasons[reasons != ""].tolist())
    rows = rows.take(reasons == "") if unusable else rows
    ids = None if rows.ids is None else ranks(rows.ids)
    if ids is not None and rows.parts is not None and (divided := straddling(ids, rows.parts)).any():
        cause = f"A patient is in more than one part of the split (rows {listing(rows.lines[divided].tolist())})."
        remedy = "Put all of a patient's records in one part, or remove data.split."
        raise StudyError(Problem(f"{file.name}, column {schema.split}", cause, remedy))

    order = _sorted([*([] if ids is None else [ids]), *rows.sort_keys()])
    rows = rows.take(order)
    for block in row_blocks(len(order)):
        rows.features[block] = canonical(rows.features[block])
    patients = np.arange(len(order)) if ids is None else ids[order]
    records = Records(
        rows.features,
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


def _has_more_gaps(rows: Parsed, most: int | None) -> Mask:
    return np.zeros(len(rows.labels), dtype=bool) if most is None else np.isnan(rows.features).sum(axis=1) > most


def _bare(rows: Parsed) -> Records:
    patients = np.arange(len(rows.labels)) if rows.ids is None else ranks(rows.ids)
    return Records(rows.features, rows.faults, rows.labels, patients, None)


def _sorted(keys: list[NDArray[Any]]) -> Ints:
    """Orders rows by these keys, the first key first. A later key is read only for the rows that are still tied."""
    order, waiting = np.arange(len(keys[0])), deque(keys)
    tied, groups = order.copy(), np.zeros_like(order)  # places in the order, and who ties with whom there
    while waiting and len(tied) > _FEW_ROWS:
        rows, span = order[tied], int(groups[-1]) + 1
        # Keys are packed into one number until that can tell nearly all rows apart, since sorting is the costly part.
        while waiting and span < _SPARSE * len(rows):
            places, values = pd.factorize(waiting.popleft()[rows], sort=True)
            groups = groups * (len(values) + 1) + np.where(places < 0, len(values), places)  # gaps come last
            span *= len(values) + 1
        by = np.argsort(groups)
        order[tied], groups = rows[by], groups[by]
        alike = groups[1:] == groups[:-1]
        still = np.append(alike, False) | np.append(False, alike)
        tied, groups = tied[still], np.cumsum(np.append(False, ~alike)[still])
    if len(tied):
        rows = order[tied]
        order[tied] = rows[np.lexsort([rows, *(key[rows] for key in reversed(waiting)), groups])]
    return order


def ranks(spellings: NDArray[Any]) -> Ints:
    """Returns each spelling's place among the sorted distinct codes."""
    written = texts_of(spellings.astype(object, copy=False)).dictionary_encode()
    texts = written.dictionary
    # Most ids are their own code but for letter case and leading zeros. Calling `code` for each is slow.
    others = ~fitting(texts, _PLAIN_ID)
    codes = pc.ascii_lower(pc.replace_substring_regex(texts, r"^0+([0-9]+)$", r"\1"))
    codes = pc.replace_with_mask(codes, others, texts_of(map(code, texts.filter(others).to_pylist())))
    places: Ints = pc.rank(codes, tiebreaker="dense").to_numpy().astype(np.int64) - 1
    return places.take(np.asarray(written.indices))


def straddling(patients: Ints, groups: Ints) -> Mask:
    """Marks the rows of the patients who are in more than one group."""
    one_of_theirs = np.zeros(patients.max(initial=-1) + 1, dtype=groups.dtype)
    one_of_theirs[patients] = groups
    return (np.bincount(patients, groups != one_of_theirs[patients]) > 0)[patients]
