"""What the readers of pictures and of scans have in common."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from fedstudy.data.imaging.slides.tiling import Tiling
from fedstudy.data.modalities import UNREADABLE


class Cut(NamedTuple):
    """What is wanted of a whole slide: one tile, or with no `cell` the places of all."""

    tiling: Tiling
    stated: float | None = None  # the microns per pixel of a file that gives none
    cell: tuple[int, int] | None = None  # a column and a row of the grid of tiles


class Survey(NamedTuple):
    """The cells of a whole slide that tiles are taken from."""

    cells: list[tuple[int, int]]


class Files(NamedTuple):
    image: Path
    mask: Path | None = None
    cut: Cut | None = None


class UnusableError(Exception):
    """A file cannot be used. The error's text may be shown at the site, and never elsewhere."""

    def __init__(self, cause: str, remedy: str, reason: str = UNREADABLE) -> None:
        super().__init__(cause)
        self.cause, self.remedy, self.reason = cause, remedy, reason


@dataclass(frozen=True)
class Rendering:
    """The steps that need no fitting, and whose result is cached."""

    window: tuple[float, ...] | None = None
    size: int = 0  # of a picture
    stains: str | None = None  # the method that normalises them
    spacing: tuple[float, ...] = ()  # of a scan
    mask_margin: float = 0.0


class Original(Protocol):
    """A decoded file."""

    def digest(self, masked: bool = True) -> str:
        """Returns a digest of what the file shows, however it was saved."""

    def facts(self) -> dict[str, float]: ...

    def render(self, rendering: Rendering) -> NDArray[Any]: ...


def exists(path: Path) -> bool:
    """Says whether a path exists. Path.exists would raise on a name that is too long, or in a closed folder."""
    return os.path.exists(path)  # noqa: PTH110
