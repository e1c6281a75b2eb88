"""Short messages between a hub and a site, which pass beside any run."""

import socket
from contextlib import suppress

from fedstudy.transport import frames
from fedstudy.transport.folders import Hub, site_id

_LONGEST_REPLY = 2**20
_PATIENCE = 60.0  # seconds


def post(hub: Hub, site: str, request: bytes) -> bytes | None:
    """Returns the site's reply, or None if it is offline, failed or took too long."""
    from filelock import FileLock

    # A new call would end one that another program on this machine has open.
    turn = FileLock(hub.flare / f"post-{site_id(site)}.lock", timeout=_PATIENCE)
    with suppress(OSError), turn, socket.socket(socket.AF_UNIX) as end, frames.hub_address(hub.flare) as address:
        end.settimeout(_PATIENCE)
        end.connect(address)
        frames.send_json(end, [site_id(site), True])
        frames.send(end, request)
        failed, size = frames.receive_head(end)
        if not failed and size <= _LONGEST_REPLY:
            return frames.receive_exactly(end, size)
    return None
