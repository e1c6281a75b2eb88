"""What the hub remembers of each site, from its enrolment to its removal."""

from datetime import datetime
from pathlib import Path

from filelock import FileLock

from fedstudy import transport
from fedstudy.codes import code
from fedstudy.files import folder_name
from fedstudy.hospital.kit_files import KitFile
from fedstudy.hospital.post.letters import Standing
from fedstudy.transport import Hub, SiteRequest


class Contact(KitFile):
    """What a site last said. All of it is the site's own word."""

    version: str | None = None  # of fedstudy, once it has answered
    key: str | None = None  # the fingerprint of its key for secure sums
    studies: dict[str, Standing] = {}  # by hash
    changed: datetime | None = None

    def on(self, study: str) -> Standing:
        return self.studies.get(study, Standing(state="unseen"))


def contact_file(hub: Hub, site: str) -> Path:
    return hub.folder / "sites" / f"{folder_name(code(site))}.json"


def contact_of(hub: Hub, site: str) -> Contact:
    return Contact.read_or_new(contact_file(hub, site))


def calling_on(hub: Hub, site: str) -> FileLock:
    """Without this lock, an older answer could overwrite a newer one."""
    return FileLock(contact_file(hub, site).with_suffix(".lock"))


def enrol(folder: Path, request: SiteRequest) -> Path:
    """Signs a site's request, and returns the file to send back. A study can name its key before it is first online."""
    path, hub = transport.sign(folder, request), transport.read_hub(folder)
    with calling_on(hub, request.site):
        Contact(key=request.key).write(contact_file(hub, request.site))
    return path


def remove_site(folder: Path, site: str) -> str:
    """Shuts a site out, and forgets what it said, since that may be a thief's word. Returns the hub's name for it."""
    hub = transport.read_hub(folder)
    site = hub.named(site)
    try:
        return transport.remove(folder, site)
    finally:
        with calling_on(hub, site):
            contact_file(hub, site).unlink(missing_ok=True)
