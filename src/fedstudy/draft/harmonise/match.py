"""Pairs the study's columns with a file's, by name and by values. A file's column serves at most one."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

from rapidfuzz import fuzz
from rapidfuzz.distance import LCSseq, Prefix

from fedstudy.codes import code
from fedstudy.draft import names
from fedstudy.draft.column_types import DATES, FREE_TEXT, IDENTIFIER
from fedstudy.draft.harmonise.amounts import propose_amounts
from fedstudy.draft.harmonise.levels import propose_levels
from fedstudy.draft.harmonise.proposal import Offered, Proposal, Target
from fedstudy.draft.harmonise.units import split_unit
from fedstudy.draft.toml_text import quoted
from fedstudy.problems import listing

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


_ID_LIKENESS = (Likeness.NONE, Likeness.PART, Likeness.SHORT)  # by patient_rank


@lru_cache(maxsize=200_000)
def _words(name: str) -> tuple[str, ...]:
    bare = "".join(char for char in unicodedata.normalize("NFKD", name) if not unicodedata.combining(char))
    words = names.words_of(bare.translate(_SIGNS)).split()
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


@dataclass(frozen=True)
class Match:
    target: Target
    offered: Offered
    likeness: Likeness
    proposal: Proposal

    @property
    def rank(self) -> tuple[int, bool]:
        # Telling values lift a weak name over the other weak ones, but never over a sure one.
        lifted = self.proposal.telling and Likeness.VALUES < self.likeness < Likeness.RESPELT
        return max(self.likeness, Likeness.SHORT) if lifted else self.likeness, self.proposal.telling


def match_columns(targets: Sequence[Target], columns: Sequence[Offered]) -> dict[str, Match]:
    """Returns the matches by the study's names. A column with no candidate is left out."""
    by_code = {code(offered.name): offered for offered in columns}
    matches = {
        target.name: Match(target, offered, Likeness.SAME, propose(target, offered))
        for target in targets
        if (offered := by_code.pop(code(target.name), None))
    }
    pairs = (_candidate(target, each) for target in targets if target.name not in matches for each in by_code.values())
    # Best first, and not the best sum: two weak matches must never displace a good one.
    candidates = sorted(filter(None, pairs), key=lambda match: match.rank, reverse=True)
    while candidates:
        best, *others = candidates
        rivals = [each for each in others if each.target is best.target or each.offered is best.offered]
        candidates = [each for each in others if each.target is not best.target and each.offered is not best.offered]
        _weigh(best, rivals)
        matches[best.target.name] = best
    return matches


def propose(target: Target, offered: Offered) -> Proposal:
    if target.role == "patient":
        return Proposal(doubts=[] if offered.seen.filled.all() else ["Some rows have no id: fill them in."])
    if target.is_date:
        dated = offered.guess.left_out == DATES
        return Proposal(doubts=[] if dated else ["It does not seem to hold dates."], fits=dated)
    if target.column.levels and not (target.is_banded and offered.is_numeric and not offered.guess.levels):
        return propose_levels(target, offered)
    return propose_amounts(target, offered)


def _candidate(target: Target, offered: Offered) -> Match | None:
    alike = _name_likeness(target, offered)
    if alike == Likeness.RESPELT and target.role == "patient" and names.patient_rank(offered.name) == 1:
        alike = Likeness.PART  # a bare "id" may number the rows
    if alike >= Likeness.RESPELT:
        return Match(target, offered, alike, propose(target, offered))
    if target.role == "patient":
        rank = names.patient_rank(offered.name)
        alike = max(alike if alike >= Likeness.PART else Likeness.NONE, _ID_LIKENESS[rank])
        return Match(target, offered, alike, propose(target, offered)) if alike and not offered.guess.levels else None
    if not alike and not (target.column.levels and offered.guess.levels):
        return None
    if offered.guess.left_out in (IDENTIFIER, FREE_TEXT) or names.is_personal(offered.name):
        return None
    proposal = propose(target, offered)
    if proposal.telling:
        alike = max(alike, Likeness.VALUES)
    # A category whose name is this close may just have its values in another language.
    fits = proposal.fits or (alike >= Likeness.WORDS and bool(target.column.levels and offered.guess.levels))
    return Match(target, offered, alike, proposal) if alike and fits else None


def _name_likeness(target: Target, offered: Offered) -> Likeness:
    if code(offered.name) in map(code, target.names):
        return Likeness.SYNONYM
    measured = (target.role == "feature" and target.is_banded) or not (target.column.levels or target.role == "patient")

    def stem(name: str) -> str:
        return split_unit(name, target.unit)[0] if measured else name

    header = stem(offered.name)
    return max(max(likeness(header, stem(name)), likeness(offered.name, name)) for name in target.names)


def _weigh(match: Match, rivals: list[Match]) -> None:
    """Adds the doubts that come from the match itself, ahead of those about its values."""
    name, proposal = quoted(match.offered.name), match.proposal
    sure = match.likeness >= Likeness.RESPELT
    close = [each for each in rivals if not sure or each.likeness >= Likeness.RESPELT]
    doubts = []
    if match.likeness == Likeness.VALUES:
        doubts.append(f"Only its values suggest {name}.")
    elif match.target.role == "patient" and not sure:
        doubts.append(f"{name} is named like a patient id.")
    elif match.likeness == Likeness.SHORT and proposal.telling and match.target.role == "feature":
        proposal.notes.append("Its name is short for the study's, and its values are the study's levels.")
        close = [each for each in close if each.proposal.telling]
    elif not sure:
        doubts.append(f"The name {name} is only similar.")
    if others := [quoted(each.offered.name) for each in close if each.target is match.target]:
        doubts.append(f"It could also be {listing(others, last='or')}.")
    if others := [quoted(each.target.name) for each in close if each.offered is match.offered]:
        doubts.append(f"{name} could also be the study's {listing(others, last='or')}.")
    proposal.doubts[:0] = doubts
