"""Puts the coordinator's console together, with its page of hospitals."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from starlette.responses import Response

from fedstudy import transport
from fedstudy.console.hub import draft_pages, run_pages, study_pages
from fedstudy.console.hub.workspace import Workspace
from fedstudy.console.web import Pages, Side, Visit
from fedstudy.consortium.contacts import contact_of, remove_site
from fedstudy.problems import Problem, StudyError
from fedstudy.transport.link import online_ids

pages = Pages[Workspace]()

_SOON = timedelta(days=30)


def hub_side(folder: Path) -> Side:
    if not folder.is_dir():
        raise StudyError(Problem(str(folder), "There is no such folder.", "Name a hub's folder, or any other."))
    at = Workspace(folder.resolve())
    if at.has_hub:
        transport.require_flare()
    # Only its owner may read it, since it holds the tables that are uploaded.
    at.own.mkdir(mode=0o700, exist_ok=True)

    def frame() -> dict[str, Any]:
        menu = {"/": "Studies", "/runs": "Runs"} | ({"/sites": "Hospitals"} if at.has_hub else {})
        if not at.has_hub:
            return {"menu": menu, "status": ("", "Simulation only"), "alarm": ""}
        if online_ids(at.hub) is not None:
            return {"menu": menu, "status": ("good", "The hub is running"), "alarm": ""}
        alarm = "Nothing passes to or from the hospitals until your IT staff run `fedstudy hub start`."
        return {"menu": menu, "status": ("bad", "The hub is not running"), "alarm": alarm}

    every = [page for one in (study_pages.pages, draft_pages.pages, run_pages.pages, pages) for page in one.at(at)]
    return Side(f"the hub at {at.hub.host}" if at.has_hub else at.folder.name, every, frame, at.own / "errors.log")


@pages.get("/sites")
def sites(visit: Visit, at: Workspace) -> Response:
    hub, now = at.hub, datetime.now(UTC)
    found, name = transport.status(hub.folder), transport.HubName.of(hub)
    each = [(site, contact_of(hub, site.name)) for site in found.sites]
    return visit.show("sites.html", found=found, name=name, sites=each, now=now, soon=now + _SOON)


@pages.post("/sites/remove")
def remove(visit: Visit, at: Workspace) -> Response:
    remove_site(at.folder, at.hub.named(visit.text("site")))
    return visit.go("/sites", "removed")
