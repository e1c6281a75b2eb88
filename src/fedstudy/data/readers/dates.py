"""Reads columns of dates as days. A time of day is read apart, since one of two columns often lacks it."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from fedstudy.arrays import Floats
from fedstudy.data.cells import Texts, fitting, floats_of
from fedstudy.data.readers.numbers import Flaw
from fedstudy.data.readers.recode import Recoder
from fedstudy.data.source import DateOrder
from fedstudy.problems import Problem

_FORMATS: dict[DateOrder, tuple[str, ...]] = {
    "ymd": ("%Y-%m-%d", "%Y-%b-%d", "%y-%m-%d"),
    "dmy": ("%d-%m-%Y", "%d-%b-%Y", "%d-%m-%y", "%d-%b-%y"),
    "mdy": ("%m-%d-%Y", "%b-%d-%Y", "%m-%d-%y"),
}
_TIME_OF_DAY = r"(?:(?<=\d)T|[\s,:]+)\d{1,2}:\d\d.*$"
_CLOCK = (
    r"(?i)(?:^|\dT|[\s,]|\d{4}:)(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?P<zone>z|utc|(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?$"
)
_MONTH = r"(?i)(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# Programs write these days, or ones beyond them, for "unknown" and "not yet".
_EARLIEST, _LATEST = np.array(["1900-01-01", "2999-01-01"], "datetime64[D]").astype(float)

_NO_DATE = Flaw(
    "a value that is no date, or is written unlike the other dates,",
    "Write all dates alike, best as 2024-12-31, or list the value under `missing`.",
)
_NO_TIME = Flaw("a time that cannot be read", "Write it as 23:59, or as 23:59:59+01:00.")
_PLACEHOLDER = Flaw(
    "a placeholder date, such as 1900-01-01 or 9999-12-31,", "Give the true date, or list it under `missing`."
)


def days_of(recoders: Sequence[Recoder], order: DateOrder | None) -> list[Floats]:
    """Returns each column's dates by row, as days since 1970. One column can show how another's day and month go."""
    readings = [readings_of(recoder.names().texts.to_pylist()) for recoder in recoders]
    shown = {order} if order else {only for own in readings if len(own) == 1 for only in own} - {"ymd"}
    if len(shown) > 1:
        cause = "It has another order of day and month than the other dates."
        recoders[-1].problems.append(Problem(recoders[-1].where, cause, "Write all dates alike, best as 2024-12-31."))
    return [_days(recoder, own, shown) for recoder, own in zip(recoders, readings, strict=True)]


def clock_of(recoder: Recoder, alone: bool = False) -> tuple[Floats, bool | None]:
    """Returns each row's seconds after midnight, less any zone's offset, and whether they have zones, if there are any.

    Programs write midnight for a date that has no time, so midnight is NaN too. A column `alone` holds no dates.
    """
    texts = recoder.names().texts
    found = pc.extract_regex(texts, _CLOCK)
    timed = np.asarray(found.is_valid())
    recoder.refuse(_NO_TIME, ~timed & fitting(texts, ".+" if alone else r".*\d:\d\d.*"))

    def part(name: str) -> Texts:
        return pc.struct_field(found, name).fill_null("")

    def number(name: str) -> Floats:
        return np.nan_to_num(floats_of(part(name), fitting(part(name), ".+")))

    hour = np.where(fitting(part("half"), ".+"), number("hour") % 12, number("hour"))
    seconds = (hour + 12 * fitting(part("half"), "(?i)pm")) * 3_600 + number("minute") * 60 + number("second")
    offset = (number("hours") * 3_600 + number("minutes") * 60) * np.where(fitting(part("sign"), "-"), -1, 1)
    zones = set(fitting(part("zone"), ".+")[seconds > 0].tolist())
    if len(zones) > 1:
        recoder.problems.append(Problem(recoder.where, "Only some of its times have a zone.", "Write them all alike."))
    return np.where(seconds > 0, seconds - offset, np.nan)[recoder.cells.rows], max(zones, default=None)


def readings_of(spellings: Sequence[str]) -> dict[DateOrder, Floats]:
    """Returns the spellings as days, in each order of year, month and day that reads the most of them."""
    # Without their times, the million moments of a long table are a few thousand days.
    places, days = pd.Series(spellings, dtype=object).str.replace(_TIME_OF_DAY, "", regex=True).factorize()
    texts = pd.Series(days, dtype=object)
    texts = texts.str.replace(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", regex=True).str.replace(
        _MONTH, r"-\1-", regex=True
    )
    texts = texts.str.replace(r"[-/.,\s]+", "-", regex=True).str.strip("-")

    def read(form: str) -> Floats:
        dates = pd.to_datetime(texts, format=form, errors="coerce").to_numpy("datetime64[D]")
        return np.take(np.where(np.isnat(dates), np.nan, dates.astype(float)), places)

    usual, filled = read(_FORMATS["ymd"][0]), (texts != "").to_numpy()[places]
    if filled.any() and not np.isnan(usual[filled]).any():
        return {"ymd": usual}
    found = {order: min(map(read, forms), key=_unread) for order, forms in _FORMATS.items()}
    fewest = min(map(_unread, found.values()))
    return {order: days for order, days in found.items() if _unread(days) == fewest}


def _unread(days: Floats) -> int:
    return int(np.isnan(days).sum())


def _days(recoder: Recoder, readings: dict[DateOrder, Floats], shown: set[DateOrder]) -> Floats:
    days, *others = [own for order, own in readings.items() if order in shown] or readings.values()
    if not all(np.array_equal(days, other, equal_nan=True) for other in others):
        remedy = 'Set `date_order` in the source to "dmy", "mdy" or "ymd".'
        recoder.problems.append(Problem(recoder.where, "Its dates do not show which part is the day.", remedy))
        days = days * np.nan
    else:
        recoder.refuse(_NO_DATE, np.isnan(days) & (np.array(recoder.names().texts.to_pylist()) != ""))
    placeholders = (days <= _EARLIEST) | (days >= _LATEST)
    recoder.refuse(_PLACEHOLDER, placeholders)
    return np.where(placeholders, np.nan, days)[recoder.cells.rows]
