"""Proposes which of the study's levels each of a file's values is."""

import re

import numpy as np

from fedstudy.codes import code
from fedstudy.data.cells import is_number
from fedstudy.draft.column_types import FEW, PAIRS, gap_codes, sentinels
from fedstudy.draft.harmonise.bands import read_band
from fedstudy.draft.harmonise.proposal import Offered, Proposal, Target
from fedstudy.draft.names import words_of
from fedstudy.draft.toml_text import quoted
from fedstudy.problems import counted, listing

UNKNOWN = "?"  # stands for a level in a proposal, and is refused if it is left there

_NO, _YES = "no n false f nein non nee nej", "yes y true t ja j oui si sí"
_ALIKE = [
    set(words.split())
    for words in (
        _NO,
        _YES,
        "negative neg negativ -",
        "positive pos positiv +",
        "female f w woman women weiblich femme féminin",
        "male m man men männlich homme masculin",
        "dead died deceased",
        "alive living survived",
        "train training",
        "validation val valid",
        "test testing",
    )
]
# Words that many a column has, so that they say nothing of which column it is.
_COMMON = {*_NO.split(), *_YES.split(), "negative", "positive", "neg", "pos", "absent", "present", "normal", "abnormal"}


def propose_levels(target: Target, offered: Offered) -> Proposal:
    levels = target.column.levels
    gaps = gap_codes([offered.seen], measured=True)
    gaps += [value for value in offered.counts if code(offered.label(value) or "") in ("unknown", "missing")]
    known = {value: level for value in (*offered.counts, *gaps) if (level := _known(value, target, offered))}
    gaps = [value for value in gaps if value not in known]
    values = [value for value in offered.counts if code(value) not in map(code, gaps)]
    if not values:
        return Proposal(doubts=["It is empty, or has too many different values for a category."], fits=False)

    proposal = Proposal()
    if odd := _odd_codes(values, target, offered):
        proposal.doubts.append(f"{listing(odd)} may stand for a missing value.")
        values, gaps = [value for value in values if value not in odd], gaps + odd
    known = {value: known[value] for value in values if value in known}
    known |= _by_initials(values, known, levels, offered)
    guessed = _guess(values, known, target, offered, proposal)

    shown = [value for value in values if value in known or offered.may_show(value)]
    recoding = {value: guessed.get(value) or known.get(value, UNKNOWN) for value in shown}
    if unplaced := [value for value in values if value not in known and value not in guessed]:
        proposal.doubts.append(_unplaced(unplaced, target, offered))
    if gaps:
        proposal.rule["missing"] = gaps
    if changed := {value: level for value, level in recoding.items() if guessed or code(value) != code(level)}:
        proposal.rule["map"] = changed
    if shown and offered.guess.levels and (proposal.doubts or offered.seen.cells.labels):
        proposal.notes.append(f"It holds {listing([_tally(value, offered) for value in shown], most=FEW)}.")
    found = set(known.values())
    lacking = [quoted(level) for level in levels if level not in found]
    if lacking and not proposal.doubts and target.role != "split":
        said = f"No row is {listing(lacking, last='or')}."
        if len(found) == 1 and (gaps or not offered.seen.filled.all()):
            proposal.doubts.append(f"{said} If that is what its gaps mean, fill them in.")
        else:
            proposal.notes.append(said)
    placed = sum(offered.counts[value] for value in values if value in known or value in guessed)
    proposal.fits = 2 * placed > sum(offered.counts[value] for value in values)
    own = [level for level in found if level not in target.bands and code(level) not in _COMMON - {"f"}]
    proposal.telling = not guessed and len(own) > 1 and len(known) >= 0.75 * len(values)
    return proposal


def _known(value: str, target: Target, offered: Offered) -> str | None:
    """Returns the level that a value spells. A value label says more than its code."""
    text, levels = offered.label(value) or value, target.column.levels
    if same := [level for level in levels if code(level) == code(text)]:
        return same[0]
    if band := read_band(text, target.headings):
        is_code = band.is_point and bool(offered.guess.levels)
        holding = [level for level, each in target.bands.items() if each == band or (is_code and each.holds(band))]
        return holding[0] if len(holding) == 1 else None
    word = _word(text)
    alike = {word}.union(*(words for words in _ALIKE if word in words))
    same = [level for level in levels if _word(level) == word] or [level for level in levels if _word(level) in alike]
    return same[0] if len(same) == 1 else None


def _word(text: str) -> str:
    """Reduces '1_female' and '1 = Female' to 'female', and 'Ex-smoker' to 'exsmoker'."""
    return code(re.sub(r"^\d\d?(_| ?[=:] ?|[.)] | - )(?=[^\W\d_])|(?<=[^\W\d])[-_.](?=[^\W\d]|$)", "", text))


def _odd_codes(values: list[str], target: Target, offered: Offered) -> list[str]:
    """Returns the values that look like codes for a gap, which an open level such as "3+" would swallow."""
    numbers = np.array(sorted(float(value) for value in values if is_number(value) and not offered.label(value)))
    return [each for each in sentinels(numbers) if each not in map(code, target.column.levels)]


def _begins(value: str, level: str) -> bool:
    short, long = sorted((value, level), key=len)
    initials = "".join(word[0] for word in words_of(long).split())
    return _word(short).isalpha() and (_word(long).startswith(_word(short)) or initials == _word(short))


def _by_initials(values: list[str], known: dict[str, str], levels: list[str], offered: Offered) -> dict[str, str]:
    """Matches values to levels by their initials, but only if that pairs off every value with every level."""
    found: dict[str, str] = {}
    for value in values if len(values) == len(levels) else ():
        if value not in known and offered.may_show(value):
            begun = [level for level in levels if _begins(offered.label(value) or value, level)]
            found |= {value: begun[0]} if len(begun) == 1 else {}
    # "no" begins "normal", but is a word of its own.
    whole = any(min(map(code, pair), key=len) in ("no", "non") for pair in found.items())
    return found if len({*found.values(), *known.values()}) == len(levels) and not whole else {}


def _guess(
    values: list[str], known: dict[str, str], target: Target, offered: Offered, proposal: Proposal
) -> dict[str, str]:
    """Returns the levels that are no more than likely, and adds the reason to the proposal's doubts."""
    levels, rest = target.column.levels, [value for value in values if value not in known]
    if not offered.guess.levels:
        return {}
    coded = all(map(is_number, values)) and not any(offered.label(value) for value in known)
    if coded and not rest and target.is_banded and len(set(known.values())) < len(levels):
        proposal.doubts.append("Its numbers reach only some of the levels, so they may be codes and not amounts.")
        return dict(zip(values, levels, strict=True)) if len(values) == len(levels) else {}
    if not rest:
        return {}
    if coded and len(values) == len(levels):
        proposal.doubts.append(
            "Only the file's codebook can say what its codes mean: the map just pairs them in order."
        )
        return dict(zip(values, levels, strict=True))
    sides = [_side(each) for each in values], [_side(each) for each in levels]
    if all(len(each) == 2 and set(each) == {0, 1} for each in sides):
        proposal.doubts.append("Its two values are not the study's words, so check which is which.")
        return {value: levels[sides[1].index(side)] for value, side in zip(values, sides[0], strict=True)}
    guessed: dict[str, str] = {}
    for value in filter(offered.may_show, rest):
        text = offered.label(value) or value
        band = read_band(re.sub(r"(?i)(?<=[\div])[a-d]$", "", text), target.headings)
        near = [level for level, each in target.bands.items() if band and each.holds(band)]
        near = near or [level for level in levels if _begins(text, level) or code(level) == code(value)]
        guessed |= {value: near[0]} if len(near) == 1 else {}
    if guessed:
        proposal.doubts.append(f"The level for {listing(list(map(quoted, guessed)))} is a guess.")
    return guessed


def _side(text: str) -> int | None:
    """Returns 0 for a word like "no" or "alive", and 1 for its opposite."""
    return next((pair.index(_word(text)) for pair in (*PAIRS, ["0", "1"]) if _word(text) in pair), None)


def _unplaced(values: list[str], target: Target, offered: Offered) -> str:
    named = [quoted(value) for value in values if offered.may_show(value)]
    remedy = f"Replace each {quoted(UNKNOWN)} by a level, or move its value to `missing`." if named else ""
    if hidden := sum(offered.counts[value] for value in values if not offered.may_show(value)):
        named.append(f"what is in {counted(hidden, 'row')} (not shown, since it could identify a patient)")
        remedy += " What `map` and `missing` leave out is counted as undeclared" if target.role == "feature" else ""
    levels = listing(list(map(quoted, target.column.levels)), most=FEW, last="or")
    return f"No level ({levels}) is known for {listing(named, most=FEW)}. {remedy.strip()}".rstrip(". ") + "."


def _tally(value: str, offered: Offered) -> str:
    label = offered.label(value)
    return f"{quoted(value)}{f' = {quoted(label)}' if label else ''} in {counted(offered.counts[value], 'row')}"
