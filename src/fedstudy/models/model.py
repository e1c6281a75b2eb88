"""What every model can do."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Mask, State, pick
from fedstudy.data.modalities import Kind
from fedstudy.models.described import Described
from fedstudy.models.training import Training
from fedstudy.outcomes.outcome import OutcomeKind
from fedstudy.preprocess.inputs import Inputs
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.preprocess.step import Step
from fedstudy.problems import Problem

Ratio = Literal["odds_ratio", "hazard_ratio", "rate_ratio"]
# An extra is a figure of the fit, such as a dispersion or a chosen penalty. It has no interval and no test.
TermKind = Literal["intercept", "threshold", "site", "slope", "extra"]

SCORED_AT_ONCE = 32_768  # rows


class FirstLayer(NamedTuple):
    """One trial's model in two steps, of which the first adds up a term for each input.

    An explanation changes one column at a time, and then needs only that column's terms.
    """

    sums: Callable[[NDArray[np.float32]], Floats]  # turns [row, input] into [row, unit]
    outputs: Callable[[Floats], Floats]  # turns those into [row, output]
    weights: Floats  # [power, input, unit]: an input's term is a polynomial in it
    tangled: Mask  # [input]: whether it enters the sums in any other way, so that they must be found anew

    @classmethod
    def whole(cls, model: "Model", states: State, tangled: Mask) -> Self:
        """Takes a whole model for its first layer. It must ignore the inputs that are not marked."""
        units = model.outputs(states, np.zeros((1, 1, len(tangled)), np.float32)).shape[-1]
        none = np.zeros((0, len(tangled), units))
        return cls(lambda rows: model.outputs(states, rows[None])[0], lambda sums: sums, none, tangled)


class Coefficient(NamedTuple):
    """One row of coefficients.csv, in the columns' own units."""

    term: str
    estimate: float
    std_error: float
    low: float  # the ends of the estimate's 95% interval
    high: float
    p: float
    outcome: str  # the class or cause that it is for, where a model has a set of terms for each
    note: str
    kind: TermKind = "slope"
    ratio: Ratio | None = None  # what the estimate is the logarithm of


class Model(Described):
    """The settings of [model], with the functions that use its fitted arrays. It holds no arrays itself.

    An argument called `states` holds a batch of trials, each array with the trial as its first axis. One called
    `state` is a single trial's. To be fitted by the built-in methods, subclass `SummedModel` or `Network`.
    """

    takes: ClassVar[Kind] = "table"
    outcomes: ClassVar[tuple[OutcomeKind, ...]] = ("class",)  # those that it can learn
    takes_gaps: ClassVar[bool] = False  # its inputs may be NaN
    takes_bags: ClassVar[bool] = False  # it needs each image's embedding, and not the mean of a record's
    trains_in_rounds: ClassVar[bool] = False  # it learns by gradient steps, so all of [training] applies
    uses_class_weights: ClassVar[bool] = False
    gives_coefficients: ClassVar[bool] = False
    draws_heat_maps: ClassVar[bool] = False
    timid_if_cut_short: ClassVar[bool] = False  # it has no training curve, and too few steps show as timid risks
    sums_by_class: ClassVar[bool] = False  # each class's own sums can be read from it
    risk_caution: ClassVar[str] = ""  # its name at the start of a sentence, if its risks are badly calibrated
    libraries: ClassVar[tuple[str, ...]] = ()  # the distributions that it computes with, for the record of a run
    predicts_from: ClassVar[tuple[str, ...]] = ()  # the arrays that `outputs` reads; no other is saved
    scores_from: ClassVar[tuple[str, ...]] = ()  # further arrays that a site needs to test and explain it

    @abstractmethod
    def outputs(self, states: State, features: NDArray[np.float32]) -> Floats:
        """Returns logits [trial, row, output] from features [trial, row, input].

        Two classes may share one output, which is the second's logit.
        """

    @property
    def tunes(self) -> bool:
        """Whether it chooses a penalty in the training rows."""
        return False

    @property
    def sums_by_site(self) -> bool:
        """Whether its totals have a row for each site, which no mask can hide."""
        return False

    @property
    def sends_totals_back(self) -> bool:
        """Whether sites are sent a total of second moments, from which each could take its own part."""
        return False

    @property
    def hides_among(self) -> int:
        """The fewest sites among which a site's part of its totals is hidden, if a mask needs more than its own."""
        return 0

    def second_moments(self, pipeline: Pipeline) -> int:
        """Returns its number of parameters if fitting it releases the inputs' cross products, and otherwise 0."""
        return 0

    def can_use_gradients(self, pipeline: Pipeline) -> bool:
        """Whether it is fitted from gradients alone where the patients are too few for second moments."""
        return False

    def only_gradients(self, pipeline: Pipeline) -> bool:
        """Whether it is fitted so however many patients there are. Each site can tell that from the study alone."""
        return False

    def least_for_gradients(self, pipeline: Pipeline) -> int:
        """Returns the fewest patients behind any such gradients that leave."""
        return 0

    def caution(self, pipeline: Pipeline) -> str:
        """Returns whole sentences for a site's approval on what its totals can show despite the rules."""
        return ""

    def size(self, width: int, outputs: int) -> tuple[int, int]:
        """Returns how many numbers it holds, and how many it makes for each row. Batches are cut by these."""
        return max(outputs, 2), max(outputs, 2)

    def shapes(self, width: int, outputs: int) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each array of one trial's weights, or nothing if they are not known before a fit."""
        return {}

    def beside_layers(self, pipeline: Pipeline) -> State:
        """Returns the first weights of any arrays that it predicts from, beyond those that `shapes` gives."""
        return {}

    def weight_count(self, width: int, outputs: int) -> int:
        """Returns how many weights it trains by gradient steps."""
        return 0

    @property
    def weights_file(self) -> Path | None:
        """The coordinator's file that its first weights are read from."""
        return None

    @property
    def has_still_weights(self) -> bool:
        """Whether it is a network with arrays that never train. A site is sent those only once."""
        return False

    def stages(self) -> list[str]:
        """Returns the names of the parts that can be frozen, from the input on."""
        return []

    def usual_preprocess(self) -> dict[str, Any]:
        """Returns its defaults for [preprocess], where they differ from the usual ones."""
        return {}

    def steps(self, pipeline: Pipeline) -> list[Step]:
        """Returns fitted steps of its own, which follow the preprocessing's and add to its state."""
        return []

    def preparation(self) -> str:
        """Returns a key that is equal for models with the same `steps`, so that they can share the work."""
        return ""

    def describe_pooling(self, training: Training) -> str:
        """Returns sentences for a paper's methods on what it makes of a record's several images."""
        return "A record’s images were pooled by the mean of their embeddings."

    def trained_by(self, training: Training) -> Training:
        """Returns [training] with any setting that this model overrules."""
        return training

    def problems(self, preprocess: Preprocess, signed: list[str]) -> Iterator[Problem]:
        """Yields why it cannot take these inputs. `signed` names the columns known to hold negative numbers."""
        yield from ()

    def size_problems(self, pipeline: Pipeline) -> Iterator[Problem]:
        """Yields why it would be too large to fit on these inputs."""
        yield from ()

    def unbuildable(self, width: int, outputs: int) -> Iterator[Problem]:
        """Yields why it cannot be built on this machine, such as a library that is not installed."""
        yield from ()

    def unfetchable(self, width: int) -> Iterator[Problem]:
        """Yields why the weights that it starts from cannot be had."""
        yield from ()

    def dp_problems(self, pipeline: Pipeline | None) -> Iterator[Problem]:
        """Yields what in a model that trains in rounds would defeat DP-SGD. There is no pipeline if [data] is wrong."""
        yield from ()

    def notices(self, arm: str, pipeline: Pipeline) -> Iterator[str]:
        """Yields what the user should know before the named arm is trained."""
        yield from ()

    def remarks(self, states: State) -> list[str]:
        """Returns what a reader must be told about these fits."""
        return []

    def tuned(self, state: State) -> dict[str, float]:
        """Returns the settings that one trial's fit chose for itself, by their keys."""
        return {}

    def for_prediction(self, states: State) -> State:
        """Keeps what `outputs` and `attributions` need, and drops the counts and sums that it was fitted from."""
        return {name: states[name] for name in self.predicts_from}

    def for_scoring(self, states: State) -> State:
        """Keeps what a site is sent to test and explain the model."""
        return self.for_prediction(states) | {name: states[name] for name in self.scores_from}

    def for_saving(self, states: State) -> State:
        """Keeps what a saved model holds."""
        return self.for_prediction(states)

    def with_inputs_rescaled(self, state: State, factor: Floats, offset: Floats) -> State:
        """Changes saved arrays so that inputs x give what x * factor + offset gave. Only format 1 needs this."""
        raise NotImplementedError

    def at_site(self, states: State, place: int | None) -> State:
        """Returns the arrays as they are used at the training site in this place, or with None anywhere else."""
        return states

    def coefficients(
        self, pipeline: Pipeline, preprocessing: State, state: State, sites: Sequence[str]
    ) -> Iterator[Coefficient]:
        """Yields one trial's terms, if it `gives_coefficients`. `sites` are the training sites, in their order."""
        yield from ()

    def first_layer(self, states: State, width: int) -> FirstLayer:
        """Returns it for a batch of one trial, from arrays as `at_site` gives them. Trees use only what they split."""
        splits = self.splits(pick(states, 0)).get("splits", np.ones(width))
        return FirstLayer.whole(self, states, splits > 0)

    def attributions(self, state: State, features: NDArray[np.float32]) -> Floats | None:
        """Returns SHAP values [row, each input and then the baseline, output], if it has its own way to them."""
        return None

    def attention(self, state: State, images: NDArray[np.float32]) -> Floats:
        """Returns each image's share of one bag's prediction, if it `takes_bags`."""
        raise NotImplementedError

    def unbounded(self, state: State) -> Ints:
        """Returns the inputs whose effect has no finite size, if the fit marks them. They get no importance."""
        return np.flatnonzero(state.get("unbounded", []))

    def splits(self, state: State) -> State:
        """Returns the number of `splits` [input] in its trees and their total `gain` [input], if it has trees."""
        return {}

    def outputs_for(self, states: State, inputs: Inputs) -> Floats:
        return self._in_blocks(states, inputs.features)

    def _in_blocks(self, states: State, features: NDArray[np.float32]) -> Floats:
        """Returns the `outputs`, without holding a model's inner layers for millions of rows at once."""
        starts = range(0, max(features.shape[1], 1), SCORED_AT_ONCE)
        return np.hstack([self.outputs(states, features[:, start : start + SCORED_AT_ONCE]) for start in starts])

    def scores(self, states: State, inputs: Inputs | NDArray[np.float32]) -> Floats:
        """Returns the outputs [trial, row, output]. They are rounded, so that equal rows tie wherever they stand."""
        outputs = self.outputs_for(states, inputs) if isinstance(inputs, Inputs) else self._in_blocks(states, inputs)
        return outputs.astype(np.float32).astype(np.float64)

    def scores_of_each(self, each: Sequence[State], inputs: Inputs | NDArray[np.float32]) -> list[Floats]:
        """Returns the `scores` of each of an ensemble's copies."""
        return [self.scores(states, inputs) for states in each]


class Continuing(Model):
    """A `Network` or `Summable` model that one site can take over from another, and train further."""

    def describe_visiting(self) -> str:
        """Describes the model as it is when the sites train it one after another."""
        return self.describe()
