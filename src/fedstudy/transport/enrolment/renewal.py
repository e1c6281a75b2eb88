"""A running hub renews its own certificate, and those of the sites that are online."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fedstudy.problems import StudyError
from fedstudy.transport import certificates, provision
from fedstudy.transport.certificates import ROOT, read_certificate
from fedstudy.transport.enrolment.site_keys import RENEWAL
from fedstudy.transport.folders import Hub, read_hub, site_id
from fedstudy.transport.link import online
from fedstudy.transport.posting import post

# In seconds. A site is asked when it comes online, and then so often, or sooner if it did not answer.
_LOOK_EVERY, _ASK_EVERY, _ASK_AGAIN = 2.0, 6 * 3600.0, 60.0

Send = Callable[[Hub, str, bytes], bytes | None]


def renew_own(folder: Path) -> str:
    """Renews the hub's certificate if that is due, and says so."""
    flare = read_hub(folder).flare
    if not certificates.is_due(read_certificate(flare / "server.crt"), read_certificate(flare / ROOT)):
        return ""
    with provision.changing(folder) as hub:
        return f"The hub's certificate now lasts until {certificates.end(provision.certify_hub(hub))}."


def renew_site(folder: Path, site: str, send: Send = post) -> str | None:
    """Records the site's certificate, and renews it if that is due. Returns any news, or None if it gave no answer."""
    before = read_hub(folder)
    root, name, offered = read_certificate(before.flare / ROOT), site_id(site), ""
    while True:
        try:
            held, request = json.loads(send(before, site, RENEWAL + offered.encode()) or b"")
            own, key = certificates.parsed(held, issuer=root), request and certificates.requested_key(request)
        except (ValueError, TypeError, AttributeError, RecursionError):
            return None
        with provision.changing(folder) as hub:
            # A site that was removed meanwhile must get no certificate of whoever has its name now.
            removals = {one.removals.get(name, 0) for one in (before, hub)} | {certificates.removals_before(own)}
            if len(removals) > 1 or certificates.holder(own) != name:
                return None
            provision.record(hub, site, own)
            if offered:
                taken = held == offered
                return f"The certificate of {site} now lasts until {certificates.end(own)}." if taken else None
            if not (key and certificates.is_due(own, root)):
                return ""
            offered = certificates.pem(provision.certify_site(hub, site, key))


@contextmanager
def renewing(folder: Path, tell: Callable[[str], None]) -> Iterator[None]:
    stop = threading.Event()

    def work() -> None:
        due: dict[str | None, float] = {}  # when to turn next to each site that is online, and to the hub itself
        trouble = ""
        while not stop.wait(_LOOK_EVERY):
            try:
                hub = read_hub(folder)
                due = {site: due.get(site, 0) for site in (None, *online(hub, hub.sites))}
                for site in [site for site, when in due.items() if when <= time.monotonic()]:
                    due[site] = time.monotonic() + _ASK_AGAIN
                    if (news := renew_own(folder) if site is None else renew_site(folder, site)) is not None:
                        due[site] += _ASK_EVERY
                    if news:
                        tell(news)
            except (StudyError, OSError) as error:
                if trouble != (trouble := str(error)):
                    tell(f"A certificate cannot be renewed: {trouble}")

    threading.Thread(target=work, name="renewal", daemon=True).start()
    try:
        yield
    finally:
        stop.set()
