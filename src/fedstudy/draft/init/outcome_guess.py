"""Recognises what kind of outcome a label is, and drafts the keys of [data] that declare it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fedstudy.arrays import Floats, Ints
from fedstudy.codes import code
from fedstudy.data.cells import is_number, number_code
from fedstudy.data.records import NO_LABEL, Parsed
from fedstudy.draft.column_types import DATES, FEW, Guess, gap_codes, guess_column, is_numeric, sentinels
from fedstudy.draft.dictionary import Field
from fedstudy.draft.init import follow_up, leaks
from fedstudy.draft.init.class_label import guess_label
from fedstudy.draft.names import words_of
from fedstudy.draft.toml_text import entry, plain, quoted
from fedstudy.draft.whole_tables import File, guessed, seen_in
from fedstudy.outcomes.outcome import OutcomeKind
from fedstudy.problems import Problem, StudyError, listing

_COUNTED = (
    r"count|n|num|number|los|stay|visits|(re)?admissions|episodes|events|falls|attacks|seizures|exacerbations|relapses"
    r"|infections|hospitali[sz]ations"
)
_GRADED = r"m?rs\d*|rankin|gose?|nyha|ecog|grade|stage|scale|severity|score"
_SCALES = [
    scale.split()
    for scale in (
        "none minimal mild moderate severe critical",
        "low medium middle intermediate moderate high",
        "poor fair good verygood excellent",
        "0 i ii iii iv v",
    )
]
_CENSORED = re.compile(r"(?i)cens|alive|living|surviv|lost|^(no|none|0)\b")


# A status of one of these names is yes or 1 for a patient who had no event.
_NO_EVENT = r"(is |still )?(censored|cnsr|alive|living|survived)( \w+)*"
_NAMES_AN_END = re.compile(r"(?i)cens|alive|living|surviv|dead|died|death")


class Asked(NamedTuple):
    """What the command says of the outcome. What it leaves out is recognised."""

    kind: OutcomeKind | None = None
    time: Sequence[str] = ()
    exposure: str | None = None

    def named(self) -> dict[str, str]:
        """Returns the columns that it names, by option."""
        times = {"--time" + f" ({at + 1})" * (len(self.time) > 1): name for at, name in enumerate(self.time)}
        return times | ({"--exposure": self.exposure} if self.exposure else {})


@dataclass(frozen=True)
class DraftedOutcome:
    kind: OutcomeKind
    label: Guess  # its checks say how the outcome was drafted
    others: list[Guess] = field(default_factory=list)  # its time or exposure
    keys: dict[str, Any] = field(default_factory=dict)  # of [data], beside the kind, label and classes
    horizon: float | None = None

    @property
    def columns(self) -> list[Guess]:
        return [self.label, *self.others]

    def data(self) -> dict[str, Any]:
        """Returns the keys of [data] that declare it. Class folders have no column to name."""
        keys = {"outcome": self.kind if self.kind != "class" else None, "label": self.label.name}
        return {key: value for key, value in (keys | {"classes": self.label.levels} | self.keys).items() if value}

    def lines(self) -> list[str]:
        noted = "classes" if self.label.levels else "outcome"
        data = self.data() | ({"classes": plain(self.label.levels)} if self.label.levels else {})
        return [entry(key, value, " ".join(self.label.checks) * (key == noted)) for key, value in data.items()]

    def as_classes(self, parsed: Sequence[Parsed]) -> list[Parsed]:
        """Cuts a number or count at its quartiles, so that the checks of a class outcome can find its leaks too."""
        amounts = [one.values[:, 0] for one in parsed if one.values is not None and not self.label.levels]
        if not amounts:
            return list(parsed)
        edges = np.unique(np.nanquantile(np.concatenate(amounts), [0.25, 0.5, 0.75]))
        cut = (np.where(np.isnan(own), NO_LABEL, edges.searchsorted(own)) for own in amounts)
        return [replace(one, labels=labels) for one, labels in zip(parsed, cut, strict=True)]


def guess_outcome(
    label: str, files: Sequence[File], fields: Mapping[str, Field], asked: Asked, taken: set[str]
) -> DraftedOutcome:
    """Drafts the outcome. No column whose code is `taken` is considered for a part of it."""
    kind = asked.kind or ("survival" if asked.time else "count" if asked.exposure else None)
    if (asked.time and kind != "survival") or (asked.exposure and kind != "count"):
        cause = "--time is only for survival, and --exposure only for a count."
        raise StudyError(Problem("--outcome", cause, "Leave one of them out."))
    spellings = files[0].spellings

    def others() -> list[Guess]:
        free = (name for key, name in spellings.items() if key not in taken and seen_in(files, key))
        return [guessed(files, name) for name in free]

    if kind in ("number", "count") or (kind is None and _is_amount(label, files)):
        if kind is None and _is_named_like_a_time(label) and (statuses := follow_up.status_beside(others())):
            cause = f"It looks like a follow-up time, which {quoted(statuses[0])} says is cut short for some."
            remedy = f"Give --label {quoted(statuses[0])} --time {quoted(label)}, or else --outcome number."
            raise StudyError(Problem(f"The label {quoted(label)}", cause, remedy))
        spans = [
            one.name for one in others() if _is_named_like_a_time(one.name) and is_numeric(seen_in(files, one.name))
        ]
        return _amount(label, files, kind, asked.exposure and spellings[code(asked.exposure)], spans)
    classes = guess_label(label, files, fields)
    if kind == "ordinal" or (kind is None and _in_order(classes)):
        check = "The classes are taken to rise in this order. Reorder them if they do not."
        return DraftedOutcome("ordinal", replace(classes, levels=_in_order(classes) or classes.levels, checks=[check]))
    if kind == "class":
        return DraftedOutcome("class", classes)
    status = replace(classes, levels=sorted(classes.levels, key=lambda level: not _CENSORED.search(level)))
    if re.fullmatch(_NO_EVENT, words_of(label)) and not any(map(_NAMES_AN_END.search, classes.levels)):
        status = replace(classes, levels=status.levels[::-1])
    found = [[spellings[code(name)] for name in asked.time]] if asked.time else []
    if not found and (kind or len(classes.levels) == 2 or follow_up.status_beside([classes])):
        found = follow_up.candidates(label, _statuses(status, files), others(), files)
    if len(found) == 1:
        starts = [one.name for one in others() if follow_up.is_entry(one.name) and not asked.time]
        return _survival(status, found[0], starts, files, unasked=not kind)
    choice = listing([" to ".join(map(quoted, columns)) for columns in found], last="or")
    if kind:
        cause = f"The follow-up could be {choice}." if found else "No column looks like a time of follow-up."
        raise StudyError(Problem("--time", cause, "Name it, or give --time twice for the dates of its start and end."))
    check = f"Its follow-up could be {choice}. If that differs between patients, draft again with --time."
    return DraftedOutcome("class", replace(classes, checks=[*classes.checks, *[check] * bool(found)]))


def _values(name: str, files: Sequence[File]) -> Floats:
    return np.concatenate([seen.recorded for seen in seen_in(files, name)])


def _is_named_like_a_time(name: str) -> bool:
    return leaks.is_follow_up(name, "", np.zeros(1), np.zeros(1, np.int64))


def _is_amount(name: str, files: Sequence[File]) -> bool:
    guess = guess_column(name, seen_in(files, name))
    if not is_numeric(seen_in(files, name)) or (guess.left_out and not guess.left_out.startswith("it is mostly")):
        return False
    values = np.unique(_values(name, files))
    if guess.levels and len(values) > FEW:
        return False
    named = leaks.has_word(_COUNTED, words_of(name)) and _is_count(values)
    return len(values) > (2 if named else FEW if _is_count(np.abs(values)) else 4)


def _is_count(values: Floats) -> bool:
    return bool(((values >= 0) & (values % 1 == 0)).all())


def _amount(
    name: str, files: Sequence[File], kind: OutcomeKind | None, exposure: str | None, spans: list[str]
) -> DraftedOutcome:
    """Drafts a number or a count. `spans` are the columns that look like a time of follow-up."""
    label, checks = _numbers(name, files), []
    values = _values(name, files)
    values = values[~np.isin(values, [float(gap) for gap in label.missing if is_number(gap)])]
    if len(np.unique(values)) < 2:
        raise StudyError(Problem(f"The label {quoted(name)}", "It has under two different numbers.", "Choose another."))
    if kind is None:
        # Counts start at about 0, and have a long tail.
        skewed = values.min() <= 1 and values.mean() > 1.1 * np.median(values) and values.max() < 1_000
        counted = _is_count(values) and (skewed or leaks.has_word(_COUNTED, words_of(name)))
        kind, other = ("count", "number") if counted else ("number", "count")
        checks = [f"It is drafted as a {kind}." + f" --outcome {other} is the other choice." * _is_count(values)]
    if kind == "count" and not exposure and len(spans) == 1 and (_values(spans[0], files) > 0).all():
        exposure = spans[0]
        checks.append(f"{quoted(exposure)} is taken as its exposure, so the model is of the rate.")
    elif kind == "count" and not exposure and spans:
        checks.append("If patients were followed for different times, draft again with --exposure.")
    others = [_numbers(exposure, files)] if exposure else []
    return DraftedOutcome(kind, replace(label, checks=checks), others, {"exposure": exposure})


def _numbers(name: str, files: Sequence[File]) -> Guess:
    """Returns a column of the outcome with its codes for a gap. 0 is never one, and -1 could be a slip."""
    odd = [gap for gap in sentinels(np.unique(_values(name, files))) if abs(float(gap)) > 9]
    return Guess(name, missing=[*gap_codes(seen_in(files, name), measured=True), *odd])


def _in_order(label: Guess) -> list[str]:
    """Returns the classes in rising order, if their words or the column's name say that they have one."""
    if len(label.levels) < 3:
        return []
    for scale in _SCALES:
        if set(map(code, label.levels)) <= set(scale):
            return sorted(label.levels, key=lambda level: scale.index(code(level)))
    numbered = all(level[0].isdigit() for level in label.levels)
    return label.levels if numbered and leaks.has_word(_GRADED, words_of(label.name)) else []


def _statuses(status: Guess, files: Sequence[File]) -> Ints:
    """Returns each row's place among the statuses, or -1."""
    places = {code(level): at for at, level in enumerate(status.levels)}
    places |= {code(key): places[code(level)] for key, level in status.map.items()} | ({"": 0} if status.no else {})
    each = (
        np.array([places.get(number_code(text), -1) for text in seen.cells.texts.to_pylist()])[seen.cells.rows]
        for seen in seen_in(files, status.name)
    )
    return np.concatenate(list(each))


def _survival(
    status: Guess, columns: list[str], entries: list[str], files: Sequence[File], unasked: bool
) -> DraftedOutcome:
    first, *between, last = map(quoted, status.levels)
    competing = f", and {listing(between)} to compete with it" * bool(between)
    checks = [f"{first} is taken to mean censored and {last} the event{competing}. Reorder them if that is wrong."]
    checks += ["To predict a class and ignore the follow-up, draft again with --outcome class."] * unasked
    keys: dict[str, Any]
    unit: str | None
    if (
        len(columns) == 2
        and follow_up.are_times(files, columns)
        and not np.isnan(follow_up.times_of(files, columns[:1])).any()
    ):
        entries, columns = columns[:1], columns[1:]
    if not follow_up.are_times(files, columns):
        start, *ends = columns
        keys, unit = {"time": {"from": start, "to": ends if len(ends) > 1 else ends[0]}}, "days"
        others = [Guess(name, missing=gap_codes(seen_in(files, name), measured=True)) for name in columns]
    elif guess_column(columns[0], seen_in(files, columns[0])).left_out == DATES:
        raise StudyError(Problem("--time", "It holds dates.", "Give --time twice: for the start, and for the end."))
    else:
        entries = [name for name in entries[:1] if is_numeric(seen_in(files, name))]
        unit, others = follow_up.unit_of(columns[0]), [_numbers(name, files) for name in columns + entries]
        keys = {"time": columns if columns[1:] else columns[0], "entry": entries and entries[0], "unit": unit}
    times = follow_up.times_of(files, columns)
    horizon = None if np.isnan(times).all() else follow_up.horizon(times, unit)
    return DraftedOutcome("survival", replace(status, checks=checks), others, keys, horizon)
