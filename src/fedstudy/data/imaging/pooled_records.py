"""`data.pool`: joins the rows of a patient, or of a slide, into one record.

It is done as a source is read. So every count, split, disclosure rule, score and interval is of patients or slides.
"""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from fedstudy.arrays import Floats, Ints, Objects
from fedstudy.codes import code
from fedstudy.data.imaging.bags import Bag, images_of
from fedstudy.data.imaging.cache import Entry, Image
from fedstudy.data.records import ELIGIBLE, NO_LABEL, Parsed
from fedstudy.data.schema import Schema
from fedstudy.data.site_names import site_code
from fedstudy.problems import Problem, StudyError, counted, listing

_COPY = Entry("", {}, "duplicate")
_EXAMPLES = 3


def pooled(parsed: Parsed, schema: Schema, file: str, labelled: bool = True) -> tuple[Parsed, list[str]]:
    """Returns a row for each patient or slide, and remarks for the site's staff.

    A row with no label, or that does not meet the criteria, stays out of its record. A record that has only such rows,
    or no usable image, remains as one row, and is left out and counted as any other would be.
    """
    assert parsed.images is not None
    groups, names = _groups(parsed)
    counts = (parsed.labels != NO_LABEL) | (not labelled)
    members = [rows[counts[rows]] for rows in groups]
    if problems := list(_disagreements(parsed, schema, file, members)):
        raise StudyError(*problems)
    records = parsed.take(
        np.array(
            [own[0] if len(own) else _furthest(parsed, rows) for rows, own in zip(groups, members, strict=True)], int
        )
    )
    images, seen, copies = np.full(len(groups), None, dtype=object), set[Hashable](), 0
    for at, rows in ((at, rows) for at, rows in enumerate(members) if len(rows)):
        # A value that is written on one of a patient's rows holds for all.
        records.features[at] = np.fmax.reduce(parsed.features[rows])
        if records.values is not None and parsed.values is not None:
            records.values[at] = np.fmax.reduce(parsed.values[rows])
        records.faults[at] = parsed.faults[rows].max(axis=0) * np.isnan(records.features[at])
        held = sorted(parsed.images[rows].tolist(), key=lambda one: (one.entry.reason, one.name))
        usable, kept = [one for one in held if not one.entry.reason], list[Image]()
        # Without labels, as for a prediction, no record may depend on another.
        among = (_site(records, at), *_outcome(records, at)) if labelled else at
        for one in usable:
            key = among, one.entry.digest
            if schema.drop_duplicates and key in seen:
                copies += 1
            else:
                kept += images_of(one)
            seen.add(key)
        fault = _COPY if usable else held[0].entry
        images[at] = Bag.of(kept, names[at]) if kept else Bag.unusable(held[0], fault, names[at])
    apart = sum(len(rows) - len(own) for rows, own in zip(groups, members, strict=True) if len(own))
    remarks = [f"Left out of their records, as copies of other images: {counted(copies, 'image')}."] * bool(copies)
    why = "for having no label or not meeting the criteria"
    remarks += [f"Left out of their records, {why}: {counted(apart, 'image')}."] * bool(apart)
    return replace(records, images=images), remarks


def _site(parsed: Parsed, row: int) -> str:
    return "" if parsed.sites is None else site_code(parsed.sites[row])


def _text(column: Objects | None, row: int) -> str:
    return "" if column is None else code(column[row])


def _outcome(parsed: Parsed, row: int) -> tuple[float, ...]:
    return (int(parsed.labels[row]), *(() if parsed.values is None else parsed.values[row].tolist()))


def _groups(parsed: Parsed) -> tuple[list[Ints], list[str]]:
    """Returns each record's rows and its name, in an order that owes nothing to the file's."""
    found: dict[tuple[str, ...], list[int]] = {}
    for row in range(len(parsed.labels)):
        # Hospitals number their own patients, and a patient's slides may be numbered from 1.
        found.setdefault((_site(parsed, row), _text(parsed.ids, row), _text(parsed.pools, row)), []).append(row)
    groups, named = (
        [np.array(found[key]) for key in sorted(found)],
        parsed.ids if parsed.pools is None else parsed.pools,
    )
    assert named is not None
    return groups, [min(named[rows].tolist()) for rows in groups]


def _furthest(parsed: Parsed, rows: Ints) -> int:
    """Returns the row that gets furthest through the inclusion criteria."""
    if parsed.judged is None:
        return int(rows[0])
    own = parsed.take(rows)
    assert own.judged is not None
    return int(rows[np.lexsort([*own.judged.T, own.unmet, own.unmet == ELIGIBLE])[-1]])


def _disagreements(parsed: Parsed, schema: Schema, file: str, members: list[Ints]) -> Iterator[Problem]:
    several = [rows for rows in members if len(rows) > 1]
    outcome = np.column_stack([parsed.labels, *([] if parsed.values is None else [parsed.values])])
    other = "pool by another column, or remove data.pool"
    judged: list[tuple[str, Floats | Ints, str]] = [
        ("outcome", outcome, f"Give all its images the {schema.pool}'s outcome, {other}."),
        *([] if parsed.parts is None else [("part of the split", parsed.parts, "Put all its images in one part.")]),
        *(
            (f'"{name}"', values, f"Give one value for each {schema.pool}, {other}.")
            for name, values in zip(schema.columns, parsed.features.T, strict=True)
        ),
    ]
    for what, values, remedy in judged:
        if differing := [
            rows for rows in several if (np.fmax.reduce(values[rows]) > np.fmin.reduce(values[rows])).any()
        ]:
            examples = "; ".join(_examples(parsed, differing[:_EXAMPLES], values))
            cause = f"The images of one {schema.pool} differ in their {what}, in {counted(len(differing), 'case')}"
            yield Problem(f"{file}, data.pool", f"{cause}: {examples}.", remedy)


def _examples(parsed: Parsed, records: Iterable[Ints], values: Floats | Ints) -> Iterator[str]:
    assert parsed.images is not None
    for rows in records:
        unlike = rows[np.sort(np.unique(values[rows], axis=0, return_index=True)[1])]
        yield listing([one.name for one in parsed.images[unlike].tolist()], most=_EXAMPLES)
