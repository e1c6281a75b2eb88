"""Takes each variant through its selection and its arms, and fills the results folder."""

import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from fedstudy.explain.pictures.gallery import PICTURES
from fedstudy.files import folder_name
from fedstudy.predict.digests import digests_of
from fedstudy.predict.model_folder import model_files
from fedstudy.problems import listing
from fedstudy.results.analysis import Analysis
from fedstudy.results.arm_result import ArmResult
from fedstudy.results.results_folder import write_tables
from fedstudy.results.run_record import RunRecord, write_record
from fedstudy.results.tables.training_rows_table import shortfalls
from fedstudy.results.variant_record import Notice
from fedstudy.runner.claim import WORK, claimed, now, require_whole
from fedstudy.runner.fitting import Fitting
from fedstudy.runner.illustration import draw_samples
from fedstudy.runner.planning.notices import notices
from fedstudy.runner.planning.plan import Plan
from fedstudy.runner.planning.sample_size import sample_size
from fedstudy.runner.selection_run import selected
from fedstudy.study.study import Variant

# Told the variant, the arm and what share of that arm is done.
Progress = Callable[[str, str, float], None]


def run_plan(plan: Plan, folder: Path, progress: Progress | None = None, beside: Collection[str] = ()) -> None:
    with claimed(folder, plan, beside) as record:
        if record.status == "complete":
            require_whole(folder, record)
        else:
            if plan.deployment:
                plan.deployment.begin(plan.summaries, record.run)
            tell = progress or (lambda variant, arm, done: None)
            analyses = [_run_variant(plan, at, folder, record, tell) for at in range(len(plan.summaries))]
            files = write_tables(folder, analyses)
            audit = plan.deployment.end(plan.summaries, record.run) if plan.deployment else {}
            files += model_files(folder / "models") + model_files(folder / "selected")
            record.digests = digests_of(folder, files)
            write_record(folder, record.model_copy(update={"status": "complete", "finished": now(), "audit": audit}))
            shutil.rmtree(folder / WORK)


def _run_variant(plan: Plan, at: int, folder: Path, record: RunRecord, progress: Progress) -> Analysis:
    """Returns its tables, and adds to the record."""
    name = plan.summaries[at].variant.name

    def opened(variant: Variant, candidate: str = "") -> Fitting:
        summary = replace(plan.summaries[at], variant=variant)
        work = folder / WORK / folder_name(name) / folder_name(variant.key.removeprefix(name) or "arms")
        federation, pool = (
            (plan.deployment.open(summary, record.run), None)
            if plan.deployment
            else plan.simulations[at].open(variant, work / "sites", folder / PICTURES / folder_name(name))
        )
        models = folder / "models" / folder_name(name)
        if candidate:
            models = folder / "selected" / folder_name(name) / f"stage{len(variant.step.choices)}"
        return Fitting(
            summary,
            federation,
            pool,
            work / "coordinator",
            models,
            lambda arm, done: progress(name, candidate or arm, done),
        )

    variant, selection = selected(plan.summaries[at].variant, opened)
    fitting = opened(variant)
    draw_samples(fitting.summary, fitting.federation)
    results = {arm.name: fitting.result(arm) for arm in variant.arms.values()}
    record.seconds[name] = {arm: round(result.seconds, 2) for arm, result in results.items()}
    own = record.variants[name]
    if selection:
        own.selected, own.notices, own.size = variant.resolved(), notices(fitting.summary), sample_size(fitting.summary)
    own.kept_epochs = {arm: result.typical_epochs() for arm, result in results.items()}
    own.notices += _notices(variant, results)
    return Analysis(fitting.summary, results, selection)


def _notices(variant: Variant, results: Mapping[str, ArmResult]) -> Iterator[Notice]:
    """Each remark once, with the arms that it is about."""
    arms: dict[str, list[str]] = {}
    for name, result in results.items():
        for remark in (*result.remarks, *shortfalls(variant.arms[name], result.sifted)):
            arms.setdefault(remark, []).append(name)
    for remark, names in arms.items():
        about = f"{'Arm' if len(names) == 1 else 'Arms'} {listing(names, most=len(names))}"
        yield Notice(site="", topic="design", text=f"{about}. {remark}")
