"""`site start`: connects the site's request handler to the transport."""

from collections.abc import Callable
from pathlib import Path

from fedstudy import transport
from fedstudy.hospital.consent.approval import approvals, obstacle
from fedstudy.hospital.handler import Handler
from fedstudy.hospital.kit_files import ERRORS
from fedstudy.hospital.log import audit
from fedstudy.hospital.peers import own_fingerprint
from fedstudy.hospital.policy import offer_policy, read_policy
from fedstudy.hospital.post.letterbox import Letterbox
from fedstudy.hospital.post.presence import announced
from fedstudy.version import VERSION


def serve(folder: Path, tell: Callable[[str], None]) -> None:
    """Answers the hub until Ctrl-C or SIGTERM."""
    kit = transport.read_kit(folder)
    offer_policy(kit.folder)
    read_policy(kit.folder)
    handler, letterbox = Handler(kit.folder, tell), Letterbox(kit.folder, tell)
    tell(f"Site {kit.site}, on fedstudy {VERSION}. Its key for secure sums: {own_fingerprint(kit.folder)}")
    held = transport.kit_certificate(kit)
    tell(f"Its certificate lasts until {held.expires:%Y-%m-%d}, and is for the TLS key {held.fingerprint}.")
    lines = [obstacle(kit.folder, one) or f'"{one.title}" is {one.state}.' for one in approvals(kit.folder)]
    for line in lines or ["No study is approved yet."]:
        tell(line)

    def notice(one: transport.Notice) -> None:
        if one.kind in ("connected", "waiting"):
            announce(one.kind == "connected")
        if one.kind == "error":
            with (kit.folder / ERRORS).open("a", encoding="utf-8") as log:
                log.write(one.text)
            tell(f"A request failed, and nothing was sent. See {kit.folder / ERRORS}.")
        elif one.kind == "refused":
            audit.append(kit.folder, audit.Entry(event="refused", note=one.text))
            tell(f"Refused: {one.text}")
        else:
            tell(one.text)

    with announced(kit.folder) as announce:
        transport.serve_site(
            folder,
            lambda request, cancelled: handler.handle(request, cancelled.is_set),
            notice,
            lambda letter, _: letterbox.handle(letter),
        )
    tell("Stopped.")
