"""Finds columns that would give the label away: those recorded with or after it, such as the time of follow-up."""

import re

import numpy as np
from scipy.special import chdtrc, entr, ndtr

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.draft.column_types import FEW
from fedstudy.draft.names import words_of

_CHANCE = 1e-4  # a pattern must be less likely than this, since every column is searched
_BINS = 20
_UNIT = (
    r"times?|days|weeks|months|years|yrs|mos|hours|duration|zeit|dauer|tage|wochen|monate|jahre|temps|jours|mois"
    r"|tiempo|tempo|dias|días|meses|giorni|mesi|dagen|maanden"
)
_SPAN = (
    r"os|pfs|dfs|rfs|efs|dss|tte|ttp|surv|survival|survived|follow|followup|followed|fu|fup|lenfol|censor\w*|cens"
    r"|[üu]e?berleben\w*|nachbeobachtung\w*|beobachtung\w*|survie|suivi|seguimiento|supervivencia|sopravvivenza"
)
_FILLER = (
    r"up|overall|free|obs|observed|observation|event|death|last|contact|person|at|risk|in|of|study|total|length"
    r"|alive|dead|to|until|p|\d+"
)
_END = r"death|event|outcome|relapse|recurrence|progression|failure|discharge|readmission|censor\w*|last|end"
_START = r"enrol\w*|randomi[sz]\w*|rand|baseline|entry|inclusion|index|recruit\w*|start"
_BEFORE = (
    r"age|aged|since|before|prior|previous|past|pre|onset|gestation\w*|pack|history|education|school\w*|symptoms?"
    r"|\w*thromb\w+|clotting|bleeding|refill|exercise|walk\w*|sleep\w*|bypass|clamp|ischa?emi\w+|operati\w+|door"
)
# Run together, as in "daysalive" and "pyears".
_JOINED = re.compile(rf"\b(?:({_UNIT})(?:to|2)?({_SPAN}|{_END}|alive)|({_SPAN}|{_FILLER})({_UNIT}))\b")
_STAY = r"los|(\w+ )*(length of stay|stay|los)( \w+)?|days in|(days|time) in (hospital|icu)|(hospital|icu) days"
_DEATH = r"died|dead|death|deceased|mortality|surviv|alive|expire|verstorben|tod"

ENTRY = r"(t ?|time )?(start|entry)( time)?"
_EXIT = r"(t ?|time )?(stop|exit)( time)?"
FOLLOW_UP = "it looks like a follow-up time, which is not known beforehand"


def gives_away(values: Floats, labels: Ints, is_category: bool) -> str | None:
    """Returns why a column should be left out, if it should. The rows are those of the sites that record it."""
    recorded = ~np.isnan(values)
    by_gap = _counts(recorded, labels)
    if _explains(by_gap, 0.5) or _marks_a_class(by_gap):
        return "whether it is recorded nearly determines the label"
    if recorded.mean() < 0.2:
        reason = f"it is recorded in only {max(recorded.mean(), 0.01):.0%} of rows"
        return reason + (", and which rows is linked to the label" if _explains(by_gap, 0, chance=0.01) else "")
    if len(np.unique(values[recorded])) < 2:
        return "it has only one value"
    by_value = _counts(_groups(values[recorded], labels[recorded], is_category), labels[recorded])
    if _explains(by_value, 0.7 if is_category else 0.9):
        return "its values nearly determine the label"
    if is_category and _marks_a_class(by_value):
        return "one of its levels occurs with only one class, so it may record the outcome"
    return None


def is_suspect(values: Floats, labels: Ints, is_category: bool) -> bool:
    """Says whether a column predicts the label better than most that are known beforehand."""
    recorded = ~np.isnan(values)
    groups = _groups(values[recorded], labels[recorded], is_category)
    by_value, by_gap = _counts(groups, labels[recorded]), _counts(recorded, labels)
    return _explains(by_value, 0.35) or _explains(by_gap, 0.15)


def _groups(values: Floats, labels: Ints, is_category: bool) -> Floats | Ints:
    if is_category:
        return values
    # If the label was made by cutting this column, the cuts are at the classes' shares from one end.
    shares = np.cumsum(np.bincount(labels))[:-1] / len(labels)
    even = np.linspace(0, 1, min(_BINS, len(values) // 20) + 2)[1:-1]
    edges = np.quantile(values, [*shares, *(1 - shares), *even])
    return np.searchsorted(np.unique(edges), values)


def _counts(groups: Floats | Ints | Mask, labels: Ints) -> Ints:
    """Counts the rows by group and class, with no empty group or class."""
    _, group = np.unique(groups, return_inverse=True)
    classes = int(labels.max()) + 1
    counts = np.bincount(group * classes + labels, minlength=(group.max() + 1) * classes).reshape(-1, classes)
    return counts[:, counts.any(axis=0)]


def _explains(counts: Ints, share: float, chance: float = _CHANCE) -> bool:
    """Says whether the groups explain this share of the label's entropy, with a G-test's p below `chance`."""
    if min(counts.shape) < 2:
        return False
    shares = counts / counts.sum()
    whole = float(entr(shares.sum(axis=0)).sum())
    gain = max(0.0, whole + float(entr(shares.sum(axis=1)).sum() - entr(shares).sum()))
    freedom = (counts.shape[0] - 1) * (counts.shape[1] - 1)
    return bool(gain / whole >= share and chdtrc(freedom, 2 * counts.sum() * gain) < chance)


def _marks_a_class(counts: Ints) -> bool:
    """Says whether some group is all of one uncommon class, as a cause of death is."""
    shares = counts.sum(axis=0) / counts.sum()
    pure = (counts >= 0.99 * counts.sum(axis=1, keepdims=True)) & (shares <= 0.5)
    return bool((pure & (counts * np.log(shares) < 2 * np.log(_CHANCE))).any())


def is_follow_up(name: str, label: str, values: Floats, labels: Ints) -> bool:
    """Says whether a number column, whose `values` are by row, looks like a time of follow-up."""
    words, outcome = re.sub(r"^t(?= )|(?<= )t$", "time", words_of(name)), words_of(label)
    words = re.sub(rf"\btt(?=({_END})\b)", "time to ", words)
    words = _JOINED.sub(lambda found: " ".join(filter(None, found.groups())), words)
    if re.search(rf"\b(({_UNIT}) (since|from|after) ({_START})|age (at )?(last (?!birth)\w+|{_END}|exit)$)", words):
        return True
    if has_word(_BEFORE, words):
        return False
    # CDISC's analysis value, and the two ends of an interval at risk.
    if (words, outcome) == ("aval", "cnsr") or re.fullmatch(f"{ENTRY}|{_EXIT}", words):
        return True
    recorded = ~np.isnan(values)
    values, labels = values[recorded], labels[recorded]
    # T is also a temperature, which does not start near zero, and a stage.
    if words == "t" and len(np.unique(values)) > FEW and values.min() < values.max() / 5:
        return True
    own = [word for word in words.split() if word not in outcome.split() and not re.fullmatch(_FILLER, word)]
    if (own and all(re.fullmatch(rf"{_UNIT}|{_SPAN}|[a-z]{{1,4}}time", word) for word in own)) or (
        re.search(rf"\b({_UNIT}) (to|until|till|bis) (\w+ )?({_END}|{re.escape(outcome)})\b|\bfollow ?up\b", words)
    ):
        return True
    if is_stay(name) and re.search(_DEATH, outcome):
        return True
    if len(np.unique(labels)) != 2 or len(np.unique(values)) <= FEW or values.min() < 0:
        return False
    without, events = values[labels == labels.min()], values[labels == labels.max()]
    return _ends_with_the_study(without, events) or (has_word(_UNIT, words) and _is_shorter(events, without))


def is_stay(name: str) -> bool:
    return bool(re.fullmatch(_STAY, words_of(name)))


def has_word(pattern: str, words: str) -> bool:
    return bool(re.search(rf"\b({pattern})\b", words))


def _ends_with_the_study(without: Floats, events: Floats) -> bool:
    """Says whether those with no event pile up at the longest time, which those with one hardly reach."""
    end = without.max()
    return bool(len(events) >= 20 and (without == end).mean() > 0.3 and (events >= end).mean() < 0.03)


def _is_shorter(events: Floats, without: Floats) -> bool:
    """Says, by the Mann-Whitney test, whether those with an event have shorter times, as it ends follow-up."""
    ordered, pairs = np.sort(without), len(events) * len(without)
    below = (np.searchsorted(ordered, events, "left") + np.searchsorted(ordered, events, "right")).sum() / 2
    return bool(ndtr((below - pairs / 2) / np.sqrt(pairs * (len(events) + len(without) + 1) / 12)) < 0.005)
