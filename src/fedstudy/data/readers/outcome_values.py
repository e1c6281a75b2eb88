"""Reads the numbers in a record's outcome: a time and an entry, a count and its exposure, or a measurement."""

from collections.abc import Mapping
from functools import reduce

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.data.cohort.mismatch import STRAY_PATIENTS, STRAY_SHARE
from fedstudy.data.outcome_keys import Dates, OutcomeKeys
from fedstudy.data.readers.dates import days_of
from fedstudy.data.readers.files.layout import rows_named
from fedstudy.data.readers.recode import Recoder
from fedstudy.data.records import NO_LABEL
from fedstudy.data.source import DateOrder
from fedstudy.outcomes.survival.survival_outcome import FROM_THE_START
from fedstudy.problems import Problem

_MEND = "Correct the file, or list the value under `missing` to leave those rows out."
_FILL = (
    "Fill it in, since every patient needs a follow-up. Where its end is in several columns, list them "
    'under `time` or `to`. To leave those rows out, set `blank` = "" for this column under [source.columns].'
)


def outcome_values(
    keys: OutcomeKeys, recoders: Mapping[str, Recoder], labels: Ints, order: DateOrder | None
) -> tuple[Ints, Floats | None]:
    """Returns the rows' labels and values. A row that lacks a part of its outcome has no label."""
    if keys.time is not None:
        labels, values = _follow_up(keys, recoders, labels, order)
    elif keys.named_strata:
        return labels, None
    else:
        values = _amounts(keys, recoders)
        labels = np.zeros_like(labels)
    # Adding 0 turns -0 into 0, so that equal values have equal bytes.
    return np.where(np.isnan(values).any(axis=1), NO_LABEL, labels), values + 0.0


def _amounts(keys: OutcomeKeys, recoders: Mapping[str, Recoder]) -> Floats:
    label = recoders[keys.label]
    amounts, faults = label.numbers(keys.range)
    if _is_much(faults > 0, (faults > 0) | ~np.isnan(amounts), label.sites):
        remedy = "If it has another unit, convert it or set `multiply`. If the values are right, widen data.range."
        _refuse(label, faults > 0, "It is outside data.range", remedy)
    if keys.outcome_kind == "number":
        return amounts[:, None]
    _refuse(label, amounts < 0, "The count is negative", _MEND)
    _refuse(label, amounts % 1 > 0, "The count is not a whole number", 'Correct it, or use outcome = "number".')
    exposures = np.ones(len(amounts))
    if keys.exposure:
        exposures = recoders[keys.exposure].numbers(None)[0]
        _refuse(recoders[keys.exposure], (exposures <= 0) & ~np.isnan(amounts), "The exposure is not above 0", _MEND)
    return np.column_stack([amounts, exposures])


def _follow_up(
    keys: OutcomeKeys, recoders: Mapping[str, Recoder], labels: Ints, order: DateOrder | None
) -> tuple[Ints, Floats]:
    late = [recoders[keys.entry]] if keys.entry else []
    ends = [recoders[name] for name in keys.ends]
    if isinstance(keys.time, Dates):
        begin = recoders[keys.time.start]
        start, *days = days_of([begin, *ends, *late], order)
        _refuse_telling_gaps([begin], np.isnan(start), labels, keys.named_strata)
        entries, early = days[-1] if late else start, f'is before the start in "{keys.time.start}"'
    else:
        days, start, early = [end.numbers(None)[0] for end in ends], np.zeros(len(labels)), "is negative"
        entries = late[0].numbers(None)[0] if late else start
    last = reduce(lambda first, other: np.where(np.isnan(first), other, first), days[: len(ends)])
    if ends[1:] and not recoders[keys.label].rule.map:
        _refuse_contradictions(ends[0], ~np.isnan(days[0]), labels, keys.named_strata)
    _refuse_telling_gaps(ends, np.isnan(last), labels, keys.named_strata)
    if late:
        _refuse_telling_gaps(late, np.isnan(entries), labels, keys.named_strata)
    end, times, entries = ends[0], last - start, entries - start
    _refuse(end, times < 0, f"The end of follow-up {early}", _MEND)
    for entry in late:
        _refuse(entry, entries < 0, f"The entry {early}", _MEND)
        _refuse(end, (times >= 0) & (times < entries), f'Follow-up ends before its entry in "{keys.entry}"', _MEND)
    if keys.censor_at:
        labels = np.where((times > keys.censor_at) & (labels != NO_LABEL), 0, labels)
        times = np.minimum(times, keys.censor_at)
    entries = np.where(entries == 0, FROM_THE_START, entries)
    # Someone who leaves as they enter, or enters after `censor_at`, is never at risk.
    return labels, np.column_stack([np.where(entries >= times, np.nan, times), entries])


def _refuse_telling_gaps(columns: list[Recoder], gaps: Mask, labels: Ints, strata: list[str]) -> None:
    """A date of death is blank for all who live. Leaving those rows out would make every risk far too high."""
    if any(column.problems or column.says_what_blank_means for column in columns):
        return
    for at, name in enumerate(strata):
        if _is_much(gaps & (labels == at), labels == at, columns[0].sites):
            cause = f'It has no value for many patients of status "{name}", as'
            _refuse(columns[0], gaps & (labels == at), cause, _FILL)


def _refuse_contradictions(column: Recoder, filled: Mask, labels: Ints, strata: list[str]) -> None:
    """A column that only has the events' dates must be empty for a patient who had none."""
    censored = labels == 0
    if censored.any() and (labels > 0).any() and filled[labels > 0].mean() > 0.9 and filled[censored].mean() < 0.5:
        remedy = (
            "Correct the status or the date. If those patients are rightly censored then, say so with a `map` of the "
            "label's values."
        )
        _refuse(column, filled & censored, f'It says when the event happened, yet the status is "{strata[0]}"', remedy)


def _is_much(rows: Mask, among: Mask, sites: Ints | None) -> bool:
    """Says whether the rows are more than stray ones, in the whole file or at one of its sites."""
    sites = np.zeros(len(rows), np.int64) if sites is None else np.unique(sites, return_inverse=True)[1]
    found, total = (np.append(np.bincount(sites, marked), marked.sum()) for marked in (rows, among))
    return bool(((found > STRAY_PATIENTS) & (found > STRAY_SHARE * total)).any())


def _refuse(recoder: Recoder, rows: Mask, cause: str, remedy: str) -> None:
    if rows.any():
        recoder.problems.append(Problem(recoder.where, f"{cause} in {rows_named(recoder.lines[rows])}.", remedy))
