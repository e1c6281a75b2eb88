"""Sites' galleries, arranged for a page: in a simulation's report, at a real site, or from `fedstudy explain`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fedstudy.explain.pictures.gallery import Gallery, Index, Position, galleries
from fedstudy.files import write_whole
from fedstudy.report.templating import render

PAGE = "pictures.html"
MOST_EXPLAINED = 100  # the page of `fedstudy explain` shows no more images than this


class Shown(NamedTuple):
    png: bytes
    column: str
    caption: str


@dataclass
class Album:
    """The pictures of several galleries, by topic, panel and row."""

    topics: dict[str, dict[str, dict[str, list[Shown]]]] = field(default_factory=dict)
    positions: list[Position] = field(default_factory=list)
    scans: bool = False  # each picture is three slices wide
    last_maps: set[bool | None] = field(default_factory=set)  # whether heat maps were of a network's last map
    signed: bool = True  # False if any heat maps show only where the model looked

    @classmethod
    def of(cls, found: Iterable[tuple[Path, Index]], sites: Sequence[str] = (), arms: Sequence[str] = ()) -> "Album":
        """Collects galleries in the order of these arms and sites, and then of the trials."""

        def place(gallery: tuple[Path, Index]) -> tuple[int, int, int, str]:
            folder, index = gallery
            arm = arms.index(index.arm) if index.arm in arms else -1
            return arm, sites.index(index.site) if index.site in sites else 0, len(folder.name), folder.name

        album = cls()
        for folder, index in sorted(found, key=place):
            album.scans |= index.scans
            album.last_maps.add(index.last_map)
            album.signed &= index.signed
            album.positions += index.positions
            for tile in index.tiles:
                row = album.topics.setdefault(tile.topic, {}).setdefault(tile.panel, {}).setdefault(tile.row, [])
                row.append(Shown((folder / Path(tile.file).name).read_bytes(), tile.column, tile.caption))
        return album


def write_pictures(folder: Path, study: str) -> Path | None:
    """Writes a real site's own page, of every variant under the folder. Returns None if there is none."""
    variants = sorted(path for path in folder.glob("*") if path.is_dir())
    if not variants:
        return None
    albums = {path.name: Album.of(galleries(path)) for path in variants}
    title = f"{study}: this site’s pictures"
    write_whole(folder / PAGE, render("pictures_page.html", title=title, albums=albums, more=0))
    return folder / PAGE


def write_gallery(gallery: Gallery, title: str, path: Path) -> None:
    rows = list(dict.fromkeys(tile.row for tile in gallery.index.tiles))
    first = [tile for tile in gallery.index.tiles if tile.row in rows[:MOST_EXPLAINED]]
    album = Album.of([(gallery.folder, gallery.index.model_copy(update={"tiles": first}))])
    more = len(rows[MOST_EXPLAINED:])
    write_whole(path, render("pictures_page.html", title=title, albums={"": album}, more=more))
