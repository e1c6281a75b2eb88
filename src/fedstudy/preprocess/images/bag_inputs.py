"""Shows a model each image of a record as a row of its own: the record's columns, and then the image's features."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Objects
from fedstudy.data.imaging.bags import unpacked
from fedstudy.data.imaging.cache import digests


def evened(scaled: Floats, factor: Floats, size: float) -> Floats:
    """Keeps the centring of images' scaled features, undoes their `factor`, and gives each image one root mean square.

    The factors were fitted to the records' means, which vary the less the more images a record has. They also magnify
    the features that are mostly 0, by which attention learns its training records by heart.
    """
    centred = np.divide(scaled, factor, out=np.zeros_like(scaled), where=factor > 0)
    return np.asarray(centred * size / np.maximum(np.sqrt(np.square(centred).mean(axis=1, keepdims=True)), 1e-12))


@dataclass(frozen=True)
class EmbeddedBags:
    bags: Objects
    columns: NDArray[np.float32]  # [row, input]
    means: Floats  # [row, feature], unscaled, after the rules on small numbers
    embed: Callable[[Objects], Floats]
    scaled: Callable[[Floats], Floats]

    def of(self, row: int) -> NDArray[np.float32]:
        features = self.embed(unpacked(self.bags[row : row + 1])[0])
        # Where too few patients have a value, the rules have replaced their mean. Their images must not show it either.
        replaced = ~np.isclose(features.mean(axis=0), self.means[row], rtol=1e-9, atol=1e-12)
        features[:, replaced] = self.means[row, replaced]
        return np.hstack([self.columns[[row] * len(features)], self.scaled(features)], dtype=np.float32)

    def contents(self) -> NDArray[np.bytes_]:
        return digests(self.bags)


@dataclass(frozen=True)
class LoneImages:
    """Rows of inputs, each as a bag of one."""

    rows: NDArray[np.float32]

    def of(self, row: int) -> NDArray[np.float32]:
        return self.rows[row : row + 1]

    def contents(self) -> NDArray[np.bytes_]:
        return np.array([row.tobytes() for row in self.rows])
