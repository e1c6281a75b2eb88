"""How alike a file's name for a column and the study's are."""

import re
import unicodedata
from enum import IntEnum
from functools import lru_cache

from rapidfuzz import fuzz
from rapidfuzz.distance import LCSseq, Prefix

from fedstudy.draft.names import words_of

_FILLERS = {"patient", "of", "the", "value"}
# These tell CD4+ from CD4, and age>65 from age.
_SIGNS = str.maketrans({"+": " plus ", "<": " under ", ">": " over ", "%": " percent ", "#": " number "})


class Likeness(IntEnum):
    """How alike two names are. From RESPELT up, the name alone is enough to go by."""

    NONE = 0
    LETTERS = 1  # wt, weight
    VALUES = 2  # the names are unlike, but the values are the study's levels
    START = 3  # creatmax, creatinine
    PART = 4  # bweight, weight; or a slip of the pen
    WORDS = 5  # birth weight, weight
    SHORT = 6  # heartfail, heart failure
    RESPELT = 7  # but for punctuation, a unit, or British spelling
    SYNONYM = 8
    SAME = 9


@lru_cache(maxsize=200_000)
def _words(name: str) -> tuple[str, ...]:
    bare = "".join(char for char in unicodedata.normalize("NFKD", name) if not unicodedata.combining(char))
    words = words_of(bare.translate(_SIGNS)).split()
    telling = [word for word in words if word not in _FILLERS] or words
    return tuple(re.sub(r"[ao](?=e)|(?<=o)u(?=r$)", "", word) if len(word) > 5 else word for word in telling)


def likeness(header: str, name: str) -> Likeness:
    theirs, ours = _words(header), _words(name)
    one, other = "".join(theirs), "".join(ours)
    digits = [re.findall(r"\d+", " ".join(words)) for words in (theirs, ours)]
    if not (one and other) or (all(digits) and digits[0] != digits[1]):
        return Likeness.NONE
    if one == other:
        return Likeness.RESPELT
    short, long = sorted((one, other), key=len)
    if set(theirs) <= set(ours) or set(ours) <= set(theirs):
        return Likeness.WORDS
    if len(short) >= 3 and (_shortens(one, ours) or _shortens(other, theirs)):
        return Likeness.SHORT if short == one else Likeness.PART
    inside = short in long and (len(short) >= 4 or (len(short) == 3 and len(long) == 4))
    if inside or fuzz.ratio(one, other) >= 80:
        return Likeness.PART
    if Prefix.similarity(one, other) >= 4 or any(len(word) >= 5 and word in one for word in ours):
        return Likeness.START
    if 2 <= len(short) <= 5 and one[0] == other[0] and LCSseq.similarity(one, other) == len(short):
        return Likeness.LETTERS
    return Likeness.NONE


def _shortens(text: str, words: tuple[str, ...]) -> bool:
    """Says whether `text` is the start of each of the words in turn."""
    ends = {0}
    for word in words:
        ends = {at + size for at in ends for size in range(1, Prefix.similarity(text[at:], word) + 1)}
    return len(text) in ends
