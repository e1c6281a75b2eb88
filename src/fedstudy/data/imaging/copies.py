"""Images that are the same picture or scan, however each was saved."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from fedstudy.arrays import Ints, Mask, Objects
from fedstudy.data.imaging.cache import digests, unmasked_digests
from fedstudy.data.records import Records
from fedstudy.problems import counted, listing

_EXAMPLES = 3


def repeated_images(images: Objects, labels: Ints) -> Mask:
    """Those that equal an earlier one of their class. Ids do not count: no two patients have the same pixels."""
    repeated = np.ones(len(images), dtype=bool)
    repeated[np.unique(np.char.add(digests(images), labels.astype("S")), return_index=True)[1]] = False
    return repeated


def in_two_classes(images: Objects, labels: Ints) -> int:
    """How many records have an image that another class has too."""
    own = digests(images)
    distinct, strata = np.unique(own[~repeated_images(images, labels)], return_counts=True)
    return int(np.isin(own, distinct[strata > 1]).sum())


def at_other_sites(sites: Mapping[str, Records]) -> dict[str, int]:
    """Each site's images that another holds too. Only a simulation can know."""
    own = {name: unmasked_digests(records.images) for name, records in sites.items() if records.images is not None}
    holders = Counter(digest for one in own.values() for digest in set(one.tolist()))
    return {name: sum(holders[digest] > 1 for digest in one.tolist()) for name, one in own.items()}


def named_copies(sites: Mapping[str, Records]) -> Iterator[str]:
    """With file names, so only for those who hold the files."""
    groups: dict[str, list[str]] = {}
    for records in sites.values():
        for image in () if records.images is None else records.images.tolist():
            groups.setdefault(image.entry.digest, []).append("/".join(image.files.image.parts[-3:]))
    if copies := [" = ".join(sorted(names)[:_EXAMPLES]) for names in groups.values() if len(names) > 1]:
        yield f"{counted(len(copies), 'image')} with copies: {listing(sorted(copies), most=_EXAMPLES)}."
