"""A site's half of any network's training: its rows behind one preprocessing, and the loop over them."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fedstudy.data.records import Floats, Mask, Part
from fedstudy.data.splits import Trial
from fedstudy.evaluation.counts import Marks
from fedstudy.evaluation.metrics import METRICS
from fedstudy.evaluation.scoring import by_trial, logits_of
from fedstudy.federation.site import Site
from fedstudy.federation.task import NotFiniteError
from fedstudy.federation.wire import State
from fedstudy.models.model import Predictor, Recipe
from fedstudy.models.network import Stepper
from fedstudy.preprocess.pipeline import Inputs

if TYPE_CHECKING:
    from fedstudy.models.loop import Loop


@dataclass(frozen=True)
class SiteTraining:
    site: Site
    recipe: Recipe
    trials: list[Trial]
    preprocessing: State
    cross_fit: bool = True  # False if the preprocessing was fitted on another site's rows

    @cached_property
    def inputs(self) -> Inputs:
        pipeline = self.recipe.pipeline(self.site.schema)
        return pipeline.training_inputs(self.site, self.preprocessing, self.trials, self.cross_fit)

    def epoch(self, stepper: Stepper, epoch: int, active: Mask) -> Floats:
        """Epochs count from 0 across rounds. Every method shows a site's rows in the same order."""
        rngs = [self.site.rng(trial, "order", epoch) for trial in self.trials]
        loss = self._loop.epoch(stepper, self.inputs, epoch, rngs, active)
        if not all(np.isfinite(array).all() for array in stepper.weights().values()):
            raise NotFiniteError
        return loss

    def validate(self, weights: State) -> State:
        """The loss that is trained on, and the watched metric. NaN without validation rows."""
        predictor = Predictor(preprocessing=self.preprocessing, weights=weights)
        logits, inputs = logits_of(self.site, self.recipe, self.trials, predictor, Part.VALIDATION)
        figures = {"validation/loss": self._loop.loss(logits - predictor.shift[:, None], inputs, self._thinning)}
        watched = self.recipe.training.watched
        if watched and watched != "loss":
            counts = (
                Marks.of(*rows).count() for rows in by_trial(logits, inputs, predictor.bars(self.recipe.threshold))
            )
            figures[f"validation/{watched}"] = np.array([METRICS[watched].compute(trial) for trial in counts])
        return figures

    @cached_property
    def _loop(self) -> "Loop":
        from fedstudy.models.loop import Loop

        training = self.recipe.training
        return Loop(training, training.weights_of_classes(self._trained))

    @property
    def _trained(self) -> Floats:
        return self.preprocessing.get("trained", self.preprocessing["classes"])

    @property
    def _thinning(self) -> Floats:
        """[trial, class] weights that give validation rows, which are never balanced, the training rows' shares."""
        trained, true = (
            rows / rows.sum(axis=1, keepdims=True) for rows in (self._trained, self.preprocessing["classes"])
        )
        return np.asarray(np.divide(trained, true, out=np.ones_like(true), where=true > 0))
