"""Puts a hospital's console together, with the page of its policy."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from starlette.responses import Response

from fedstudy.console.site import inbox_pages, record_pages, source_pages
from fedstudy.console.site.site_folders import SiteFolders
from fedstudy.console.uploads import reworded
from fedstudy.console.web import Pages, Side, Visit
from fedstudy.hospital import peers, policy
from fedstudy.hospital.kit_files import ERRORS, changing
from fedstudy.hospital.post.presence import presence
from fedstudy.problems import Problem, StudyError
from fedstudy.study.loading.document import read_toml
from fedstudy.transport import read_kit

pages = Pages[SiteFolders]()

_MENU = {"/": "Inbox", "/approvals": "Approvals", "/results": "Results", "/left": "What left", "/policy": "Policy"}
_STATUS = {
    "connected": (("good", "Connected to the hub"), ""),
    "waiting": (("warn", "Waiting for the hub"), "The site is running, but the hub does not answer. It keeps trying."),
    "stopped": (
        ("bad", "The site is not running"),
        "Nothing passes to or from the hub until your IT staff run `fedstudy site start`. You can still decide here.",
    ),
}
_NUMBERS = {"min_rows": int, "min_count": int, "max_trials": int, "max_epsilon": float}
_SWITCHES = "allow_models", "allow_wide_fits", "require_secure_sum"


def site_side(folder: Path, data: Path | None = None) -> Side:
    kit = read_kit(folder)
    if data and not data.is_dir():
        raise StudyError(Problem("--data", f"There is no folder {data}.", "Name the one that holds your tables."))
    with changing(kit.folder):
        policy.offer_policy(kit.folder)
    at = SiteFolders(kit.folder, kit.site, (data or kit.folder / "data").resolve())

    def frame() -> dict[str, Any]:
        status, alarm = _STATUS[presence(at.kit)]
        return {"menu": _MENU, "status": status, "alarm": alarm}

    every = [page for one in (inbox_pages.pages, source_pages.pages, record_pages.pages, pages) for page in one.at(at)]
    return Side(kit.site, every, frame, kit.folder / ERRORS)


def _stamp(kit: Path) -> str:
    return hashlib.sha256((kit / policy.FILE).read_bytes()).hexdigest() if (kit / policy.FILE).exists() else ""


def _policy_page(visit: Visit, at: SiteFolders, values: Mapping[str, Any], problems: Sequence[Problem]) -> Response:
    keys = {f"{at.site} (this site)": peers.own_fingerprint(at.kit)}
    keys |= {name: peers.fingerprint(key) for name, key in peers.pinned(at.kit).items()}
    defaults = dict(policy.Policy())
    return visit.show(
        "policy.html", problems, policy=defaults | dict(values), usual=defaults, stamp=_stamp(at.kit), keys=keys
    )


@pages.get("/policy")
def show_policy(visit: Visit, at: SiteFolders) -> Response:
    return _as_it_stands(visit, at)


def _as_it_stands(visit: Visit, at: SiteFolders, problems: Sequence[Problem] = ()) -> Response:
    try:
        return _policy_page(visit, at, dict(policy.read_policy(at.kit)), problems)
    except StudyError as error:
        written: Mapping[str, Any] = {}
        with suppress(StudyError):
            written = read_toml(at.kit / policy.FILE)
        return _policy_page(visit, at, written, [*problems, *error.problems])


@pages.post("/policy")
def change_policy(visit: Visit, at: SiteFolders) -> Response:
    if visit.text("stamp") != _stamp(at.kit):
        cause = "It was changed while this page was open, so your changes were not saved."
        return _as_it_stands(visit, at, [Problem("The policy", cause, "This is what holds now. Make them again.")])
    values: dict[str, object] = {
        key: {"true": True, "false": False}.get(visit.text(key), visit.text(key)) for key in _SWITCHES
    }
    values["plugins"] = visit.text("plugins").replace(",", " ").split()
    for key, kind in _NUMBERS.items():
        values[key] = text = visit.text(key).strip()
        # What is no number stays text, which the policy then refuses in its own words.
        with suppress(ValueError):
            values[key] = None if key == "max_epsilon" and not text else kind(text)
    try:
        policy.change_policy(at.kit, values)
    except StudyError as error:
        return _policy_page(visit, at, values, reworded(error, {f"{at.kit / policy.FILE}, ": ""}))
    return visit.go("/policy", "saved")
