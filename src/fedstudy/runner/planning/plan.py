"""Reads all of a study's data and trains nothing: every problem at once, or the work to be done."""

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedstudy.data.records import Part
from fedstudy.evaluation.cohort.image_copies import AT_OTHER_SITES
from fedstudy.federation.limits import MIN_COUNT, MIN_ROWS, Limits
from fedstudy.methods.incremental import Incremental
from fedstudy.methods.method import Arm
from fedstudy.methods.network.ensemble import Ensemble
from fedstudy.models.neural.network import Network
from fedstudy.problems import Problem, StudyError, listing
from fedstudy.results.site_summary import SiteSummary, summarise_sites
from fedstudy.runner.joining import earlier
from fedstudy.runner.planning.deployment import Deployment, deployed
from fedstudy.runner.planning.disclosure_check import screened
from fedstudy.runner.planning.simulation import Reader, Simulation
from fedstudy.runner.planning.starts import network_problems
from fedstudy.study.loading.checks import check_sites
from fedstudy.study.loading.findings import Findings
from fedstudy.study.loading.load import StudyFileError, by_scope, load_study
from fedstudy.study.study import Study, Variant
from fedstudy.transport import OnWait


@dataclass(frozen=True)
class Plan:
    study: Study
    summaries: list[SiteSummary]
    simulations: list[Simulation]  # one for each summary, unless the sites are real
    deployment: Deployment | None = None

    @property
    def surveys(self) -> list[SiteSummary]:
        return self.summaries

    @property
    def remarks(self) -> list[str]:
        """About files, by name, and about variants that repeat another."""
        remarks = list(dict.fromkeys(remark for simulation in self.simulations for remark in simulation.remarks))
        alike: dict[tuple[str, str], list[str]] = {}
        for variant in self.study.variants:
            alike.setdefault((json.dumps(variant.resolved()), variant.origin.digest()), []).append(variant.name)
        cause = "are the same study: no arm uses what they change, or each overrides it."
        return remarks + [f"The variants {listing(names)} {cause}" for names in alike.values() if len(names) > 1]


def rehearsed(summary: SiteSummary, simulation: Simulation) -> SiteSummary:
    """As real hospitals with this data and the default policy would answer."""
    policy, sites = Limits(MIN_ROWS, MIN_COUNT), [name for name, site in summary.sites.items() if site.size]
    with tempfile.TemporaryDirectory() as stores:
        federation, _ = simulation.open(summary.variant, Path(stores), policy=policy)
        return summarise_sites(summary.variant, federation, sites, policies=policy)


def plan_file(path: Path, changes: Mapping[str, Any]) -> Plan:
    """Where the study file is wrong, its data is still read as far as that is safe."""
    try:
        return plan(load_study(path, changes))
    except StudyFileError as error:
        problems, reader = list(error.problems), Reader()
        for origin in error.readable:
            try:
                reader.simulation(origin)
            except StudyError as more:
                problems += more.problems
        raise StudyError(*problems) from None


def plan(study: Study) -> Plan:
    reader, simulations = Reader(study.variants), []

    def summary(variant: Variant) -> SiteSummary:
        simulations.append(reader.simulation(variant.origin))
        return _summary(variant, simulations[-1])

    def screen(summary: SiteSummary) -> SiteSummary:
        with tempfile.TemporaryDirectory() as stores:
            opened = partial(simulations[-1].open, stores=Path(stores))
            try:
                return screened(summary, opened)
            except StudyError as refusal:
                # No real run has numbers to match. The rules on totals still hold, so its models may be passed on.
                found = screened(replace(summary, variant=simulations[-1].under_rules(summary.variant, True)), opened)
                why = dict.fromkeys(f"{one.where}: {one.cause}" for one in refusal.problems)
                only = f"This study can only be simulated, and real hospitals would refuse it. {' '.join(why)}"
                return replace(found, screening=[only, *found.screening])

    return Plan(study, _checked_summaries(study, summary, screen), simulations)


@contextmanager
def planned(
    study: Study | Path, changes: Mapping[str, Any], hub: Path | None, wait: float | None, waiting: OnWait
) -> Iterator[Plan]:
    """Simulated, or with a hub for as long as the connection to its sites stands."""
    if hub is None:
        yield plan(study) if isinstance(study, Study) else plan_file(study, changes)
        return
    with deployed(study if isinstance(study, Study) else load_study(study, changes), hub, wait, waiting) as deployment:
        yield plan_deployed(deployment)


def plan_deployed(deployment: Deployment) -> Plan:
    def screen(summary: SiteSummary) -> SiteSummary:
        return screened(summary, lambda variant: (deployment.open(replace(summary, variant=variant), ""), None))

    return Plan(deployment.study, _checked_summaries(deployment.study, deployment.summary, screen), [], deployment)


def _checked_summaries(
    study: Study, summary: Callable[[Variant], SiteSummary], screen: Callable[[SiteSummary], SiteSummary]
) -> list[SiteSummary]:
    """Raises the problems of every variant together."""
    summaries, problems = [], {}
    for variant in study.variants:
        try:
            summaries.append(summary(variant))
            each = (replace(summaries[-1], variant=possible) for possible in summaries[-1].variant.possible)
            problems[variant.name] = [problem for one in each for problem in _problems(one)]
            if not problems[variant.name]:
                summaries[-1] = screen(summaries[-1])
        except StudyError as error:
            problems[variant.name] = list(error.problems)
    if found := by_scope(problems) + list(network_problems(study, fetch=True)):
        raise StudyError(*found)
    return summaries


def _summary(variant: Variant, simulation: Simulation) -> SiteSummary:
    findings = Findings()
    check_sites(simulation.sites, variant.origin, variant.evaluation, variant.arms.values(), findings)
    if findings.problems:
        raise StudyError(*findings.problems)
    variant = simulation.under_rules(variant)
    with tempfile.TemporaryDirectory() as stores:
        federation, _ = simulation.open(variant, Path(stores))
        summary = summarise_sites(variant, federation, simulation.sites, simulation.undealt, simulation.moved)
    for name, count in simulation.copies.items():
        summary.sites[name].curation.copies[AT_OTHER_SITES] = count
    return summary


def _problems(summary: SiteSummary) -> Iterator[Problem]:
    variant, training = summary.variant, [summary.sites[site] for site in summary.training]
    if not training:
        remedy = "Check the label's missing codes, data.max_missing and the split column."
        yield Problem("data", "No site is left with a row to train on.", remedy)
        return
    seen = [
        name
        for at, name in enumerate(variant.schema.outcome.strata)
        if any(site.trainable[at] != 0 for site in training)
    ]
    if len(seen) < 2:
        cause = f'Every record at the training sites is of class "{seen[0]}".'
        yield Problem("data.classes", cause, "Check the label column and its `map`.")
    if variant.schema.kind != "table":
        yield from _imaging_problems(summary)
    if variant.evaluation.leave_one_site_out:
        yield from _left_out_problems(summary)
    signed = [name for name in variant.schema.columns if any(site.columns[name].signed for site in training)]
    for arm in variant.arms.values():
        for problem in arm.method.problems(arm.model, list(summary.training)):
            yield Problem(f"methods.{arm.name}.{problem.where}", problem.cause, problem.remedy)
        for problem in arm.model.problems(arm.preprocess, signed):
            yield Problem(f"methods.{arm.name}.{problem.where}", problem.cause, problem.remedy)
        try:
            earlier(summary, arm)
        except StudyError as error:
            yield from error.problems
        if isinstance(arm.method, Incremental):
            yield from _skipping_problems(summary, arm)
        if arm.model.sums_by_site and arm.training.balance and not arm.method.is_solitary:
            cause = "Balancing gives every site the same share of cases, so the sites' intercepts would be wrong."
            remedy = "Give this arm training = { balance = false }, or model = { site_intercepts = false }."
            yield Problem(f"methods.{arm.name}.model.site_intercepts", cause, remedy)
        if not any(site.has(Part.VALIDATION) for site in training):
            cause, remedy = "No site has validation rows to choose a model by.", "Raise evaluation.validation"
            if isinstance(arm.model, Network) and (arm.training.watched or arm.training.keep_best_local):
                yield Problem("training.keep_best", cause, f"{remedy}, or remove keep_best and patience.")
            if arm.stage or isinstance(arm.method, Ensemble):
                yield Problem("select" if arm.stage else f"methods.{arm.name}", cause, f"{remedy}.")
        gappy = summary.gappy
        if arm.preprocess.impute == "none" and gappy and not arm.model.takes_gaps:
            cause = f"The model cannot take gaps, and there are some in {listing(gappy)}."
            yield Problem("preprocess.impute", cause, 'Use "median" or "mean", or set data.max_missing = 0.')


def _imaging_problems(summary: SiteSummary) -> Iterator[Problem]:
    sites = {name: site for name, site in summary.sites.items() if site.size}
    for at, name in enumerate(summary.variant.schema.outcome.strata):
        if not any(site.holds[at] for site in sites.values()):
            remedy = "Fill its folder, mend the name, or remove it from the list."
            yield Problem("data.classes", f'No site has a usable image of class "{name}".', remedy)
    if 0 < len(bare := [name for name, site in sites.items() if not site.masks]) < len(sites):
        cause = f"The scans of {listing(bare)} have no masks, and the others' have."
        yield Problem("sites", cause, "Give every manifest a column `mask`, or none.")


def _skipping_problems(summary: SiteSummary, arm: Arm) -> Iterator[Problem]:
    mixed = [name for name, counts in summary.strata.items() if np.count_nonzero(counts) > 1]
    if not mixed:
        cause = "Every site holds one class only, so the model would skip them all."
    elif len(mixed) == 1 < len(summary.training) and summary.variant.evaluation.leave_one_site_out:
        cause = f"With {mixed[0]} left out, every site holds one class only, so the model would skip them all."
    else:
        return
    yield Problem(f"methods.{arm.name}", cause, "Use fedavg or exact instead.")


def _left_out_problems(summary: SiteSummary) -> Iterator[Problem]:
    key = "evaluation.leave_one_site_out"
    if len(summary.training) < 2:
        yield Problem(key, "Only one site trains, so none is left without it.", "Remove this key.")
        return
    for site in summary.training:
        rest = np.sum([counts for other, counts in summary.strata.items() if other != site], axis=0)
        if np.count_nonzero(rest) < 2:
            yield Problem(key, f"Without {site}, all training records are of one class.", "Remove this key.")
