"""Makes and checks a hub's root certificate and those under it. Files have the names that FLARE gives them."""

import hashlib
import re
import secrets
import ssl
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fedstudy.files import PARTIAL, write_whole
from fedstudy.problems import Problem, StudyError
from fedstudy.transport.folders import Hub, Kit, accessible, read_kit

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
    from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes as PublicKey
    from cryptography.x509 import Certificate

ROOT, ROOT_KEY = "rootCA.pem", "rootCA.key"
HUB_ID = "fedstudy-hub"
# FLARE's own root lasts no longer than its first certificates, so that nothing could be renewed under it.
ROOT_DAYS, DAYS = 3650, 360
# A certificate is renewed once it has less than this left, so a site may be offline for so long.
RENEW_WITHIN = timedelta(days=120)
_KEY_BITS = range(2048, 8193)
# A hospital's clock may be behind the hub's.
_EARLY = timedelta(days=1)


def make_root(folder: Path) -> None:
    from nvflare.lighter import utils

    key, public = utils.generate_keys()
    root = utils.Identity(f"fedstudy root {secrets.token_hex(8)}")
    start = datetime.now(UTC) - _EARLY
    made = utils.generate_cert(root, root, key, public, valid_days=ROOT_DAYS, ca=True, not_valid_before=start)
    write_secret(folder / ROOT_KEY, pem(key))
    write_whole(folder / ROOT, pem(made))


def new_key() -> "RSAPrivateKey":
    """Returns an RSA key, the only kind with which FLARE signs in."""
    from cryptography.hazmat.primitives.asymmetric import rsa

    return rsa.generate_private_key(65537, _KEY_BITS.start)


def certify(
    root_folder: Path, key: "PublicKey", name: str, *, host: str | None = None, days: float = DAYS, removals: int = 0
) -> "Certificate":
    """Signs a key under the root. `removals` is how often this name has been removed from the hub."""
    from nvflare.lighter import utils

    root, now = read_certificate(root_folder / ROOT), datetime.now(UTC)
    if root.not_valid_after_utc < now:
        remedy = "Make a new hub with `fedstudy hub init`, and enrol its sites again."
        raise StudyError(Problem(str(root_folder / ROOT), "The hub's root certificate has expired.", remedy))
    made: Certificate = utils.generate_cert(
        utils.Identity(name, f"fedstudy-{removals}" if removals else "fedstudy"),
        utils.Identity(holder(root)),
        read_key(root_folder / ROOT_KEY),
        key,
        server_default_host=host,
        not_valid_before=now - _EARLY,
        not_valid_after=min(now + timedelta(days=days), root.not_valid_after_utc),
    )
    return made


def issue(
    root_folder: Path, stem: Path, name: str, *, host: str | None = None, days: float = DAYS, removals: int = 0
) -> datetime:
    """Writes a new key and certificate at `stem`, with the root's certificate beside them. Returns the expiry."""
    key = new_key()
    made = certify(root_folder, key.public_key(), name, host=host, days=days, removals=removals)
    write_secret(stem.with_suffix(".key"), pem(key))
    write_whole(stem.with_suffix(".crt"), pem(made))
    write_whole(stem.with_name(ROOT), pem(read_certificate(root_folder / ROOT)))
    return made.not_valid_after_utc


def request_for(key: "RSAPrivateKey", name: str) -> str:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization

    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    made = x509.CertificateSigningRequestBuilder(subject).sign(key, hashes.SHA256())
    return made.public_bytes(serialization.Encoding.PEM).decode()


def requested_key(request: str) -> "PublicKey":
    """Returns a request's key. Nothing else in it is ever used. Raises ValueError if it is not sound."""
    from cryptography import x509
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.rsa import RSAPublicKey

    with suppress(UnsupportedAlgorithm, x509.InvalidVersion):
        found = x509.load_pem_x509_csr(request.encode())
        key = found.public_key()
        if isinstance(key, RSAPublicKey) and key.key_size in _KEY_BITS and found.is_signature_valid:
            return key
    raise ValueError("The request is not signed by a sound RSA key")


def parsed(text: str, issuer: "Certificate | None" = None) -> "Certificate":
    """Raises ValueError if this is no certificate, or not one that `issuer` signed."""
    from cryptography import x509
    from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm

    try:
        found = x509.load_pem_x509_certificate(text.encode())
        if issuer:
            found.verify_directly_issued_by(issuer)
    except (InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion, TypeError):
        raise ValueError("The certificate is not sound") from None
    return found


def pem(thing: "Certificate | RSAPrivateKey") -> str:
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
    from cryptography.x509 import Certificate

    if isinstance(thing, Certificate):
        return thing.public_bytes(Encoding.PEM).decode()
    return thing.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption()).decode()


def holder(certificate: "Certificate") -> str:
    from cryptography.x509 import NameOID

    return " ".join(str(part.value) for part in certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME))


def removals_before(certificate: "Certificate") -> int:
    from cryptography.x509 import NameOID

    parts = certificate.subject.get_attributes_for_oid(NameOID.ORGANIZATION_NAME)
    return removals_in(" ".join(str(part.value) for part in parts))


def removals_in(organisation: str) -> int:
    return int(found[1]) if (found := re.fullmatch(r"fedstudy-(\d+)", organisation)) else 0


def is_due(certificate: "Certificate", root: "Certificate") -> bool:
    """Whether it is time to renew. That gains nothing once a certificate lasts as long as its root."""
    return certificate.not_valid_after_utc < min(datetime.now(UTC) + RENEW_WITHIN, root.not_valid_after_utc)


def end(certificate: "Certificate") -> date:
    return certificate.not_valid_after_utc.date()


def protect_keys(folder: Path) -> None:
    """Makes the keys private again, since mail, memory sticks and backups lose a file's mode."""
    for key in folder.glob("*.key"):
        with suppress(OSError):
            key.chmod(0o600)


def expiry(path: Path) -> datetime:
    return read_certificate(path).not_valid_after_utc


def fingerprint(path: Path) -> str:
    """Returns the start of the certificate's SHA-256, short enough to read out."""
    with accessible(path):
        try:
            return _short(ssl.PEM_cert_to_DER_cert(path.read_text(encoding="ascii").strip()))
        except ValueError:
            raise _damaged(path) from None


def fingerprint_of(certificate: "Certificate") -> str:
    return _short(ssl.PEM_cert_to_DER_cert(pem(certificate)))


def key_fingerprint(key: "PublicKey") -> str:
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    return _short(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo))


class Held(NamedTuple):
    expires: datetime
    fingerprint: str  # of the key that the certificate is for


def held(path: Path) -> Held:
    certificate = read_certificate(path)
    return Held(certificate.not_valid_after_utc, key_fingerprint(certificate.public_key()))


def kit_certificate(kit: Kit) -> Held:
    return held(kit.flare / "client.crt")


def _short(content: bytes) -> str:
    return " ".join(textwrap.wrap(hashlib.sha256(content).hexdigest()[:32], 4))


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

    path, now = stem.with_suffix(".crt"), datetime.now(UTC)
    own = read_certificate(path)
    if own.not_valid_after_utc < now:
        raise StudyError(Problem(str(path), f"This certificate expired on {own.not_valid_after_utc:%Y-%m-%d}.", remedy))
    if own.not_valid_before_utc > now:
        raise StudyError(Problem(str(path), "This certificate is not valid yet.", "Check this machine's clock."))
    if holder(own) != name:
        raise StudyError(Problem(str(path), "This certificate was made for someone else.", remedy))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with accessible(stem.with_suffix(".key")):
        try:
            own.verify_directly_issued_by(read_certificate(stem.with_name(ROOT)))
            context.load_verify_locations(stem.with_name(ROOT))
            context.load_cert_chain(path, stem.with_suffix(".key"))
        except (ValueError, InvalidSignature, ssl.SSLError):
            cause = "The key, certificate and root here do not belong together."
            raise StudyError(Problem(str(stem.parent), cause, remedy)) from None
    return context


def read_certificate(path: Path) -> "Certificate":
    with accessible(path):
        try:
            return parsed(path.read_text(encoding="ascii"))
        except ValueError:
            raise _damaged(path) from None


def read_key(path: Path) -> "RSAPrivateKey":
    from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    with accessible(path), suppress(ValueError, TypeError):
        if isinstance(key := load_pem_private_key(path.read_bytes(), None), RSAPrivateKey):
            return key
    raise _damaged(path, "key")


def _damaged(path: Path, what: str = "certificate") -> StudyError:
    return StudyError(Problem(str(path), f"This {what} is damaged.", "Restore it from a copy."))


def write_secret(path: Path, content: str) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The file that will be renamed has its mode before it has its content.
    partial = path.with_name(path.name + PARTIAL)
    partial.unlink(missing_ok=True)
    partial.touch(mode=0o600)
    write_whole(path, content)
