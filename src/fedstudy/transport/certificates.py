"""Makes and checks a hub's root certificate and those under it. Files have the names that FLARE gives them."""

import hashlib
import secrets
import ssl
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from fedstudy.files import PARTIAL, write_whole
from fedstudy.problems import Problem, StudyError
from fedstudy.transport.folders import Hub, Kit, accessible, read_kit

if TYPE_CHECKING:
    from cryptography.x509 import Certificate

ROOT, ROOT_KEY = "rootCA.pem", "rootCA.key"
HUB_ID = "fedstudy-hub"
# FLARE's own root lasts no longer than its first certificates, so that nothing could be renewed under it.
ROOT_DAYS, DAYS = 3650, 360
# A hospital's clock may be behind the hub's.
_EARLY = timedelta(days=1)


def make_root(folder: Path) -> None:
    from nvflare.lighter import utils

    key, public = utils.generate_keys()
    root = utils.Identity(f"fedstudy root {secrets.token_hex(8)}")
    start = datetime.now(UTC) - _EARLY
    made = utils.generate_cert(root, root, key, public, valid_days=ROOT_DAYS, ca=True, not_valid_before=start)
    _write_secret(folder / ROOT_KEY, utils.serialize_pri_key(key))
    write_whole(folder / ROOT, utils.serialize_cert(made))


def issue(root_folder: Path, stem: Path, name: str, *, host: str | None = None, days: float = DAYS) -> datetime:
    """Writes a new key and certificate at `stem`, with the root's certificate beside them. Returns the expiry."""
    from nvflare.lighter import utils

    root, now = _read(root_folder / ROOT), datetime.now(UTC)
    if root.not_valid_after_utc < now:
        remedy = "Make a new hub with `fedstudy hub init`, and hand out its kits."
        raise StudyError(Problem(str(root_folder / ROOT), "The hub's root certificate has expired.", remedy))
    key, public = utils.generate_keys()
    made = utils.generate_cert(
        utils.Identity(name, "fedstudy"),
        utils.Identity(next(iter(root.subject)).value),
        utils.load_private_key_file(str(root_folder / ROOT_KEY)),
        public,
        server_default_host=host,
        not_valid_before=now - _EARLY,
        not_valid_after=min(now + timedelta(days=days), root.not_valid_after_utc),
    )
    _write_secret(stem.with_suffix(".key"), utils.serialize_pri_key(key))
    write_whole(stem.with_suffix(".crt"), utils.serialize_cert(made))
    write_whole(stem.with_name(ROOT), utils.serialize_cert(root))
    return expiry(stem.with_suffix(".crt"))


def protect_keys(folder: Path) -> None:
    """Makes the keys private again, since mail, memory sticks and backups lose a file's mode."""
    for key in folder.glob("*.key"):
        with suppress(OSError):
            key.chmod(0o600)


def expiry(path: Path) -> datetime:
    return _read(path).not_valid_after_utc


def fingerprint(path: Path) -> str:
    """Returns the start of the certificate's SHA-256, short enough to read out."""
    with accessible(path):
        try:
            digest = hashlib.sha256(ssl.PEM_cert_to_DER_cert(path.read_text(encoding="ascii").strip())).hexdigest()
        except ValueError:
            raise _damaged(path) from None
    return " ".join(textwrap.wrap(digest[:32], 4))


@dataclass(frozen=True)
class HubName:
    address: str
    root: str  # the fingerprint of its root certificate, which no other hub has

    @classmethod
    def of(cls, folder: Hub | Kit) -> "HubName":
        return cls(f"{folder.host}:{folder.port}", fingerprint(folder.flare / ROOT))

    def __str__(self) -> str:
        return f"{self.address} (root certificate {self.root})"


def hub_of(kit: Path) -> HubName | None:
    """Returns the kit's hub, or None if the folder is no kit."""
    return HubName.of(read_kit(kit)) if (kit / Kit.file).exists() else None


def credentials(stem: Path, name: str, remedy: str) -> ssl.SSLContext:
    """Returns TLS settings that trust only this root. It first reports faults that a peer would reject silently."""
    from cryptography.exceptions import InvalidSignature
    from cryptography.x509 import NameOID

    path, now = stem.with_suffix(".crt"), datetime.now(UTC)
    own = _read(path)
    if own.not_valid_after_utc < now:
        raise StudyError(Problem(str(path), f"This certificate expired on {own.not_valid_after_utc:%Y-%m-%d}.", remedy))
    if own.not_valid_before_utc > now:
        raise StudyError(Problem(str(path), "This certificate is not valid yet.", "Check this machine's clock."))
    if [part.value for part in own.subject.get_attributes_for_oid(NameOID.COMMON_NAME)] != [name]:
        raise StudyError(Problem(str(path), "This certificate was made for someone else.", remedy))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with accessible(stem.with_suffix(".key")):
        try:
            own.verify_directly_issued_by(_read(stem.with_name(ROOT)))
            context.load_verify_locations(stem.with_name(ROOT))
            context.load_cert_chain(path, stem.with_suffix(".key"))
        except (ValueError, InvalidSignature, ssl.SSLError):
            cause = "The key, certificate and root here do not belong together."
            raise StudyError(Problem(str(stem.parent), cause, remedy)) from None
    return context


def _read(path: Path) -> "Certificate":
    from cryptography.x509 import load_pem_x509_certificate

    with accessible(path):
        try:
            return load_pem_x509_certificate(path.read_bytes())
        except ValueError:
            raise _damaged(path) from None


def _damaged(path: Path) -> StudyError:
    return StudyError(Problem(str(path), "This certificate is damaged.", "Restore it from a copy."))


def _write_secret(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The file that will be renamed has its mode before it has its content.
    partial = path.with_name(path.name + PARTIAL)
    partial.unlink(missing_ok=True)
    partial.touch(mode=0o600)
    write_whole(path, content)
