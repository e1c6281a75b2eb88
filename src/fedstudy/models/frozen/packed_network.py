"""A frozen network as one safetensors file, which holds its weights and, as JSON, its layout. It holds no code."""

import hashlib
import json
import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from filelock import FileLock

from fedstudy.arrays import State
from fedstudy.cores import cached_property
from fedstudy.data.imaging.cache import MAX_DAYS
from fedstudy.files import PARTIAL, write_whole
from fedstudy.problems import Problem, StudyError

KEY = "preprocess.embedding"
LAYOUT = "fedstudy.layout"  # the tensor that holds the JSON
_FOLDER = "networks"


@dataclass(frozen=True)
class Packed:
    layout: dict[str, Any]  # its `library`, what that needs to build it, and the `mean` and `std` of its inputs
    weights: State

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of its layout and weights, which does not depend on how a file orders them."""
        names = sorted(self.weights)
        outline = [(name, self.weights[name].dtype.name, self.weights[name].shape) for name in names]
        digest = hashlib.sha256(json.dumps([self.layout, outline], sort_keys=True).encode())
        for name in names:
            digest.update(self.weights[name].tobytes())
        return digest.hexdigest()

    def content(self) -> bytes:
        layout = np.frombuffer(json.dumps(self.layout, sort_keys=True).encode(), np.uint8)
        return safetensors.numpy.save(self.weights | {LAYOUT: layout})


def from_bytes(content: bytes, digest: str) -> Packed | None:
    """Returns the network in these bytes, if it is the one with this digest."""
    try:
        weights = safetensors.numpy.load(content)
        packed = Packed(json.loads(weights.pop(LAYOUT).tobytes()), weights)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError):
        return None
    return packed if packed.digest == digest else None


def read_packed(path: Path, digest: str) -> Packed | None:
    """Returns the network in this file, unless it is missing, damaged or another."""
    return from_bytes(path.read_bytes(), digest) if path.is_file() else None


def kept_at(cache: Path, digest: str) -> Path:
    """Returns where a cache of images keeps a network."""
    return cache / _FOLDER / f"{digest}.safetensors"


def read_kept(cache: Path, digest: str) -> Packed | None:
    """Returns the network, if the cache has it whole. That counts as using it."""
    with suppress(OSError):
        os.utime(kept_at(cache, digest))
    return read_packed(kept_at(cache, digest), digest)


def keep(cache: Path, packed: Packed) -> None:
    """Stores a network, and deletes those that have not been used for as long as decoded images are kept."""
    path = kept_at(cache, packed.digest)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.parent / ".lock"):
            write_whole(path, packed.content())
            for other in path.parent.glob("*.safetensors"):
                if time.time() - other.stat().st_mtime > MAX_DAYS * 86_400:
                    other.unlink()
    except OSError as error:
        cause = f"A network cannot be stored here: {error.strerror}."
        raise StudyError(Problem(str(cache), cause, "Make room, or set FEDSTUDY_CACHE to a folder.")) from None


def saved_at(model: Path, digest: str) -> Path:
    """Returns where a saved model's folder holds its network."""
    return model / f"network-{digest[:12]}.safetensors"


def save_beside(model: Path, cache: Path, digest: str) -> None:
    """Puts a network from the cache in a model's folder. Neighbouring models share one file where links allow it."""
    path, kept = saved_at(model, digest), kept_at(cache, digest)
    path.unlink(missing_ok=True)
    for source in (*model.parent.glob(f"*/{path.name}"), kept):
        with suppress(OSError):
            os.link(source, path)
            return
    shutil.copyfile(kept, partial := path.with_name(path.name + PARTIAL))
    partial.replace(path)
