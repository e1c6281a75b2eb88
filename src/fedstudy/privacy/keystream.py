"""The random numbers of differential privacy, from a stream cipher. A usual generator's output betrays its state."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from fedstudy.arrays import Floats, Ints

_NONCE = bytes(12)  # a key serves one stream, so this need not vary
_ONE = np.float64(1).view(np.uint64)


class Draws(NamedTuple):
    """The patients who are drawn in an epoch, in the order of step, trial and patient."""

    trials: Ints
    patients: Ints
    counts: Ints  # [step, trial]: how many there are


def uniforms(keys: Sequence[bytes], count: int) -> Floats:
    """Returns the first numbers [key, count] of each key's stream. They lie strictly between 0 and 1."""
    # Encrypted zeros are ChaCha20's stream. This class is quicker to set up than the bare cipher. Its tag is dropped.
    zeros = bytes(8 * count)
    streams = b"".join([ChaCha20Poly1305(key).encrypt(_NONCE, zeros, None) for key in keys])
    words = np.frombuffer(streams, "<u8").reshape(len(keys), -1)[:, :count]
    # 52 bits make the fraction of a number from 1 to 2. Each result is the middle of one of 2^52 equal cells.
    bits = words >> 12
    bits |= _ONE
    return np.asarray(np.subtract(bits.view(np.float64), 1 - 2.0**-53, out=bits.view(np.float64)))


def poisson_draws(keys: Sequence[bytes], patients: int, steps: int) -> Draws:
    """Takes each patient in each step independently, with probability 1 / steps. Each key is one trial's."""
    # One coin for each step and patient. The waits between heads are geometric, and far fewer than the coins.
    heads, count = np.tile(np.arange(patients), (len(keys), 1)), patients + 3 * math.isqrt(patients)
    while heads[:, -1].min() < steps * patients - 1:
        waits = np.ceil(np.log(uniforms(keys, count)) / math.log1p(-1 / steps)).astype(np.int64)
        heads, count = waits.cumsum(axis=1) - 1, 2 * count
    trials, at = np.nonzero(heads < steps * patients)
    step, drawn = np.divmod(heads[trials, at], patients)
    order, counts = np.argsort(step, kind="stable"), np.bincount(step * len(keys) + trials, minlength=steps * len(keys))
    return Draws(trials[order], drawn[order], counts.reshape(steps, -1))
