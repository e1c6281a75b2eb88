"""Levels that are numbers or ranges of them, such as "II", "1-2" and ">50"."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from fedstudy.arrays import Floats, Mask
from fedstudy.draft.harmonise.units import read_unit

# Not X, which in a stage or grade means unknown.
_ROMAN = {numeral: at for at, numeral in enumerate(["i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix"], start=1)}
_N = r"(-?\d+(?:\.\d+)?|[ivx]+)"
_HEADINGS = ("grade", "stage", "class", "type", "level", "group")
_HAIR = 1e-6  # cuts are inclusive, so one that must leave its bound out lies this far below


@dataclass(frozen=True)
class Band:
    low: float
    high: float
    # Whether each bound is inside. None where the spelling does not say, as in 20-50.
    has_low: bool | None = True
    has_high: bool | None = True
    unit: str | None = field(default=None, compare=False)

    @property
    def is_point(self) -> bool:
        return self.low == self.high

    def holds(self, other: "Band") -> bool:
        above = self.low < other.low or (self.low == other.low and (self.has_low, other.has_low) != (False, True))
        below = other.high < self.high or (self.high == other.high and (self.has_high, other.has_high) != (False, True))
        return above and below

    def marks(self, values: Floats) -> Mask:
        """Marks the values that surely lie inside."""
        above = values >= self.low if self.has_low else values > self.low
        return above & (values <= self.high if self.has_high else values < self.high)


def read_band(text: str, headings: Collection[str] = ()) -> Band | None:
    """Reads a level as a range. It may start with one of `headings` or its start, as "grade II" and "G2" do."""
    plain = " ".join(text.casefold().replace("≤", "<=").replace("≥", ">=").replace("_", " ").split())
    if (band := _with_unit(plain)) or not (start := re.match(r"([^\W\d]+)[ .]*", plain)):
        return band
    known = any(word.startswith(start[1]) for word in headings) or start[1] in _HEADINGS
    return _with_unit(plain[start.end() :]) if known else None


def _with_unit(text: str) -> Band | None:
    # One letter after a number is more often a substage than a unit.
    found = re.fullmatch(r"(.*[\d+]) ?([^\d\s+.-][^\s+-]+|%)", text)
    unit = found[2] if found and read_unit(found[2]) else None
    bounds = _bounds(found[1] if found and unit else text)
    return Band(*bounds, unit=unit) if bounds and bounds[0] <= bounds[1] else None


def _bounds(text: str) -> tuple[float, float, bool | None, bool | None] | None:
    def number(spelling: str) -> float:
        return _ROMAN.get(spelling, math.nan) if spelling.isalpha() else float(spelling)

    if found := re.fullmatch(_N, text):
        return number(found[1]), number(found[1]), True, True
    if found := re.fullmatch(rf"(<=|<|under|below|up to) ?{_N}", text):
        return -math.inf, number(found[2]), None, found[1] in ("<=", "up to")
    if found := re.fullmatch(rf"(>=|>|over|above) ?{_N}", text):
        return number(found[2]), math.inf, found[1] == ">=", None
    if found := re.fullmatch(rf"{_N} ?(?:\+|(?:or|and) (?:more|over|above|older))", text):
        return number(found[1]), math.inf, True, None
    if found := re.fullmatch(rf"(>?){_N} ?(?:-|–|to) ?(<=|<|){_N}", text):
        has_high = found[3] == "<=" if found[3] else None
        return number(found[2]), number(found[4]), False if found[1] else None, has_high
    if found := re.fullmatch(rf"([(\[]){_N}, ?{_N}([)\]])", text):
        return number(found[2]), number(found[3]), found[1] == "[", found[4] == "]"
    if (found := re.fullmatch(rf"{_N} ?(?:/|or|&) ?{_N}", text)) and number(found[2]) - number(found[1]) == 1:
        return number(found[1]), number(found[2]), True, True
    return None


def cuts_between(bands: Sequence[Band]) -> tuple[list[float], list[Band]] | None:
    """Returns the cuts, and the stretches that belong to no level or to two. The bands must rise, or it is None."""
    cuts, unclear = [], [Band(-math.inf, bands[0].low, None, bands[0].has_low is False)]
    for lower, upper in pairwise(bands):
        if lower.high > upper.low:
            return None
        left_out = lower.has_high is False
        if lower.high < upper.low:
            unclear.append(Band(lower.high, upper.low, left_out, upper.has_low is False))
        elif lower.has_high == upper.has_low:
            unclear.append(Band(lower.high, upper.low))
        else:
            left_out |= upper.has_low is True
        cuts.append(round(lower.high - _HAIR, 12) if left_out else lower.high)
    unclear.append(Band(bands[-1].high, math.inf, bands[-1].has_high is False, None))
    return (cuts, unclear) if all(low < high for low, high in pairwise(cuts)) else None
