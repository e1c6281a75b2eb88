"""Images that are the same picture or scan, however each was saved."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from fedstudy.arrays import Ints, Mask, Objects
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
    distinct = len(np.unique(unmasked_digests(records.images))) == len(records)
    leaked = 0 if distinct else max(map(_in_an_earlier_part, splits))
    return {IN_TRAINING: leaked, IN_TWO_CLASSES: in_two_classes(records.images, records.outcome_codes())}


def _in_an_earlier_part(split: Sequence[Rows]) -> int:
    """Counts test images that were trained or validated on, and validation images that were trained on."""
    train, validation, test = (unmasked_digests(np.asarray(rows.images)) for rows in split)
    return int(np.isin(validation, train).sum() + np.isin(test, np.concatenate([train, validation])).sum())


def repeated_images(images: Objects, labels: Ints) -> Mask:
    """Marks the images that equal an earlier one with the same label. Ids do not matter, since pixels are unique."""
    repeated = np.ones(len(images), dtype=bool)
    repeated[np.unique(np.char.add(digests(images), labels.astype("S")), return_index=True)[1]] = False
    return repeated


def in_two_classes(images: Objects, labels: Ints) -> int:
    """Counts the records whose image is there with another label too."""
    own = digests(images)
    distinct, strata = np.unique(own[~repeated_images(images, labels)], return_counts=True)
    return int(np.isin(own, distinct[strata > 1]).sum())


def at_other_sites(sites: Mapping[str, Records]) -> dict[str, int]:
    """Counts each site's images that another site holds too. Only a simulation can know this."""
    own = {name: unmasked_digests(records.images) for name, records in sites.items() if records.images is not None}
    holders = Counter(digest for one in own.values() for digest in set(one.tolist()))
    return {name: sum(holders[digest] > 1 for digest in one.tolist()) for name, one in own.items()}


def named_copies(sites: Mapping[str, Records]) -> Iterator[str]:
    """Yields a remark that names the files of copies, so it is only for those who hold the files."""
    groups: dict[str, list[str]] = {}
    for records in sites.values():
        for image in () if records.images is None else records.images.tolist():
            groups.setdefault(image.entry.digest, []).append("/".join(image.files.image.parts[-3:]))
    if copies := [" = ".join(sorted(names)[:_EXAMPLES]) for names in groups.values() if len(names) > 1]:
        yield f"{counted(len(copies), 'image')} with copies: {listing(sorted(copies), most=_EXAMPLES)}."
