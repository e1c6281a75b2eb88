"""A site makes its own TLS keys, and takes a certificate for one: from a file, or over its connection."""

import json
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from fedstudy.codes import code
from fedstudy.files import folder_name, write_whole
from fedstudy.problems import Problem, StudyError
from fedstudy.transport import certificates
from fedstudy.transport.certificates import ROOT, key_fingerprint, pem, read_certificate, read_key
from fedstudy.transport.enrolment.papers import SiteCertificate, SiteRequest
from fedstudy.transport.folders import REQUESTED, Kit, accessible, alone, check_names, read_kit, site_id

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
    from cryptography.x509 import Certificate

# A letter that starts so is about the site's certificate. Any certificate follows it.
RENEWAL = b"certificate\n"
NEW_CERTIFICATE = "Ask the hub's team to run `fedstudy hub renew`, and install the new kit or certificate."
# Holds a new key, its certificate and the root together, until they have replaced the old ones.
_NEXT = "next.key"
_FILES = "client.key", "client.crt", ROOT


def request(folder: Path, site: str | None, key_for_sums: Callable[[Path], str]) -> tuple[Path, SiteRequest]:
    """Makes a key in a new or present kit, and writes the request for its certificate. Earlier keys stay usable."""
    flare = folder / "flare"
    with accessible(folder):
        if (folder / Kit.file).exists():
            known = read_kit(folder).site
            if site is not None and code(site) != code(known):
                raise StudyError(Problem("--site", f'This kit is for site "{known}".', "Choose another folder."))
            site = known
        elif folder.exists() and not any(flare.glob(REQUESTED)) and (not folder.is_dir() or any(folder.iterdir())):
            raise StudyError(Problem(str(folder), "This is neither a kit nor empty.", "Choose another folder."))
        if problems := list(check_names([site := site or ""], taken=[])):
            raise StudyError(*problems)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        key = certificates.new_key()
        name = f"{site_id(site)}-{key_fingerprint(key.public_key())[:9].replace(' ', '')}"
        certificates.write_secret(flare / REQUESTED.replace("*", name), pem(key))
        paper = SiteRequest(site=site, request=certificates.request_for(key, site_id(site)), key=key_for_sums(folder))
        return paper.write(folder / folder_name(f"{site}.request")), paper


def key_for(folder: Path, paper: SiteCertificate) -> "RSAPrivateKey":
    """Returns the kit's key that this certificate is for. Raises StudyError if it cannot be installed."""
    flare, own = folder / "flare", certificates.parsed(paper.certificate)
    held = list(flare.glob(REQUESTED.replace("*", f"{site_id(paper.site)}-*")))
    if (folder / Kit.file).exists() and code(read_kit(folder).site) == code(paper.site):
        held += flare.glob("client.key")
    keys = [key for key in map(read_key, held) if key.public_key() == own.public_key()]
    if not keys or certificates.holder(own) != site_id(paper.site):
        cause = f'This certificate is for site "{paper.site}", and for a key that this kit does not hold.'
        remedy = "Check the folder and the file. Or send the hub's team a new request from `fedstudy site request`."
        raise StudyError(Problem(str(folder), cause, remedy))
    if own.not_valid_after_utc < datetime.now(UTC):
        cause = f"This certificate expired on {own.not_valid_after_utc:%Y-%m-%d}."
        raise StudyError(Problem(str(folder), cause, NEW_CERTIFICATE))
    return keys[0]


def install(folder: Path, paper: SiteCertificate) -> Kit:
    """Makes the folder a kit for the hub that signed this. The hospital's own files in it stay."""
    kit = Kit(folder=folder.resolve(), host=paper.host, port=paper.port, site=paper.site)
    key, own, root = key_for(folder, paper), *map(certificates.parsed, (paper.certificate, paper.root))
    _replace(kit, key, own, root)
    with accessible(folder):
        kit.save()
        for used in [*kit.flare.glob(REQUESTED), *folder.glob("*.request")]:
            used.unlink()
    return kit


def site_credentials(kit: Kit) -> ssl.SSLContext:
    with _settled(kit):
        return certificates.credentials(kit.flare / "client", site_id(kit.site), NEW_CERTIFICATE)


def _replace(kit: Kit, key: "RSAPrivateKey", own: "Certificate", root: "Certificate") -> None:
    with _settled(kit):
        certificates.write_secret(kit.flare / _NEXT, json.dumps([pem(key), pem(own), pem(root)]))
        _settle(kit)


@contextmanager
def _settled(kit: Kit) -> Iterator[None]:
    """Keeps the key and the certificate from changing, and first finishes a change that a crash cut short."""
    busy = Problem(str(kit.folder), "Another command is changing this kit's keys.", "Try again when it has ended.")
    with alone(kit.flare / "keys.lock", busy, wait=30), accessible(kit.flare):
        _settle(kit)
        yield


def _settle(kit: Kit) -> None:
    if (waiting := kit.flare / _NEXT).exists():
        for name, content in zip(_FILES, json.loads(waiting.read_bytes()), strict=True):
            (certificates.write_secret if name.endswith(".key") else write_whole)(kit.flare / name, content)
        waiting.unlink()


class Renewer:
    """Answers the hub's letters about the certificate. The hub can change neither the site's name nor its root."""

    def __init__(self, kit: Kit, on_renewal: Callable[[str], None]) -> None:
        self._kit, self._on_renewal = kit, on_renewal
        self._key: RSAPrivateKey | None = None  # it is stored only with its certificate

    def answer(self, letter: bytes) -> bytes:
        """Returns the site's certificate, and a request for the next if that is due."""
        flare, name = self._kit.flare, site_id(self._kit.site)
        own, root = read_certificate(flare / "client.crt"), read_certificate(flare / ROOT)
        with suppress(ValueError):
            new = certificates.parsed(letter.removeprefix(RENEWAL).decode(), issuer=root)
            lasts = new.not_valid_before_utc <= datetime.now(UTC) and new.not_valid_after_utc > own.not_valid_after_utc
            if self._key and new.public_key() == self._key.public_key() and certificates.holder(new) == name and lasts:
                _replace(self._kit, self._key, new, root)
                own, self._key = new, None
                self._on_renewal(f"This site has a new key, and its certificate lasts until {certificates.end(new)}.")
        if certificates.is_due(own, root):
            self._key = self._key or certificates.new_key()
            return json.dumps([pem(own), certificates.request_for(self._key, name)]).encode()
        return json.dumps([pem(own), None]).encode()
