"""The base classes of preprocessing steps, which are fitted from sums over the training rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar

from fedstudy.arrays import State, pick, stack
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Rows
from fedstudy.federation.site import Site

PATIENTS_A_PARAMETER = 3  # the fewest behind sums of products that leave

# Sends the state of a batch of trials to the sites, and returns the total of their `Step.summarise`.
Total = Callable[[State], State]


class Step(ABC):
    sums: ClassVar[str] = "other sums that the model asks for"  # what a site sends, in words for its approval
    of_learnt_rows: ClassVar[bool] = False  # it is shown the rows as the model will be, so after any balancing
    is_independent: ClassVar[bool] = False  # it reads nothing that another step adds, so it need not wait for one

    @abstractmethod
    def summarise(self, state: State, rows: Rows) -> State:
        """Returns a site's arrays for one trial, which can be added to those of other sites."""

    @abstractmethod
    def fit(self, fitted: State, total: Total) -> State:
        """Returns a batch's state with this step's arrays added. It may ask for any number of totals."""

    def at(self, site: Site, trial: Trial) -> "Step":
        """Returns the step that summarises one trial at a site. One that draws takes the site's seed here."""
        return self

    def crossed(self) -> list[tuple[int, int]]:
        """Returns the pairs of columns whose products the model has, if this is a model's own step."""
        return []

    def admitted(self, state: State, rows: Rows) -> Rows:
        """Returns those of a site's training rows that the model may learn from, if this is a model's own step."""
        return rows

    def remarks(self, fitted: State) -> Iterator[str]:
        """Yields what a reader must be told of a batch's decisions, if this is a model's own step."""
        yield from ()


class FromSums(Step):
    """A step that needs only one total."""

    @abstractmethod
    def update(self, state: State, sums: State) -> State:
        """Returns one trial's state with this step's arrays added."""

    def fit(self, fitted: State, total: Total) -> State:
        sums = total(fitted)
        return stack([self.update(pick(fitted, at), pick(sums, at)) for at in range(trials_in(sums))])


def trials_in(stacked: State) -> int:
    return len(next(iter(stacked.values())))
