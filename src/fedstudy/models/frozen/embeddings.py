"""The features that a frozen network gives a site's images. Each is computed once, and then read from the cache."""

import hashlib
import json
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedstudy.arrays import Floats, Objects
from fedstudy.data.imaging.bags import are_bags, images_of, mean_rows
from fedstudy.data.imaging.cache import FORMAT, Image, ImageSet
from fedstudy.data.imaging.embedding_cache import Embedding, store, stored
from fedstudy.models.frozen.packed_network import kept_at
from fedstudy.preprocess.images.augment import Copy
from fedstudy.preprocess.preprocess_settings import Preprocess

_RECIPE = 1  # raise it when the same settings come to give other features
_LIBRARIES = ("torch", "pillow", "simpleitk")
_AT_ONCE = 64  # images, after which their features are stored


class _Known(NamedTuple):
    """The features that one recipe has given one source's images."""

    among: ImageSet
    recipe: str
    network: Path
    by_digest: dict[str, Embedding]


def embeddings_of(
    images: Objects, settings: Preprocess, network: Path | None = None, copy: Copy | None = None
) -> Floats:
    """Returns the unscaled features [row, feature] of these images, such as `Rows.images`. A bag has their mean.

    `settings` is an arm's [preprocess], with a pinned network. That is in the images' cache, unless `network` names it.
    With a `copy`, they are the features of the images' augmented copies.
    """
    if are_bags(images):
        return _of_bags(images, settings, network, copy)
    assert settings.network, "`pinned` comes before anything is embedded"
    each = list(zip(images.tolist(), _known(images, settings, network, copy), strict=True))
    lacking: dict[tuple[ImageSet, str], tuple[_Known, dict[str, Image]]] = {}
    for image, known in each:
        if image.entry.digest not in known.by_digest:
            lacking.setdefault(known[:2], (known, {}))[1][image.entry.digest] = image
    for known, own in lacking.values():
        _embed(list(own.values()), known, settings, copy)
    rows = [known.by_digest[image.entry.digest] for image, known in each]
    return np.array(rows, dtype=np.float64).reshape(len(rows), settings.network.features)


def _of_bags(bags: Objects, settings: Preprocess, network: Path | None, copy: Copy | None) -> Floats:
    """Remembers each mean, since every pass of a fit asks again, and a slide has thousands of tiles."""
    firsts = np.array([next(images_of(bag)) for bag in bags.tolist()], dtype=object)
    each = zip(bags.tolist(), _known(firsts, settings, network, copy), strict=True)
    places = [
        (known.among.remembered.setdefault(f"means by {known.recipe}", {}), bag.entry.digest) for bag, known in each
    ]
    if lacking := [at for at, (means, digest) in enumerate(places) if digest not in means]:
        found = mean_rows(bags[lacking], lambda images: embeddings_of(images, settings, network, copy))
        for (means, digest), mean in zip((places[at] for at in lacking), found, strict=True):
            means[digest] = mean
    return np.array([means[digest] for means, digest in places])


def are_embedded(images: Objects, settings: Preprocess, copy: Copy | None = None) -> bool:
    each = zip(images.tolist(), _known(images, settings, None, copy), strict=True)
    return all(image.entry.digest in known.by_digest for image, known in each)


def _known(images: Objects, settings: Preprocess, network: Path | None, copy: Copy | None) -> Iterator[_Known]:
    """Yields where each image's features belong. A simulated scanner changes the pixels, and so the recipe."""
    from fedstudy.models.frozen.embedder import device_of

    assert settings.network
    found: dict[tuple[ImageSet, tuple[float, ...]], _Known] = {}
    for image in images.tolist():
        if (key := (image.among, image.curve)) not in found:
            among, path = image.among, network or kept_at(image.among.cache, settings.network.sha256)
            recipe = f"{recipe_of(settings, image.curve)} on {device_of(settings, path)}" + (
                f", {copy}" if copy else ""
            )
            if recipe not in among.remembered:
                among.remembered[recipe] = stored(among.folder, recipe)
            found[key] = _Known(among, recipe, path, among.remembered[recipe])
        yield found[key]


def recipe_of(settings: Preprocess, curve: tuple[float, ...] = ()) -> str:
    """Returns a digest of all that an image's features depend on, besides its file and the device."""
    assert settings.network
    shown = settings.model_dump(include={"size", "normalise", "slices", "network"})
    parts = [_RECIPE, FORMAT, shown, repr(settings.rendering()), curve, _versions(settings.network.library)]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


@cache
def _versions(library: str) -> list[str]:
    return [version(name) for name in (library, *_LIBRARIES)]


def _embed(images: list[Image], known: _Known, settings: Preprocess, copy: Copy | None) -> None:
    from fedstudy.models.frozen.embedder import Embedder

    embedder = Embedder(settings, known.network)
    for some in (images[first : first + _AT_ONCE] for first in range(0, len(images), _AT_ONCE)):
        found = dict(zip((image.entry.digest for image in some), embedder.of(some, copy), strict=True))
        store(known.among.folder, known.recipe, found)
        known.by_digest.update(found)
