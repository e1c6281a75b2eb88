"""Takes proposals to the sites that are online, and brings back how each one stands."""

import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from fedstudy import transport
from fedstudy.consortium.contacts import Contact, calling_on, contact_file, contact_of
from fedstudy.consortium.proposals import offers
from fedstudy.federation.wire import Message, WireError, decode, encode, other_version
from fedstudy.hospital.post.inbox import note_digest
from fedstudy.hospital.post.letters import Poll, Standings
from fedstudy.problems import StudyError
from fedstudy.transport import Hub
from fedstudy.version import VERSION

__all__ = ["Contact", "SiteState", "rounds", "site_states", "visit"]

_EVERY = 2.0  # seconds
_AT_ONCE = 8


class SiteState(NamedTuple):
    name: str
    online: bool
    contact: Contact


def site_states(hub: Hub, sites: Collection[str] = ()) -> list[SiteState]:
    """Returns what is known of these sites, or of all, without asking them."""
    online = transport.online(hub, sites or hub.sites)
    return [SiteState(site, site in online, contact_of(hub, site)) for site in sites or hub.sites]


def visit(hub: Hub, sites: Collection[str] = (), asking: str = "") -> list[SiteState]:
    """Calls on those of the sites that are online, also about the study with the hash `asking`."""
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(lambda site: _call(hub, site, asking), transport.online(hub, sites or hub.sites)))
    return site_states(hub, sites)


def _call(hub: Hub, site: str, asking: str) -> None:
    with calling_on(hub, site):
        before = contact_of(hub, site)
        after = before.model_copy(deep=True)

        def send(letter: Message, about: list[str]) -> bool:
            nonlocal after
            if (reply := transport.post(hub, site, encode(letter))) is None:
                return False
            try:
                answer = decode(reply, [Standings])
            except WireError:
                after = after.model_copy(update={"version": other_version(reply) or after.version})
                return False
            said = {study: answer.studies[study] for study in about if study in answer.studies}
            after = after.model_copy(update={"version": VERSION, "key": answer.key, "studies": after.studies | said})
            return True

        # They are read under the lock, since an older list would close a proposal that has just been delivered.
        own = {one.study: one for one in offers(hub) if one.is_open and one.names(site)}
        if send(Poll(studies=list(own), all_open=True), list(own)):
            for offer in (one for one in own.values() if after.on(one.study).note != note_digest(one.note)):
                send(offer.letter(hub), [offer.study])
            if asking and asking not in own:
                send(Poll(studies=[asking]), [asking])
        if after != before:
            after.model_copy(update={"changed": datetime.now(UTC)}).write(contact_file(hub, site))


@contextmanager
def rounds(folder: Path, tell: Callable[[str], None]) -> Iterator[None]:
    """Calls on the sites every few seconds while the block runs, and tells of each decision."""
    stop = threading.Event()

    def work() -> None:
        called: dict[str, list[str]] = {}  # the open proposals of each site that is online, at the last call on it
        said, trouble = dict[tuple[str, str], str](), ""
        while not stop.wait(_EVERY):
            try:
                _round(transport.read_hub(folder), called, said, tell)
            except (StudyError, OSError) as error:
                if trouble != (trouble := str(error)):
                    tell(f"Proposals cannot be carried: {trouble}")

    threading.Thread(target=work, name="courier", daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def _round(
    hub: Hub, called: dict[str, list[str]], said: dict[tuple[str, str], str], tell: Callable[[str], None]
) -> None:
    known, due = [one for one in offers(hub) if one.is_open], []
    for site in site_states(hub):
        own = [one.study for one in known if one.names(site.name)]
        if not site.online:
            called.pop(site.name, None)
        # A site of another version refuses every call, and may log each refusal.
        elif called.get(site.name) != own or site.contact.version is None or (own and site.contact.version == VERSION):
            called[site.name] = own
            due.append(site.name)
    for site in visit(hub, due) if due else ():
        for offer in (one for one in known if one.names(site.name)):
            if said.get((site.name, offer.study)) != (now := str(site.contact.on(offer.study))):
                said[site.name, offer.study] = now
                tell(f'"{offer.title}", version {offer.version}. {site.name}: {now}.')
