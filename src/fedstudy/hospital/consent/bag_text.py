"""What an approval says of whole slides, and of images that are pooled."""

from collections.abc import Iterator

from fedstudy.arrays import Objects
from fedstudy.data.imaging.bags import unpacked
from fedstudy.data.schema import Schema
from fedstudy.problems import counted


def bag_terms(schema: Schema, bags: Objects) -> Iterator[str]:
    if tiling := schema.slides:
        yield (
            f"Each slide is cut here into at most {counted(tiling.most_tiles, 'tile')} of tissue, of {tiling.tile} "
            f"pixels at {tiling.microns_per_pixel:g} microns per pixel. Its label and its other pictures are never "
            "opened, and of its metadata only the resolution and the bounds of the scan are used."
        )
    whose = f'with one value of "{schema.pool}"' if schema.pool_column else "of a patient" if schema.pool else ""
    images = counted(len(unpacked(bags)[0]), "tile" if schema.slides else schema.modality.image)
    joined = f"All {schema.held} {whose} are" if whose else "A slide's tiles are"
    yield f"{joined} one record, and get one prediction. The records hold {images} in all."
