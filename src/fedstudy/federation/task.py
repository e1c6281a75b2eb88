"""All that a coordinator can do to a site: send a typed task, and get a typed reply."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar, Generic, Literal, Protocol, TypeVar

import numpy as np

from fedstudy.arrays import State
from fedstudy.federation.wire import Message

if TYPE_CHECKING:
    from fedstudy.federation.site import Site

Reply = TypeVar("Reply", bound=Message)

# What leaves a site: figures about it, a part of a total, or its own weights.
Release = Literal["summary", "sum", "model"]


class Task(Message, Generic[Reply]):
    """A site holds the fields `arm` and `trials`, and any predictor, to its own copy of the study."""

    release: ClassVar[Release]
    leaves: ClassVar[str] = ""  # what its reply can hold, for the approval. It may name {min_count} and {min_rows}
    before_run: ClassVar[bool] = False  # whether a real site answers it while a run is only being planned
    limbs: ClassVar[int] = 4  # of a masked sum: 4 reach from 1e-29 to 1e28, and 2 from 1e-15 to 1e14
    exact: ClassVar[bool] = False  # whether its sums add up with no rounding, as counts do

    @abstractmethod
    def run(self, site: "Site") -> Reply: ...

    def within(self, site: "Site") -> bool:
        """Whether its other fields are ones that the study can lead to."""
        return True

    def once(self) -> str | None:
        """Of a task that trains: a name for its round, which a real site trains from one set of weights only."""
        return None

    @property
    def unmasked(self) -> Release:
        """What it releases where it is not masked."""
        return self.release

    def in_clear(self, site: "Site") -> Reply:
        """Its reply where it is not masked."""
        return self.run(site)

    def held(self, reply: Reply) -> str:
        """What one reply did hold, for the audit log."""
        return self.leaves

    @classmethod
    def reply_kind(cls) -> type[Reply]:
        generics = (getattr(base, "__pydantic_generic_metadata__", {}) for base in cls.__mro__)
        kind: type[Reply] = next(found["args"][0] for found in generics if found.get("origin") is Task)
        return kind


class Sums(Message):
    """Wanted only as part of a total."""

    arrays: State

    def alone(self) -> State:
        """As the total, where one site trains by itself."""
        return {name: part.astype(np.float64) for name, part in self.arrays.items()}

    def finite(self) -> bool:
        return all(np.isfinite(part).all() for part in self.arrays.values())


class NotFiniteError(ArithmeticError):
    """Raised at a site in place of releasing or keeping NaN."""


class Federation(Protocol):
    @property
    def simulated(self) -> bool:
        """Whether the user holds every site's data. The numbers must be the same, by a shorter way if there is one."""

    def ask(self, tasks: Mapping[str, Task[Reply]]) -> dict[str, Reply]:
        """Each site's reply."""

    def total(self, tasks: Mapping[str, Task[Sums]]) -> State:
        """Only the sum of the replies, added in site-name order in float64."""
