"""Events per parameter: whether there are enough cases for what the models have to learn."""

from collections.abc import Iterator

import numpy as np

from fedstudy.data.records import Part
from fedstudy.methods.method import Arm
from fedstudy.problems import counted, listing
from fedstudy.results.site_summary import SiteSummary
from fedstudy.results.variant_record import SampleSize
from fedstudy.runner.planning.starts import too_small

# The customary floor for a regression (Peduzzi et al. 1996).
LEAST_PER_PARAMETER = 10
# Images have no parameters to count, and this many of a class is little for any network.
LEAST_IMAGES = 100
FEW_EVENTS = "Cases are few"


def sample_size(summary: SiteSummary) -> SampleSize:
    schema = summary.variant.schema
    sites, events = {name: summary.sites[name] for name in summary.training}, {}
    # The masked total is of every site, so it counts the events only if all train.
    overall = summary.overall.trainable if summary.overall and len(sites) == len(summary.sites) else [None]
    # A site that hides one class's count hides them all. If every site does, the study's last class stands in.
    counts = [site.trainable for site in sites.values()] if None in overall else [overall]
    totals = np.sum([[count or 0 for count in each] for each in counts], axis=0)
    rarest = int(np.flatnonzero(totals == totals.min())[-1])
    trained = {name: site.sizes[:, Part.TRAIN].mean() for name, site in sites.items()}
    for name, site in sites.items():
        count = site.trainable[rarest]
        events[name] = None if count is None else round(count * trained[name] / site.trainable_size)
    total = None
    if None in events.values() and None not in overall:
        total = round(totals[rarest] * sum(trained.values()) / totals.sum())
    terms = sum(max(len(column.levels) - 1, 1) for column in schema.predictors.values())
    return SampleSize(
        rarest=schema.outcome.strata[rarest],
        events=events,
        total=total,
        parameters=terms * (len(schema.outcome.strata) - 1) or None,
        weights={name: count for name, arm in summary.variant.arms.items() if (count := _weights(arm, summary))},
    )


def _weights(arm: Arm, summary: SiteSummary) -> int:
    schema = summary.variant.schema
    # Before a selection, the first candidate may not fit the study's size.
    return (
        0 if too_small(summary.variant) else arm.model.weight_count(arm.pipeline(schema).width, schema.outcome.outputs)
    )


def least_events(size: SampleSize) -> int:
    return LEAST_PER_PARAMETER * size.parameters if size.parameters else LEAST_IMAGES


def few_events(summary: SiteSummary) -> Iterator[str]:
    size = sample_size(summary)
    least = least_events(size)
    floor = "at least " * (not size.exact)
    lead = f"{FEW_EVENTS}{', as far as the sites show them' * bool(floor)}: training has {floor}"
    events, advice = size.known, "Models are likely to overfit, and their risks to be too extreme."
    if summary.variant.evaluation.leave_one_site_out:
        events -= max(count or 0 for count in size.events.values())
        lead = lead.replace(": training", ": without the site that has most, training")
    shown = f'{lead}{counted(events, "record")} of class "{size.rarest}"'
    if events < least and size.parameters:
        yield (
            f"{shown} for {counted(size.parameters, 'predictor parameter')}. That is {floor}"
            f"{size.per_parameter(events)} events per parameter, and {LEAST_PER_PARAMETER} is the usual floor. {advice}"
        )
    elif events < least:
        yield f"{shown}. {advice}"
    elif any(arm.method.is_solitary for arm in summary.variant.arms.values()):
        usual = f"{LEAST_PER_PARAMETER} events per parameter" if size.parameters else f"{least} of the rarest class"
        known = {
            site: summary.strata[site][summary.variant.schema.outcome.strata.index(size.rarest)] for site in size.events
        }
        if few := [site for site, count in size.events.items() if (known[site] if count is None else count) < least]:
            would = "may" if None in size.events.values() else "would"
            yield f"Alone, {listing(few)} {would} train on fewer than {usual}, so a local model there may overfit."
