"""Keeps one source's embeddings on disk, each under the digest of its image, so that a new image costs only its own.

SQLite makes every write whole, so a crash or a second process leaves the rest as it was.
"""

import sqlite3
import zlib
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from fedstudy.problems import Problem, StudyError

T = TypeVar("T")
Embedding = NDArray[np.float32]

_FILE = ".embeddings"  # the dot keeps it when the source is decoded again
_TABLE = "CREATE TABLE IF NOT EXISTS embeddings (recipe, image, features, crc, PRIMARY KEY (recipe, image))"
_WAIT = 600  # seconds for another process's write


def stored(folder: Path, recipe: str) -> dict[str, Embedding]:
    """Returns what one recipe has made, by the image's digest. A damaged one counts as absent."""
    query = "SELECT image, features, crc FROM embeddings WHERE recipe = ?"
    rows = _with_cache(folder, lambda cache: cache.execute(query, [recipe]).fetchall())
    whole = ((image, own) for image, own, crc in rows if isinstance(own, bytes) and zlib.crc32(own) == crc)
    return {image: np.frombuffer(own, np.float32) for image, own in whole}


def store(folder: Path, recipe: str, embeddings: Mapping[str, Embedding]) -> None:
    rows = [(recipe, image, own.tobytes(), zlib.crc32(own.tobytes())) for image, own in embeddings.items()]
    _with_cache(folder, lambda cache: cache.executemany("REPLACE INTO embeddings VALUES (?, ?, ?, ?)", rows))


def keep_only(folder: Path, images: Collection[str]) -> None:
    """Erases the embeddings of every other image, such as those of a patient who has opted out."""

    def erase(cache: sqlite3.Connection) -> None:
        cache.create_function("is_gone", 1, lambda image: image not in images)
        cache.execute("DELETE FROM embeddings WHERE is_gone(image)")

    if (folder / _FILE).exists():
        _with_cache(folder, erase)


def _with_cache(folder: Path, work: Callable[[sqlite3.Connection], T]) -> T:
    """Does the work in one transaction. A damaged file is begun again."""

    def attempt() -> T:
        folder.mkdir(mode=0o700, exist_ok=True)
        with closing(sqlite3.connect(folder / _FILE, timeout=_WAIT)) as cache, cache:
            cache.execute("PRAGMA secure_delete = ON")
            cache.execute(_TABLE)
            return work(cache)

    try:
        try:
            return attempt()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise
        (folder / _FILE).unlink(missing_ok=True)
        return attempt()
    except (OSError, sqlite3.Error) as error:
        cause = f"Embeddings cannot be stored here: {error}."
        raise StudyError(Problem(str(folder.parent), cause, "Make room, or set FEDSTUDY_CACHE to a folder.")) from None
