"""What every model can do, and what an arm trains."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import SerializeAsAny

from fedstudy.arrays import Floats, Ints, Mask, State, pick
from fedstudy.data.schema import Kind, Schema
from fedstudy.federation.limits import Rules
from fedstudy.federation.wire import Message
from fedstudy.models.training import Training
from fedstudy.preprocess.images.image_pipeline import pipeline_kind
from fedstudy.preprocess.pipeline import Inputs, Pipeline, Preprocessed
from fedstudy.preprocess.step import Preprocess, Step
from fedstudy.privacy.budget import DifferentialPrivacy
from fedstudy.problems import Problem
from fedstudy.settings import Settings

ANYWHERE = "anywhere"

Threshold = float | Literal["youden"] | None


class Model(Settings):
    type: str

    takes: ClassVar[Kind] = "table"
    takes_gaps: ClassVar[bool] = False
    sums_by_class: ClassVar[bool] = False  # whether each class's own sums can be read from it
    predicts_from: ClassVar[tuple[str, ...]] = ()  # the arrays that `outputs` reads. No other is saved

    @abstractmethod
    def outputs(self, states: State, features: NDArray[np.float32]) -> Floats:
        """[trial, row, output] logits. Two classes may share one output, the second's."""

    @property
    def sums_by_site(self) -> bool:
        """Whether its totals have a row for each site, which no mask can hide."""
        return False

    def second_moments(self, pipeline: Pipeline) -> int:
        """Its number of parameters if fitting it across sites releases the inputs' cross products, and else 0."""
        return 0

    def for_prediction(self, states: State) -> State:
        """Only what `outputs` and `attributions` need, without the counts and sums that they were fitted from."""
        return {name: states[name] for name in self.predicts_from}

    def for_scoring(self, states: State) -> State:
        """What a site is sent to test and explain it."""
        return self.for_prediction(states)

    def for_saving(self, states: State) -> State:
        """What a saved model holds."""
        return self.for_prediction(states)

    def with_inputs_rescaled(self, state: State, factor: Floats, offset: Floats) -> State:
        """One trial's saved arrays, changed so that inputs x give what x * factor + offset gave."""
        raise NotImplementedError

    def usual_preprocess(self) -> dict[str, Any]:
        """Its defaults for [preprocess], where they differ."""
        return {}

    def steps(self, pipeline: Pipeline) -> list[Step]:
        """Fitted steps of its own, which follow the preprocessing's and add to its state."""
        return []

    def preparation(self) -> str:
        """Equal for models whose `steps` are, so that they can share them."""
        return ""

    def trained_by(self, training: Training) -> Training:
        return training

    def problems(self, preprocess: Preprocess, signed: list[str]) -> Iterator[Problem]:
        """Why it cannot take these inputs. `signed` are the columns known to hold negative numbers."""
        yield from ()

    def at_site(self, states: State, place: int | None) -> State:
        """As it is used at one of the training sites, or with None anywhere else."""
        return states

    def remarks(self, states: State) -> list[str]:
        """What a reader must be told about these fits."""
        return []

    def attributions(self, state: State, features: NDArray[np.float32]) -> Floats | None:
        """One trial's SHAP values [row, input then the baseline, output], if it has its own way to them."""
        return None

    def unbounded(self, state: State) -> Mask | None:
        """One trial's inputs whose effect has no finite size. Only a floor or the fit's end holds it back."""
        return None

    def splits(self, state: State) -> State:
        """Of one trial's trees: the number of `splits` on each input, and their total `gain`."""
        return {}

    def size(self, width: int, outputs: int) -> tuple[int, int]:
        """How many numbers it holds, and how many it makes for each row. Batches are cut by these."""
        return max(outputs, 2), max(outputs, 2)

    def outputs_for(self, states: State, inputs: Inputs) -> Floats:
        return self.outputs(states, inputs.features)

    def scores(self, states: State, inputs: Inputs | NDArray[np.float32]) -> Floats:
        """[trial, row, class] logits."""
        outputs = self.outputs_for(states, inputs) if isinstance(inputs, Inputs) else self.outputs(states, inputs)
        # Rounded, so that equal rows tie wherever they stand in the matrix.
        logits = outputs.astype(np.float32).astype(np.float64)
        return np.concatenate([np.zeros_like(logits), logits], axis=-1) if logits.shape[-1] == 1 else logits


class Continuing(Model):
    """A model that one site can take over from another, and train further."""


class ClassShares(Model):
    """Gives every patient the training rows' class shares."""

    type: str = "class_shares"

    predicts_from: ClassVar = ("logits",)

    def trained_by(self, training: Training) -> Training:
        return training.model_copy(update={"balance": None})

    def with_inputs_rescaled(self, state: State, factor: Floats, offset: Floats) -> State:
        return state

    def fit(self, counts: Floats, min_count: int) -> State:
        """Counts are rounded to multiples of `min_count`, since exact shares would give them back."""
        commonest = counts == counts.max(axis=1, keepdims=True)
        counts = np.maximum(np.rint(counts / min_count), counts > 0)
        # Rounding must not let another class draw level with the commonest.
        level = ((counts == counts.max(axis=1, keepdims=True)) & ~commonest).any(axis=1, keepdims=True)
        counts = counts + 0.5 * (commonest & level)
        return {"logits": np.log(np.maximum(counts / counts.sum(axis=1, keepdims=True), np.finfo(float).eps))}

    def outputs(self, states: State, features: NDArray[np.float32]) -> Floats:
        return np.repeat(states["logits"][:, None], features.shape[1], axis=1)


class Recipe(Preprocessed):
    """An arm without its method."""

    model: SerializeAsAny[Model]
    training: Training
    threshold: Threshold
    dp: DifferentialPrivacy | None = None
    rules: Rules = Rules()
    stage: int | None = None  # of [select], in which it is a candidate

    def pipeline(self, schema: Schema) -> Pipeline:
        kind = pipeline_kind(schema)
        return kind(schema, self.preprocess, self.training.balance, self.model.steps, self.dp is not None, self.rules)

    def recipe_digest(self) -> str:
        """Equal for arms that train alike, so that they can share work."""
        return Recipe(**{name: getattr(self, name) for name in Recipe.model_fields}).digest()

    def preparation(self) -> str:
        """Equal for arms whose fitted preprocessing is."""
        balance, private = self.training.balance, self.dp is not None
        parts = self.preprocess.digest(), balance and balance.digest(), self.model.preparation(), self.rules.digest()
        return str((*parts, private))


class Predictor(Message):
    """Weights never travel without the preprocessing that they were trained behind."""

    preprocessing: State
    weights: State
    chosen: State = {}  # `bars`, once a threshold has been chosen from rows
    copies: list[State] = []  # of an ensemble, in place of `weights`
    votes: State = {}  # [trial, copy], by a training site's place or for ANYWHERE

    def of_trials(self, trials: slice | Ints) -> "Predictor":
        states = {name: pick(state, trials) for name, state in self if name != "copies"}
        return Predictor(**states, copies=[pick(copy, trials) for copy in self.copies])

    def for_scoring(self, recipe: Recipe, schema: Schema) -> "Predictor":
        """What sites are sent to test and explain it. From the fit's totals, a site could take away its own part."""
        return self.reduced(recipe.pipeline(schema), recipe.model.for_scoring)

    def for_saving(self, recipe: Recipe, schema: Schema) -> "Predictor":
        return self.reduced(recipe.pipeline(schema), recipe.model.for_saving)

    def reduced(self, pipeline: Pipeline, kept: Callable[[State], State]) -> "Predictor":
        """With the preprocessing that prediction needs, and what `kept` leaves of each set of weights."""
        return self.model_copy(
            update={
                "preprocessing": pipeline.saved(self.preprocessing) | {"shift": self.shift},
                "weights": self.weights and kept(self.weights),
                "copies": list(map(kept, self.copies)),
            }
        )

    def voters(self, place: int | None = None) -> list[tuple[State, Floats]]:
        """Each set of weights, with its share [trial] of the logits."""
        if not self.copies:
            return [(self.weights, np.ones(len(self.shift)))]
        return list(zip(self.copies, self.votes.get(str(place), self.votes[ANYWHERE]).T, strict=True))

    def logits(self, model: Model, inputs: Inputs | NDArray[np.float32], place: int | None = None) -> Floats:
        """[trial, row, class], after any prior correction."""
        each = (
            model.scores(model.at_site(own, place), inputs) * vote[:, None, None] for own, vote in self.voters(place)
        )
        return sum(each, self.shift[:, None])

    @property
    def shift(self) -> Floats:
        """[trial, class]."""
        return self.preprocessing["shift"] if "shift" in self.preprocessing else 0 * self.preprocessing["strata"]

    def bars(self, threshold: Threshold) -> Floats:
        """[trial, class]: the class whose logit is highest above its bar is predicted.

        With no threshold given, the prior correction changes risks and no prediction.
        """
        if isinstance(threshold, float) and self.shift.shape[1] == 2:
            return np.tile([0, np.log(threshold / (1 - threshold))], (len(self.shift), 1))
        return self.chosen.get("bars", self.shift)
