"""A hub's folder and a site's kit. Each holds one JSON file, and keeps FLARE's files in `flare/`."""

import hashlib
import json
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from fedstudy.codes import code
from fedstudy.files import folder_name, named_folder, write_whole
from fedstudy.formats import Upgrade, upgraded
from fedstudy.problems import Problem, StudyError, suggest

# A kit's keys for which it has asked for a certificate.
REQUESTED = "requested-*.key"
# Dotted labels, so also an IPv4 address. FLARE cannot take an IPv6 one.
HOST = r"^[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?(\.[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?)*$"


def site_id(name: str) -> str:
    """Returns the name by which FLARE and the certificates know a site, since they reject many real names."""
    return "site" + hashlib.sha256(code(name).encode()).hexdigest()[:20]


def check_names(sites: Sequence[str], taken: list[str]) -> Iterator[Problem]:
    seen = {code(site): site for site in taken}
    for site in sites:
        if not code(site):
            yield Problem("--site", "A name is blank.", "Use the name that the study gives the site.")
        elif any(unicodedata.category(letter) in ("Cc", "Cs") for letter in site):
            yield Problem("--site", f"{site!a} holds a control character, or bytes that are not text.", "Retype it.")
        elif code(site) in seen:
            cause = f'"{site}" is the same site as "{seen[code(site)]}". Letter case and spaces do not count.'
            again = "To give it another key, first run `fedstudy hub remove`."
            yield Problem("--site", cause, again if seen[code(site)] in taken else "Name each site once.")
        elif len(site) > 255:
            yield Problem("--site", f'"{site[:20]}..." is too long for a name.', "Shorten it.")
        seen.setdefault(code(site), site)


class _Folder(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)
    file: ClassVar[str]
    upgrades: ClassVar[Sequence[Upgrade]] = ()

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
        content = {"format": len(self.upgrades) + 1} | self.model_dump(mode="json")
        write_whole(self.folder / self.file, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


class Kit(_Folder):
    file: ClassVar[str] = "kit.json"

    site: str


class Hub(_Folder):
    file: ClassVar[str] = "hub.json"
    upgrades: ClassVar[Sequence[Upgrade]] = (lambda hub: hub | {"own_keys": [], "removals": {}},)

    # When each site's certificate expires. It is kept here because a kit may be moved away.
    sites: dict[str, datetime]
    own_keys: list[str] = []  # the sites that were enrolled by a request, and so have no kit here
    removals: dict[str, int] = {}  # by a site's id, how often that name has been removed

    def kit(self, site: str) -> Kit:
        return Kit(folder=named_folder(self.folder / "kits", site), host=self.host, port=self.port, site=site)

    def certificate(self, site: str) -> Path:
        """Returns the hub's copy of the site's certificate. A kit of release 0.1.0 has none until it is online."""
        return self.flare / "sites" / f"{site_id(site)}.crt"

    def certificate_file(self, site: str) -> Path:
        return self.folder / "certificates" / folder_name(f"{site}.certificate")

    def parcel(self, site: str) -> Path:
        """Returns what to send a site: the file of its certificate if it made its own key, and otherwise its kit."""
        return self.certificate_file(site) if site in self.own_keys else self.kit(site).folder

    def named(self, site: str) -> str:
        """Returns the hub's spelling of a site's name."""
        self.require([site])
        return next(name for name in self.sites if code(name) == code(site))

    def require(self, sites: list[str]) -> None:
        known = set(map(code, self.sites))
        if unknown := [site for site in sites if code(site) not in known]:
            cause, add = f"The hub in {self.folder} has no such site.", "enrol it with `fedstudy hub add`."
            hints = {site: f"{suggest(site, self.sites)} Or" if self.sites else "First" for site in unknown}
            raise StudyError(*(Problem(site, cause, f"{hint} {add}") for site, hint in hints.items()))


F = TypeVar("F", bound=_Folder)


def read_hub(folder: Path) -> Hub:
    return _read(Hub, folder, "a hub", "Name the folder that `fedstudy hub init` made.")


def read_kit(folder: Path) -> Kit:
    if any(folder.glob(f"flare/{REQUESTED}")):
        return _read(Kit, folder, "a kit yet", "Install the hub's certificate with `fedstudy site install`.")
    return _read(Kit, folder, "a kit", "Name the folder that `fedstudy site request` made, or that you were given.")


def _read(kind: type[F], folder: Path, noun: str, remedy: str) -> F:
    path = folder / kind.file
    try:
        content = upgraded(json.loads(path.read_bytes()), kind.upgrades, path)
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
def alone(lock: Path, busy: Problem, wait: float = 0) -> Iterator[None]:
    """Lets only one process into the block at a time. The system frees the lock when its holder dies."""
    from filelock import FileLock, Timeout

    held = FileLock(lock, timeout=wait)
    with accessible(lock.parent):
        try:
            held.acquire()
        except Timeout:
            raise StudyError(busy) from None
    try:
        yield
    finally:
        held.release()
