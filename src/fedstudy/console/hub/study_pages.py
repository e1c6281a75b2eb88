"""Proposing a study, and what the hospitals say to it."""

from collections.abc import Sequence
from contextlib import suppress

from starlette.responses import Response

from fedstudy import api
from fedstudy.codes import code
from fedstudy.console.hub import launching
from fedstudy.console.hub.draft_pages import draft_of, unfinished
from fedstudy.console.hub.study_form import edited, for_hospitals, form_of, tables_of, with_sites
from fedstudy.console.hub.workspace import Workspace
from fedstudy.console.web import Pages, Visit, the
from fedstudy.consortium import courier, proposals
from fedstudy.consortium.courier import site_states
from fedstudy.consortium.proposals import Offer, offers
from fedstudy.hospital.post.letters import LONGEST_REMARK
from fedstudy.overview import feasibility_overview
from fedstudy.problems import Problem, StudyError
from fedstudy.study.differences import differences
from fedstudy.study.loading.document import anchored, read_toml
from fedstudy.study.loading.findings import Table
from fedstudy.study.loading.load import load_study

pages = Pages[Workspace]()

_PATIENCE = 5.0  # seconds that a check waits for a site or for the hub


def _offer(visit: Visit, at: Workspace) -> Offer:
    return the(one for one in offers(at.hub) if one.study[:16] == visit["study"])


def _versions(at: Workspace, title: str) -> list[Offer]:
    return [one for one in offers(at.hub) if code(one.title) == code(title)]


@pages.get("/")
def studies(visit: Visit, at: Workspace) -> Response:
    newest = {code(one.title): one for one in offers(at.hub)} if at.has_hub else {}
    shown = sorted(newest.values(), key=lambda one: (one.is_open, one.proposed), reverse=True)
    states = [(one, [site.contact.on(one.study).state for site in site_states(at.hub, one.sites)]) for one in shown]
    return visit.show("studies.html", offers=states, drafts=at.drafts(), tables=unfinished(at), has_hub=at.has_hub)


def _study_page(visit: Visit, at: Workspace, offer: Offer, found: api.Feasibility | None = None) -> Response:
    hub, versions, changes = at.hub, _versions(at, offer.title), list[str]()
    if earlier := [one for one in versions if one.proposed < offer.proposed]:
        with suppress(StudyError):
            before, after = (load_study(one.file(hub)).approvable() for one in (earlier[-1], offer))
            changes = list(map(str, differences(before, after)))
    sites = [(site, site.contact.on(offer.study)) for site in site_states(hub, offer.sites)]
    return visit.show(
        "study.html",
        found.problems if found else (),
        status=200,
        offer=offer,
        form=form_of(offer.file(hub).read_text("utf-8")),
        sites=sites,
        approved=all(standing.state == "approved" for _, standing in sites),
        against=[site.name for site, standing in sites if standing.state in ("declined", "withdrawn")],
        versions=versions,
        changes=changes,
        runs=[one for one in launching.runs(at) if one.job.real and one.job.study == offer.study],
        overview=found and feasibility_overview(found),
    )


@pages.get("/studies/{study}")
def study(visit: Visit, at: Workspace) -> Response:
    return _study_page(visit, at, _offer(visit, at))


@pages.post("/studies/{study}")
def feasibility(visit: Visit, at: Workspace) -> Response:
    found = api.check_hub((offer := _offer(visit, at)).file(at.hub), at.folder, wait=_PATIENCE)
    return _study_page(visit, at, offer, found)


@pages.post("/studies/{study}/run")
def run(visit: Visit, at: Workspace) -> Response:
    offer = _offer(visit, at)
    waits = offer.is_open and bool(visit.text("await"))
    return visit.go(f"/runs/{launching.start(at, load_study(offer.file(at.hub)), real=True, await_approvals=waits)}")


@pages.post("/studies/{study}/retract")
def retract(visit: Visit, at: Workspace) -> Response:
    proposals.retract(at.hub, (offer := _offer(visit, at)).study)
    return visit.go(f"/studies/{offer.study[:16]}", "retracted")


def _proposal_form(
    visit: Visit, at: Workspace, text: str, ticked: Sequence[str], problems: Sequence[Problem] = ()
) -> Response:
    # The study's own order and spelling come first, since they are part of what is approved.
    sites = {code(site): site for site in ticked}
    sites |= {code(site): site for site in at.hub.sites if code(site) not in sites}
    form = form_of(text)
    return visit.show(
        "propose.html",
        problems,
        form=form,
        sites={site: site in ticked for site in sites.values()},
        replaces=next((one for one in _versions(at, form.typed["name"]) if one.is_open), None),
        note=visit.text("note"),
        longest=LONGEST_REMARK,
    )


def _offered(visit: Visit, at: Workspace, tables: Table) -> Response:
    text, named = for_hospitals(tables)
    # A draft's sites may only be the names of its files.
    are_real = any(code(site) in map(code, at.hub.sites) for site in named)
    return _proposal_form(visit, at, text, named if are_real else list(at.hub.sites))


@pages.get("/drafts/{draft}/propose")
def propose_draft(visit: Visit, at: Workspace) -> Response:
    path = draft_of(visit, at).path
    return _offered(visit, at, anchored(read_toml(path), path.parent))


@pages.get("/studies/{study}/revise")
def revise(visit: Visit, at: Workspace) -> Response:
    return _offered(visit, at, read_toml(_offer(visit, at).file(at.hub)))


@pages.post("/propose")
def propose(visit: Visit, at: Workspace) -> Response:
    text, ticked, hub = visit.text("text"), visit.texts("site"), at.hub
    try:
        text = edited(visit)
        study = load_study(anchored(with_sites(tables_of(text), ticked), at.folder))
        courier.visit(hub, study.sites)  # for the keys of sites that have only just come online
        offer = proposals.propose(hub, study, visit.text("note").strip())
    except StudyError as error:
        return _proposal_form(visit, at, text, ticked, error.problems)
    return visit.go(f"/studies/{offer.study[:16]}", "proposed")
