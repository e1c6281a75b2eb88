"""Makes a hub's folder, and a kit for each hospital."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fedstudy.codes import code
from fedstudy.problems import Problem, StudyError
from fedstudy.transport.certificates import HUB_ID, issue, make_root
from fedstudy.transport.child import require_flare
from fedstudy.transport.folders import HOST, Hub, Kit, accessible, alone, read_hub, site_id

DEFAULT_PORT = 8002


def init(folder: Path, host: str, port: int, sites: Sequence[str]) -> Hub:
    require_flare()
    with accessible(folder):
        if problems := [*_check_place(folder, host, port), *_check_names(sites, taken=[])]:
            raise StudyError(*problems)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        hub = Hub(folder=folder.resolve(), host=host, port=port, sites={})
        make_root(hub.flare)
        issue(hub.flare, hub.flare / "server", HUB_ID, host=host)
        return _write_kits(hub, sites)


def add(folder: Path, site: str) -> Kit:
    """Makes a kit for one more site. A running hub accepts it at once."""
    with _changing(folder) as hub:
        if problems := list(_check_names([site], taken=list(hub.sites))):
            raise StudyError(*problems)
        return _write_kits(hub, [site]).kit(site)


def renew(folder: Path) -> Hub:
    """Makes new keys and certificates under the same root. The old ones work until they expire."""
    with _changing(folder) as hub:
        issue(hub.flare, hub.flare / "server", HUB_ID, host=hub.host)
        return _write_kits(hub, list(hub.sites))


@contextmanager
def _changing(folder: Path) -> Iterator[Hub]:
    require_flare()
    busy = Problem(str(folder), "Another command is changing this hub.", "Try again when it has ended.")
    with alone(read_hub(folder).flare / "change.lock", busy), accessible(folder):
        yield read_hub(folder)


def _write_kits(hub: Hub, sites: Sequence[str]) -> Hub:
    expiries = dict(hub.sites)
    for site in sites:
        kit = hub.kit(site)
        expiries[site] = issue(hub.flare, kit.flare / "client", site_id(site))
        kit.save()
    hub = hub.model_copy(update={"sites": expiries})
    hub.save()
    return hub


def _check_place(folder: Path, host: str, port: int) -> Iterator[Problem]:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        yield Problem(str(folder), "This exists and is not an empty folder.", "Choose another folder.")
    if not re.fullmatch(HOST, host) or len(host) > 253 or host == "0.0.0.0":
        remedy = "Give the name or IPv4 address at which hospitals reach the hub, such as hub.example.org."
        yield Problem("--host", f'"{host}" is not a host name.', remedy)
    if not 1 <= port <= 65535:
        yield Problem("--port", f"{port} is not a port.", "Use a number from 1 to 65535.")


def _check_names(sites: Sequence[str], taken: list[str]) -> Iterator[Problem]:
    if not sites:
        yield Problem("--site", "No site is named.", "Give --site once for each hospital.")
    seen = {code(site): site for site in taken}
    for site in sites:
        if not code(site):
            yield Problem("--site", "A name is blank.", "Use the name that the study gives the site.")
        elif any(unicodedata.category(letter) in ("Cc", "Cs") for letter in site):
            yield Problem("--site", f"{site!a} holds a control character, or bytes that are not text.", "Retype it.")
        elif code(site) in seen:
            cause = f'"{site}" is the same site as "{seen[code(site)]}". Letter case and spaces do not count.'
            yield Problem("--site", cause, "Name each site once.")
        elif len(site) > 255:
            yield Problem("--site", f'"{site[:20]}..." is too long for a name.', "Shorten it.")
        seen.setdefault(code(site), site)
