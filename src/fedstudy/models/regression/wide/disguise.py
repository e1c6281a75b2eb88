"""Changes of a design's columns that leave a penalised fit as it is.

Many gradients tell as much as the rows' products, and with fewer rows than columns they can tell the rows. So sites
change their columns by a secret that they share and the hub lacks, and change only the finished slopes back. A ridge is
the same however the columns are turned. A lasso only allows their order and signs to be changed.
"""

import hashlib
from typing import Protocol

import numpy as np

from fedstudy.arrays import Floats
from fedstudy.models.survival.common_secret import Rotation


class Disguise(Protocol):
    def turned(self, matrix: Floats) -> Floats:
        """Changes a matrix that has a row for each slope."""

    def turned_back(self, matrix: Floats) -> Floats: ...


class Plain:
    def turned(self, matrix: Floats) -> Floats:
        return matrix

    def turned_back(self, matrix: Floats) -> Floats:
        return matrix


class Shuffle:
    def __init__(self, secret: bytes, slopes: int) -> None:
        rng = np.random.default_rng(int.from_bytes(hashlib.sha256(secret).digest()))
        self._order, self._signs = rng.permutation(slopes), np.sign(rng.random((slopes, 1)) - 0.5)

    def turned(self, matrix: Floats) -> Floats:
        return matrix[self._order] * self._signs

    def turned_back(self, matrix: Floats) -> Floats:
        return (matrix * self._signs)[np.argsort(self._order)] + 0.0


class RowSpace:
    """Hides nothing, but saves a site that fits alone time: a ridge's slopes lie in the span of its few rows."""

    def __init__(self, slopes: Floats) -> None:
        self._basis = np.linalg.qr(slopes.T)[0]

    def turned(self, matrix: Floats) -> Floats:
        return np.asarray(self._basis.T @ matrix)

    def turned_back(self, matrix: Floats) -> Floats:
        return np.asarray(self._basis @ matrix)


def secret_disguise(secret: bytes, slopes: int, has_lasso: bool) -> Disguise:
    return Shuffle(secret, slopes) if has_lasso else Rotation(secret, "columns", slopes)
