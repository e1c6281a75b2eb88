"""The files that a manifest's names stand for. Public collections often list ids, with no suffix and no folder."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from unicodedata import normalize

from fedstudy.data.imaging.listing import is_clutter, named_as_masks, without_suffix
from fedstudy.data.imaging.originals import exists
from fedstudy.problems import Problem, StudyError, listing

_DEEPEST = 2  # folders below the manifest's


def located(root: Path, names: Sequence[str]) -> list[Path]:
    """Returns the file that each name stands for. A name that stands for none is returned as a path anyway."""
    paths = [_spelt(root, name) for name in names]
    lacking = {path for path in paths if not exists(path)}
    known: dict[Path, list[Path]] = {}
    for folder in filter(exists, {path.parent for path in lacking}):
        known |= _by_name(folder, folder.glob("*"))
    # Only if none is found, or another folder's file could stand in for one that is missing.
    if len(lacking) == len(set(paths)) and lacking.isdisjoint(known):
        below = [path for depth in range(1, _DEEPEST + 1) for path in root.glob("*/" * depth + "*")]
        known = _by_name(root, (path for path in below if not any(map(is_clutter, path.relative_to(root).parts))))
    for path in sorted(lacking):
        if len(own := known.get(path, [])) > 1:
            cause = f"It could mean {listing(['/'.join(one.parts[-2:]) for one in own], last='or', most=3)}."
            raise StudyError(Problem(f'The name "{path.name}"', cause, "Give each file's whole path in the manifest."))
    return [known.get(path, [path])[0] if path in lacking else path for path in paths]


def _spelt(root: Path, name: str) -> Path:
    # A manifest from Windows has the other slash, and a Mac writes an accent as a letter of its own.
    spelt = name.replace("\\", "/")
    paths = [root / one for one in dict.fromkeys([spelt, normalize("NFC", spelt), normalize("NFD", spelt)])]
    return next(filter(exists, paths), paths[0]) if len(paths) > 1 else paths[0]


def _by_name(folder: Path, paths: Iterable[Path]) -> dict[Path, list[Path]]:
    """Lists the images under each name that a manifest in this folder could give them."""
    images = sorted(path for path in paths if without_suffix(path.name) != path.name)
    masks, known = named_as_masks(images), dict[Path, list[Path]]()
    for path in images:
        for name in (without_suffix(path.name), path.name):
            known.setdefault(folder / name, []).append(path)
    return {name: [path for path in own if path not in masks] or own for name, own in known.items()}
