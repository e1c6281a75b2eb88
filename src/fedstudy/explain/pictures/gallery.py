"""A folder of PNG files, with gallery.json to say where each belongs on a page."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel

from fedstudy.federation.wire import Message
from fedstudy.files import write_whole
from fedstudy.problems import Problem, StudyError

if TYPE_CHECKING:
    from PIL.Image import Image

FORMAT = 1
INDEX = "gallery.json"
PICTURES = "pictures"  # the folder of galleries, in a results folder or a kit

Topic = Literal["samples", "slices", "augmentation", "shift", "telling", "explanations", "hits"]


class Drawn(Message):
    """An empty reply, since the pictures stay at the site."""


class Tile(BaseModel):
    topic: Topic
    panel: str
    row: str
    column: str = ""
    caption: str = ""
    file: str = ""


class Position(BaseModel):
    """A tumour's centre, as shares of the way to the scan's right, front and top."""

    label: int
    x: float
    y: float
    z: float


class Index(BaseModel):
    format: int = FORMAT
    site: str
    scans: bool
    arm: str = ""
    last_map: bool | None = None  # whether its heat maps are of the network's last map. 0.1.0 did not say
    signed: bool = True  # False if its heat maps show only where the model looked
    tiles: list[Tile] = []
    positions: list[Position] = []


@dataclass
class Gallery:
    folder: Path
    index: Index

    def add(self, picture: "Image", topic: Topic, panel: str, row: str, column: str = "", caption: str = "") -> Path:
        # Files are numbered, since a name could be a patient's.
        path = self.folder / f"{len(self.index.tiles) + 1}.png"
        self.folder.mkdir(parents=True, exist_ok=True)
        picture.save(path)
        self.index.tiles.append(Tile(topic=topic, panel=panel, row=row, column=column, caption=caption, file=path.name))
        return path

    def close(self) -> None:
        write_whole(self.folder / INDEX, self.index.model_dump_json(indent=1))


def galleries(folder: Path) -> Iterator[tuple[Path, Index]]:
    """Yields the folder and index of each gallery, for every site under this folder."""
    for path in sorted(folder.glob(f"*/*/{INDEX}")):
        try:
            fields = json.loads(path.read_bytes())
            if fields["format"] > FORMAT:
                raise StudyError(Problem(str(path), "A newer fedstudy wrote this.", "Upgrade fedstudy."))
            index = Index.model_validate(fields)
        except (ValueError, KeyError, TypeError):
            raise StudyError(Problem(str(path), "This is damaged.", "Restore it, or delete its folder.")) from None
        # Pictures may have been deleted before the folder was shared.
        index.tiles = [tile for tile in index.tiles if (path.parent / Path(tile.file).name).is_file()]
        yield path.parent, index
