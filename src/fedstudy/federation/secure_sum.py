"""A site's half of a secure sum. Each pair of sites agrees on a mask, which one adds and the other subtracts.

A mask derives from the pair's X25519 secret, a random number from each of the two, the attempt's number and the study's
hash. A site takes each attempt's number once, and forgets its random number when it stops, so it never uses a mask
twice. The masks of sites that were shown different studies do not cancel.

Masks cancel exactly because numbers are sent as wide integers. An integer is a few limbs of 48 bits along the first
axis, the lowest first, with the point in the middle. Each limb sits in an int64, so thousands can be added before
anything is carried.
"""

import json
import secrets
from collections.abc import Callable, Collection
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedstudy.arrays import Array, Floats, Ints, State
from fedstudy.codes import code
from fedstudy.federation.failure import RefusedError
from fedstudy.federation.wire import Message

LEAST_SITES = 3  # With only two sites, each could subtract its own part from the total and see the other's.
BITS = 48
FULL = (1 << BITS) - 1
_BLOCK = 1 << 16  # limbs masked at once, so that they stay in the cache

Hex = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Greet(Message):
    """Asks a site for its public key and a new random number."""


class Greeting(Message):
    key: Hex
    nonce: Hex


class Mask(Message):
    """Asks for a task's sums, masked among these sites."""

    task: Array  # its bytes
    attempt: int
    peers: dict[str, Greeting]


class Masked(Message):
    limbs: State  # [limb, ...]


def to_limbs(values: NDArray[Any], limbs: int, terms: int) -> Ints:
    """Turns numbers into wide integers. Raises OverflowError unless `terms` such numbers can be added."""
    numbers = np.asarray(values, dtype=np.float64)
    if not (np.abs(numbers) < 2.0 ** (BITS * limbs // 2 - 1) / terms).all():
        raise OverflowError
    rest, wide = np.rint(np.ldexp(numbers, BITS * limbs // 2)), np.empty((limbs, *numbers.shape), dtype=np.int64)
    # Scaling by a power of two and taking off leading bits are both exact.
    for at in reversed(range(limbs)):
        wide[at] = limb = np.trunc(np.ldexp(rest, -BITS * at))
        rest -= np.ldexp(limb, BITS * at)
    return wide


def carried(wide: Ints) -> Ints:
    """Carries in place, so that every limb is from 0 to FULL. The integers stay the same, modulo their width."""
    for at in range(len(wide) - 1):
        wide[at + 1] += wide[at] >> BITS
    wide &= FULL
    return wide


def from_limbs(wide: Ints) -> Floats:
    sign = np.where(carried(wide)[-1] >> (BITS - 1), -1, 1)
    size, point = carried(wide * sign), BITS * len(wide) // 2
    return np.asarray(sign * sum(np.ldexp(limb.astype(np.float64), BITS * at - point) for at, limb in enumerate(size)))


def public_key(private: bytes) -> str:
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

    return X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw().hex()


class Masker:
    def __init__(
        self, private: bytes | None = None, pin: Callable[[str, str], None] = lambda peer, key: None, study: str = ""
    ) -> None:
        """`pin` is told each peer's name and public key, and may refuse. `study` is the study's hash."""
        self._private, self._pin = private or secrets.token_bytes(32), pin
        self._study = study
        self._greeting: Greeting | None = None
        self._attempt = 0
        self._secrets: dict[str, bytes] = {}

    def greet(self) -> Greeting:
        self._greeting, self._attempt = Greeting(key=public_key(self._private), nonce=secrets.token_hex(32)), 0
        return self._greeting

    def admit(self, site: str, request: Mask, sites: Collection[str], fewest: int) -> None:
        """Refuses, before any work is done, a sum with stale keys or with under `fewest` of the study's `sites`."""
        keys = {peer.key for peer in request.peers.values()}
        if not request.peers.keys() <= set(sites) or not len(request.peers) == len(keys) >= max(fewest, 2):
            raise RefusedError("unmasked")
        if self._greeting is None or request.peers.get(site) != self._greeting or request.attempt <= self._attempt:
            raise RefusedError("stale-keys")
        self._attempt = request.attempt
        for name, peer in request.peers.items():
            if name != site:
                self._pin(name, peer.key)

    def mask(self, site: str, request: Mask, sums: State, limbs: int) -> Masked:
        streams = [
            (self._stream(site, peer, request), np.add if code(site) < code(peer) else np.subtract)
            for peer in request.peers
            if peer != site
        ]
        masked = {}
        for name in sorted(sums):
            try:
                wide = to_limbs(sums[name], limbs, len(request.peers))
            except OverflowError:
                raise RefusedError("overflow") from None
            for start in range(0, wide.size, _BLOCK):
                block = wide.reshape(-1)[start : start + _BLOCK]
                for stream, apply in streams:
                    apply(block, np.frombuffer(stream(bytes(block.nbytes)), dtype="<i8") & FULL, out=block)
            masked[name] = carried(wide)
        return Masked(limbs=masked)

    def _stream(self, site: str, peer: str, request: Mask) -> Callable[[bytes], bytes]:
        from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDF

        key = request.peers[peer].key
        if key not in self._secrets:
            own = X25519PrivateKey.from_private_bytes(self._private)
            self._secrets[key] = own.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(key)))
        nonces = [request.peers[name].nonce for name in sorted((site, peer), key=code)]
        purpose = json.dumps(["fedstudy mask", *nonces, request.attempt, self._study]).encode()
        seed = HKDF(SHA256(), 32, salt=None, info=purpose).derive(self._secrets[key])
        return Cipher(algorithms.ChaCha20(seed, bytes(16)), mode=None).encryptor().update
