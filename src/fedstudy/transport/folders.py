"""A hub's folder and a site's kit. Each holds one JSON file, and keeps FLARE's files in `flare/`."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from fedstudy.codes import code
from fedstudy.files import named_folder, write_whole
from fedstudy.formats import Upgrade, upgraded
from fedstudy.problems import Problem, StudyError, suggest

_UPGRADES: list[Upgrade] = []  # of hub.json and kit.json
# Dotted labels, so also an IPv4 address. FLARE cannot take an IPv6 one.
HOST = r"^[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?(\.[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?)*$"


def site_id(name: str) -> str:
    """Returns the name by which FLARE and the certificates know a site, since they reject many real names."""
    return "site" + hashlib.sha256(code(name).encode()).hexdigest()[:20]


class _Folder(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)
    file: ClassVar[str]

    folder: Path = Field(exclude=True)
    host: str = Field(pattern=HOST)
    port: int = Field(ge=1, le=65535)

    @property
    def flare(self) -> Path:
        return self.folder / "flare"

    @property
    def log(self) -> Path:
        return self.flare / "flare.log"

    def save(self) -> None:
        content = {"format": len(_UPGRADES) + 1} | self.model_dump(mode="json")
        write_whole(self.folder / self.file, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


class Kit(_Folder):
    file: ClassVar[str] = "kit.json"

    site: str


class Hub(_Folder):
    file: ClassVar[str] = "hub.json"

    # When each site's newest certificate expires. It is kept here because a kit may be moved away.
    sites: dict[str, datetime]

    def kit(self, site: str) -> Kit:
        return Kit(folder=named_folder(self.folder / "kits", site), host=self.host, port=self.port, site=site)

    def require(self, sites: list[str]) -> None:
        known = set(map(code, self.sites))
        if unknown := [site for site in sites if code(site) not in known]:
            remedy = "{} Or make a kit with `fedstudy hub add`."
            cause = f"The hub in {self.folder} has no such site."
            raise StudyError(*(Problem(site, cause, remedy.format(suggest(site, self.sites))) for site in unknown))


F = TypeVar("F", bound=_Folder)


def read_hub(folder: Path) -> Hub:
    return _read(Hub, folder, "a hub", "Name the folder that `fedstudy hub init` made.")


def read_kit(folder: Path) -> Kit:
    return _read(Kit, folder, "a kit", "Name the folder that the hub's team gave you.")


def _read(kind: type[F], folder: Path, noun: str, remedy: str) -> F:
    path = folder / kind.file
    try:
        content = upgraded(json.loads(path.read_bytes()), _UPGRADES, path)
        del content["format"]
        return kind.model_validate(content | {"folder": folder.resolve()})
    except (FileNotFoundError, NotADirectoryError):
        raise StudyError(Problem(str(folder), f"This is not {noun}: it has no {kind.file}.", remedy)) from None
    except OSError as error:
        raise StudyError(Problem(str(path), f"This cannot be read: {error.strerror}.", _OWNER)) from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise StudyError(Problem(str(path), "This is damaged.", "Restore it from a copy.")) from None


_OWNER = "Run the command as the user who owns the folder."


@contextmanager
def accessible(folder: Path) -> Iterator[None]:
    """Turns a failure to use a file into an error that names the file and the remedy."""
    try:
        yield
    except OSError as error:
        where = str(error.filename or folder)
        remedy = "Restore it from a copy." if isinstance(error, FileNotFoundError) else _OWNER
        raise StudyError(Problem(where, f"This cannot be used: {error.strerror}.", remedy)) from None


@contextmanager
def alone(lock: Path, busy: Problem) -> Iterator[None]:
    """Lets only one process into the block at a time. The system frees the lock when its holder dies."""
    from filelock import FileLock, Timeout

    held = FileLock(lock, timeout=0)
    with accessible(lock.parent):
        try:
            held.acquire()
        except Timeout:
            raise StudyError(busy) from None
    try:
        yield
    finally:
        held.release()
