"""Typed state: a dataclass of named arrays, which travels and is saved as a plain `State` dictionary."""

from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, fields
from functools import cache
from typing import Any, Self

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from fedstudy.arrays import Ints, State, pick, stack


@dataclass(frozen=True)
class TypedState:
    """The base of a frozen dataclass whose fields are arrays, or None for an array that is absent.

    An instance holds one trial, or a batch of trials along the first axis of every array. Change it with
    `dataclasses.replace`. A subclass can be a field of a message, where it is sent exactly as its `State` would be.
    """

    @classmethod
    def of(cls, state: State) -> Self:
        """Reads this class's fields and ignores other arrays. Raises KeyError if a field with no default is absent."""
        return cls(**{name: state[name] for name, is_needed in _fields(cls) if is_needed or name in state})

    @classmethod
    def find(cls, state: State) -> Self | None:
        """Reads this class's fields as `of` does, or returns None if one that is needed is absent."""
        try:
            return cls.of(state)
        except KeyError:
            return None

    def arrays(self) -> State:
        """Returns the arrays that are present, by name."""
        return {name: array for name, _ in _fields(type(self)) if (array := getattr(self, name)) is not None}

    @classmethod
    def stack(cls, trials: Sequence[Self]) -> Self:
        """Joins single trials into a batch."""
        return cls.of(stack([trial.arrays() for trial in trials]))

    def pick(self, trials: int | slice | Ints) -> Self:
        """Returns one trial of a batch, or a smaller batch."""
        return self.of(pick(self.arrays(), trials))

    def trials(self) -> list[Self]:
        """Splits a batch into its single trials."""
        return [self.pick(at) for at in range(len(next(iter(self.arrays().values()))))]

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        def read(given: Any, as_state: core_schema.ValidatorFunctionWrapHandler) -> TypedState:
            return given if isinstance(given, cls) else cls.of(as_state(given))

        state = handler.generate_schema(State)
        written = core_schema.wrap_serializer_function_ser_schema(lambda own, write: write(own.arrays()), schema=state)
        return core_schema.no_info_wrap_validator_function(read, state, serialization=written)


def _find_fields(kind: type[Any]) -> list[tuple[str, bool]]:
    """Returns each field's name, and whether it lacks a default."""
    return [(field.name, field.default is MISSING) for field in fields(kind)]


_fields: Callable[[type[Any]], list[tuple[str, bool]]] = cache(_find_fields)  # type: ignore[assignment]
