"""The random numbers of differential privacy, from a stream cipher. A usual generator's output betrays its state."""

import math

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
from scipy.special import ndtri

from fedstudy.arrays import Floats, Ints


class Keystream:
    def __init__(self, key: bytes) -> None:
        # A key serves one stream, so the nonce need not vary.
        self._cipher = Cipher(ChaCha20(key, bytes(16)), mode=None).encryptor()

    def uniform(self, count: int) -> Floats:
        """Returns numbers that lie strictly between 0 and 1."""
        words = np.frombuffer(self._cipher.update(bytes(8 * count)), dtype="<u8")
        return np.asarray(((words >> 12) + 0.5) / 2**52)

    def normal(self, count: int) -> Floats:
        return ndtri(self.uniform(count))

    def poisson_batches(self, patients: int, steps: int) -> list[Ints]:
        """Returns each step's patients, who are taken independently with probability 1 / steps. There may be none."""
        if steps == 1:
            return [np.arange(patients)]
        # One coin for each step and patient. The waits between heads are geometric, and far fewer than the coins.
        heads = np.array([-1])
        while heads[-1] < steps * patients:
            waits = np.ceil(np.log(self.uniform(patients)) / math.log1p(-1 / steps)).astype(np.int64)
            heads = np.append(heads, heads[-1] + waits.cumsum())
        edges = np.searchsorted(heads, patients * np.arange(steps + 1))
        return np.split(heads % patients, edges)[1:-1]
