"""A secret that the sites share and the hub lacks, with which they turn a matrix before it is added up.

The hub then gets the total's cross products, which no rotation changes, and none of its rows. The secret is agreed in
two totals. In the first, each site fills its own row with a public key. In the second, the first of those sites fills
every row with the secret, sealed for that row's key.
"""

import hashlib
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats
from fedstudy.federation.secure_sum import public_key

KEY_BYTES = 32
LEAST_ROWS = 64  # a shorter matrix is padded to this, so that there are many ways to turn it
_SHUFFLES = 3

Keys = NDArray[np.uint8]  # [site, byte], with zeros for a site that has no rows


@dataclass(frozen=True)
class KeyHolder:
    place: int
    private: bytes

    def offered(self, sites: int) -> Keys:
        keys = np.zeros((sites, KEY_BYTES), dtype=np.uint8)
        keys[self.place] = list(bytes.fromhex(public_key(self.private)))
        return keys

    def sealed(self, public: Keys) -> Keys:
        keys, holders = np.zeros_like(public), np.flatnonzero(public.any(axis=1))
        if self.place == holders[0]:
            secret = np.frombuffer(hashlib.sha256(b"common secret" + self.private).digest(), np.uint8)
            keys[holders] = [secret ^ _agreed(self.private, public[place].tobytes()) for place in holders]
        return keys

    def opened(self, public: Keys, sealed: Keys) -> bytes:
        first = public[public.any(axis=1).argmax()]
        return bytes(sealed[self.place] ^ _agreed(self.private, first.tobytes()))


@lru_cache(maxsize=4096)
def _agreed(private: bytes, public: bytes) -> NDArray[np.uint8]:
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

    shared = X25519PrivateKey.from_private_bytes(private).exchange(X25519PublicKey.from_public_bytes(public))
    return np.frombuffer(hashlib.sha256(shared).digest(), np.uint8)


class Rotation:
    """Shuffles a matrix's rows, flips their signs and mixes them by a cosine transform, several times over."""

    def __init__(self, secret: bytes, purpose: str, rows: int) -> None:
        rng = np.random.default_rng(int.from_bytes(hashlib.sha256(secret + purpose.encode()).digest()))
        self._rows = rows
        self._shuffles = [(rng.permutation(rows), np.sign(rng.random((rows, 1)) - 0.5)) for _ in range(_SHUFFLES)]

    def turned(self, matrix: Floats) -> Floats:
        from scipy.fft import dct

        matrix = np.vstack([matrix, np.zeros((self._rows - len(matrix), matrix.shape[1]))])
        for order, signs in self._shuffles:
            matrix = dct(matrix[order] * signs, axis=0, norm="ortho")
        return matrix

    def turned_back(self, matrix: Floats) -> Floats:
        from scipy.fft import idct

        for order, signs in reversed(self._shuffles):
            matrix = (idct(matrix, axis=0, norm="ortho") * signs)[np.argsort(order)]
        return matrix
