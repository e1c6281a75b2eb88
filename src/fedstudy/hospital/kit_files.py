"""The site's own files in its kit. The hub writes none of them."""

import json
import os
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, Self

from filelock import FileLock
from pydantic import BaseModel, ConfigDict

from fedstudy.files import write_whole
from fedstudy.formats import Fields, Upgrade, upgraded
from fedstudy.problems import Problem, StudyError

ERRORS, STORES = "errors.log", "stores"
_IDENTITY = "identity.key"


class KitFile(BaseModel):
    """A JSON file in a kit, or a line of its audit log, with the number of its format."""

    model_config = ConfigDict(extra="forbid", frozen=True)
    upgrades: ClassVar[Sequence[Upgrade]] = ()  # each turns one format of this kind of file into the next

    @classmethod
    def parse(cls, content: bytes, path: Path) -> Self | None:
        """Returns the content in the newest format, or None if it is damaged."""
        try:
            fields = upgraded(json.loads(content), cls.upgrades, path)
            del fields["format"]
            return cls.model_validate(fields)
        except (ValueError, KeyError, TypeError):
            return None

    @classmethod
    def read(cls, path: Path) -> Self:
        found = cls.parse(path.read_bytes(), path)
        if found is None:
            raise StudyError(Problem(str(path), "This is damaged.", "Restore it from a backup."))
        return found

    @classmethod
    def read_or_new(cls, path: Path) -> Self:
        return cls.read(path) if path.exists() else cls()

    def fields(self, exclude_none: bool = False) -> Fields:
        return {"format": len(self.upgrades) + 1} | self.model_dump(mode="json", exclude_none=exclude_none)

    def write(self, path: Path) -> None:
        write_whole(path, json.dumps(self.fields(), indent=1) + "\n")


@contextmanager
def changing(kit: Path) -> Iterator[None]:
    """Locks the kit, so that the running site and the commands of its staff take turns to change it."""
    # Only its owner may read the kit, since it holds salts, models and errors that can quote patients.
    if sys.platform != "win32" and kit.stat().st_mode & 0o077 and kit.stat().st_uid == os.getuid():
        kit.chmod(0o700)
    with FileLock(kit / ".lock"):
        yield


class _Identity(KitFile):
    private: str


def identity(kit: Path) -> bytes:
    """Returns the site's private key for secure sums. It is made here, since the hub has seen the TLS keys."""
    path = kit / _IDENTITY
    with changing(kit):
        if not path.exists():
            _Identity(private=secrets.token_hex(32)).write(path)
            path.chmod(0o600)
        return bytes.fromhex(_Identity.read(path).private)
