"""Opens a picture or a scan, and imports the libraries for it only then."""

from fedstudy.data.imaging.listing import SLIDES
from fedstudy.data.imaging.originals import Files, Original, Survey, UnusableError, exists
from fedstudy.data.modalities import Kind

MAX_BYTES = 2_000_000_000


def read_original(kind: Kind, files: Files) -> Original | Survey:
    """Decodes one record's files. Whatever is wrong with them is raised as an UnusableError."""
    if not files.cut and files.image.name.lower().endswith(SLIDES):
        raise UnusableError("It is a whole slide.", "To cut it into tiles, the study needs slides = true in [data].")
    for path, what in ((files.image, "file"), (files.mask, "mask file")):
        if path and not exists(path):
            raise UnusableError(f"There is no such {what}.", "Mend its path, which is relative to the manifest.")
        if path and not files.cut and path.stat().st_size > MAX_BYTES:
            raise UnusableError(f"The {what} is over {MAX_BYTES / 1e9:g} GB.", "Save a smaller part of it.")
        if path and path.is_file() and not path.stat().st_size:
            raise UnusableError(f"The {what} is empty.", "Copy or export it again.")
    try:
        if files.cut:
            from fedstudy.data.imaging.slides.slide_files import read_tile, survey

            return (read_tile if files.cut.cell else survey)(files.image, files.cut)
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
