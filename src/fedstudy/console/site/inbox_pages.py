"""Reading a proposal, and the hospital's answer to it."""

import hashlib
from collections.abc import Sequence
from datetime import date
from typing import Any

from starlette.responses import Response

from fedstudy.console.site.kept_source import KeptSource
from fedstudy.console.site.site_folders import SiteFolders
from fedstudy.console.web import Pages, Visit, the
from fedstudy.hospital.consent import approval, approval_status
from fedstudy.hospital.consent.approval_text import disclosure, seal
from fedstudy.hospital.consent.review import review
from fedstudy.hospital.post import inbox
from fedstudy.hospital.post.letters import LONGEST_REMARK
from fedstudy.hospital.post.reading import outline
from fedstudy.problems import Problem, StudyError

pages = Pages[SiteFolders]()


@pages.get("/")
def proposals(visit: Visit, at: SiteFolders) -> Response:
    found = [(one, inbox.standing(at.kit, one.study)) for one in reversed(inbox.proposals(at.kit))]
    return visit.show("inbox.html", proposals=found)


def _document(visit: Visit, at: SiteFolders, problems: Sequence[Problem] = ()) -> Response:
    found, sections = at.proposal(visit), dict[str, list[str]]()
    try:
        sections = outline(at.kit, at.site, found)
    except StudyError as error:
        problems = [*problems, *error.problems]
    return visit.show(
        "proposal.html",
        problems,
        proposal=found,
        standing=inbox.standing(at.kit, found.study),
        sections=sections,
        text=found.file(at.kit).read_text("utf-8", errors="replace"),
        sent=visit,
        longest=LONGEST_REMARK,
    )


@pages.get("/proposals/{study}")
def proposal(visit: Visit, at: SiteFolders) -> Response:
    return _document(visit, at)


@pages.post("/proposals/{study}")
def decline(visit: Visit, at: SiteFolders) -> Response:
    try:
        inbox.decline(at.kit, found := at.proposal(visit), visit.text("reason"), visit.text("by"))
    except StudyError as error:
        return _document(visit, at, error.problems)
    return visit.go(f"/proposals/{found.study[:16]}", "declined")


def _mark(point: str) -> str:
    return hashlib.sha256(point.encode(errors="replace")).hexdigest()[:12]


@pages.get("/proposals/{study}/approve")
@pages.post("/proposals/{study}/approve")
def approve(visit: Visit, at: SiteFolders) -> Response:
    """Shows the approval's text. It is given only if a fresh review still has the seal of the text that was shown."""
    found, sent = at.proposal(visit), visit.request.method == "POST"
    if not found.is_open:
        raise StudyError(Problem(found.title, "The hub has revised or retracted this version.", "See the inbox."))
    kept = KeptSource.of(at.kit, at.site, found)
    if kept.undecided or not kept.path.exists():
        step = "columns" if kept.can_be_a_form else "source"
        return visit.go(f"/proposals/{found.study[:16]}/{step}")
    shown: dict[str, Any] = {"proposal": found, "sent": visit, "today": date.today(), "is_form": kept.can_be_a_form}
    try:
        expires, predictions = _day(visit.text("expires")), bool(visit.text("predictions"))
        reviewed = review(at.kit, at.site, found, [], kept.path, expires, predictions)
    except StudyError as error:
        return visit.show("approve.html", error.problems, sections={}, **shown)
    unchanged, named = visit.text("seal") == seal(reviewed), bool(visit.text("by").strip())
    if sent and unchanged and named:
        reviewed.draft.give(at.kit, visit.text("by"))
        return visit.go(f"/proposals/{found.study[:16]}", "approved")
    sections, seen = disclosure(reviewed), visit.text("seen").split()
    points = [point for own in sections.values() for point in own]
    return visit.show(
        "approve.html",
        [Problem("Your name", "It is empty.", "The log records who approves.")] * (sent and not named),
        sections=sections,
        seal=seal(reviewed),
        seen=" ".join(map(_mark, points)),
        changed=[point for point in points if _mark(point) not in seen] if sent and not unchanged else None,
        **shown,
    )


def _day(text: str) -> date | None:
    try:
        return date.fromisoformat(text) if text else None
    except ValueError:
        raise StudyError(Problem("Last day", "This is not a date.", "Write it like 2030-12-31.")) from None


@pages.get("/approvals")
def approvals(visit: Visit, at: SiteFolders) -> Response:
    found = [
        (one, approval_status.standing(at.kit, one), list(approval_status.details(at.kit, one)))
        for one in reversed(list(approval.approvals(at.kit)))
    ]
    return visit.show("approvals.html", approvals=found)


@pages.post("/approvals/{study}/withdraw")
def withdraw(visit: Visit, at: SiteFolders) -> Response:
    found = the(one for one in approval.approvals(at.kit) if one.study[:16] == visit["study"])
    approval.withdraw(at.kit, found.study, [], visit.text("by"))
    return visit.go("/approvals", "withdrawn")
