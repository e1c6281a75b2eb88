"""Models that are fitted from sums, and so come out the same however the rows are dealt to sites."""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from fedstudy.arrays import Floats, Ints, State
from fedstudy.models.model import Model
from fedstudy.preprocess.pipeline import Pipeline


class Design(NamedTuple):
    """One trial's training rows, as the model's inputs."""

    features: Floats
    labels: Ints
    patients: Ints
    sites: Ints  # each row's site, as its place among the training sites
    secret_weights: Callable[[], Floats]  # [row]: positive, with a mean of 1, and known to the site alone


class Summable(Model):
    """A model that `exact` can fit: all it needs of the rows is sums."""


class SummedModel(Summable):
    """Passes are made until the state's `done` is true. All states are one trial's."""

    sums_from: ClassVar[tuple[str, ...]]  # the arrays that `summarise` reads. A site is sent no other

    @abstractmethod
    def start(self, pipeline: Pipeline, preprocessing: State, sites: int) -> State: ...

    @abstractmethod
    def summarise(self, state: State, rows: Design) -> State:
        """At a site: arrays that can be added to other sites'. One that only some trials have is 0 in the others."""

    @abstractmethod
    def update(self, state: State, sums: State) -> State:
        """At the coordinator: the next state."""
