"""A source of any kind, read for training."""

from collections.abc import Collection
from pathlib import Path

from fedstudy.data.imaging import require_imaging
from fedstudy.data.imaging.cache import usual_folder
from fedstudy.data.imaging.manifests import read_images
from fedstudy.data.imaging.originals import Rendering
from fedstudy.data.readers.files.table_file import read_table
from fedstudy.data.readers.parse import Parser, Reading
from fedstudy.data.schema import Schema
from fedstudy.data.source import Source


def read_source(
    schema: Schema,
    source: Source,
    site_column: str | None = None,
    renderings: Collection[Rendering] = (),
    cache: Path | None = None,
) -> Reading:
    """Images are decoded into `cache`, in each of the renderings that the study will ask for."""
    if schema.kind != "table":
        require_imaging()
        return read_images(schema, source, renderings, cache or usual_folder(), site_column)
    parser = Parser(schema, source, site_column, labelled=True)
    return Reading(parser.parse(read_table(source, parser.wanted())), parser.opted_out, [])
