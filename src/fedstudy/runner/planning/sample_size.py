"""Whether there are enough patients for what the models have to learn, or to validate a given one."""

import math
from collections.abc import Iterator
from functools import partial
from typing import cast

import numpy as np

from fedstudy.data.records import Part
from fedstudy.data.schema import Schema
from fedstudy.evaluation import riley
from fedstudy.methods.method import ALL, Arm
from fedstudy.models.regression.regression import Regression
from fedstudy.problems import counted, some_sites
from fedstudy.results.run_record import FEW_EVENTS, WITHOUT_THE_IMAGE, Required, SampleSize
from fedstudy.results.site_summary import SiteSummary
from fedstudy.results.tables.cohort_table import cohort_rows
from fedstudy.runner.planning.events import limiting, of_strata
from fedstudy.runner.planning.starts import too_small

_LEAST_TO_VALIDATE = 100  # events (Collins et al. 2016)


def sample_size(summary: SiteSummary) -> SampleSize:
    schema = summary.variant.schema
    if not summary.training:
        return SampleSize(rarest=schema.outcome.strata[-1], events={}, parameters=None, weights={})
    sites, events = {name: summary.sites[name] for name in summary.training}, {}
    # The masked total is of every site, so it counts the events only if all train.
    overall = summary.overall.trainable if summary.overall and len(sites) == len(summary.sites) else [None]
    # A site that hides one class's count hides them all. If every site does, the study's last class stands in.
    counts = [site.trainable for site in sites.values()] if None in overall else [overall]
    totals = np.sum([[count or 0 for count in each] for each in counts], axis=0)
    rarest = limiting(schema.outcome, totals.tolist())
    trained = {name: site.sizes[:, Part.TRAIN].mean() for name, site in sites.items()}
    for name, site in sites.items():
        count = site.trainable[rarest]
        events[name] = None if count is None else round(count * trained[name] / site.trainable_size)
    total = None
    if None in events.values() and None not in overall:
        total = round(totals[rarest] * sum(trained.values()) / totals.sum())
    terms = max(map(partial(_parameters, schema), summary.variant.arms.values()), default=0)
    # Before a selection, the first candidate may not fit the study's size.
    arms = [] if too_small(summary.variant) else [arm for arm in summary.variant.arms.values() if not arm.is_given]
    weights = {arm.name: arm.model.weight_count(arm.pipeline(schema).width, schema.outcome.outputs) for arm in arms}
    return SampleSize(
        rarest=schema.outcome.strata[rarest],
        events=events,
        total=total,
        parameters=terms * (len(schema.outcome.strata) - 1 if schema.outcome.kind == "class" else 1) or None,
        weights={name: count for name, count in weights.items() if count},
        records=round(sum(trained.values())),
        required=_required(summary, terms, rarest) if terms else None,
    )


def _parameters(schema: Schema, arm: Arm) -> int:
    """Returns the arm's slopes if it is a regression, and otherwise those of a regression on its columns.

    Riley's criteria are not for an image's features, which are many and are shrunk.
    """
    if arm.is_given:
        return max(arm.method.second_moments(arm.model, arm.pipeline(schema)) - 1, 1) * arm.method.trains
    if isinstance(arm.model, Regression) and not arm.preprocess.embedding:
        return arm.model.slopes(arm.pipeline(schema))
    return sum(max(len(column.levels) - 1, 1) for column in arm.pipeline(schema).schema.predictors.values())


def _required(summary: SiteSummary, parameters: int, rarest: int) -> Required | None:
    """Applies Riley's criteria. It returns None if the sites hide what they need."""
    evaluation, outcome, shares = summary.variant.evaluation, summary.variant.schema.outcome, summary.shares
    given, auroc, share = evaluation.expected_r2, evaluation.expected_auroc, float(shares[rarest])
    if not share > 0 or (share == 1 and outcome.kind in ("class", "ordinal")):
        return None

    def r2_of(share: float, survival: bool = False) -> float:
        highest = riley.highest_r2(share, survival)
        expected = riley.r2_of_auroc(auroc, share) if auroc else given or riley.CAUTIOUS_R2 * highest
        return min(expected, 0.99 * highest)

    if outcome.kind == "survival":
        criteria = riley.for_survival(parameters, share, r2 := r2_of(share, survival=True))
    elif len(outcome.strata) == 1:
        figures = {row[4]: row[5] for row in cohort_rows(summary) if row[:3] == (ALL, "outcome", outcome.label)}
        mean, sd = (cast(float, figures.get(name, 0)) for name in ("mean", "sd"))
        criteria = riley.for_a_number(parameters, r2 := given or riley.CAUTIOUS_R2, mean, sd or math.inf)
    else:
        if outcome.kind == "ordinal":
            # All cuts share their slopes, so the most even cut says what can be learnt.
            below = shares.cumsum()[np.abs(shares.cumsum() - 0.5).argmin()]
            shares = np.array([below, 1 - below])
        criteria = riley.for_classes(parameters, shares, r2_of)
        r2 = r2_of(float(shares[shares > 0].min() / (shares[shares > 0].min() + shares.max())))
    return Required(criteria=criteria, r2=r2, assumed=not (given or auroc), share=share, parameters=parameters)


def about_size(summary: SiteSummary) -> str:
    """Says in a sentence what Riley's criteria ask for, or returns "" if they do not apply."""
    size = sample_size(summary)
    if (required := size.required) is None:
        return ""
    r2 = f"R² of {required.r2:.2g}" + ", a cautious guess" * required.assumed
    parameters = counted(size.parameters or 0, "parameter")
    image = f" {WITHOUT_THE_IMAGE}" * any(arm.preprocess.shows_image for arm in summary.variant.arms.values())
    return (
        f"For {parameters} and an {r2}, Riley’s criteria ask for {required.records:,} training records. "
        f"There are {size.records:,}.{image}"
    )


def few_events(summary: SiteSummary) -> Iterator[str]:
    variant, size = summary.variant, sample_size(summary)
    outcome = variant.schema.outcome
    at, few = (
        outcome.strata.index(size.rarest),
        FEW_EVENTS[0 if outcome.kind == "class" else 1 + (not outcome.strata[1:])],
    )
    if not summary.training:
        tested = summary.tested_patients(summary.counted).by_stratum
        if 0 < (events := tested[at := limiting(outcome, tested)]) < _LEAST_TO_VALIDATE:
            found = f"{counted(events, 'patient')}{of_strata(outcome, [at])}"
            yield f"{few}: a validation needs {_LEAST_TO_VALIDATE} or more, and this has {found}."
        return
    overfit = "Models may overfit, and their predictions be too extreme."
    sizes = {site: summary.sites[site].sizes[:, Part.TRAIN].mean() for site in summary.training}
    without = round(max(sizes.values())) * variant.evaluation.leave_one_site_out
    if size.required is None:
        events = size.known - max(count or 0 for count in size.events.values()) * bool(without)
        if events < size.least:
            found = f"{'' if size.exact else 'at least '}{counted(events, 'record')}{of_strata(outcome, [at])}"
            yield f"{few}: training has {found}. {overfit}"
    elif size.records - without < size.required.records:
        left = f" Without the largest site, there are {size.records - without:,}." * bool(without)
        key = " If earlier models did better, set evaluation.expected_r2." * size.required.assumed
        yield f"{few}. {about_size(summary)}{left} {overfit}{key}"
    elif any(arm.method.is_solitary and not arm.is_given for arm in variant.arms.values()) and (
        short := [site for site, records in sizes.items() if records < size.required.records]
    ):
        yield (
            f"Alone, {some_sites(short)} would have under the {size.required.records:,} training records that Riley’s "
            "criteria ask for, so a local model there may overfit."
        )
