"""What the readers of pictures and of scans have in common."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from fedstudy.data.modalities import FILE_COLUMNS as FILE_COLUMNS
from fedstudy.data.modalities import IMAGE as IMAGE
from fedstudy.data.modalities import MASK as MASK
from fedstudy.data.modalities import PATH as PATH
from fedstudy.data.modalities import REASONS as REASONS
from fedstudy.data.modalities import UNREADABLE as UNREADABLE
from fedstudy.data.modalities import Kind

MAX_BYTES = 2_000_000_000


class Files(NamedTuple):
    image: Path
    mask: Path | None = None


class UnusableError(Exception):
    """Its text may be shown at the site, and never elsewhere."""

    def __init__(self, cause: str, remedy: str, reason: str = UNREADABLE) -> None:
        super().__init__(cause)
        self.cause, self.remedy, self.reason = cause, remedy, reason


@dataclass(frozen=True)
class Rendering:
    """The steps that need no fitting, and whose result is cached."""

    window: tuple[float, ...] | None = None
    size: int = 0  # of a picture
    macenko: bool = False
    spacing: tuple[float, ...] = ()  # of a scan
    mask_margin: float = 0.0


class Original(Protocol):
    """A decoded file."""

    def digest(self, masked: bool = True) -> str:
        """Of what it shows, however it was saved."""

    def facts(self) -> dict[str, float]: ...

    def render(self, rendering: Rendering) -> NDArray[Any]: ...


def exists(path: Path) -> bool:
    """Path.exists raises on a name that is too long, or in a folder that may not be opened."""
    return os.path.exists(path)  # noqa: PTH110


def read_original(kind: Kind, files: Files) -> Original:
    """Raises only UnusableError."""
    for path, what in ((files.image, "file"), (files.mask, "mask file")):
        if path and not exists(path):
            raise UnusableError(f"There is no such {what}.", "Mend its path, which is relative to the manifest.")
        if path and path.stat().st_size > MAX_BYTES:
            raise UnusableError(f"The {what} is over {MAX_BYTES / 1e9:g} GB.", "Save a smaller part of it.")
        if path and path.is_file() and not path.stat().st_size:
            raise UnusableError(f"The {what} is empty.", "Copy or export it again.")
    try:
        if kind == "image":
            from fedstudy.data.imaging.pictures.picture_files import read_picture

            return read_picture(files.image)
        from fedstudy.data.imaging.scans.scan_files import read_scan

        return read_scan(files)
    except (UnusableError, MemoryError):
        raise
    except PermissionError:
        raise UnusableError("It cannot be opened.", "Check that you may read it.") from None
    except Exception:
        # Each library fails in its own ways.
        raise UnusableError("It is damaged or cut short.", "Copy or export it again.") from None
