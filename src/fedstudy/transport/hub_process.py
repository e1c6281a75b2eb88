"""Runs a hub in the foreground, and reports its status."""

import errno
import socket
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from fedstudy.problems import Problem, RunError, StudyError
from fedstudy.transport.certificates import HUB_ID, ROOT, credentials, expiry, held, protect_keys
from fedstudy.transport.child import Child, require_flare, stop_on_signal
from fedstudy.transport.enrolment.renewal import renew_own, renewing
from fedstudy.transport.folders import Hub, alone, read_hub, site_id
from fedstudy.transport.link import HUNG_AFTER, online_ids


@dataclass(frozen=True)
class SiteStatus:
    name: str
    online: bool
    expires: datetime  # of the certificate that it was last given, or was last seen to hold
    fingerprint: str | None = None  # of that certificate's key. It is unknown until a kit of 0.1.0 has been online
    hung: bool = False  # whether it has a run's task, and does no work on it


@dataclass(frozen=True)
class HubStatus:
    host: str
    port: int
    running: bool
    expires: datetime
    root_expires: datetime
    sites: tuple[SiteStatus, ...]


def serve_hub(
    folder: Path, on_ready: Callable[[], None] = lambda: None, tell: Callable[[str], None] = lambda text: None
) -> None:
    """Serves until Ctrl-C or SIGTERM, and tells of each certificate that it renews. Call it from the main thread."""
    require_flare()
    hub = read_hub(folder)
    busy = Problem(str(folder), "This hub is running already.", "Use that one, or stop it first.")
    with alone(hub.flare / "serve.lock", busy), stop_on_signal() as stop:
        protect_keys(hub.flare)
        # If this fails, the hub can still serve until its certificate expires, and tries again as it does.
        with suppress(StudyError):
            if news := renew_own(folder):
                tell(news)
        credentials(hub.flare / "server", HUB_ID, "Run `fedstudy hub renew`.")
        _require_port(hub)
        with closing(Child(hub)) as child, renewing(folder, tell):
            for _ in child.reports(stop):
                on_ready()
        if not stop:
            raise RunError(f"The hub's FLARE process ended. See {hub.log}, and start the hub again.")


def status(folder: Path) -> HubStatus:
    require_flare()
    hub = read_hub(folder)
    online = online_ids(hub)

    def of(name: str, end: datetime) -> SiteStatus:
        idle, path = (online or {}).get(site_id(name)), hub.certificate(name)
        key = held(path).fingerprint if path.exists() else None
        return SiteStatus(name, idle is not None, end, key, hung=(idle or 0) >= HUNG_AFTER)

    sites = tuple(of(name, end) for name, end in hub.sites.items())
    expires, root_expires = expiry(hub.flare / "server.crt"), expiry(hub.flare / ROOT)
    return HubStatus(hub.host, hub.port, online is not None, expires, root_expires, sites)


def _require_port(hub: Hub) -> None:
    """Checks that the port is free, since FLARE would retry silently. It waits briefly for a hub that is ending."""
    loopback = "127.0.0.1" if hub.host.lower() == "localhost" else hub.host if hub.host.startswith("127.") else ""
    deadline = time.monotonic() + 2
    while True:
        try:
            socket.create_server((loopback, hub.port)).close()
            return
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                remedy = "A port below 1024 needs the capability CAP_NET_BIND_SERVICE."
                raise StudyError(Problem(f"port {hub.port}", "The hub may not listen here.", remedy)) from None
        if time.monotonic() > deadline:
            remedy = "Stop that program. The kits name this port, so the hub cannot take another."
            raise StudyError(Problem(f"port {hub.port}", "Another program is using this port.", remedy))
        time.sleep(0.1)
