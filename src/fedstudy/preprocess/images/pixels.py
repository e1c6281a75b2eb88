"""Reads the preprocessed images of some records from the cache, a batch at a time."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Objects
from fedstudy.cores import cached_property
from fedstudy.data.imaging.bags import are_bags, unpacked
from fedstudy.data.imaging.cache import Image, digests, rendered
from fedstudy.data.imaging.originals import Rendering
from fedstudy.preprocess.preprocess_settings import Preprocess


@dataclass(frozen=True, eq=False)
class Pixels:
    images: Objects
    settings: Preprocess
    box: tuple[int, ...] = ()  # the size in voxels that each scan is padded or cut to, unless each keeps its own
    scored: dict[str, Floats] = field(default_factory=dict)  # outputs that are known, by the weights' digest

    @classmethod
    def alone(cls, image: Image, settings: Preprocess) -> Self:
        """Holds one image. A scan gets a box that just fits it."""
        images = np.array([image])
        return cls(images, settings, rendered(images, settings.rendering())[0].shape if settings.spacing else ())

    @classmethod
    def to_embed(cls, images: Objects, settings: Preprocess) -> Self:
        """Holds images as a frozen network sees them. Scans keep their own sizes, unless a 3D network has a box."""
        size, network = settings.size, settings.network
        return cls(images, settings, tuple(size) if network and network.sees_volumes and isinstance(size, list) else ())

    def __len__(self) -> int:
        return len(self.images)

    @property
    def are_bags(self) -> bool:
        """Whether each row is a bag. Only those of `unpacked` can then be read."""
        return are_bags(self.images)

    @cached_property
    def unpacked(self) -> tuple["Pixels", list[Ints]]:
        """The rows' images one after another, and each row's places among them."""
        images, counts = unpacked(self.images)
        return replace(self, images=images, scored={}), np.split(np.arange(len(images)), counts.cumsum()[:-1])

    @property
    def rendering(self) -> Rendering:
        return self.settings.rendering()

    @property
    def cells(self) -> int:
        """The number of pixels or voxels in one image."""
        return math.prod(self.box) if self.box else self.rendering.size**2

    def batch(self, rows: Ints | slice) -> NDArray[Any]:
        """Returns pictures as uint8 [row, y, x, colour], or scans as float32 [row, x, y, z] in 0 to 1, NaN outside."""
        images = self.images[rows]
        arrays = [
            _bent(array, image.curve) for array, image in zip(rendered(images, self.rendering), images, strict=True)
        ]
        return np.stack(
            [boxed(array, self.box or array.shape) for array in arrays] if self.settings.spacing else arrays
        )

    def one(self, row: int) -> NDArray[Any]:
        return np.asarray(self.batch(slice(row, row + 1))[0])

    def contents(self) -> NDArray[np.bytes_]:
        """Returns a key for each image, which changes whenever its pixels in a batch would."""
        return np.char.add(digests(self.images), [repr((image.curve, self.box)).encode() for image in self.images])


def _bent(array: NDArray[Any], curve: tuple[float, ...]) -> NDArray[Any]:
    if not curve:
        return array
    if array.dtype == np.uint8:
        table = np.interp(np.arange(256), np.linspace(0, 255, len(curve)), curve)
        return np.asarray(np.rint(table * 255).astype(np.uint8)[array])
    return np.asarray(np.interp(array, np.linspace(0, 1, len(curve)), curve))


def boxed(array: NDArray[Any], box: tuple[int, ...], outside: float = np.nan) -> NDArray[np.float32]:
    """Pads or cuts an array to the box, about its centre. A second call with the first shape undoes the move."""
    whole = np.full(box, outside, dtype=np.float32)
    own, theirs = (
        tuple(slice(max(one - other, 0) // 2, max(one - other, 0) // 2 + min(one, other)) for one, other in pairs)
        for pairs in (zip(array.shape, box, strict=True), zip(box, array.shape, strict=True))
    )
    whole[theirs] = array[own]
    return whole
