"""A stratified model's baseline at one of its training sites. It is made there when it is needed, and never leaves."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from fedstudy.arrays import Floats, Ints
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part
from fedstudy.federation.site import Site
from fedstudy.models.predictor import Predictor, Recipe
from fedstudy.outcomes.survival.survival_outcome import ENTRY, TIME
from fedstudy.preprocess.follow_up.baseline_hazard import MOST_LOGIT, Baseline, HazardSums
from fedstudy.preprocess.follow_up.risk_sets import RiskSets

LEAST_EVENTS = 20  # fewer say too little of how the hazard changes with time
_PRIOR_EVENTS = 2  # added to the observed and to the expected, they draw a small site's level towards the shared one


@runtime_checkable
class Stratified(Protocol):
    @property
    def is_stratified(self) -> bool:
        """Whether the model was fitted with a baseline for each site."""


def with_site_baseline(site: Site, recipe: Recipe, trials: Sequence[Trial], predictor: Predictor) -> Predictor:
    """Returns the predictor as it is used at this site: with the site's own baseline, where the model has one."""
    model = recipe.model
    if site.place is None or recipe.is_given or not (isinstance(model, Stratified) and model.is_stratified):
        return predictor
    inputs = recipe.pipeline(site.schema).inputs(site, predictor.preprocessing, trials, Part.TRAIN)
    assert inputs.values is not None
    each = zip(predictor.baseline.trials(), predictor.logits(recipe.model, inputs, site.place), strict=True)
    least, found = max(LEAST_EVENTS, recipe.rules.min_count, site.limits.min_count), []
    for at, (shared, logits) in enumerate(each):
        rows = slice(inputs.sizes[at])
        found.append(own_baseline(shared, inputs.labels[at, rows], inputs.values[at, rows], logits[rows], least))
    return predictor.with_baseline(Baseline.stack(found))


def own_baseline(shared: Baseline, labels: Ints, values: Floats, logits: Floats, least: int) -> Baseline:
    """Replaces each cause that has `least` events. After these rows' follow-up, it rises as the shared one does.

    A cause with fewer keeps the shared shape, at the site's own level. The shared level would be too high on average,
    since sites with a low hazard are the ones that have few events.
    """
    hazards, times = shared.hazards.copy(), shared.hazard_times
    expected = (shared.over(values) * np.exp(np.minimum(logits, 4 * MOST_LOGIT))).sum(axis=0)
    for cause, own in enumerate(logits.T):
        if np.count_nonzero(events := labels == cause + 1) < least:
            hazards[cause] *= (events.sum() + _PRIOR_EVENTS) / (expected[cause] + _PRIOR_EVENTS)
            continue
        steps, centre = np.unique(values[events, TIME]), own.mean()
        sets = RiskSets.at(steps, values[:, TIME], values[:, ENTRY], events)
        relative = np.exp(np.clip(own - centre, -MOST_LOGIT, MOST_LOGIT))
        sums = HazardSums(sets.of_events(np.ones(len(own))), sets.at_risk(relative), sets.of_events(relative))
        reached = np.append(0, sums.rises().cumsum())[steps.searchsorted(times, side="right")] * np.exp(-centre)
        hazards[cause] = reached + np.maximum(hazards[cause] - shared.at(values[:, TIME].max())[cause], 0)
    return Baseline(times, hazards)
