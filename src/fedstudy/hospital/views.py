"""Ways to know a site's patients and values again in a later study, as salted digests.

A study may read other columns, or no ids, so a cohort is seen in several ways. Each has a name that says among which
cohorts it can be compared.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints
from fedstudy.codes import code
from fedstudy.data.cohort.admission import Cohort
from fedstudy.data.imaging.cache import digests
from fedstudy.data.readers.reader import reader_of
from fedstudy.data.records import Records
from fedstudy.data.schema import Schema
from fedstudy.data.source import Source
from fedstudy.preprocess.rare import level_patients

Digests = NDArray[np.uint64]


@dataclass(frozen=True)
class View:
    name: str
    digests: Digests  # [patient]; 0 for one who has no value
    column: int | None = None  # the feature that it shows, if it shows one
    terms: str = ""  # equal digests under other terms are no repeat of an earlier answer
    named: Digests | None = None  # who has which level, since those who join and leave can cancel out in the counts


def views_of(cohort: Cohort, schema: Schema, source: Source, salt: bytes, min_count: int) -> list[View]:
    """Returns every view of the cohort. Those that tell patients apart best come first."""
    records, patients = cohort.records, _patients(cohort, schema, source, salt)

    def column(name: str, values: Floats, levels: list[str], at: int | None) -> list[View]:
        # A view is named by the column in the site's file, which a study cannot rename.
        name = code(source.origin(name))
        own = _values(records, values, levels, salt)
        if not levels:
            return [View(f"column {name}", own, at)]
        # Levels that are merged or listed in another order show other counts, which can add up to a hidden one.
        counts = level_patients(values, len(levels), records.patients)
        terms = json.dumps(levels) if ((counts > 0) & (counts < min_count)).any() else ""
        both = (f"column {name}", own, ""), (f"levels of {name}", np.minimum(own, 1), terms)
        return [View(name, one, at, terms, (one ^ patients[0].digests) * (one > 0)) for name, one, terms in both]

    strata = schema.named_strata
    columns = column(schema.label, records.labels.astype(np.float64), strata, None) if strata else []
    # A time or number that is mended for one patient would show in the difference of two runs, as a class would.
    named = [name for key in ("time", "time.to", "entry") if (name := schema.outcome_columns.get(key))]
    named = named or schema.outcome_numbers
    for name, values in zip(named, () if records.values is None else records.values.T, strict=False):
        columns += column(name, values, [], None)
    for at, (name, declared) in enumerate(schema.columns.items()):
        columns += column(name, records.features[:, at], declared.levels, at)
    columns.sort(key=lambda view: (-len(np.unique(view.digests)), view.name))
    return [*patients, *_images(records, salt), *{view.name: view for view in columns}.values()]


def _patients(cohort: Cohort, schema: Schema, source: Source, salt: bytes) -> list[View]:
    records, (first, _) = cohort.records, cohort.records.by_patient()
    origins = records.lines if records.ids is None else records.ids
    assert origins is not None
    ids = [code(str(origin)).encode() for origin in origins[first]]
    columns = sorted(range(len(schema.columns)), key=list(schema.columns).__getitem__)
    outcome = [records.labels] if records.values is None else [records.labels, records.values]
    rows = [row.tobytes() for row in np.column_stack([records.features[:, columns], *outcome])]
    if records.images is not None:
        rows = [row + bytes(image) for row, image in zip(rows, digests(records.images), strict=True)]
    ends = [*first[1:], len(rows)]
    values = (b"".join(sorted(rows[start:end])) for start, end in zip(first, ends, strict=False))
    by_values = f"values of {[schema.kind, *schema.outcome_columns.values(), *sorted(schema.columns)]}"
    if schema.patient:
        named = (one + b"\0" + own for one, own in zip(ids, values, strict=True))
        return [View("ids", _digests(ids, salt)), View(f"ids and {by_values}", _digests(named, salt))]
    views = [View(by_values, _digests(values, salt))]
    if content := reader_of(schema, source).digest_of(source):
        views.append(View(f"rows of {content}", _digests(ids, salt)))
    return views


def _images(records: Records, salt: bytes) -> list[View]:
    """Returns the view of the images alone, which holds between studies that read other columns beside them."""
    if records.images is None:
        return []
    each = _digests(map(bytes, digests(records.images)), salt)
    return [View("images", np.add.reduceat(each, records.by_patient()[0]))]


def salted_ids(ids: list[str], salt: bytes) -> Digests:
    return _digests(map(str.encode, ids), salt)


def step_views(patients: Digests, rows: Ints, name: str) -> list[View]:
    """Returns the views of the patients who have so many `rows` left at one step of the patient flow."""
    return [View(name, patients), View(f"records in {name}", patients + rows.astype(np.uint64))]


def _values(records: Records, values: Floats, levels: list[str], salt: bytes) -> Digests:
    """Returns one digest for each patient, of the values in all their records together."""
    recorded, each = ~np.isnan(values), np.zeros(len(values), dtype=np.uint64)
    distinct, places = np.unique(values[recorded], return_inverse=True)
    spelt = (code(levels[int(value)]) if levels else repr(value) for value in distinct.tolist())
    each[recorded] = _digests(map(str.encode, spelt), salt)[places]
    return np.add.reduceat(each, records.by_patient()[0])


def _digests(texts: Iterable[bytes], salt: bytes) -> Digests:
    return np.frombuffer(b"".join(hashlib.blake2b(text, key=salt, digest_size=8).digest() for text in texts), "<u8")
