"""Takes each variant through its selection and its arms, and fills the results folder."""

import shutil
from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fedstudy.federation.trips.strands import together
from fedstudy.predict.digests import digests_of
from fedstudy.predict.model_folder import model_files
from fedstudy.results.analysis import Analysis
from fedstudy.results.outcome_columns import by_outcome
from fedstudy.results.results_folder import DESCRIPTIONS, SHAREABLE, write_tables
from fedstudy.results.run_record import Notice, RunRecord, write_record
from fedstudy.results.site_summary import SiteSummary
from fedstudy.results.sites_told_apart import sites_told_apart
from fedstudy.results.survival.cohort_curves import cohort_curves
from fedstudy.results.tables.training_rows_table import shortfalls
from fedstudy.runner.claim import WORK, claimed, require_whole
from fedstudy.runner.devices_used import device_notices, devices_used
from fedstudy.runner.effect_run import effect_notices, estimate_effect
from fedstudy.runner.illustration import EMBEDDING, draw_samples, embed_images
from fedstudy.runner.patient_folder import held_out_in
from fedstudy.runner.planning.disclosure_check import about_arms
from fedstudy.runner.planning.notices import for_a_paper, notices
from fedstudy.runner.planning.plan import Plan
from fedstudy.runner.planning.sample_size import sample_size
from fedstudy.runner.planning.simulation import Simulation
from fedstudy.runner.recording import new_record, now, variant_record
from fedstudy.runner.work.variant_work import VariantWork
from fedstudy.runner.work.workers import OnProgress, Workers


def run_plan(
    plan: Plan,
    folder: Path,
    progress: OnProgress = lambda *_: None,
    beside: Collection[str] = (),
    predictions: Path | None = None,
    processes: int = 1,
) -> None:
    """Runs or resumes a checked study in `folder`. `beside` names the caller's own files there.

    A simulation's arms are shared among at most so many `processes`.
    """
    with claimed(folder, plan.study, new_record(plan.study, plan.summaries), beside) as record:
        held_out = held_out_in(predictions, folder, record)
        plan = replace(plan, simulations=[replace(one, held_out=held_out) for one in plan.simulations])
        if record.status == "complete":
            # Windows refuses to delete a file that another program has open, so the last run may have left some.
            shutil.rmtree(folder / WORK, ignore_errors=True)
            require_whole(folder, record)
            return
        if plan.deployment:
            plan.deployment.begin(plan.summaries, record.run)
        with closing(Workers(plan.study, progress, processes)) as workers:
            analyses = []
            for at, summary in enumerate(plan.summaries):
                sites, advance = plan.deployment or plan.simulations[at], partial(workers.advance, summary.variant.name)
                work = VariantWork(summary, sites, folder, advance, record.run, workers.share)
                analyses.append(_run_variant(work, record))
        files = write_tables(folder, analyses)
        if held_out:
            held_out.gather(plan.study)
        if not plan.deployment:
            rehearsed = [
                _rehearsed(one.summary, sites, record) for one, sites in zip(analyses, plan.simulations, strict=True)
            ]
            files += write_tables(folder / SHAREABLE, rehearsed, DESCRIPTIONS)
        if plan.deployment:
            record.audit = plan.deployment.end(plan.summaries, record.run)
        record.digests = digests_of(folder, files + model_files(folder / "models") + model_files(folder / "selected"))
        record.status, record.finished = "complete", now()
        write_record(folder, record)
        shutil.rmtree(folder / WORK)


def _run_variant(work: VariantWork, record: RunRecord) -> Analysis:
    """Trains and tests one variant, and adds what the report needs of it to the record."""
    summary, name = work.summary, work.summary.variant.name
    if summary.variant.embeds:
        embed_images(summary, lambda variant: work.opened(variant).federation, partial(work.progress, EMBEDDING))
    candidates = work.selecting.candidates() if work.selecting else []
    fitting, nested = work.fittings
    variant = fitting.summary.variant
    draw_samples(fitting.summary, fitting.federation)
    works: list[Callable[[], Any]] = [work.results, partial(estimate_effect, fitting)]
    works += [partial(describe, fitting.summary, fitting.federation) for describe in (cohort_curves, by_outcome)]
    results, effect, curves, described = together(fitting.federation, works)
    record.seconds[name] = {arm: round(result.seconds, 2) for arm, result in results.items()}
    entry = record.variants[name]
    if candidates:
        entry.selected, entry.notices = variant.resolved(), notices(fitting.summary)
        entry.size = sample_size(fitting.summary)
    entry.kept_epochs = {arm: result.typical_epochs() for arm, result in results.items()}
    remarks = {arm: [*one.remarks, *shortfalls(variant.arms[arm], one.filtered)] for arm, one in results.items()}
    entry.notices += [Notice(topic="design", text=text) for text in about_arms(remarks)]
    if used := devices_used(dict.fromkeys([fitting, *nested.values()])):
        record.devices[name] = used
        entry.notices += device_notices(used)
    entry.notices += effect_notices(fitting.summary, effect)
    told_apart = sites_told_apart(fitting.summary, fitting.federation)
    return Analysis(fitting.summary, results, candidates, curves, effect, described, told_apart)


def _rehearsed(summary: SiteSummary, sites: Simulation, record: RunRecord) -> Analysis:
    """Describes the patients as real hospitals would, so that an export needs no data."""
    with sites.rehearsal(summary) as (real, federation):
        shareable = variant_record(real).model_copy(update={"notices": for_a_paper(real)})
        for site in sites.with_extremes(summary.variant.schema.outcome):
            shareable.sites[site].withholds = "results"
        record.variants[summary.variant.name].shareable = shareable
        return Analysis(real, {}, curves=cohort_curves(real, federation), by_outcome=by_outcome(real, federation))
