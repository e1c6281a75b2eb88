"""Builds a variant's sites on this machine. No other coordinator code sees a site or a record."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd

from fedstudy.codes import code
from fedstudy.cores import LARGE
from fedstudy.data.cohort.admission import Cohort, Exclusions, admit
from fedstudy.data.cohort.mismatch import as_read, refuse_mismatches
from fedstudy.data.cohort.simulate import deal
from fedstudy.data.cohort.splits import Pool, Splits, has_rare_class
from fedstudy.data.imaging.copies import AT_OTHER_SITES, at_other_sites, named_copies
from fedstudy.data.imaging.originals import Rendering
from fedstudy.data.modalities import Kind
from fedstudy.data.readers.parse import Reading
from fedstudy.data.readers.reader import read_labelled_frame, read_source
from fedstudy.data.records import Records
from fedstudy.data.schema import Schema
from fedstudy.data.source import Source
from fedstudy.federation.in_process import InProcess
from fedstudy.federation.limits import MIN_COUNT, MIN_ROWS, Limits
from fedstudy.federation.serving import ServingSite
from fedstudy.federation.store import Store
from fedstudy.federation.task import Federation
from fedstudy.files import folder_name
from fedstudy.methods.method import POOL
from fedstudy.outcomes.outcome import Outcome
from fedstudy.predict.held_out import HeldOut
from fedstudy.privacy.small_counts import hidden_parts
from fedstudy.problems import Problem, StudyError
from fedstudy.results.site_summary import SiteSummary, summarise_sites
from fedstudy.runner.planning.disclosure_check import screened
from fedstudy.study.loading.checks import check_sites
from fedstudy.study.loading.findings import Findings
from fedstudy.study.rules import needs_steady_tests, under_rules
from fedstudy.study.scope import Scope
from fedstudy.study.study import Origin, Variant


@dataclass(frozen=True)
class Simulation:
    _cohorts: dict[str, Cohort]
    undealt: Exclusions  # rows that were left out before they had a site
    moved: int = 0
    remarks: tuple[str, ...] = ()  # they name files, so they are shown and never stored
    held_out: HeldOut | None = None  # where the sites write their test predictions, if they do

    def summarise(self, variant: Variant) -> SiteSummary:
        """Checks the sites' names against the study, and asks the sites for their cohorts."""
        findings, sites = Findings(), list(self._cohorts)
        check_sites(sites, variant.origin, variant.evaluation, variant.arms.values(), findings)
        if findings.problems:
            raise StudyError(*findings.problems)
        with self._summarised(self.under_rules(variant), sites, None) as (summary, _):
            for name, count in at_other_sites({name: cohort.records for name, cohort in self._cohorts.items()}).items():
                summary.sites[name].curation.copies[AT_OTHER_SITES] = count
            return replace(summary, undealt=self.undealt, moved=self.moved)

    @contextmanager
    def rehearsal(self, summary: SiteSummary) -> Iterator[tuple[SiteSummary, Federation]]:
        """Gives the summary of real hospitals with this data and the default policy, and those sites."""
        with self._summarised(
            summary.variant, [name for name, site in summary.sites.items() if site.size], Limits(MIN_ROWS, MIN_COUNT)
        ) as (real, federation):
            # Rows that were left out before they were dealt are in no site's counts, and belong in the flow too.
            limits = Limits(MIN_ROWS, MIN_COUNT)
            for cohort in self._cohorts.values():
                limits = limits.stricter(Limits(MIN_ROWS, MIN_COUNT).for_records(cohort.records.patients))
            shown = hidden_parts(list(self.undealt.values()), limits)
            yield replace(real, undealt=dict(zip(self.undealt, shown, strict=True))), federation

    def with_extremes(self, outcome: Outcome) -> list[str]:
        """Returns the sites at which a real one would pull an outcome in, since its results would show that patient."""
        each = {name: cohort.records.values for name, cohort in self._cohorts.items()}
        return [
            name
            for name, own in each.items()
            if own is not None and (outcome.limited(own, own, MIN_COUNT) != own).any()
        ]

    def rehearse(self, summary: SiteSummary) -> SiteSummary:
        with self.rehearsal(summary) as (real, _):
            return real

    @contextmanager
    def _summarised(
        self, variant: Variant, sites: list[str], policy: Limits | None
    ) -> Iterator[tuple[SiteSummary, Federation]]:
        with tempfile.TemporaryDirectory() as stores:
            federation = self.open(variant, Path(stores), policy=policy)[0]
            yield summarise_sites(variant, federation, sites, policy), federation

    def screen(self, summary: SiteSummary) -> SiteSummary:
        """Applies the disclosure rules. A study that real hospitals would refuse may still be simulated."""
        with tempfile.TemporaryDirectory() as stores:
            opened = partial(self.open, stores=Path(stores))
            try:
                return screened(summary, opened)
            except StudyError as refusal:
                # No real run has numbers to match. The rules on totals still hold, so its models may be passed on.
                found = screened(replace(summary, variant=self.under_rules(summary.variant, True)), opened)
                why = dict.fromkeys(f"{one.where}: {one.cause}" for one in refusal.problems)
                only = f"This study can only be simulated, and real hospitals would refuse it. {' '.join(why)}"
                return replace(found, screening=[only, *found.screening])

    def under_rules(self, variant: Variant, unseen: bool = False) -> Variant:
        rare = [has_rare_class(self._cohorts[name]) for name in self._training(variant)]
        return under_rules(variant, len(rare), Limits(), needs_steady_tests(rare), unseen)

    def _training(self, variant: Variant) -> list[str]:
        return [name for name, cohort in self._cohorts.items() if not variant.is_test_site(name) and cohort.trains]

    def open(
        self, variant: Variant, stores: Path, pictures: Path | None = None, policy: Limits | None = None
    ) -> tuple[Federation, Federation]:
        """Returns the sites, and one that pools their training rows. With a `policy`, they answer as real ones do."""
        places = {name: at for at, name in enumerate(sorted(self._training(variant), key=code))}
        terms = Scope(variant, list(self._cohorts), len(places), real=bool(policy)).terms(pictures or stores)
        terms = replace(terms, fewest=None, limits=policy or Limits(), rehearsal=bool(policy))
        if self.held_out and not policy:
            terms = replace(terms, keep=partial(self.held_out.keep, variant))
        splits = {
            name: Splits(name, cohort, variant.evaluation, terms.seed, places.get(name), variant.steady)
            for name, cohort in self._cohorts.items()
        }
        pooled = Pool([splits[name] for name in places], variant.evaluation, terms.seed)
        sites = {name: ServingSite(name, own, terms, Store(stores / folder_name(name))) for name, own in splits.items()}
        pool = ServingSite(POOL, pooled, terms, Store(stores / POOL))
        wires = {name: site.handle for name, site in sites.items()}
        is_shared = variant.is_plain and self.are_large
        sizes = {name: len(cohort.records) for name, cohort in self._cohorts.items()} if is_shared else None
        return InProcess(wires, variant.privacy.secure_sum, sizes), InProcess({POOL: pool.handle})

    @property
    def are_large(self) -> bool:
        """Whether the sites' tables are so large that threads can work on them side by side."""
        return sum(one.records.features.size for one in self._cohorts.values()) >= LARGE * len(self._cohorts)

    @property
    def cohorts(self) -> Mapping[str, Cohort]:
        """The sites' data, for a process that simulates the same sites."""
        return self._cohorts


class Simulator:
    """Builds each variant's simulation. It reads each file once, however many variants use it."""

    def __init__(self, variants: Iterable[Variant] = (), frames: Mapping[str, pd.DataFrame] | None = None) -> None:
        """Images are decoded once for all that these variants will ask of them. `frames` replace sources, by key."""
        self._frames = frames or {}
        self._renderings: dict[Kind, set[Rendering]] = {}
        for variant in variants:
            self._renderings.setdefault(variant.schema.kind, set()).update(variant.renderings)
        self._parsed: dict[tuple[str, str, str | None], Reading | StudyError] = {}
        self._simulations: dict[str, Simulation] = {}

    def simulation(self, origin: Origin) -> Simulation:
        if origin.digest() not in self._simulations:
            self._simulations[origin.digest()] = self._build(origin)
        return self._simulations[origin.digest()]

    def _build(self, origin: Origin) -> Simulation:
        if origin.simulate:
            reading, file = self._parse(origin.data, origin.source, "source", origin.simulate.by)
            dealt, undealt, moved = deal(reading.parsed, origin.data, origin.simulate, origin.seed, file)
            if origin.simulate.by:
                refuse_mismatches(dealt, origin.data, one_file=True)
            else:
                # Sites that are dealt at random are all one hospital's.
                whole, judged = Records.join(list(map(as_read, dealt.values()))), next(iter(dealt.values())).judged
                refuse_mismatches({file.name: Cohort(whole, {}, judged=judged)}, origin.data)
            salted = {name: replace(cohort, salt=origin.source.salt or "") for name, cohort in dealt.items()}
            return Simulation(salted, undealt, moved, _with_copies(_remarks(reading), salted))
        cohorts, problems, remarks = {}, list[Problem](), []
        for name, source in origin.sites.items():
            try:
                reading, file = self._parse(origin.data, source, f"sites.{name}", None)
                cohorts[name] = replace(admit(reading.parsed, origin.data, file), salt=source.salt or "")
                refuse_mismatches({name: cohorts[name]}, origin.data)
                remarks += [f"{name}: {remark}" for remark in _remarks(reading)]
            except StudyError as error:
                problems += error.problems
        if problems:
            raise StudyError(*problems)
        return Simulation(cohorts, {}, remarks=_with_copies(remarks, cohorts))

    def _parse(self, schema: Schema, source: Source, key: str, site_column: str | None) -> tuple[Reading, Path]:
        if key in self._frames:
            name = "The DataFrame" + (f" of {key.removeprefix('sites.')}" if key != "source" else "")
            # A path's name would end at a slash in the site's.
            return read_labelled_frame(schema, source, self._frames[key], name, site_column), Path(
                name.replace("/", " ")
            )
        if not source.names_data:
            raise StudyError(Problem(f"{key}.path", "No data file is given.", f'Add path = "FILE" to [{key}].'))
        if source.path and not Path(source.path).exists():
            remedy = "Mend the path, which is relative to the file that holds it."
            raise StudyError(Problem(f"{key}.path", f"There is no file {source.path}.", remedy))
        request = (schema.digest(), source.digest(), site_column)
        if request not in self._parsed:
            try:
                self._parsed[request] = read_source(schema, source, site_column, self._renderings.get(schema.kind, ()))
            except StudyError as error:
                self._parsed[request] = error
        found = self._parsed[request]
        if isinstance(found, StudyError):
            raise found
        return found, source.location


def _remarks(reading: Reading) -> list[str]:
    return [*reading.remarks, str(reading.opt_outs)] if reading.opt_outs else reading.remarks


def _with_copies(remarks: list[str], cohorts: dict[str, Cohort]) -> tuple[str, ...]:
    return (*remarks, *named_copies({name: cohort.records for name, cohort in cohorts.items()}))
