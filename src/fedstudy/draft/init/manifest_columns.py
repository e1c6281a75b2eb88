"""Whether a table is a manifest, and which of its columns name the files."""

import re
from pathlib import Path
from typing import NamedTuple

from fedstudy.data.imaging.listing import dicom_files, is_image, is_slide, without_suffix
from fedstudy.data.imaging.locating import located
from fedstudy.data.modalities import IMAGE, PATH, Kind
from fedstudy.draft import names
from fedstudy.draft.whole_tables import File
from fedstudy.problems import StudyError

_FILES = re.compile(r"\b(image|img|picture|photo|scan|slide|file|path)s?(name|path|id)?\b")
_MASKS = re.compile(r"\b(mask|seg|segmentation|roi|label)s?(name|path|file)?\b")
_SAMPLE = 20
_FEW_COLUMNS = 3  # as in a list of ids and labels


class Listed(NamedTuple):
    kind: Kind
    images: str  # the column
    masks: str | None


def files_listed(file: File, folder: Path) -> Listed | None:
    kinds = {key: kind for key in file.columns if (kind := _kind(file, key, folder))}
    masks = [key for key in kinds if _MASKS.search(names.words_of(file.spellings[key]))]
    images = next((key for key in (PATH, IMAGE, *kinds) if key in kinds and key not in masks), None)
    if images is None:
        return None
    mask = file.spellings[masks[0]] if masks and kinds[images] == "volume" else None
    return Listed(kinds[images], file.spellings[images], mask)


def _kind(file: File, key: str, folder: Path) -> Kind | None:
    texts = [text for text in file.columns[key].cells.texts[:_SAMPLE].to_pylist() if text]
    declared = key in (PATH, IMAGE)
    # A table of measurements may lie beside pictures that are named by its ids.
    named = declared or bool(_FILES.search(names.words_of(file.spellings[key])))
    likely = named or len(file.columns) <= _FEW_COLUMNS or any(without_suffix(text) != text for text in texts)
    distinct = 2 * len(file.columns[key].cells.texts) > len(file.table.lines)
    if not declared and not (likely and distinct):
        return None
    try:
        paths = located(folder, texts)
        # Under another name, a column must show that its files are there.
        if not declared and 2 * sum(path.exists() for path in paths) <= len(paths):
            return None
        series = [path for path in paths if path.is_dir() and (declared or dicom_files(path))]
    except StudyError:
        if named:
            raise
        return None
    except (OSError, ValueError):
        # Free text can be too long for a file's name.
        return None
    if any(map(is_slide, series)):
        return "image"
    if series or any(is_image(path, "volume") and not is_image(path, "image") for path in paths):
        return "volume"
    return "image" if any(is_image(path, "image") for path in paths) else None


def grouping(file: File, taken: set[str]) -> str | None:
    """Returns a column of ids that images share, such as a lesion's. The coarsest is the nearest to a patient."""
    counts = {
        file.spellings[key]: int(seen.filled.sum())
        for key, seen in file.columns.items()
        if key not in taken and names.is_id(file.spellings[key]) and seen.filled.all()
    }
    rows = len(file.table.lines)
    shared = [name for name, count in counts.items() if max(rows / 20, 5) < count < rows]
    return min(shared, key=counts.__getitem__, default=None)
