"""Makes a hub's folder, and enrols, renews and removes its sites."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from fedstudy.files import write_whole
from fedstudy.problems import Problem, RunError, StudyError
from fedstudy.transport import certificates
from fedstudy.transport.certificates import HUB_ID, ROOT, certify, make_root, pem, read_certificate
from fedstudy.transport.child import require_flare
from fedstudy.transport.enrolment.papers import SiteCertificate, SiteRequest
from fedstudy.transport.folders import HOST, Hub, Kit, accessible, alone, check_names, read_hub, site_id
from fedstudy.transport.link import online

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes as PublicKey
    from cryptography.x509 import Certificate

DEFAULT_PORT = 8002


def init(folder: Path, host: str, port: int, sites: Sequence[str] = ()) -> Hub:
    """Makes a hub, with a kit for each of `sites`."""
    require_flare()
    with accessible(folder):
        if problems := [*_check_place(folder, host, port), *check_names(sites, taken=[])]:
            raise StudyError(*problems)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        hub = Hub(folder=folder.resolve(), host=host, port=port, sites={})
        make_root(hub.flare)
        certify_hub(hub)
        hub.save()
        for site in sites:
            hub = _write_kit(hub, site)
        return hub


def add(folder: Path, site: str) -> Kit:
    """Makes a kit, with its key, for one more site. A running hub accepts it at once."""
    with changing(folder) as hub:
        require_free(hub, site)
        return _write_kit(hub, site).kit(site)


def sign(folder: Path, request: SiteRequest) -> Path:
    """Enrols a site that has made its own key, and returns the file to send it. A running hub accepts it at once."""
    with changing(folder) as hub:
        require_free(hub, request.site)
        hub = hub.model_copy(update={"own_keys": [*hub.own_keys, request.site]})
        return _write_certificate(hub, request.site, certificates.requested_key(request.request)).parcel(request.site)


def require_free(hub: Hub, site: str) -> None:
    if problems := list(check_names([site], taken=list(hub.sites))):
        raise StudyError(*problems)


def renew(folder: Path, sites: Sequence[str] = ()) -> Hub:
    """Renews the hub's certificate, and those of these sites or of all. The old ones work until they expire.

    A site that was given a kit gets a new kit. One that made its own key gets a certificate for its newest.
    """
    with changing(folder) as hub:
        names = [hub.named(site) for site in sites or hub.sites]
        certify_hub(hub)
        for site in names:
            if site in hub.own_keys:
                hub = _write_certificate(hub, site, read_certificate(hub.certificate(site)).public_key())
            else:
                hub = _write_kit(hub, site)
        return hub


def remove(folder: Path, site: str) -> str:
    """Shuts out every certificate that the site has had, and drops its connection. Returns the hub's name for it."""
    with changing(folder) as hub:
        site = hub.named(site)
        left = {
            "sites": {name: expires for name, expires in hub.sites.items() if name != site},
            "own_keys": [name for name in hub.own_keys if name != site],
            "removals": hub.removals | {site_id(site): hub.removals.get(site_id(site), 0) + 1},
        }
        hub.model_copy(update=left).save()
        # Its kit stays, since a site may have run in it.
        for path in (hub.certificate(site), hub.certificate_file(site)):
            path.unlink(missing_ok=True)
        # To be asked who is online makes a running hub drop those that are shut out.
        if online(hub, [site]):
            raise RunError(f"Site {site} is removed, but the running hub is of an earlier version. Restart the hub.")
    return site


@contextmanager
def changing(folder: Path) -> Iterator[Hub]:
    require_flare()
    busy = Problem(str(folder), "Another command is changing this hub.", "Try again when it has ended.")
    with alone(read_hub(folder).flare / "change.lock", busy, wait=30), accessible(folder):
        yield read_hub(folder)


def certify_hub(hub: Hub) -> "Certificate":
    """Keeps the hub's key, with which a running hub has signed its sites in. The root's key lies beside it anyway."""
    path, key = hub.flare / "server.key", None
    with suppress(StudyError):
        key = certificates.read_key(path)
    if key is None:
        certificates.write_secret(path, pem(key := certificates.new_key()))
    made = certify(hub.flare, key.public_key(), HUB_ID, host=hub.host)
    write_whole(hub.flare / "server.crt", pem(made))
    return made


def certify_site(hub: Hub, site: str, key: "PublicKey") -> "Certificate":
    return certify(hub.flare, key, site_id(site), removals=hub.removals.get(site_id(site), 0))


def record(hub: Hub, site: str, certificate: "Certificate") -> Hub:
    """Notes the certificate that a site was last given, or was last seen to hold."""
    write_whole(hub.certificate(site), pem(certificate))
    hub = hub.model_copy(update={"sites": hub.sites | {site: certificate.not_valid_after_utc}})
    hub.save()
    return hub


def _write_kit(hub: Hub, site: str) -> Hub:
    kit, removals = hub.kit(site), hub.removals.get(site_id(site), 0)
    certificates.issue(hub.flare, kit.flare / "client", site_id(site), removals=removals)
    kit.save()
    return record(hub, site, read_certificate(kit.flare / "client.crt"))


def _write_certificate(hub: Hub, site: str, key: "PublicKey") -> Hub:
    made, root = certify_site(hub, site, key), pem(read_certificate(hub.flare / ROOT))
    paper = SiteCertificate(site=site, host=hub.host, port=hub.port, root=root, certificate=pem(made))
    paper.write(hub.certificate_file(site))
    return record(hub, site, made)


def _check_place(folder: Path, host: str, port: int) -> Iterator[Problem]:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        yield Problem(str(folder), "This exists and is not an empty folder.", "Choose another folder.")
    if not re.fullmatch(HOST, host) or len(host) > 253 or host == "0.0.0.0":
        remedy = "Give the name or IPv4 address at which hospitals reach the hub, such as hub.example.org."
        yield Problem("--host", f'"{host}" is not a host name.', remedy)
    if not 1 <= port <= 65535:
        yield Problem("--port", f"{port} is not a port.", "Use a number from 1 to 65535.")
