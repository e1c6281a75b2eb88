"""The site's own files in its kit. The hub writes none of them."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from filelock import FileLock
from pydantic import BaseModel, ConfigDict

from fedstudy.files import write_whole
from fedstudy.problems import Problem, StudyError

FORMAT = 1
ERRORS = "errors.log"
_IDENTITY = "identity.key"


class Kept(BaseModel):
    """One JSON file."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    format: int = FORMAT

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            fields = json.loads(path.read_bytes())
            if fields["format"] > FORMAT:
                raise StudyError(Problem(str(path), "A newer fedstudy wrote this.", "Upgrade fedstudy."))
            return cls.model_validate(fields)
        except (ValueError, KeyError, TypeError):
            raise StudyError(Problem(str(path), "This is damaged.", "Restore it from a backup.")) from None

    def write(self, path: Path) -> None:
        write_whole(path, self.model_dump_json(indent=1, exclude_none=True) + "\n")


@contextmanager
def changing(kit: Path) -> Iterator[None]:
    """The running site and the commands of its staff take turns."""
    # The kit holds salts, models and errors that can quote patients.
    if kit.stat().st_mode & 0o077 and kit.stat().st_uid == os.getuid():
        kit.chmod(0o700)
    with FileLock(kit / ".lock"):
        yield


class _Identity(Kept):
    private: str


def identity(kit: Path) -> bytes:
    """The site's private key for secure sums. It is made here, since the hub has seen the TLS keys."""
    path = kit / _IDENTITY
    with changing(kit):
        if not path.exists():
            _Identity(private=secrets.token_hex(32)).write(path)
            path.chmod(0o600)
        return bytes.fromhex(_Identity.read(path).private)
