"""Sorts a folder's files into pictures, scans and masks. Trained on, masks would pass for patients."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fedstudy.data.modalities import Kind
from fedstudy.problems import Problem, StudyError, listing

MAX_IMAGES = 2_000_000
_RARER = (".gif", ".webp", ".jp2", ".pgm", ".ppm")
_PICTURES = (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".bmp", ".dcm", ".dicom", ".ima", *_RARER)
SLIDES = (".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".svslide", ".vms", ".vmu", ".czi")
_TIFFS = (".tif", ".tiff", ".btf")
# Listed, so that they are refused by name and not passed over.
_OTHER_SLIDES = (".isyntax", ".vsi", ".qptiff", ".kfb", ".sdpc")
_OTHER_PICTURES = (".heic", ".avif", *SLIDES, *_OTHER_SLIDES)
_DICOM_SLIDE = b"1.2.840.10008.5.1.4.1.1.77.1.6"
_LEAST_SLIDE = 1_024  # pixels a side
_SCANS = (".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd")
_FIRST_GROUPS = (b"\0\0", b"\2\0", b"\x08\0", b"\0\x08")
_CLUTTER = frozenset(["thumbs.db", "ehthumbs.db", "desktop.ini", "dicomdir", "__macosx", "@eadir", "icon\r"])
# What Python makes of a name's bytes that are not UTF-8, as from a zip file made on Windows.
_UNDECODED = re.compile("[\udc80-\udcff]")
MOST_LABELS = 16  # in a mask
_WORDS = frozenset(["mask", "masks", "seg", "segs", "segmentation", "segmentations", "gt", "groundtruth"])


class Listing(NamedTuple):
    images: list[Path]  # relative to the folder, in the order of their paths
    others: list[Path]
    masks: list[Path]  # of the pictures


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.casefold() in _CLUTTER


def is_dicom(path: Path) -> bool:
    """Recognises a DICOM file by its content, since scanners give these files any name."""
    with path.open("rb") as file:
        start = file.read(1_024)
    # With no preamble, a file opens on a tag of its first groups, and soon names its class.
    return start[128:132] == b"DICM" or (start[:2] in _FIRST_GROUPS and b"1.2.840.10008." in start)


def without_suffix(name: str) -> str:
    """Removes a name's suffix if it is that of a picture or a scan."""
    suffix = next((one for one in _SCANS + _PICTURES + SLIDES if name.lower().endswith(one)), "")
    return name[: len(name) - len(suffix)]


def dicom_files(folder: Path) -> list[Path]:
    files = (path for path in sorted(folder.iterdir()) if path.is_file() and not is_clutter(path.name))
    return [path for path in files if path.suffix.lower() == ".dcm" or is_dicom(path)]


def is_image(path: Path, kind: Kind) -> bool:
    """Says whether a single file is a picture or a scan, whichever `kind` asks for."""
    names = _PICTURES + _TIFFS + _OTHER_PICTURES if kind == "image" else _SCANS
    return path.name.lower().endswith(names) or (path.is_file() and is_dicom(path))


def is_slide(path: Path) -> bool:
    """Says whether a file, or a folder of DICOM files, is a whole slide and not a picture or a scan."""
    import tifffile

    try:
        if path.name.lower().endswith(_TIFFS):
            with tifffile.TiffFile(path) as file:
                page = file.pages.first
                is_pyramid = len(file.pages) > 1 or bool(page.subifds)
                return page.is_tiled and max(page.imagewidth, page.imagelength) >= _LEAST_SLIDE * (
                    1 if is_pyramid else 8
                )
        if path.name.lower().endswith(SLIDES + _OTHER_SLIDES):
            return True
        with (dicom_files(path)[0] if path.is_dir() else path).open("rb") as content:
            return _DICOM_SLIDE in content.read(1_024)
    except (OSError, IndexError, ValueError):
        return False


def listed(folder: Path, kind: Kind, slides: bool = False) -> Listing:
    """Sorts all the files below a folder into images, masks and others. A folder of DICOM files is one scan or slide.

    With `slides`, pictures are among the others, since one beside a slide is likely to be of its label.
    """
    found = Listing([], [], [])
    has_series, folders, count = kind == "volume" or slides, [], 0
    for inner, names in _walk(folder):  # counted first, since sorting so many would take minutes
        folders.append((inner, names))
        _check_count(folder, count := count + len(names) * (not has_series))
    for inner, names in folders:
        slices = set(dicom_files(inner)) if has_series else set()
        found.images.extend([inner.relative_to(folder)] if slices else [])
        for path in (inner / name for name in names if inner / name not in slices):
            wanted = path.name.lower().endswith(SLIDES + _OTHER_SLIDES + _TIFFS) if slides else is_image(path, kind)
            (found.images if wanted else found.others).append(path.relative_to(folder))
        _check_count(folder, len(found.images) + len(found.others))
    if odd := [path.as_posix() for path in found.images if _UNDECODED.search(str(path))]:
        shown = listing([os.fsencode(name).decode(errors="replace") for name in odd], most=3)
        raise StudyError(Problem(str(folder), f"Some names are not in UTF-8: {shown}.", "Rename those files."))
    masks = named_as_masks(found.images) if kind == "image" else set()
    return Listing(sorted(set(found.images) - masks, key=Path.as_posix), sorted(found.others), sorted(masks))


def _check_count(folder: Path, files: int) -> None:
    if files > MAX_IMAGES:
        raise StudyError(Problem(str(folder), f"It holds over {MAX_IMAGES:,} files.", "Name a smaller folder."))


def _walk(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    def refuse(error: OSError) -> None:
        raise StudyError(Problem(str(error.filename), "This folder cannot be opened.", "Check that you may read it."))

    for name, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        inner = Path(name)
        # A link to a folder above would never end.
        above = {inner.resolve(), *(parent.resolve() for parent in inner.parents)}
        folders[:] = [one for one in folders if not is_clutter(one) and (inner / one).resolve() not in above]
        # A MIRAX slide has a folder of its own name.
        folders[:] = [one for one in folders if f"{one}.mrxs" not in files]
        yield inner, [file for file in files if not is_clutter(file)]


def _words(name: str) -> tuple[str, ...]:
    return tuple(word.casefold() for word in re.findall(r"\d+|[A-Z]?[a-z]+|[^\W\d_]+", name))


def named_as_masks(paths: Iterable[Path]) -> set[Path]:
    """Finds masks by name: 1_mask.png beside 1.png, or a file in masks/ whose name images/ has too."""
    stems = {path: _words(path.stem) for path in paths}
    beside = {(path.parent, stem) for path, stem in stems.items()}
    pictures = (path for path in stems if path.parent.name.casefold() not in _WORDS)
    near = {(folder, stems[path]) for path in pictures for folder in path.parents[:2]}
    found = set()
    for path, stem in stems.items():
        # The picture's name stands before the word, or after it if the word comes first.
        bare = [stem[:at] or stem[1:] for at, word in enumerate(stem) if word in _WORDS]
        # At the top, a folder called so is a class.
        apart = path.parent.name.casefold() in _WORDS and len(path.parts) > 2
        if any((path.parent, one) in beside for one in bare) or (
            apart and any((path.parents[1], one) in near for one in (stem, *bare))
        ):
            found.add(path)
    return found


def mask_like(names: Sequence[str], flat: Sequence[bool]) -> list[str]:
    """Returns the `flat` pictures, those with a few colours on black, whose names or number suggest masks too."""
    if not any(flat):
        return []
    paths = [Path(name) for name in names]
    others = {(path.parent.parts[:1], _words(path.stem)) for path, own in zip(paths, flat, strict=True) if not own}
    counts = Counter((path.parent.parts[:1], own) for path, own in zip(paths, flat, strict=True))

    def agrees(path: Path) -> bool:
        stem, top = _words(path.stem), path.parent.parts[:1]
        shorter = [part for at in range(len(stem)) for part in (stem[: at + 1], stem[at:])]
        paired = any((top, part) in others for part in shorter)
        about_half = bool(top) and counts[top, False] / 2 <= counts[top, True] <= counts[top, False] * 4
        return paired or about_half or not _WORDS.isdisjoint(_words(str(path)))

    return [name for name, path, own in zip(names, paths, flat, strict=True) if own and agrees(path)]
