"""A site's half of a secure sum. It agrees on a mask with each of its neighbours, which one adds and one subtracts.

A mask derives from the pair's X25519 secret, a random number from each of the two, the attempt's number, the study's
hash and the names of all the sum's sites. A site takes each attempt's number once, and forgets its random number when
it stops, so it never uses a mask twice. The masks of sites that were shown different studies or sums do not cancel.
"""

import json
import secrets
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fedstudy.arrays import State
from fedstudy.federation.failure import RefusedError
from fedstudy.federation.secure_sum import ring
from fedstudy.federation.secure_sum.fixed_point import BLOCK, FULL, add_numbers, blocks, carried
from fedstudy.federation.secure_sum.mask_messages import Greeting, Mask, Masked

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers import CipherContext


def public_key(private: bytes) -> str:
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

    return X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw().hex()


class _Place(NamedTuple):
    """Where a site stands in a sum."""

    among: int
    seal: str
    neighbours: list[str]


class Masker:
    def __init__(
        self, private: bytes | None = None, pin: Callable[[str, str], None] = lambda peer, key: None, study: str = ""
    ) -> None:
        """`pin` is told each peer's name and public key, and may refuse. `study` is the study's hash."""
        self._private, self._pin = private or secrets.token_bytes(32), pin
        self._study = study
        self._greeting: Greeting | None = None
        self._attempt = 0
        self._peers: dict[str, Greeting] = {}  # with this site, in the order that they were told
        self._place: _Place | None = None
        self._secrets: dict[str, bytes] = {}

    def greet(self) -> Greeting:
        self._greeting = Greeting(key=public_key(self._private), nonce=secrets.token_hex(32))
        self._attempt, self._peers, self._place = 0, {}, None
        return self._greeting

    def admit(self, site: str, request: Mask, sites: Collection[str], fewest: int) -> None:
        """Refuses, before any work is done, a sum with stale keys or with under `fewest` of the study's `sites`."""
        current = self._greeting and (request.nonce, request.told) == (self._greeting.nonce, len(self._peers))
        if not current or request.attempt <= self._attempt:
            raise RefusedError("stale-keys")
        self._attempt = request.attempt
        if request.greetings:
            self._meet(site, request.greetings, sites)
        if not 0 < request.among < 1 << len(self._peers) or request.among.bit_count() < max(fewest, 2):
            raise RefusedError("unmasked")
        self._place_in(site, request)

    def _meet(self, site: str, greetings: dict[str, Greeting], sites: Collection[str]) -> None:
        """Every key is pinned, and not only the neighbours', so that none can be forged when they change."""
        peers = self._peers | greetings
        distinct = len({peer.key for peer in peers.values()}) == len(self._peers) + len(greetings) == len(peers)
        if not (distinct and greetings.keys() <= set(sites) and peers.get(site) == self._greeting):
            raise RefusedError("unmasked")
        for name, peer in greetings.items():
            if name != site:
                self._pin(name, peer.key)
        self._peers = peers

    def _place_in(self, site: str, request: Mask) -> _Place:
        if self._place is None or self._place.among != request.among:
            names = [name for at, name in enumerate(self._peers) if request.among >> at & 1]
            if site not in names:
                raise RefusedError("unmasked")
            self._place = _Place(request.among, ring.seal(names).hex(), ring.neighbours(site, names))
        return self._place

    def mask(self, site: str, request: Mask, sums: State, limbs: int) -> Masked:
        """Masks the sums for a request that has been admitted."""
        place = self._place_in(site, request)
        streams = [
            (self._stream(site, peer, request.attempt, place.seal), np.add if site < peer else np.subtract)
            for peer in place.neighbours
        ]
        arrays = [*(np.asarray(sums[name]) for name in sorted(sums)), np.zeros(1)]
        size = sum(array.size for array in arrays)
        low, high = np.empty((limbs, size), np.uint32), np.empty((limbs, size), np.uint16)
        zeros = memoryview(bytes(8 * limbs * min(size, BLOCK)))
        drawn = bytearray(len(zeros) + 16)  # a cipher wants room for one more of its blocks
        for span, numbers in blocks(arrays):
            wide = np.zeros((limbs, len(numbers)), np.int64)
            try:
                add_numbers(wide, numbers, request.among.bit_count())
            except OverflowError:
                raise RefusedError("overflow") from None
            mask = np.frombuffer(drawn, "<i8", wide.size).reshape(wide.shape)
            for stream, apply in streams:
                stream.update_into(zeros[: wide.nbytes], drawn)
                mask &= FULL
                apply(wide, mask, out=wide)
            low[:, span] = carried(wide)
            high[:, span] = wide >> 32
        return Masked(shapes={name: np.shape(array) for name, array in sums.items()}, low=low, high=high)

    def _stream(self, site: str, peer: str, attempt: int, seal: str) -> "CipherContext":
        from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDF

        key = self._peers[peer].key
        if key not in self._secrets:
            own = X25519PrivateKey.from_private_bytes(self._private)
            self._secrets[key] = own.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(key)))
        nonces = [self._peers[name].nonce for name in sorted((site, peer))]
        purpose = json.dumps(["fedstudy mask", *nonces, attempt, self._study, seal]).encode()
        seed = HKDF(SHA256(), 32, salt=None, info=purpose).derive(self._secrets[key])
        return Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor()
