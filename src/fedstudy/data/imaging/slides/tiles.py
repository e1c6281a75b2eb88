"""Turns whole slides into bags of tiles. Where the tiles lie is cached as their pixels are."""

from collections.abc import Collection
from dataclasses import replace

from fedstudy.data.imaging.bags import Bag
from fedstudy.data.imaging.cache import Image, ImageSet
from fedstudy.data.imaging.listing import MAX_IMAGES
from fedstudy.data.imaging.originals import Files, Rendering
from fedstudy.problems import Problem, StudyError


def tiled(surveyed: ImageSet, slides: list[Image], renderings: Collection[Rendering], home: str) -> list[Bag]:
    """Returns a bag for each of the `surveyed` slides. One that is damaged in any of its tiles cannot be used."""
    if (count := sum(len(slide.entry.cells or ()) for slide in slides)) > MAX_IMAGES:
        cause = f"The slides give {count:,} tiles, and the limit is {MAX_IMAGES:,}."
        raise StudyError(Problem("data.slides.most_tiles", cause, "Lower it."))
    files, slots = list[Files](), list[range]()
    for slide in slides:
        cut, cells = slide.files.cut, slide.entry.cells or []
        assert cut
        slots.append(range(len(files), len(files) + len(cells)))
        files += [slide.files._replace(cut=cut._replace(cell=(column, row))) for column, row in cells]
    among, bags = ImageSet(surveyed.kind, files, renderings, surveyed.cache, home), []
    for slide, own in zip(slides, slots, strict=True):
        tiles = [replace(slide, among=among, slot=slot) for slot in own]
        fault = next((one.entry for one in (slide, *tiles) if one.entry.reason), None)
        bags.append(Bag.unusable(slide, fault, slide.name) if fault else Bag.of(tiles, slide.name))
    return bags
