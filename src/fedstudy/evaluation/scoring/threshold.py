"""`threshold = "youden"`: the risk at which sensitivity plus specificity is highest, found without test rows."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Array, Floats
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part
from fedstudy.evaluation.scoring.score_histograms import CountScores
from fedstudy.federation.site import Site
from fedstudy.federation.task import Task
from fedstudy.federation.wire import Message
from fedstudy.models.predictor import Predictor, Recipe
from fedstudy.outcomes.counts import FINE, Counts, shared_edge


def youden(controls: Floats, cases: Floats) -> float:
    """Returns the best cut, as a logit midway between the nearest two scores, or NaN if none beats chance."""
    if not controls.any() or not cases.any():
        return np.nan
    index = controls.cumsum() / controls.sum() - cases.cumsum() / cases.sum()
    below = int(np.argmax(index.round(12)))
    above = below + 1 + np.flatnonzero((controls + cases)[below + 1 :])
    if index[below] < 1e-12:
        return np.nan
    return shared_edge((below + 1 + above[0]) // 2, FINE)


def best_cuts(count: Callable[[CountScores], Counts], arm: str, trials: list[Trial], predictor: Predictor) -> Floats:
    """Returns each trial's cut, from its validation rows if they give one, and otherwise from its training rows."""
    cuts = np.full(len(trials), np.nan)
    for part in (Part.VALIDATION, Part.TRAIN):
        if np.isnan(cuts).any():
            task = CountScores(arm=arm, trials=trials, predictors=[predictor], part=part, bins=FINE)
            controls, cases = count(task).histograms
            cuts = np.where(np.isnan(cuts), list(map(youden, controls[:, 0], cases[:, 0])), cuts)
    return cuts


def with_cuts(predictor: Predictor, cuts: Floats) -> Predictor:
    bars = np.where(np.isnan(cuts)[:, None], predictor.shift, np.column_stack([np.zeros_like(cuts), cuts]))
    return predictor.model_copy(update={"chosen": predictor.chosen | {"bars": bars}})


class Cuts(Message):
    name: str  # of the predictor that now has them
    logits: Array  # [trial]


class ChooseThreshold(Task[Cuts]):
    """Chooses the threshold of a site's own model, from the site's own rows."""

    release: ClassVar = "summary"
    leaves: ClassVar = (
        "the threshold of the site's own model. One that it chooses lies between two groups of {min_count} patients"
    )

    arm: str
    trials: list[Trial]
    name: str
    given: Array | None  # a rare outcome's, or what the trials found if this is the final fit

    def within(self, site: Site) -> bool:
        return self.given is not None or site.arm(self.arm, Recipe).threshold == "youden"

    def run(self, site: Site) -> Cuts:
        predictor, name, cuts = site.store.read(self.name, Predictor), f"{self.name}, with a threshold", self.given

        def count(task: CountScores) -> Counts:
            return Counts(task.run(site).alone()["cells"], site.schema.outcome, site.schema.outcome.shared_grid(FINE))

        if cuts is None:
            cuts = best_cuts(count, self.arm, self.trials, predictor)
        site.store.add(name, with_cuts(predictor, cuts))
        return Cuts(name=name, logits=cuts)
