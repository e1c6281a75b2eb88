"""A study's real sites, reached through a hub. Nothing here opens a site's file."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from pathlib import Path

from fedstudy import transport
from fedstudy.data.cohort.splits import Trial
from fedstudy.evaluation.cohort.rough_size import CountRoughly, Size
from fedstudy.federation.failure import REFUSALS, SiteError, SiteVersionError
from fedstudy.federation.limits import Limits
from fedstudy.federation.remote import Address, Begin, Done, End, Keep, Logged, Ready, Remote
from fedstudy.federation.secure_sum.roster import Roster
from fedstudy.federation.trips.strands import Line, together
from fedstudy.federation.wire import Message
from fedstudy.problems import Problem, StudyError
from fedstudy.results.site_summary import SiteSummary, summarise_sites
from fedstudy.runner.planning.disclosure_check import screened
from fedstudy.study.loading.checks import check_deployable
from fedstudy.study.rules import needs_steady_tests, under_rules
from fedstudy.study.study import Study, Variant

WAIT = 600.0  # seconds for which a site may be offline


@dataclass(frozen=True)
class Deployment:
    study: Study
    line: Line
    rosters: dict[str, Roster] = field(default_factory=dict)  # by variant, as the sites keep their masks

    def summarise(self, variant: Variant) -> SiteSummary:
        """Asks for the sites' consent and policies, and then for their cohorts under the strictest policy."""
        sites = list(variant.origin.sites)
        ready = _require_consent(self._federation(variant, "", {}, Limits()), sites)
        policies = reduce(Limits.stricter, (site.limits for site in ready.values()))
        rare = [ready[site].rare_class for site in variant.training_sites]
        variant = under_rules(variant, len(rare), policies, needs_steady_tests(rare))
        summary = summarise_sites(variant, self._federation(variant, "", {}, policies), sites, policies=policies)
        return replace(summary, holding_back=[site for site in sites if ready[site].holds_back])

    def screen(self, summary: SiteSummary) -> SiteSummary:
        return screened(summary, lambda variant: (self.open(replace(summary, variant=variant), ""), None))

    def open(self, summary: SiteSummary, run: str) -> Remote:
        fingerprints = {name: site.fingerprint for name, site in summary.sites.items()}
        return self._federation(summary.variant, run, fingerprints, summary.limits)

    def begin(self, summaries: list[SiteSummary], run: str) -> None:
        for summary in summaries:
            _require_consent(self.open(summary, run), list(summary.sites))

    def end(self, summaries: list[SiteSummary], run: str) -> dict[str, str]:
        """Tells the sites that the run is complete, and returns each one's last audit digest."""
        last = {site: summary for summary in summaries for site in summary.sites}
        digests: dict[str, str] = {}
        for summary in summaries:
            requests = {site: End() for site in summary.sites if last[site] is summary}
            digests |= {site: reply.digest for site, reply in self.open(summary, run).replies(requests, Logged)}
        return {site: digests[site] for site in last}

    def tell(self, variant: Variant, run: str, sites: Iterable[str], message: Message) -> dict[str, SiteError]:
        """Hands the sites a part of a finished run's results, and returns why any of them did not take it."""
        return self._federation(variant, run, {}, Limits()).refusals(dict.fromkeys(sites, message))

    def size_at(self, variant: Variant, site: str) -> Size:
        """Asks one site for its rough size, which needs no other site. Raises StudyError if it refuses."""
        limits = _require_consent(self._federation(variant, "", {}, Limits()), [site])[site].limits
        return self._federation(variant, "", {}, limits).ask({site: CountRoughly()})[site]

    def _federation(self, variant: Variant, run: str, fingerprints: dict[str, str], limits: Limits) -> Remote:
        study, plugins = self.study, {one.package: one.version for one in self.study.plugins}
        address = Address(
            study.digest(), study.name, variant.name, run, fingerprints, variant.step, limits, variant.steady, plugins
        )
        return Remote(self.line, address, variant.privacy.secure_sum, self.rosters.setdefault(variant.name, Roster()))


def keep_at_sites(federation: Remote, arm: str, own: dict[str, str], trial: Trial) -> None:
    """Asks each site to save its own model in its kit."""
    dict(federation.replies({site: Keep(arm=arm, name=name, trial=trial) for site, name in own.items()}, Done))


def _require_consent(federation: Remote, sites: list[str]) -> dict[str, Ready]:
    """Raises StudyError, naming every site that refuses or runs another version."""

    def answer(site: str) -> Ready | Problem:
        try:
            return dict(federation.replies({site: Begin()}, Ready))[site]
        except (SiteError, SiteVersionError) as error:
            if isinstance(error, SiteError) and error.code not in REFUSALS:
                raise
            return Problem(f"sites.{site}", error.cause, error.remedy)

    answers = together(federation, [partial(answer, site) for site in sites])
    if problems := [one for one in answers if isinstance(one, Problem)]:
        raise StudyError(*problems)
    return {site: one for site, one in zip(sites, answers, strict=True) if isinstance(one, Ready)}


@contextmanager
def deployed(
    study: Study,
    hub: Path,
    wait: float | None,
    waiting: transport.OnWait,
    poll: Callable[[], None] = lambda: None,
    only: Collection[str] = (),
) -> Iterator[Deployment]:
    """Connects to the study's sites, or `only` these. `poll` is called often during any wait, and may raise."""
    check_deployable(study)
    with transport.connect(hub, only or study.sites, WAIT if wait is None else wait, waiting, poll) as link:
        yield Deployment(study, link)
