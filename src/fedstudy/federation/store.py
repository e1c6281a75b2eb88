"""Keeps named messages on disk: the models that a site has trained, and the coordinator's checkpoints.

Each file carries a digest. A damaged one counts as absent, and what it held is worked out again.
"""

import hashlib
from pathlib import Path
from typing import Self

from fedstudy.arrays import Array
from fedstudy.federation.failure import OtherVersionError, RefusedError
from fedstudy.federation.wire import M, Message, WireError, as_array, decode, encode, other_version
from fedstudy.files import write_whole


class _Stored(Message):
    digest: str  # of the name and the content, so that a file under another's name is damaged too
    content: Array  # a message's bytes


def _digest(name: str, content: Array) -> str:
    digest = hashlib.sha256(name.encode())
    digest.update(content.data)
    return digest.hexdigest()


class _Folder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def find(self, name: str, kind: type[M]) -> M | None:
        content = self._whole(name, self._path(name))
        return None if content is None else decode(content, [kind])

    def is_damaged(self, name: str) -> bool:
        return self._path(name).exists() and self._whole(name, self._path(name)) is None

    def _whole(self, name: str, path: Path) -> Array | None:
        if not path.exists():
            return None
        written = path.read_bytes()
        if version := other_version(written):
            raise OtherVersionError(self.folder, version)
        try:
            stored = decode(written, [_Stored])
        except WireError:
            return None
        return stored.content if stored.digest == _digest(name, stored.content) else None

    def _write(self, name: str, message: Message) -> None:
        content = as_array(message)
        write_whole(self._path(name), encode(_Stored(digest=_digest(name, content), content=content)))

    def _path(self, name: str) -> Path:
        # Names come in messages, so none is used as a path.
        return self.folder / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.safetensors"


class Store(_Folder):
    """What a site keeps between tasks. Each version is written whole and never changes, so a task can be repeated."""

    def read(self, name: str, kind: type[M]) -> M:
        found = self.find(name, kind)
        if found is None:
            raise RefusedError("lost", f"The store has no whole version {name}")
        return found

    def has(self, name: str) -> bool:
        return self._whole(name, self._path(name)) is not None

    def add(self, name: str, version: Message) -> None:
        if not self.has(name):
            self._write(name, version)

    def discard(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)


class Checkpoints(_Folder):
    """Records how far the coordinator has come. It keeps the last but one checkpoint, in case the last is damaged."""

    def find(self, name: str, kind: type[M]) -> M | None:
        content = self._whole(name, self._path(name))
        content = self._whole(name, self._earlier(name)) if content is None else content
        return None if content is None else decode(content, [kind])

    def save(self, name: str, checkpoint: Message) -> None:
        if self._path(name).exists():
            self._path(name).replace(self._earlier(name))
        self._write(name, checkpoint)

    def within(self, name: str) -> Self:
        """Returns checkpoints for one part of the work, whose names cannot clash with these."""
        return type(self)(self._path(name).with_suffix(""))

    def _earlier(self, name: str) -> Path:
        return self._path(name).with_suffix(".earlier.safetensors")


class FreshCheckpoints(Checkpoints):
    """Finds only what it has saved itself, so every task is set again and the sites rebuild what they have lost."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._saved: set[str] = set()

    def find(self, name: str, kind: type[M]) -> M | None:
        return super().find(name, kind) if name in self._saved else None

    def save(self, name: str, checkpoint: Message) -> None:
        super().save(name, checkpoint)
        self._saved.add(name)
