"""Named messages on disk: a site's versions, and the coordinator's checkpoints."""

import hashlib
from pathlib import Path

from fedstudy.federation.failure import OtherVersionError
from fedstudy.federation.wire import M, Message, decode, encode, other_version
from fedstudy.files import write_whole


class _Folder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def find(self, name: str, kind: type[M]) -> M | None:
        path = self._path(name)
        if not path.exists():
            return None
        content = path.read_bytes()
        if version := other_version(content):
            raise OtherVersionError(self.folder, version)
        return decode(content, [kind])

    def _path(self, name: str) -> Path:
        # Names come in messages, so none is used as a path.
        return self.folder / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.safetensors"


class Store(_Folder):
    """A site's versions. A version is written whole and never changes, so a task can be repeated."""

    def read(self, name: str, kind: type[M]) -> M:
        found = self.find(name, kind)
        if found is None:
            raise LookupError(f"The store has no version {name}")
        return found

    def add(self, name: str, version: Message) -> None:
        if not self._path(name).exists():
            write_whole(self._path(name), encode(version))

    def discard(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)


class Checkpoints(_Folder):
    """How far the coordinator has come. Saving replaces what the name held."""

    def save(self, name: str, checkpoint: Message) -> None:
        write_whole(self._path(name), encode(checkpoint))
