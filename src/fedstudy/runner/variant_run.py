"""Takes each variant through its selection and its arms, and fills the results folder."""

import shutil
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from fedstudy.explain.pictures.gallery import PICTURES
from fedstudy.federation.task import Federation
from fedstudy.files import folder_name
from fedstudy.predict.digests import digests_of
from fedstudy.predict.model_folder import model_files
from fedstudy.results.analysis import Analysis, Candidate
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
from fedstudy.runner.fitting import Fitting
from fedstudy.runner.illustration import EMBEDDING, draw_samples, embed_images
from fedstudy.runner.patient_folder import held_out_in
from fedstudy.runner.planning.deployment import Deployment
from fedstudy.runner.planning.disclosure_check import about_arms
from fedstudy.runner.planning.notices import for_a_paper, notices
from fedstudy.runner.planning.plan import Plan
from fedstudy.runner.planning.sample_size import sample_size
from fedstudy.runner.planning.simulation import Simulation
from fedstudy.runner.recording import new_record, now, variant_record
from fedstudy.runner.selection_run import Selecting
from fedstudy.study.study import Variant

# It is called with the variant, the arm and the share of that arm that is done.
OnProgress = Callable[[str, str, float], None]


def run_plan(
    plan: Plan,
    folder: Path,
    progress: OnProgress = lambda *_: None,
    beside: Collection[str] = (),
    predictions: Path | None = None,
) -> None:
    """Runs or resumes a checked study in `folder`. `beside` names the caller's own files there."""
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
        each = ((summary, plan.deployment or plan.simulations[at]) for at, summary in enumerate(plan.summaries))
        analyses = [_run_variant(summary, sites, folder, record, progress) for summary, sites in each]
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


def _run_variant(
    summary: SiteSummary, sites: Simulation | Deployment, folder: Path, record: RunRecord, progress: OnProgress
) -> Analysis:
    """Trains and tests one variant, and adds what the report needs of it to the record."""
    name, own = summary.variant.name, folder_name(summary.variant.name)

    def opened(variant: Variant, candidate: str = "") -> Fitting:
        work = folder / WORK / own / folder_name(variant.key.removeprefix(name) or "arms")
        stage = f"stage{len(variant.step.choices)}"
        models = folder / "selected" / own / stage if candidate else folder / "models" / own
        its = replace(summary, variant=variant)
        if isinstance(sites, Deployment):
            federations: tuple[Federation, Federation | None] = sites.open(its, record.run), None
        else:
            federations = sites.open(variant, work / "sites", folder / PICTURES / own)
        return Fitting(
            its, *federations, work / "coordinator", models, lambda arm, done: progress(name, candidate or arm, done)
        )

    if summary.variant.embeds:
        embed_images(summary, lambda variant: opened(variant).federation, lambda done: progress(name, EMBEDDING, done))
    variant, candidates, nested = summary.variant, list[Candidate](), dict[int | str, Fitting]()
    if variant.selection:
        selecting = Selecting(summary, opened)
        candidates, choices = selecting.candidates(), {selecting.choices, *selecting.nested.values()}
        winners = {own: opened(selecting.variant(own)) for own in choices}
        nested = {outer: winners[own] for outer, own in selecting.nested.items()}
    fitting = winners[selecting.choices] if variant.selection else opened(variant)
    variant = fitting.summary.variant
    draw_samples(fitting.summary, fitting.federation)
    results = {arm.name: fitting.result(arm, nested=nested) for arm in variant.arms.values()}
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
    effect = estimate_effect(fitting)
    entry.notices += effect_notices(fitting.summary, effect)
    curves = cohort_curves(fitting.summary, fitting.federation)
    described = by_outcome(fitting.summary, fitting.federation)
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
