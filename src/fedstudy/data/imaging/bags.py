"""A record that holds several images: a whole slide's tiles, or all of a patient's pictures or scans."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Ints, Objects
from fedstudy.data.imaging.cache import Entry, Image
from fedstudy.data.imaging.originals import Files

_AT_ONCE = 20_000  # images whose rows are held in memory on the way to their means


@dataclass(frozen=True, slots=True)
class Bag:
    """Stands where a record's `Image` would. It has no slot, so that no code can take it for one of its images."""

    images: tuple[Image, ...]  # in the order of their digests. There are none if `entry` has a reason
    entry: Entry
    files: Files  # those of one of its images
    row: int
    name: str
    curve: tuple[float, ...] = ()

    @classmethod
    def of(cls, images: Iterable[Image], name: str) -> "Bag":
        own = sorted(images, key=lambda image: (image.entry.digest, image.name))
        digest = _joined([one.entry.digest for one in own])
        unmasked = _joined([one.entry.unmasked or one.entry.digest for one in own])
        entry = Entry(digest, own[0].entry.facts, unmasked=unmasked)
        return cls(tuple(own), entry, own[0].files, min(one.row for one in own), name)

    @classmethod
    def unusable(cls, like: "Image | Bag", entry: Entry, name: str) -> "Bag":
        return cls((), entry, like.files, like.row, name)


def _joined(digests: list[str]) -> str:
    # A bag of one has its image's digest, so that a site sees when pooling changes only a few patients.
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()


def images_of(held: Image | Bag) -> Iterator[Image]:
    """Yields the images of one record, as its site's scanner shows them."""
    if isinstance(held, Image):
        yield held
    else:
        yield from (replace(one, curve=held.curve) for one in held.images) if held.curve else held.images


def are_bags(held: Objects) -> bool:
    return len(held) > 0 and isinstance(held[0], Bag)


def unpacked(held: Objects) -> tuple[Objects, Ints]:
    """Returns these records' images one after another, and how many each record has."""
    if not are_bags(held):
        return held, np.ones(len(held), dtype=np.int64)
    images = np.array([image for one in held.tolist() for image in images_of(one)], dtype=object)
    return images, np.array([len(one.images) for one in held.tolist()], dtype=np.int64)


def mean_rows(held: Objects, rows_of: Callable[[Objects], NDArray[Any]]) -> NDArray[Any]:
    """Returns for each record the mean of the rows, such as embeddings, that `rows_of` gives for its images."""
    if not are_bags(held):
        return rows_of(held)
    means, ends = [], np.cumsum([len(one.images) for one in held.tolist()])
    for some in np.split(held, np.flatnonzero(np.diff(ends // _AT_ONCE)) + 1):
        images, counts = unpacked(some)
        rows = rows_of(images)
        sums = np.add.reduceat(rows, counts.cumsum() - counts, dtype=np.float64)
        means.append((sums / counts[:, None]).astype(rows.dtype))
    return np.concatenate(means)
