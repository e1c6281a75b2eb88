"""Images that are the same picture or scan, however each was saved."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from fedstudy.arrays import Ints, Mask, Objects
from fedstudy.data.imaging.bags import images_of, unpacked
from fedstudy.data.imaging.cache import digests, unmasked_digests
from fedstudy.data.records import Records, Rows
from fedstudy.problems import counted, listing

IN_TRAINING, IN_TWO_CLASSES, AT_OTHER_SITES = "copies_in_training", "copies_in_two_classes", "copies_at_other_sites"
_EXAMPLES = 3


def count_copies(records: Records, splits: Iterable[Sequence[Rows]]) -> dict[str, int]:
    """Counts the copies of images that could flatter or confuse a model. Records without images have no counts.

    Each split is a trial's training, validation and test rows. They are only looked at if there are copies.
    """
    if records.images is None:
        return {}
    images = unpacked(records.images)[0]
    distinct = len(np.unique(unmasked_digests(images))) == len(images)
    leaked = 0 if distinct else max(map(_in_an_earlier_part, splits))
    return {IN_TRAINING: leaked, IN_TWO_CLASSES: in_two_classes(records.images, records.outcome_codes())}


def _in_an_earlier_part(split: Sequence[Rows]) -> int:
    """Counts test records with an image that was trained or validated on, and likewise validation records."""
    train, validation, test = (np.asarray(rows.images) for rows in split)
    return _sharing(validation, _contents(train)) + _sharing(test, _contents(train) | _contents(validation))


def _contents(held: Objects) -> set[bytes]:
    return set(unmasked_digests(unpacked(held)[0]).tolist())


def _sharing(held: Objects, contents: set[bytes]) -> int:
    """Counts the records that hold any of these images."""
    images, counts = unpacked(held)
    found = np.array([digest in contents for digest in unmasked_digests(images).tolist()], dtype=bool)
    return len(np.unique(np.repeat(np.arange(len(held)), counts)[found]))


def repeated_images(images: Objects, labels: Ints) -> Mask:
    """Marks the images that equal an earlier one with the same label. Ids do not matter, since pixels are unique."""
    repeated = np.ones(len(images), dtype=bool)
    repeated[np.unique(np.char.add(digests(images), labels.astype("S")), return_index=True)[1]] = False
    return repeated


def in_two_classes(images: Objects, labels: Ints) -> int:
    """Counts the records whose image is there with another label too."""
    images, counts = unpacked(images)
    own, records = digests(images), np.repeat(np.arange(len(labels)), counts)
    distinct, strata = np.unique(own[~repeated_images(images, labels[records])], return_counts=True)
    return len(np.unique(records[np.isin(own, distinct[strata > 1])]))


def at_other_sites(sites: Mapping[str, Records]) -> dict[str, int]:
    """Counts each site's images that another site holds too. Only a simulation can know this."""
    own = {name: records.images for name, records in sites.items() if records.images is not None}
    holders = Counter(digest for one in own.values() for digest in _contents(one))
    shared = {digest for digest, count in holders.items() if count > 1}
    return {name: _sharing(one, shared) for name, one in own.items()}


def named_copies(sites: Mapping[str, Records]) -> Iterator[str]:
    """Yields a remark that names the files of copies, so it is only for those who hold the files."""
    groups: dict[str, list[str]] = {}
    for records in sites.values():
        for held in () if records.images is None else records.images.tolist():
            # Equal tiles of one slide are no copies of a file.
            for digest, path in {(one.entry.digest, one.files.image) for one in images_of(held)}:
                groups.setdefault(digest, []).append("/".join(path.parts[-3:]))
    if copies := {" = ".join(sorted(names)[:_EXAMPLES]) for names in groups.values() if len(names) > 1}:
        yield f"{counted(len(copies), 'image')} with copies: {listing(sorted(copies), most=_EXAMPLES)}."
