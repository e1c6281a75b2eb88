"""An inclusion criterion: bounds or levels that one column's value must keep to. It is data, and never evaluated."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from fedstudy.arrays import Floats, Mask
from fedstudy.codes import Spelling, code, distinct_codes, padded_code
from fedstudy.problems import listing, suggest
from fedstudy.settings import Settings

MAX_CRITERIA = 50

_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}

Levels = Annotated[list[Spelling], Field(min_length=1), AfterValidator(distinct_codes)]


class Criterion(Settings):
    column: str
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    one_of: Levels | None = None
    none_of: Levels | None = None
    missing: Literal["exclude", "include"] = "exclude"

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        bounds = self.bounds
        if bool(bounds) + bool(self.one_of) + bool(self.none_of) != 1:
            raise ValueError(
                f'The criterion on "{self.column}" needs one kind of test. '
                "Give at_least, above, at_most or below for a number, and one_of or none_of for a category."
            )
        lows, highs = (
            [bounds[key] for key in keys if key in bounds] for keys in (list(_BOUNDS)[:2], list(_BOUNDS)[2:])
        )
        if len(lows) > 1 or len(highs) > 1 or (lows and highs and not self.met(np.array([np.mean(lows + highs)]), [])):
            raise ValueError(
                f'The bounds of "{self.column}" contradict each other. Give one lower bound, and one above it.'
            )
        return self

    @property
    def bounds(self) -> dict[str, float]:
        return {key: bound for key in _BOUNDS if (bound := getattr(self, key)) is not None}

    def met(self, values: Floats, levels: Sequence[str]) -> Mask:
        """Marks the values that pass. A category's are places in its `levels`, and NaN is a gap."""
        if self.bounds:
            passes = np.all([_BOUNDS[key](values, bound) for key, bound in self.bounds.items()], axis=0)
        else:
            places = [_place(name, levels) or 0 for name in self.one_of or self.none_of or ()]
            passes = np.isin(values, places) == bool(self.one_of)
        return np.where(np.isnan(values), self.missing == "include", passes)

    def words(self, title: str, unit: str | None, level_title: Callable[[str], str]) -> str:
        """Returns the criterion as a clause, such as "age is at least 18 years"."""
        if self.bounds:
            test = " and ".join(f"{key.replace('_', ' ')} {bound:.15g}" for key, bound in self.bounds.items())
            test += f" {unit}" if unit else ""
        else:
            names = list(map(level_title, self.one_of or self.none_of or ()))
            test = "not " * bool(self.none_of) + listing(names, len(names), last="or")
        return f"{title} is {test}" + ", or is not recorded" * (self.missing == "include")

    def faults(self, levels: Sequence[str]) -> Iterator[tuple[str, str]]:
        """Yields a cause and a remedy for each way in which it does not suit a column with these levels."""
        if levels and self.bounds:
            yield f'"{self.column}" is a category.', "List its levels under one_of or none_of."
        elif not levels and not self.bounds:
            yield f'"{self.column}" is a number.', "Give at_least, above, at_most or below."
        else:
            for name in self.one_of or self.none_of or ():
                if _place(name, levels) is None:
                    yield f'"{name}" is not a level of "{self.column}".', suggest(name, levels)


def reason_of(place: int) -> str:
    """Returns the patient flow's name for the criterion at this place."""
    return f"criterion_{place + 1}"


def _place(name: str, levels: Sequence[str]) -> int | None:
    """Zeros count only where they tell two levels apart."""
    fits = [at for at, level in enumerate(levels) if code(level) == code(name)]
    return next((at for at in fits if len(fits) == 1 or padded_code(levels[at]) == padded_code(name)), None)
