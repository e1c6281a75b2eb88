"""Reads the unlabelled images that a saved model is to score."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fedstudy.arrays import Objects
from fedstudy.codes import code
from fedstudy.data.cells import USUAL_GAPS
from fedstudy.data.imaging.class_folders import holding_folders
from fedstudy.data.imaging.listing import dicom_files, is_image, listed
from fedstudy.data.imaging.manifests import (
    Decoding,
    Manifest,
    decoded,
    fault_problems,
    listed_manifest,
    passed_over,
    with_ids,
    written_manifest,
)
from fedstudy.data.imaging.pooled_records import pooled
from fedstudy.data.modalities import PATH
from fedstudy.data.readers.files.layout import rows_named
from fedstudy.data.readers.opt_outs import ROUNDED
from fedstudy.data.readers.parse import Parser, Reading
from fedstudy.data.records import NO_LABEL, Parsed
from fedstudy.data.schema import BY_PATIENT, Schema
from fedstudy.data.source import Source
from fedstudy.problems import Problem, StudyError, listing


def read_new_images(parser: Parser, decoding: Decoding) -> Reading:
    """Reads the unlabelled images of a folder, a manifest or one file. It raises unless all of them are usable."""
    schema, source, path = parser.schema, parser.source, parser.source.location
    if not path.exists():
        raise StudyError(Problem(str(path), "There is no such file or folder.", "Mend the path."))
    alone = False
    if path.is_dir() and not ((schema.kind == "volume" or schema.slides) and dicom_files(path)):
        found = listed(path, schema.kind, bool(schema.slides))
        frame = pd.DataFrame({PATH: [one.as_posix() for one in found.images]}, dtype=str)
        manifest = listed_manifest(path, frame, passed_over(path, found))
    elif path.is_dir() or is_image(path, schema.kind):
        manifest, alone = listed_manifest(path.parent, pd.DataFrame({PATH: [path.name]}, dtype=str)), True
    else:
        owning = [schema.patient or BY_PATIENT, schema.pool_column] * bool(schema.pool)
        manifest = written_manifest(source, parser if decoding.columns else None, owning)
    if decoding.columns and not manifest.written:
        remedy = f"Give a manifest with the columns {listing([PATH, *schema.columns], most=20)}."
        raise StudyError(Problem(str(path), "The model needs columns beside each image.", remedy))
    names = manifest.names(source)
    if not names:
        raise StudyError(Problem(str(path), "The folder holds no image.", "Name a folder, a manifest or one file."))
    if len(names) > decoding.most:
        cause = f"It holds {len(names):,} images, and the limit is {decoding.most:,}."
        raise StudyError(Problem(str(path), cause, "Give fewer."))
    if decoding.masks and not manifest.masks(schema, source):
        cause = "The model was trained on scans that were cut to their masks, and these have none."
        raise StudyError(Problem(str(path), cause, "Give a manifest with the columns `image` and `mask`."))
    owners = None if alone or not schema.pool else _owners(manifest, names, schema, source)
    images, faults = decoded(manifest, list(range(len(names))), parser, decoding)
    if faults:
        raise StudyError(*fault_problems(manifest, faults, ""))
    names = [name.replace("\\", "/") for name in names] if manifest.written else names
    columns = np.full((len(names), len(schema.columns)), np.nan)
    faultless, labels = np.zeros(columns.shape, np.int8), np.full(len(names), NO_LABEL)
    parsed = Parsed(columns, faultless, labels, manifest.table.lines, np.array(names, dtype=object), images=images)
    if decoding.columns:
        own = parser.parse(manifest.table)
        if len(own.lines) != len(names):
            raise StudyError(Problem(manifest.table.name, "Its header is repeated among its rows.", "Keep only one."))
        parsed = replace(parsed, features=own.features, faults=own.faults, values=own.values)
    if not schema.pool or alone:
        return Reading(parsed, None, list(manifest.remarks))
    if owners is None:
        remark = f"The model pools each {schema.pool}'s slides. These have no ids, so each is scored by itself."
        return Reading(parsed, None, [*manifest.remarks, remark])
    parsed, more = pooled(replace(parsed, ids=owners[0], pools=owners[1]), schema, manifest.table.name, labelled=False)
    parsed = parsed.take(np.argsort(parsed.lines))
    each = zip(*(column.tolist() for column in (parsed.ids, parsed.pools) if column is not None), strict=True)
    return Reading(replace(parsed, ids=np.array(list(map("/".join, each)), object)), None, [*manifest.remarks, *more])


def _owners(
    manifest: Manifest, names: list[str], schema: Schema, source: Source
) -> tuple[Objects | None, Objects | None] | None:
    """Returns new images' patient ids and their values of the pooled column, or None for slides that lack those."""
    patient, column = schema.patient or BY_PATIENT, schema.pool_column
    table = with_ids(manifest.table, names, schema.model_copy(update={"patient": patient}), source)
    ids, pools = replace(manifest, table=table).column(source, patient), None
    if column and manifest.written:
        pools = manifest.column(source, column)
    elif column:
        pools = holding_folders(manifest.root, list(map(Path, names)), 0, column)
    if (pools if column else ids) is None:
        if schema.slides:
            return None
        remedy = f'Give a manifest with the column "{column or patient}"'
        remedy += "." if column else ", or a source file with patient_pattern."
        raise StudyError(
            Problem(table.name, f"The model pools each {schema.pool}'s images, and these have none.", remedy)
        )
    for name, texts in ((patient, ids), (column, pools)):
        unclear = [code(text) in USUAL_GAPS or bool(re.fullmatch(ROUNDED, text)) for text in texts or ()]
        if any(unclear):
            cause = f'The column "{name}" is empty, or has lost its last digits, in {rows_named(table.lines[unclear])}.'
            raise StudyError(Problem(table.name, cause, "Fill it in as text, since images are pooled by it."))
    return None if ids is None else np.array(ids, object), None if pools is None else np.array(pools, object)
