"""Columns that say how long a patient was followed, which nobody knows beforehand."""

import re

import numpy as np
from scipy.special import ndtr

from fedstudy.arrays import Floats, Ints
from fedstudy.draft.column_types import FEW
from fedstudy.draft.names import words_of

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

FOLLOW_UP = "it looks like a follow-up time, which is not known beforehand"


def is_follow_up(name: str, label: str, values: Floats, labels: Ints) -> bool:
    """Says whether a number column, whose `values` are by row, looks like a time of follow-up."""
    words, outcome = re.sub(r"^t(?= )|(?<= )t$", "time", words_of(name)), words_of(label)
    words = re.sub(rf"\btt(?=({_END})\b)", "time to ", words)
    words = _JOINED.sub(lambda found: " ".join(filter(None, found.groups())), words)
    if re.search(rf"\b(({_UNIT}) (since|from|after) ({_START})|age (at )?(last (?!birth)\w+|{_END}|exit)$)", words):
        return True
    if _has(_BEFORE, words):
        return False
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
    if re.fullmatch(_STAY, words) and re.search(_DEATH, outcome):
        return True
    if len(np.unique(labels)) != 2 or len(np.unique(values)) <= FEW or values.min() < 0:
        return False
    without, events = values[labels == labels.min()], values[labels == labels.max()]
    return _ends_with_the_study(without, events) or (_has(_UNIT, words) and _is_shorter(events, without))


def _has(pattern: str, words: str) -> bool:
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
