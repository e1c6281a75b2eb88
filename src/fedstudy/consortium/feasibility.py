"""`fedstudy check --hub`: whether a study can run across a hub's hospitals, and on how many patients."""

import time
from pathlib import Path
from typing import NamedTuple

from fedstudy import transport
from fedstudy.consortium.courier import SiteState, visit
from fedstudy.consortium.proposals import as_proposed, changed_keys
from fedstudy.consortium.turns import turn
from fedstudy.evaluation.cohort.rough_size import Size
from fedstudy.hospital.post.letters import Standing
from fedstudy.problems import Problem, RunError, StudyError
from fedstudy.results.site_summary import SiteSummary
from fedstudy.runner.planning.deployment import Deployment, deployed
from fedstudy.runner.planning.plan import plan_deployed
from fedstudy.study.loading.checks import check_deployable
from fedstudy.study.study import Study
from fedstudy.version import VERSION

_LOOK_EVERY = 1.0  # seconds


class SiteCheck(NamedTuple):
    name: str
    online: bool
    version: str | None  # of fedstudy. This and the standing are the last that are known
    standing: Standing
    patients: str = ""
    events: str = ""


class Feasibility(NamedTuple):
    study: Study
    sites: list[SiteCheck]  # the counts are those of the first variant that a site is in
    summaries: list[SiteSummary]  # one for each variant, once every site is ready
    problems: list[Problem]  # none if the study can be run now


class _BusyError(Exception):
    pass


def feasibility(study: Study, folder: Path, wait: float = 0) -> Feasibility:
    """Waits so many seconds for every site to be online and the hub to be free. Only an approval gives counts."""
    transport.require_flare()
    check_deployable(study)
    hub, deadline = transport.read_hub(folder), time.monotonic() + wait
    hub.require(study.sites)
    study = as_proposed(folder, study)
    while len(transport.online(hub, study.sites)) < len(study.sites) and time.monotonic() < deadline:
        time.sleep(_LOOK_EVERY)
    states = visit(hub, study.sites, study.digest())
    checks = {
        one.name: SiteCheck(one.name, one.online, one.contact.version, one.contact.on(study.digest())) for one in states
    }
    obstacles = {one.name: _obstacle(one, study) for one in states}
    problems, summaries = [*changed_keys(hub, study), *filter(None, obstacles.values())], list[SiteSummary]()
    if not transport.status(folder).running:
        problems = [Problem(str(folder), "The hub is not running.", "Start it with `fedstudy hub start`.")]

    def waiting(ahead: int) -> None:
        if time.monotonic() > deadline:
            raise _BusyError

    if ready := [site for site, obstacle in obstacles.items() if not obstacle]:
        try:
            with turn(hub, waiting), deployed(study, folder, wait, lambda *_: None, only=ready) as deployment:
                summaries = _counted(deployment, checks, ready, problems)
        except _BusyError:
            cause = "A run is using the hub, so the sites were not asked for their counts."
            problems.append(Problem(str(folder), cause, "Check again with a longer --wait."))
        except RunError as error:
            problems.append(Problem(str(folder), str(error), "Check again."))
    return Feasibility(study, list(checks.values()), summaries, list(dict.fromkeys(problems)))


def _counted(
    deployment: Deployment, checks: dict[str, SiteCheck], ready: list[str], problems: list[Problem]
) -> list[SiteSummary]:
    """Fills in the sites' counts: those that a run would show if it can be planned, and otherwise rough ones."""
    summaries: list[SiteSummary] = []
    try:
        summaries = [] if problems else plan_deployed(deployment).summaries
    except StudyError as error:
        problems += error.problems
    for summary in reversed(summaries):
        for name, site in summary.sites.items():
            events = "hidden" if site.records[-1] is None else f"{site.records[-1]:,}"
            named = bool(summary.variant.schema.named_strata)
            checks[name] = checks[name]._replace(patients=f"{site.people:,}", events=events * named)
    for name in () if summaries else ready:
        variant = next(one for one in deployment.study.variants if name in one.origin.sites)
        try:
            size = deployment.size_at(variant, name)
            events = _roughly(size) * bool(variant.schema.named_strata)
            checks[name] = checks[name]._replace(patients=f"{size.patients:,}", events=events)
        except StudyError as error:
            problems += error.problems
    return summaries


def _roughly(size: Size) -> str:
    if size.events is None:
        return "hidden"
    return f"{size.events:,}" if size.step == 1 else f"about {size.events:,}" if size.events else "few or none"


def _obstacle(site: SiteState, study: Study) -> Problem | None:
    where, version, standing = f"sites.{site.name}", site.contact.version, site.contact.on(study.digest())
    if not site.online:
        return Problem(where, f"Site {site.name} is offline.", "Ask for `fedstudy site start` to be run there.")
    if version is None:
        return Problem(where, f"Site {site.name} is online, but did not answer.", "Ask its staff to restart it.")
    if version != VERSION:
        cause = f"Site {site.name} runs fedstudy {version}, and the hub runs {VERSION}."
        return Problem(where, cause, "Install the same version everywhere, and restart the site.")
    remedies = {"unseen": "Send it with `fedstudy hub propose`.", "declined": "Revise the study, and propose it again."}
    remedy = remedies.get(standing.state, "Its staff can approve it with `fedstudy site approve`.")
    return (
        None
        if standing.state == "approved"
        else Problem(where, f"Site {site.name} {str(standing).rstrip('.')}.", remedy)
    )
