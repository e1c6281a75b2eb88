"""Tasks and federations. All that a coordinator can do to a site is send a typed task and get a typed reply."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar, Generic, Literal, Protocol, TypeVar

import numpy as np

from fedstudy.arrays import State
from fedstudy.federation.wire import Message

if TYPE_CHECKING:
    from fedstudy.federation.site import Site

Reply = TypeVar("Reply", bound=Message)

# A reply holds figures about the site, a part of a total, or the site's own weights.
Release = Literal["summary", "sum", "model"]


class Task(Message, Generic[Reply]):
    """A request for work. A site checks its `arm`, `trials` and any predictor against its own copy of the study."""

    release: ClassVar[Release]
    leaves: ClassVar[str] = ""  # what its reply can hold, for the approval. It may name {min_count} and {min_rows}
    before_run: ClassVar[bool] = False  # whether a real site answers it while a run is only being planned
    limbs: ClassVar[int] = 4  # a masked number's width: 4 reach from 1e-29 to 1e28, and 2 from 1e-15 to 1e14
    exact: ClassVar[bool] = False  # whether its sums add up with no rounding, as counts do

    @abstractmethod
    def run(self, site: "Site") -> Reply: ...

    def within(self, site: "Site") -> bool:
        """Whether the approved study can lead to the task's other fields. If not, the site refuses it."""
        return True

    def shows_records(self, site: "Site") -> bool:
        """Whether the records are too few for the inputs to hide in the reply. A real site's policy then decides."""
        return False

    def once(self) -> str | None:
        """Names the round that this task trains, if any. A real site trains each round from one set of weights only."""
        return None

    @property
    def unmasked(self) -> Release:
        """The kind of release that the reply is when it is not masked."""
        return self.release

    def in_clear(self, site: "Site") -> Reply:
        """Returns the reply to send when it is not masked."""
        return self.run(site)

    def held(self, reply: Reply) -> str:
        """Says what one reply actually held, for the audit log."""
        return self.leaves

    @classmethod
    def reply_kind(cls) -> type[Reply]:
        generics = (getattr(base, "__pydantic_generic_metadata__", {}) for base in cls.__mro__)
        kind: type[Reply] = next(found["args"][0] for found in generics if found.get("origin") is Task)
        return kind


class Sums(Message):
    """A site's part of a total."""

    arrays: State

    def alone(self) -> State:
        """Returns this part as the total, for a site that trains by itself."""
        return {name: part.astype(np.float64) for name, part in self.arrays.items()}

    def finite(self) -> bool:
        return all(np.isfinite(part).all() for part in self.arrays.values())


class NotFiniteError(ArithmeticError):
    """Raised at a site so that it neither releases nor stores NaN."""


class Federation(Protocol):
    @property
    def simulated(self) -> bool:
        """Whether the user holds every site's data. Code may then take a shorter way to the same numbers."""

    def ask(self, tasks: Mapping[str, Task[Reply]]) -> dict[str, Reply]:
        """Returns each site's reply."""

    def with_sites_of(self, others: "Mapping[str, Federation]") -> "Federation":
        """Returns a federation in which each of these sites answers as it does at another step of [select]."""

    def total(self, tasks: Mapping[str, Task[Sums]]) -> State:
        """Returns only the sum of the replies, added in site-name order in float64."""
