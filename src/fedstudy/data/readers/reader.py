"""Readers, each of which turns one kind of source into records, and the two functions that choose among them."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pydantic import ValidationError

from fedstudy import plugins
from fedstudy.data.imaging import require_imaging, require_slides
from fedstudy.data.imaging.listing import MAX_IMAGES
from fedstudy.data.imaging.manifests import Decoding, read_images
from fedstudy.data.imaging.new_images import read_new_images
from fedstudy.data.imaging.originals import Rendering
from fedstudy.data.readers.files.layout import check_size, no_rows
from fedstudy.data.readers.files.table_file import frame_table, read_frame_as_file, read_table
from fedstudy.data.readers.omop.cdm import opened_cdm
from fedstudy.data.readers.omop.omop_cohort import OmopCohort
from fedstudy.data.readers.parse import Parser, Reading
from fedstudy.data.schema import Schema
from fedstudy.data.source import Source
from fedstudy.problems import Problem, StudyError, listing
from fedstudy.settings import Settings


class Reader(Settings, ABC):
    """Reads one kind of source. Its fields are the keys of [source.options]."""

    @abstractmethod
    def read(self, parser: Parser, decoding: Decoding) -> Reading:
        """Reads `parser.source`, with labels if `parser.labelled`."""

    def read_frame(self, parser: Parser, frame: pd.DataFrame) -> Reading:
        """Reads the records that a Python program holds. Every row is kept, and messages count them from 1."""
        return parser.reading(frame_table(frame, parser.wanted()))

    def problems(self, schema: Schema, source: Source) -> Iterator[Problem]:
        """Yields what is wrong with the keys of [source], without opening the data."""
        for key in schema.modality.unused_keys:
            if getattr(source, key, None):
                yield Problem(key, "This is for images and scans.", "Remove it, or set data.kind.")
        if source.exclude and not schema.patient:
            cause = "This lists patient ids, and the study has no column of them."
            yield Problem("exclude", cause, "Set data.patient, or take those rows out of the file.")

    def discloses(self) -> str:
        """Returns a sentence for the approval if reading does more than open `path`, such as contacting a server."""
        return ""

    def digest_of(self, source: Source) -> str | None:
        """Returns a digest that stays the same only while each row number means the same record, if there is one."""
        if source.path is None or not Path(source.path).is_file():
            return None
        with Path(source.path).open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()


class FileReader(Reader):
    """Reads a table from a text file, a workbook, Parquet, a statistics package's file or a query."""

    def read(self, parser: Parser, decoding: Decoding) -> Reading:
        return parser.reading(read_table(parser.source, parser.wanted()))


class OmopReader(Reader):
    """Makes the study's table from an OMOP CDM, as [data.omop] defines it."""

    def read(self, parser: Parser, decoding: Decoding) -> Reading:
        schema, source = parser.schema, parser.source
        if schema.omop is None:
            cause = "The study does not say how its table is made from a CDM."
            raise StudyError(Problem("source.omop", cause, "Ask for [data.omop] in it, or give a query of your own."))
        with opened_cdm(source) as cdm:
            cohort = OmopCohort(cdm, schema, schema.omop, source, parser.remarks)
            table = cohort.table(parser.origins(), parser.labelled)
        # An empty cell here is known to be a gap, so nobody is asked what it means.
        return replace(parser, source=source.model_copy(update={"missing": [""]})).reading(table)


class TableReader(Reader):
    """The base of a plug-in's reader, which only fetches rows. They are then recoded and checked as a file's are."""

    @abstractmethod
    def fetch(self, path: Path | None, columns: list[str]) -> pd.DataFrame:
        """Returns a row for each record, with those of these columns that the source has. Others are ignored.

        `path` is `source.path`, if that is set. Cells may be text, numbers or missing.
        """

    def read(self, parser: Parser, decoding: Decoding) -> Reading:
        source, name = parser.source, parser.source.location.name
        try:
            frame = self.fetch(Path(source.path) if source.path else None, parser.origins())
        except (StudyError, MemoryError):
            raise
        except Exception as error:
            # The error's own text may quote a patient's values or a password.
            cause = f'The reader "{source.reader}" failed with {type(error).__name__}.'
            raise StudyError(Problem(name, cause, "Check `path` and `options` in the source.")) from None
        check_size(name, *frame.shape)
        if not len(frame):
            raise no_rows(name)
        return parser.reading(frame_table(frame, parser.wanted(), name))


class ImageReader(Reader):
    """Reads pictures or scans from class folders or a manifest."""

    def read(self, parser: Parser, decoding: Decoding) -> Reading:
        require_imaging()
        if parser.schema.slides:
            require_slides()
        return read_images(parser, decoding) if parser.labelled else read_new_images(parser, decoding)

    def read_frame(self, parser: Parser, frame: pd.DataFrame) -> Reading:
        raise StudyError(Problem("data", "This model is for images.", "Give a folder, a manifest or one file."))

    def problems(self, schema: Schema, source: Source) -> Iterator[Problem]:
        """Yields nothing, since images can use every key, and can have ids without a column of them."""
        yield from ()

    def digest_of(self, source: Source) -> None:
        """Returns no digest, since a manifest can stay the same while its files change."""


_USUAL: Mapping[str, type[Reader]] = {"table": FileReader, "image": ImageReader, "volume": ImageReader}


def reader_of(schema: Schema, source: Source) -> Reader:
    """Returns the plug-in's reader that the source names, or else the usual one for the study's kind of data."""
    kind = _USUAL[schema.kind]
    if source.reader and kind is not FileReader:
        cause = f"A plug-in's reader gives the rows of a table, and this study has {schema.modality.title}."
        raise StudyError(Problem("source.reader", cause, "Remove it."))
    if (source.query or source.omop) and (source.reader or kind is not FileReader):
        cause = "A database gives the rows of a table, with no plug-in's reader."
        raise StudyError(Problem("source.omop" if source.omop else "source.query", cause, "Remove it."))
    if source.reader:
        kind = plugins.load("reader", source.reader, TableReader)
    elif source.omop:
        kind = OmopReader
    try:
        return kind.model_validate(source.options)
    except ValidationError as error:
        keys = listing(list(kind.model_fields))
        remedy = f"Its keys are {keys}." if keys else "Remove it, or set `reader` to a reader that has it."
        # Pydantic's `msg` leaves out the value, which may be a password.
        faults = [(".".join(["source.options", *map(str, one["loc"])]), one["msg"]) for one in error.errors()]
        problems = (Problem(key, f"The reader refuses this: {why.rstrip('.')}.", remedy) for key, why in faults)
        raise StudyError(*problems) from None


def read_source(
    schema: Schema,
    source: Source,
    site_column: str | None = None,
    renderings: Collection[Rendering] = (),
    cache: Path | None = None,
) -> Reading:
    """Reads labelled records. Images are decoded into `cache`, in each rendering that the study will ask for."""
    parser = Parser(schema, source, site_column, labelled=True)
    reading = reader_of(schema, source).read(parser, Decoding(renderings, cache))
    # Arrow would keep the memory of the file's text for the whole run.
    pa.default_memory_pool().release_unused()
    return reading


def read_labelled_frame(
    schema: Schema, source: Source, frame: pd.DataFrame, name: str, site_column: str | None = None
) -> Reading:
    """Reads labelled records from a frame that stands in for the source's file. Messages call it `name`."""
    if _USUAL[schema.kind] is not FileReader:
        cause = f"A DataFrame gives the rows of a table, and this study has {schema.modality.title}."
        raise StudyError(Problem("data", cause, "Name a folder or a manifest under `path` in the study."))
    parser = Parser(schema, source, site_column, labelled=True)
    return parser.reading(read_frame_as_file(frame, parser.wanted(), name))


def read_unlabelled(
    schema: Schema,
    source: Source,
    data: pd.DataFrame | str | Path | None,
    renderings: Collection[Rendering] = (),
    cache: Path | None = None,
    masks: bool = False,
    most: int = MAX_IMAGES,
    columns: bool = False,
) -> Reading:
    """Reads the records in `data` for a prediction. With no `data`, they are those that `source` names.

    Images have their names as ids. `masks` says whether the model needs theirs, and over `most` of them are refused.
    `columns` says whether it needs their manifest's columns too.
    """
    if isinstance(data, pd.DataFrame):
        return reader_of(schema, source).read_frame(Parser(schema, source, None, labelled=False), data)
    if data is not None:
        tables = {name: source.place_of(name) for name in source.tables}
        place = {"path": str(Path(data).absolute()), "url": None, "query": None, "tables": tables}
        source = source.model_copy(update=place | {"omop": source.omop and Path(data).is_dir()})
    elif not source.names_data:
        raise StudyError(Problem("DATA", "No records are named.", "Give them, or a source file with a path or a url."))
    return reader_of(schema, source).read(
        Parser(schema, source, None, labelled=False), Decoding(renderings, cache, masks, most, columns)
    )
