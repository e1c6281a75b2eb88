"""Every random draw comes from here, so that a run repeats."""

import hashlib
import json

import numpy as np


def salted(seed: int, salt: str) -> int:
    """A seed that only those who know the salt can work out."""
    return int.from_bytes(hashlib.sha256(json.dumps([seed, salt]).encode()).digest()) if salt else seed


def generator(seed: int, *purpose: object) -> np.random.Generator:
    """A stream that depends on the study's seed and the purpose, and on nothing drawn before."""
    digest = hashlib.sha256(json.dumps([seed, *purpose]).encode()).digest()
    # These are the 32-bit words of the number that its first half spells.
    return np.random.Generator(np.random.PCG64(np.frombuffer(digest[15::-1], "<u4")))
