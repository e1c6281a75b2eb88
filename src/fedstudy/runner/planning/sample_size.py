"""Events per parameter: whether there are enough cases for what the models have to learn."""

from collections.abc import Iterator

import numpy as np

from fedstudy.data.records import Part
from fedstudy.problems import counted, listing
from fedstudy.results.run_record import FEW_EVENTS, LEAST_PER_PARAMETER, SampleSize
from fedstudy.results.site_summary import SiteSummary
from fedstudy.runner.planning.events import limiting, of_strata
from fedstudy.runner.planning.starts import too_small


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
    terms = sum(max(len(column.levels) - 1, 1) for column in schema.predictors.values())
    # Before a selection, the first candidate may not fit the study's size.
    arms = [] if too_small(summary.variant) else summary.variant.arms.values()
    weights = {arm.name: arm.model.weight_count(arm.pipeline(schema).width, schema.outcome.outputs) for arm in arms}
    return SampleSize(
        rarest=schema.outcome.strata[rarest],
        events=events,
        total=total,
        parameters=terms * (len(schema.outcome.strata) - 1 if schema.outcome.kind == "class" else 1) or None,
        weights={name: count for name, count in weights.items() if count},
    )


def few_events(summary: SiteSummary) -> Iterator[str]:
    variant, size = summary.variant, sample_size(summary)
    events, least, training = size.known, size.least, "training"
    outcome = variant.schema.outcome
    at, what = outcome.strata.index(size.rarest), "events" if len(outcome.strata) > 1 else "records"
    if variant.evaluation.leave_one_site_out:
        events -= max(count or 0 for count in size.events.values())
        training = "without the site that has most, training"
    if events < least:
        caveat, floor = ("", "") if size.exact else (", as far as the sites show them", "at least ")
        few = FEW_EVENTS[0 if outcome.kind == "class" else 1 if len(outcome.strata) > 1 else 2]
        text = f"{few}{caveat}: {training} has {floor}{counted(events, 'record')}{of_strata(outcome, [at])}"
        if size.parameters:
            text += (
                f" for {counted(size.parameters, 'predictor parameter')}. That is {floor}"
                f"{size.per_parameter(events)} {what} per parameter, and {LEAST_PER_PARAMETER} is the usual floor"
            )
        yield f"{text}. Models are likely to overfit, and their predictions to be too extreme."
    elif any(arm.method.is_solitary for arm in variant.arms.values()):
        usual = f"{least} records{of_strata(outcome, [at])}"
        usual = f"{LEAST_PER_PARAMETER} {what} per parameter" if size.parameters else usual
        guesses = summary.strata
        known = {site: guesses[site][at] if count is None else count for site, count in size.events.items()}
        if short := [site for site, count in known.items() if count < least]:
            would = "may" if None in size.events.values() else "would"
            yield f"Alone, {listing(short)} {would} train on fewer than {usual}, so a local model there may overfit."
