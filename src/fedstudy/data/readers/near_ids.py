"""Ids that are no patient's as they are written, and would be with another prefix, suffix or number of zeros."""

import re
from collections.abc import Collection, Iterator, Mapping

# An id's runs of letters and its numbers: "p-0042" is ("p", "42").
Parts = tuple[str, ...]

_PART = re.compile(r"0*(\d+)|([^\W\d_]+)")
_MOST_AFFIXED = 3  # parts, as in "MRN-01-P"
_FEWEST_DIGITS = 4


def nearly_the_same(ids: Mapping[int, str], patients: Collection[str]) -> set[int]:
    """Returns the keys of ids that are a patient's but for zeros, a lost start or end, or letters in front."""
    numbered = dict(_numbered(ids))
    whole = set(map(_parts, patients if numbered else ()))
    wanted = set(numbered.values())
    within = {form for parts in whole for form in _shortened(parts) if form in wanted}
    # Never both at once, so S7 is not taken for N7.
    return {key for key, parts in numbered.items() if parts in within or not whole.isdisjoint(_unlettered(parts))}


def same_numbers(ids: Mapping[int, str], patients: Collection[str]) -> set[int]:
    """Returns the keys of ids with a patient's numbers under any letters. Another hospital's can match by chance."""
    known = {_numbers(_parts(patient)) for patient in patients}
    numbered = {key: _numbers(parts) for key, parts in _numbered(ids)}
    # A hospital's code may be digits too, or end in one, as in "RJ1" before "01003".
    ends = {end for numbers in known if numbers for end in _ends(numbers[-1])}
    return {
        key
        for key, numbers in numbered.items()
        if not known.isdisjoint([*_shortened(numbers), *((end,) for end in _ends(numbers[-1]))]) or numbers[-1] in ends
    }


def _ends(number: str) -> list[str]:
    """Returns the number without two or more of its first digits, while it is long enough to be no accident."""
    return [number[cut:].lstrip("0") for cut in range(2, len(number) - _FEWEST_DIGITS + 1)]


def _parts(text: str) -> Parts:
    return tuple(number or letters for number, letters in _PART.findall(text))


def _numbers(parts: Parts) -> Parts:
    return tuple(filter(str.isdecimal, parts))


def _numbered(ids: Mapping[int, str]) -> Iterator[tuple[int, Parts]]:
    """Yields the ids that have a number, in parts. A line with none, such as a heading, is near nobody."""
    return ((key, parts) for key, text in ids.items() if _numbers(parts := _parts(text)))


def _shortened(parts: Parts) -> Iterator[Parts]:
    """Yields an id as it is, and then without some of its start or its end."""
    yield parts
    for cut in range(1, min(len(parts), _MOST_AFFIXED + 1)):
        yield from (parts[cut:], parts[:-cut])


def _unlettered(parts: Parts) -> Iterator[Parts]:
    """Yields an id without more and more of the letters before its first number."""
    while not parts[0].isdecimal():
        parts = parts[1:]
        yield parts
