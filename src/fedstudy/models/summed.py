"""Models that are fitted from sums, and so come out the same however the rows are dealt to sites."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar, NamedTuple, Protocol

from fedstudy.arrays import Floats, Ints, State
from fedstudy.models.model import Model
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.problems import Problem


class SecretWeights(Protocol):
    def __call__(self, draw: int = 0) -> Floats:
        """Returns weights [row] that are positive, have a mean of 1, and are known to the site alone."""


class TrainingRows(NamedTuple):
    """One trial's training rows at one site. A patient's rows follow one another, and there may be no row at all."""

    features: Floats  # [row, input], after preprocessing
    labels: Ints  # [row]: the place of its stratum
    patients: Ints  # [row]
    sites: Ints  # [row]: its site's place among the training sites
    secret_weights: SecretWeights
    values: Floats | None = None  # [row, value]: the rest of the outcome, such as a time
    weights: Floats | None = None  # [row]: what a regression multiplies its part of the likelihood by
    shows_products: Callable[[], bool] = lambda: True  # says whether the inputs' exact cross products may leave


class Summable(Model):
    """A model that `exact` can fit, because all that it needs of the rows is sums."""

    @property
    def step_count(self) -> int:
        """The steps, such as trees, that a site adds when it continues the model. Counts are added in one."""
        return 1

    def exact_problems(self) -> Iterator[Problem]:
        """Yields the settings with which it cannot be fitted from sums across sites."""
        yield from ()


class SummedModel(Summable):
    """A model that is fitted in passes: each site calls `summarise`, and the total of those goes to `update`.

    Every state here is one trial's. It has the same names and shapes in every pass, and a boolean scalar `done`
    that ends the passes. A `TypedState` gives its arrays names and types.
    """

    sums_from: ClassVar[tuple[str, ...]]  # the arrays that `summarise` reads; a site is sent no other

    @abstractmethod
    def start(self, pipeline: Pipeline, preprocessing: State, sites: int) -> State:
        """Returns the state before the first pass, for `pipeline.width` inputs and so many training sites."""

    @abstractmethod
    def summarise(self, state: State, rows: TrainingRows) -> State:
        """Returns one site's arrays, to be added to the others'. One that only some trials have is 0 in the rest."""

    @abstractmethod
    def update(self, state: State, sums: State) -> State:
        """Returns the next state, from the total over all sites."""
