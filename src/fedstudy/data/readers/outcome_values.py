"""Reads the numbers in a record's outcome: a time and an entry, a count and its exposure, or a measurement."""

from collections.abc import Mapping

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.data.outcome_keys import Dates, OutcomeKeys
from fedstudy.data.readers.files.layout import rows_named
from fedstudy.data.readers.recode import Recoder
from fedstudy.data.records import NO_LABEL
from fedstudy.outcomes.survival.survival_outcome import FROM_THE_START
from fedstudy.problems import Problem

_MEND = "Correct the file, or list the value under `missing` to leave those rows out."


def outcome_values(keys: OutcomeKeys, recoders: Mapping[str, Recoder], labels: Ints) -> tuple[Ints, Floats | None]:
    """Returns the rows' labels and values. A row that lacks a part of its outcome has no label."""
    if keys.time is not None:
        labels, values = _follow_up(keys, recoders, labels)
    elif keys.named_strata:
        return labels, None
    else:
        values = _amounts(keys, recoders)
        labels = np.zeros_like(labels)
    # Adding 0 turns -0 into 0, so that equal values have equal bytes.
    return np.where(np.isnan(values).any(axis=1), NO_LABEL, labels), values + 0.0


def _amounts(keys: OutcomeKeys, recoders: Mapping[str, Recoder]) -> Floats:
    label = recoders[keys.label]
    amounts = label.numbers(keys.range)[0]
    if keys.outcome_kind == "number":
        return amounts[:, None]
    _refuse(label, amounts < 0, "The count is negative", _MEND)
    _refuse(label, amounts % 1 > 0, "The count is not a whole number", 'Correct it, or use outcome = "number".')
    exposures = np.ones(len(amounts))
    if keys.exposure:
        exposures = recoders[keys.exposure].numbers(None)[0]
        _refuse(recoders[keys.exposure], (exposures <= 0) & ~np.isnan(amounts), "The exposure is not above 0", _MEND)
    return np.column_stack([amounts, exposures])


def _follow_up(keys: OutcomeKeys, recoders: Mapping[str, Recoder], labels: Ints) -> tuple[Ints, Floats]:
    assert keys.time is not None and not isinstance(keys.time, Dates)
    end = recoders[keys.time]
    times, entries = end.numbers(None)[0], np.zeros(len(labels))
    _refuse(end, times < 0, "The time is negative", _MEND)
    if keys.entry:
        entries = recoders[keys.entry].numbers(None)[0]
        _refuse(recoders[keys.entry], entries < 0, "The entry is negative", _MEND)
        _refuse(end, times < entries, f'Follow-up ends before its entry in "{keys.entry}"', _MEND)
    if keys.censor_at:
        labels = np.where((times > keys.censor_at) & (labels != NO_LABEL), 0, labels)
        times = np.minimum(times, keys.censor_at)
    entries = np.where(entries == 0, FROM_THE_START, entries)
    # Someone who leaves as they enter, or enters after `censor_at`, is never at risk.
    return labels, np.column_stack([np.where(entries >= times, np.nan, times), entries])


def _refuse(recoder: Recoder, rows: Mask, cause: str, remedy: str) -> None:
    if rows.any():
        recoder.problems.append(Problem(recoder.where, f"{cause} in {rows_named(recoder.lines[rows])}.", remedy))
