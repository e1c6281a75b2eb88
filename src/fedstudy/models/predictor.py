"""What an arm trains, and the weights that come of it."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import SerializeAsAny

from fedstudy.arrays import Floats, Ints, State, pick
from fedstudy.data.modalities import TABLES
from fedstudy.data.schema import Schema
from fedstudy.federation.limits import Rules
from fedstudy.federation.wire import Message
from fedstudy.models.frozen.embeddings import embeddings_of
from fedstudy.models.mixed.quadrature import averaged
from fedstudy.models.model import Model
from fedstudy.models.training import Training
from fedstudy.preprocess.fitted import prior_shift, stretch_of
from fedstudy.preprocess.follow_up.baseline_hazard import Baseline
from fedstudy.preprocess.images.embedded_pipeline import EmbeddedPipeline
from fedstudy.preprocess.images.image_pipeline import ImagePipeline
from fedstudy.preprocess.inputs import Inputs
from fedstudy.preprocess.pipeline import Pipeline, Preprocessed
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.privacy.budget import DifferentialPrivacy

ANYWHERE = "anywhere"

Threshold = float | Literal["youden"] | None


def pipeline_of(schema: Schema, settings: Preprocess, network: Path | None = None, **fields: Any) -> Pipeline:
    """Returns the pipeline that feeds an arm's own schema to its model. `network` is as for `embeddings_of`."""
    if schema.modality.columns_predict and not settings.embedding:
        return Pipeline(schema, settings, **fields)
    shown = schema.only(list(schema.columns), TABLES.kind) if settings.shows_columns else schema
    if not settings.embedding:
        return ImagePipeline(shown, settings, **fields)
    embed = partial(embeddings_of, settings=settings, network=network)
    return EmbeddedPipeline(shown, settings, **fields, embed=embed, holds_bags=schema.has_bags)


class Recipe(Preprocessed):
    """An arm without its method: the model, and how it is prepared and trained."""

    model: SerializeAsAny[Model]
    training: Training
    threshold: Threshold
    dp: DifferentialPrivacy | None = None
    rules: Rules = Rules()
    stage: int | None = None  # the stage of [select] in which it is a candidate
    columns: list[str] | None = None  # those that its model is given, unless that is all of them

    @property
    def is_given(self) -> bool:
        """Whether its model was made elsewhere. It then comes with its preprocessing, and adapts to no site."""
        return False

    def budgeted(self, training: Training) -> Training:
        """Returns the training that the noise of differential privacy must be enough for."""
        return training

    def own_schema(self, schema: Schema) -> Schema:
        """Returns the study's schema as its model sees it."""
        if self.columns is None:
            return schema
        if self.preprocess.shows_image:
            return schema.only(self.columns, schema.kind)
        return schema.only(self.columns, TABLES.kind).model_copy(update={"pool": None, "slides": None})

    def pipeline(self, schema: Schema) -> Pipeline:
        return pipeline_of(
            self.own_schema(schema),
            self.preprocess,
            balance=self.training.balance,
            model_steps=self.model.steps,
            private=self.dp is not None,
            rules=self.rules,
            given=self.is_given,
        )

    @property
    def draws_heat_maps(self) -> bool:
        return self.model.draws_heat_maps or bool(self.preprocess.embedding)

    def shapes(self, schema: Schema) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each array that one trial's network predicts from."""
        pipeline = self.pipeline(schema)
        beside = {name: array.shape for name, array in self.model.beside_layers(pipeline).items()}
        return self.model.shapes(pipeline.width, schema.outcome.outputs) | beside

    def recipe_digest(self) -> str:
        """Returns a key that is equal for arms that train alike, so that they can share work."""
        return Recipe(**{name: getattr(self, name) for name in Recipe.model_fields}).digest()

    def preparation(self) -> str:
        """Returns a key that is equal for arms that have the same fitted preprocessing."""
        balance, private = self.training.balance, self.dp is not None
        parts = self.preprocess.digest(), balance and balance.digest(), self.model.preparation(), self.rules.digest()
        return str((*parts, private, self.columns, self.is_given))


class Predictor(Message):
    """A batch of trials' weights, which never travel without the preprocessing that they were trained behind."""

    preprocessing: State
    weights: State
    chosen: State = {}  # what is found from rows after training: a threshold's `bars`, or a `Baseline`
    copies: list[State] = []  # an ensemble has these in place of `weights`
    votes: State = {}  # [trial, copy], by a training site's place or for ANYWHERE

    def with_weights(self, weights: State) -> "Predictor":
        return self.model_copy(update={"weights": weights})

    def of_trials(self, trials: slice | Ints) -> "Predictor":
        states = {name: pick(state, trials) for name, state in self if name != "copies"}
        return Predictor(**states, copies=[pick(copy, trials) for copy in self.copies])

    def for_scoring(self, recipe: Recipe, schema: Schema) -> "Predictor":
        """Keeps what sites need to test and explain it. From the fit's totals, a site could subtract its own part."""
        model = recipe.model
        return self.reduced(recipe.pipeline(schema), model.for_prediction if recipe.is_given else model.for_scoring)

    def for_saving(self, recipe: Recipe, schema: Schema) -> "Predictor":
        model = recipe.model
        return self.reduced(recipe.pipeline(schema), model.for_prediction if recipe.is_given else model.for_saving)

    def reduced(self, pipeline: Pipeline, keep: Callable[[State], State]) -> "Predictor":
        """Keeps the preprocessing that prediction needs, and what `keep` leaves of each set of weights."""
        return self.model_copy(
            update={
                "preprocessing": pipeline.saved(self.preprocessing),
                "weights": self.weights and keep(self.weights),
                "copies": list(map(keep, self.copies)),
            }
        )

    def voters(self, place: int | None = None) -> list[tuple[State, Floats]]:
        """Returns each set of weights, with its share [trial] of the logits."""
        if not self.copies:
            return [(self.weights, np.ones(len(self.shift)))]
        return list(zip(self.copies, self.votes.get(str(place), self.votes[ANYWHERE]).T, strict=True))

    def logits(self, model: Model, inputs: Inputs | NDArray[np.float32], place: int | None = None) -> Floats:
        """Returns logits [trial, row, `Outcome.width`], after the null model's shift or any prior correction."""
        each = [model.at_site(own, place) for own in self.copies or [self.weights]]
        return self.joined(model.scores_of_each(each, inputs), place)

    def joined(self, scores: Sequence[Floats], place: int | None = None) -> Floats:
        """Returns the logits from each voter's scores [trial, row, output]."""
        stretch, shift, voters = stretch_of(self.preprocessing), self.shift, self.voters(place)
        logits = np.repeat(shift[:, None].astype(np.float64), scores[0].shape[1], axis=1)
        # Two classes may share one output, which is the second's.
        for at in range(-scores[0].shape[-1], 0):
            own, scale = logits[..., at], stretch[:, at, None]
            for outputs, (_, vote) in zip(scores, voters, strict=True):
                own += outputs[..., at] * vote[:, None] * scale
        return logits

    @property
    def shift(self) -> Floats:
        """The null model or the prior correction [trial, logit], which is added to the logits."""
        return prior_shift(self.preprocessing)

    @property
    def baseline(self) -> Baseline:
        """The trials' baseline hazards. Until one has been fitted to the trained model, they are the null model's."""
        return Baseline.find(self.chosen) or Baseline.of(self.preprocessing)

    def with_baseline(self, baseline: Baseline) -> "Predictor":
        return self.model_copy(update={"chosen": self.chosen | baseline.arrays()})

    def incidence(self, logits: Floats, times: Sequence[float]) -> Floats:
        """Returns the risks [trial, row, time, cause] of having had each kind of event by these times.

        They are NaN after `Baseline.end`.
        """
        variances = self.weights.get("site_variance", np.zeros(len(logits)))  # of a frailty that is not known
        each = zip(self.baseline.trials(), logits, variances, strict=True)
        return np.stack([averaged(partial(own.incidence, times=times), one, variance) for own, one, variance in each])

    def bars(self, threshold: Threshold) -> Floats:
        """Returns bars [trial, class]. The class whose logit is highest above its bar is predicted.

        With no threshold given, the prior correction changes risks and no prediction.
        """
        if isinstance(threshold, float) and self.shift.shape[1] == 2:
            return np.tile([0, np.log(threshold / (1 - threshold))], (len(self.shift), 1))
        return self.chosen.get("bars", self.shift)
