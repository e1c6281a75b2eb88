"""The mistakes in a study that only its sites' counts can show."""

from collections.abc import Iterator

import numpy as np

from fedstudy.data.records import Part
from fedstudy.outcomes.outcome import Outcome
from fedstudy.problems import Problem, StudyError, listing
from fedstudy.results.site_summary import SiteSummary
from fedstudy.runner.given_models import saved_predictor
from fedstudy.runner.joining import earlier
from fedstudy.runner.planning.events import needed


def data_problems(summary: SiteSummary) -> Iterator[Problem]:
    variant, training = summary.variant, [summary.sites[site] for site in summary.training]
    for arm in variant.arms.values():
        try:
            saved_predictor(arm)
        except StudyError as error:
            yield from error.problems
    if variant.evaluation.test == 1:
        if not summary.tested:
            yield Problem(
                "data", "No site is left with a row to test.", "Check the outcome, and the given model's columns."
            )
        return
    if not training:
        remedy = "Check the label's missing codes, data.include, data.max_missing and the split column."
        yield Problem("data", "No site is left with a row to train on.", remedy)
        return
    outcome = variant.schema.outcome
    holds = [any(site.trainable[at] != 0 for site in training) for at in range(len(outcome.strata))]
    if _teaches_nothing(outcome, holds):
        seen = listing([f'"{name}"' for name, held in zip(outcome.strata, holds, strict=True) if held], last="or")
        cause = f"Every record at the training sites is of class {seen}."
        cause += f' The event is the last of data.classes, "{outcome.strata[-1]}".' * (outcome.kind == "survival")
        yield Problem("data.classes", cause, "Check the label column and its `map`.")
    yield from _lacking(summary)
    if variant.evaluation.leave_one_site_out:
        yield from _left_out_problems(summary)
    signed = [name for name in variant.schema.columns if any(site.columns[name].signed for site in training)]
    for arm in variant.arms.values():
        yield from arm.data_problems(
            summary.strata, signed, variant.evaluation.leave_one_site_out, variant.schema.outcome
        )
        try:
            earlier(summary, arm)
        except StudyError as error:
            yield from error.problems
        if not any(site.has(Part.VALIDATION) for site in training):
            cause, remedy = "No site has validation rows to choose a model by.", "Raise evaluation.validation"
            if arm.model.trains_in_rounds and (arm.training.watched or arm.training.keep_best_local):
                yield Problem("training.keep_best", cause, f"{remedy}, or remove keep_best and patience.")
            if arm.stage or arm.method.has_votes:
                yield Problem("select" if arm.stage else f"methods.{arm.name}", cause, f"{remedy}.")
        if arm.preprocess.impute != "none" or arm.model.takes_gaps:
            continue
        predictors = arm.pipeline(variant.schema).schema.predictors
        if gappy := [name for name in summary.gappy if name in predictors]:
            cause = f"The model cannot take gaps, and there are some in {listing(gappy)}."
            yield Problem("preprocess.impute", cause, 'Use "median" or "mean", or set data.max_missing = 0.')


def _teaches_nothing(outcome: Outcome, holds: list[bool]) -> bool:
    return sum(holds) < 2 if outcome.kind == "class" else bool(needed(outcome, holds))


def _lacking(summary: SiteSummary) -> Iterator[Problem]:
    """Yields each class that has no image, and the sites that lack the masks that others have."""
    sites = {name: site for name, site in summary.sites.items() if site.size}
    schema = summary.variant.schema
    for at, name in enumerate(schema.outcome.strata):
        if (
            schema.modality.image
            and schema.outcome.kind == "class"
            and not any(site.holds[at] for site in sites.values())
        ):
            remedy = "Fill its folder, mend the name, or remove it from the list."
            yield Problem("data.classes", f'No site has a usable image of class "{name}".', remedy)
    if 0 < len(bare := [name for name, site in sites.items() if not site.masks]) < len(sites):
        cause = f"The scans of {listing(bare)} have no masks, and the others' have."
        yield Problem("sites", cause, "Give every manifest a column `mask`, or none.")


def _left_out_problems(summary: SiteSummary) -> Iterator[Problem]:
    key = "evaluation.leave_one_site_out"
    if len(summary.training) < 2:
        yield Problem(key, "Only one site trains, so none is left without it.", "Remove this key.")
        return
    for site in summary.training:
        rest = np.sum([counts for other, counts in summary.strata.items() if other != site], axis=0)
        if _teaches_nothing(outcome := summary.variant.schema.outcome, (rest > 0).tolist()):
            lack = "are of one class" if outcome.guarded.all() else "are without the event"
            yield Problem(key, f"Without {site}, all training records {lack}.", "Remove this key.")
