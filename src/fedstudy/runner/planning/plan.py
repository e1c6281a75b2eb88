"""Checks a study against all its data and trains nothing. It ends in every problem at once, or in a plan."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedstudy.problems import StudyError, listing
from fedstudy.results.site_summary import SiteSummary
from fedstudy.runner.planning.data_problems import data_problems
from fedstudy.runner.planning.deployment import Deployment
from fedstudy.runner.planning.given_frames import Frames, by_key, frame_problems
from fedstudy.runner.planning.simulation import Simulation, Simulator
from fedstudy.runner.planning.starts import network_problems
from fedstudy.study.loading.load import StudyFileError, Written, by_scope, load_study
from fedstudy.study.pinning import pinned
from fedstudy.study.study import Origin, Study, Variant

_QUICKLY_READ = 10_000_000  # bytes


@dataclass(frozen=True)
class Plan:
    """A study that can be run, with what is known of each variant's sites and the way to reach them."""

    study: Study
    summaries: list[SiteSummary]  # one for each variant
    simulations: list[Simulation]  # one for each variant, unless the sites are real
    deployment: Deployment | None = None

    @property
    def remarks(self) -> list[str]:
        """What to tell the user about their files, and about variants that repeat another."""
        remarks = list(dict.fromkeys(remark for simulation in self.simulations for remark in simulation.remarks))
        alike: dict[tuple[str, str], list[str]] = {}
        for variant in self.study.variants:
            alike.setdefault((json.dumps(variant.resolved()), variant.origin.digest()), []).append(variant.name)
        cause = "are the same study: no arm uses what they change, or each overrides it."
        return remarks + [f"The variants {listing(names)} {cause}" for names in alike.values() if len(names) > 1]


def plan_file(path: Written, changes: Mapping[str, Any], data: Frames | None = None) -> Plan:
    """Plans a simulation. Where the study file is wrong, its data is still read as far as that is safe and quick."""
    try:
        return plan(load_study(path, changes), data)
    except StudyFileError as error:
        problems, simulator = list(error.problems), Simulator(frames=by_key(data))
        for origin in filter(_is_small, error.readable):
            try:
                simulator.simulation(origin)
            except StudyError as more:
                problems += more.problems
        raise StudyError(*problems) from None


def _is_small(origin: Origin) -> bool:
    files = (Path(source.path) for source in (origin.source, *origin.sites.values()) if source.path)
    return sum(file.stat().st_size for file in set(files) if file.is_file()) <= _QUICKLY_READ


def plan(study: Study, data: Frames | None = None) -> Plan:
    study, frames = pinned(study), by_key(data)
    if problems := list(frame_problems(frames, [variant.origin for variant in study.variants])):
        raise StudyError(*problems)
    simulator = Simulator(study.variants, frames)
    summaries = _checked(study, lambda variant: simulator.simulation(variant.origin))
    return Plan(study, summaries, [simulator.simulation(variant.origin) for variant in study.variants])


def plan_deployed(deployment: Deployment) -> Plan:
    return Plan(deployment.study, _checked(deployment.study, lambda variant: deployment), [], deployment)


def _checked(study: Study, sites_of: Callable[[Variant], Simulation | Deployment]) -> list[SiteSummary]:
    """Returns each variant's summary, or raises the problems of all variants together."""
    summaries, problems = [], {}
    for variant in study.variants:
        try:
            sites = sites_of(variant)
            summary = sites.summarise(variant)
            each = (replace(summary, variant=possible) for possible in summary.variant.possible)
            problems[variant.name] = [problem for one in each for problem in data_problems(one)]
            if not problems[variant.name]:
                summaries.append(sites.screen(summary))
        except StudyError as error:
            problems[variant.name] = list(error.problems)
    if found := by_scope(problems) + list(network_problems(study, fetch=True)):
        raise StudyError(*found)
    return summaries
