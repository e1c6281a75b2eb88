"""All that a coordinator can do to a site: send a typed task, and get a typed reply."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar, Generic, Literal, Protocol, TypeVar

import numpy as np

from fedstudy.federation.wire import Message, State
from fedstudy.problems import RunError

if TYPE_CHECKING:
    from fedstudy.federation.site import Site

Reply = TypeVar("Reply", bound=Message)

# What leaves a site: figures about it, a part of a total, or its own weights.
Release = Literal["summary", "sum", "model"]


class Task(Message, Generic[Reply]):
    release: ClassVar[Release]

    @abstractmethod
    def run(self, site: "Site") -> Reply: ...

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


FailureCode = Literal["unknown-task", "not-finite", "error"]

_CAUSES: dict[FailureCode, str] = {
    "unknown-task": "it was sent a task that it does not know. Install the same fedstudy everywhere",
    "not-finite": "its numbers became infinite or undefined, so they were refused. If training diverged, "
    "lower training.learning_rate or scale the features",
    "error": "it met an error, whose text stays in errors.log in the site's store",
}


class Failure(Message):
    """A code alone, since an error's text can hold a patient's values."""

    code: FailureCode


class NotFiniteError(ArithmeticError):
    """Raised at a site in place of releasing or keeping NaN."""


class SiteError(RunError):
    def __init__(self, site: str, code: FailureCode) -> None:
        super().__init__(f"Site {site} failed: {_CAUSES[code]}.")
        self.site, self.code = site, code


class Federation(Protocol):
    def ask(self, tasks: Mapping[str, Task[Reply]]) -> dict[str, Reply]:
        """Each site's reply."""

    def total(self, tasks: Mapping[str, Task[Sums]]) -> State:
        """Only the sum of the replies, added in site-name order in float64."""
