"""Reads a source of pictures or scans as rows, each with its image. A file that cannot be decoded is named."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedstudy.arrays import Objects
from fedstudy.codes import code
from fedstudy.data.cells import Cells, texts_of
from fedstudy.data.imaging.cache import Entry, Image, ImageSet, home_of, usual_folder
from fedstudy.data.imaging.class_folders import folder_manifest
from fedstudy.data.imaging.listing import MAX_IMAGES, MOST_LABELS, Listing, is_image, listed, mask_like
from fedstudy.data.imaging.locating import located
from fedstudy.data.imaging.originals import Cut, Files, Rendering
from fedstudy.data.imaging.pooled_records import pooled
from fedstudy.data.imaging.slides.tiles import tiled
from fedstudy.data.modalities import FILE_COLUMNS, IMAGE, MASK, PATH, UNREADABLE
from fedstudy.data.readers.files.layout import Table, Wanted, rows_named
from fedstudy.data.readers.files.table_file import frame_table, read_table
from fedstudy.data.readers.parse import Parser, Reading
from fedstudy.data.records import NO_LABEL
from fedstudy.data.schema import BY_PATIENT, Schema
from fedstudy.data.source import Source
from fedstudy.problems import Problem, StudyError, counted, listing

_MOST_NAMED = 20
_Faults = list[tuple[str, Entry]]  # the images that cannot be used, with their names


@dataclass(frozen=True)
class Manifest:
    """A table with a row for each image."""

    table: Table
    root: Path  # the folder that its paths start from
    written: bool  # whether it is a file, and not a folder's listing
    remarks: tuple[str, ...] = ()

    def column(self, source: Source, *names: str) -> list[str] | None:
        """Returns the texts of the first of these columns that the manifest has."""
        renamed = [origin for name in names if (origin := source.rule(name).origin)]
        for name in renamed or names:
            for at, cells in self.table.columns.items():
                if code(self.table.header[at]) == code(name):
                    return list(cells.by_row())
        if renamed:
            raise StudyError(Problem(self.table.name, f'It has no column "{renamed[0]}".', "Mend its `from`."))
        return None

    def names(self, source: Source) -> list[str]:
        """Returns the name of each row's image."""
        names = self.column(source, *((PATH, IMAGE) if self.written else (PATH,)))
        if names is None:
            remedy = "Name the column of files so, or set `from` in source.columns.path."
            raise StudyError(Problem(self.table.name, 'It has no column "path" or "image".', remedy))
        if len(names) > MAX_IMAGES:
            raise StudyError(Problem(self.table.name, f"It has over {MAX_IMAGES:,} rows.", "List fewer images."))
        return names

    def masks(self, schema: Schema, source: Source) -> list[str] | None:
        names = self.column(source, MASK) if schema.kind == "volume" and self.written else None
        return names if names and any(names) else None

    def paths(self, names: list[str]) -> list[Path]:
        return located(self.root, names) if self.written else [self.root / name for name in names]


class Decoding(NamedTuple):
    """What is asked of a source's images. A table ignores it."""

    renderings: Collection[Rendering] = ()
    cache: Path | None = None
    masks: bool = True  # whether to use the masks that a manifest names
    most: int = MAX_IMAGES
    columns: bool = False  # whether new images need their columns too


def read_images(parser: Parser, decoding: Decoding) -> Reading:
    """Reads labelled images. Those of patients who opted out, and those with no label, are never opened."""
    schema, source, path = parser.schema, parser.source, parser.source.location
    if source.patient_pattern and not schema.patient:  # the ids that it finds need a column
        schema = schema.model_copy(update={"patient": BY_PATIENT})
        parser = replace(parser, schema=schema)
    if source.exclude and not schema.patient:
        cause = "This lists patient ids, and the images have none."
        raise StudyError(Problem("source.exclude", cause, "Set patient_pattern or data.patient."))
    if schema.pool and not (schema.patient or schema.pool_column):
        cause = "This pools each patient's images, and the images have no ids."
        raise StudyError(Problem("data.pool", cause, "Set patient_pattern or data.patient."))
    if path.is_file() and is_image(path, schema.kind):
        raise StudyError(Problem(str(path), "This is one image.", "Name a folder of class folders, or a manifest."))
    manifest = (
        _of_folders(path, schema, source, parser.site_column) if path.is_dir() else written_manifest(source, parser)
    )
    parsed = parser.parse(with_ids(manifest.table, manifest.names(source), schema, source))
    rows = np.searchsorted(manifest.table.lines, parsed.lines[parsed.labels != NO_LABEL]).tolist()
    images = np.full(len(parsed.labels), None, dtype=object)
    images[parsed.labels != NO_LABEL], faults = decoded(manifest, rows, parser, decoding)
    refused = [] if source.skip_unreadable else [(name, entry) for name, entry in faults if entry.reason == UNREADABLE]
    if refused:
        raise StudyError(*fault_problems(manifest, refused, " Or set skip_unreadable = true in its source."))
    remarks = [
        *parser.remarks,
        *manifest.remarks,
        *(f"Left out {problem}" for problem in fault_problems(manifest, faults, "")),
    ]
    parsed = replace(parsed, images=images)
    parsed, more = pooled(parsed, schema, manifest.table.name) if schema.pool else (parsed, [])
    return Reading(parsed, parser.opted_out, [*remarks, *more])


def written_manifest(source: Source, parser: Parser | None, more: Collection[str | None] = ()) -> Manifest:
    wanted = parser.wanted() if parser else Wanted(set())
    files = {code(source.origin(name)) for name in (*FILE_COLUMNS, *more) if name}
    table = read_table(source, replace(wanted, names={*wanted.names, *files}))
    if table.problems and not parser:
        raise StudyError(*table.problems)
    return Manifest(table, Path(str(source.path)).parent, written=True)


def listed_manifest(root: Path, frame: pd.DataFrame, remarks: tuple[str, ...] = ()) -> Manifest:
    """Returns the manifest that a folder stands for. It keeps spaces at the ends of names, which cells would lose."""
    table, names = frame_table(frame, Wanted(set(), everything=True), root.name), frame[PATH].tolist()
    verbatim = Cells(texts_of(names), np.zeros(len(names), bool), np.arange(len(names), dtype=np.int32))
    return Manifest(replace(table, columns=table.columns | {table.header.index(PATH): verbatim}), root, False, remarks)


def _of_folders(root: Path, schema: Schema, source: Source, site_column: str | None) -> Manifest:
    if schema.patient and not source.patient_pattern:
        remedy = "Set patient_pattern to find the id in each file's name, or name a manifest."
        raise StudyError(Problem(str(root), "The study has data.patient, and folders have no columns.", remedy))
    found = listed(root, schema.kind, bool(schema.slides))
    # A manifest or a licence beside the class folders is no surprise.
    remarks = passed_over(root, found._replace(others=[path for path in found.others if len(path.parts) > 1]))
    return listed_manifest(root, folder_manifest(root, found, schema, source, site_column), remarks)


def passed_over(root: Path, found: Listing) -> tuple[str, ...]:
    remarks = []
    for paths, noun, why in ((found.others, "file", "of other kinds"), (found.masks, "mask", "of its pictures")):
        names = listing([os.fsencode(path.as_posix()).decode(errors="replace") for path in paths], most=3)
        remarks += [f"In {root.name}, passed over {counted(len(paths), noun)} {why}: {names}."] * bool(paths)
    return tuple(remarks)


def with_ids(table: Table, names: list[str], schema: Schema, source: Source) -> Table:
    """Adds a column of the ids that `patient_pattern` finds.

    An id is the pattern's first group, or else its whole match. A pattern with a / in it is shown the folders too.
    """
    if not source.patient_pattern:
        return table
    pattern, paths = re.compile(source.patient_pattern), [PurePosixPath(name.replace("\\", "/")) for name in names]
    matches = [pattern.search(str(path) if "/" in pattern.pattern else path.name) for path in paths]
    ids = [match and match[min(pattern.groups, 1)] for match in matches]
    if lacking := [name for name, found in zip(names, ids, strict=True) if not found]:
        cause = f"It finds no id in {counted(len(lacking), 'name')}: {listing(lacking, most=3)}."
        remedy = "Mend it or rename those: without an id, a patient could be in both training and test."
        raise StudyError(Problem(f"{table.name}, patient_pattern", cause, remedy))
    name = source.origin(str(schema.patient))
    others = {at: cells for at, cells in table.columns.items() if code(table.header[at]) != code(name)}
    return replace(table, header=[*table.header, name], columns=others | {len(table.header): Cells.from_objects(ids)})


def decoded(manifest: Manifest, rows: list[int], parser: Parser, decoding: Decoding) -> tuple[Objects, _Faults]:
    """Returns the images of these rows, and their faults."""
    schema, source = parser.schema, parser.source
    names, lines = manifest.names(source), manifest.table.lines
    masks = manifest.masks(schema, source) if decoding.masks else None
    for what, column in (("file", names), ("mask, though others have one,", masks)):
        if column and (blank := [int(lines[row]) for row in rows if not column[row]]):
            cause = f"It names no {what} in {rows_named(blank)}."
            raise StudyError(Problem(manifest.table.name, cause, "Fill it in, or delete the row."))
    own = [names[row] for row in rows]
    outlines = manifest.paths([masks[row] for row in rows]) if masks else []
    cut = Cut(schema.slides, source.microns_per_pixel) if schema.slides else None
    files = [Files(image, mask, cut) for image, mask in zip_longest(manifest.paths(own), outlines)]
    cache, home = decoding.cache or usual_folder(), home_of(source)
    among = ImageSet(schema.kind, files, () if cut else decoding.renderings, cache, home_of(source, bool(cut)))
    if not manifest.written:
        _refuse_masks(manifest, own, among.entries)
    each = [Image(among, slot, int(lines[row]) * manifest.written, name=names[row]) for slot, row in enumerate(rows)]
    images = np.array(tiled(among, each, decoding.renderings, home) if cut else each, object)
    return images, [(one.name, one.entry) for one in images.tolist() if one.entry.reason]


def _refuse_masks(manifest: Manifest, names: list[str], entries: list[Entry]) -> None:
    intensities = (entry.facts.get("intensities", np.inf) for entry in entries)
    scans = [name for name, count in zip(names, intensities, strict=True) if count <= MOST_LABELS]
    if found := scans or mask_like(names, [bool(one.facts.get("flat")) for one in entries]):
        cause = f"Some files hold so few intensities that they must be masks: {listing(found, most=3)}."
        remedy = "List the files in a manifest, under `image` and `mask`."
        remedy = remedy if scans else "Move them out of the folder, or list the pictures in a manifest."
        raise StudyError(Problem(manifest.table.name, cause, remedy))


def fault_problems(manifest: Manifest, faults: _Faults, or_else: str) -> Iterator[Problem]:
    by_cause: dict[tuple[str, str], list[str]] = {}
    for name, entry in faults:
        by_cause.setdefault((entry.cause, entry.remedy), []).append(name)
    for (cause, remedy), names in by_cause.items():
        yield Problem(f"{listing(names, most=_MOST_NAMED)}, of {manifest.table.name}", cause, remedy + or_else)
