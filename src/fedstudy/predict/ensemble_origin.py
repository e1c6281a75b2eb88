"""What is saved beside an ensemble so that a site can join it later."""

from pathlib import Path

import numpy as np

from fedstudy.arrays import Array
from fedstudy.federation.wire import Message, decode
from fedstudy.models.model import Predictor
from fedstudy.predict.model_folder import BASE, read_files
from fedstudy.predict.model_upgrades import OldOrigin, scrubbed


class Origin(Message):
    base: Predictor
    class_shares: Array  # [1, class], to one digit: they weigh the classes at a site that joins
    fingerprints: dict[str, str]  # those of each copy's site, in the order of the copies
    splits: str


def class_shares(counts: Array) -> Array:
    return np.array([[float(f"{share:.0e}") for share in counts[0] / counts[0].sum()]])


def read_origin(folder: Path) -> Origin:
    """Reads an ensemble's origin. One of format 1 is scrubbed first, since it goes into the next ensemble."""
    kinds: list[type[Origin | OldOrigin]] = [Origin, OldOrigin]
    found = decode((folder / BASE).read_bytes(), kinds)
    if isinstance(found, Origin):
        return found
    card, model, _ = read_files(folder)
    base, shares = scrubbed(card.pipeline, model, found.base), class_shares(found.base.preprocessing["classes"])
    return Origin(base=base, class_shares=shares, fingerprints=found.fingerprints, splits=found.splits)
