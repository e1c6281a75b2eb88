"""Masks that lie among the images of a folder. Trained on, they would pass for patients."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

MOST_LABELS = 16  # in a mask
_WORDS = frozenset(["mask", "masks", "seg", "segs", "segmentation", "segmentations", "gt", "groundtruth"])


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


def look_like_masks(names: Sequence[str], flat: Sequence[bool]) -> list[str]:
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
