"""Times, dates, numbers and counts are read rightly, or refused with their cause."""

import datetime

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from fedstudy.data.cohort.admission import admit
from fedstudy.data.readers.reader import read_source
from fedstudy.data.schema import Schema
from fedstudy.data.source import Source
from fedstudy.problems import StudyError

SURVIVAL = {"outcome": "survival", "classes": [0, 1], "time": "t"}
DATED = SURVIVAL | {"time": {"from": "start", "to": "end"}}
STARTS = [datetime.date(2019, 12, 31), datetime.date(2020, 2, 28), datetime.date(2021, 3, 4)]
ENDS = [datetime.date(2019, 12, 31), datetime.date(2020, 3, 1), datetime.date(2022, 3, 14)]
DAYS = [0, 2, 375]


@pytest.fixture
def read(tmp_path):
    def parsed(keys, source=None, file="ward.csv", **columns):
        frame = pd.DataFrame({"y": 1, "x": 1.5} | columns)
        path = tmp_path / file
        writers = {".csv": frame.to_csv, ".xlsx": frame.to_excel, ".parquet": frame.to_parquet}
        writers[path.suffix](path, index=False) if path.suffix in writers else pyreadstat.write_sav(frame, path)
        schema = Schema(**{"label": "y", "columns": {"x": {"type": "number"}}} | keys)
        return read_source(schema, Source(path=str(path), **source or {})).parsed

    return parsed


def test_a_time_of_zero_is_at_risk_and_a_row_without_a_time_has_no_label(read):
    parsed = read(SURVIVAL, t=[0, 0, 2.5, None], y=[1, 0, 1, 1])
    assert parsed.labels.tolist() == [1, 0, 1, -1]
    times, entries = parsed.values[:3].T
    assert times.tolist() == [0, 0, 2.5]
    assert (entries < 0).all()


def test_censor_at_keeps_an_event_on_that_day_and_censors_later_ones_of_every_cause(read):
    keys = SURVIVAL | {"classes": [0, 2, 1], "censor_at": 180}
    parsed = read(keys, t=[179, 180, 181, 400, 500], y=[2, 1, 1, 2, None])
    assert parsed.labels.tolist() == [1, 2, 0, 0, -1]
    assert parsed.values[:4, 0].tolist() == [179, 180, 180, 180]


def test_someone_who_is_never_at_risk_is_left_out(read):
    parsed = read(SURVIVAL | {"entry": "e", "censor_at": 10}, t=[5, 5, 0, 12], e=[2, 5, 0, 11])
    assert parsed.labels.tolist() == [1, -1, 1, -1]
    assert parsed.values[0].tolist() == [5, 2]


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%Y%m%d",
        "%Y-%m-%dT23:59:00",
        "%Y-%m-%d 08:30",
        "%d.%m.%Y",
        "%d/%m/%Y 8:30 PM",
        "%m/%d/%Y",
        "%m/%d/%y",
        "%d%b%Y",
        "%d%b%Y:10:00:00",
        "%d %B %Y",
        "%b %d, %Y",
        "%d-%b-%y",
    ],
)
def test_dates_as_people_write_them(read, form):
    start, end = ([day.strftime(form) for day in days] for days in (STARTS, ENDS))
    assert read(DATED, start=start, end=end).values[:, 0].tolist() == DAYS


@pytest.mark.parametrize("file", ["ward.xlsx", "ward.parquet", "ward.sav"])
@pytest.mark.parametrize("stored", [list, lambda days: pd.to_datetime(days).as_unit("ns")])
def test_dates_as_programs_store_them(read, file, stored):
    assert read(DATED, file=file, start=stored(STARTS), end=stored(ENDS)).values[:, 0].tolist() == DAYS


def test_dates_that_could_be_read_two_ways_need_their_order(read):
    dates = {"start": ["01/02/2020", "01/03/2020"], "end": ["01/04/2020", "01/05/2020"]}
    with pytest.raises(StudyError, match=r"which part is the day\. Set `date_order`"):
        read(DATED, **dates)
    assert read(DATED, {"date_order": "mdy"}, **dates).values[:, 0].tolist() == [2, 2]
    assert read(DATED, {"date_order": "dmy"}, **dates).values[:, 0].tolist() == [60, 61]
    assert read(DATED, **dates | {"end": ["01/04/2020", "13/05/2020"]}).values[:, 0].tolist() == [60, 73]


def test_follow_up_ends_on_the_first_date_that_is_there(read):
    keys = DATED | {"time": {"from": "start", "to": ["died", "seen"]}, "entry": "joined"}
    parsed = read(
        keys,
        start="2020-01-01",
        joined="2020-01-03",
        died=["2020-01-11", ""],
        seen=["2020-01-05", "2020-01-21"],
        y=[1, 0],
    )
    assert parsed.values.tolist() == [[10, 2], [20, 2]]


@pytest.mark.parametrize(
    ("keys", "columns", "says"),
    [
        (SURVIVAL, {"t": [3, -1]}, 'column "t": The end of follow-up is negative in row 3'),
        (SURVIVAL, {"t": [3, ">60"]}, "starts with < or >"),
        (SURVIVAL, {"t": ["2020-01-01", "2020-01-02"]}, "a date or time"),
        (SURVIVAL | {"entry": "e"}, {"t": [3, 4], "e": [0, 5]}, 'ends before its entry in "e" in row 3'),
        (SURVIVAL | {"entry": "e"}, {"t": [3, 4], "e": [0, -5]}, "The entry is negative in row 3"),
        (SURVIVAL, {"t": [None, 4] * 6, "y": [0, 1] * 6}, 'no value for many patients of status "0"'),
        (DATED, {"start": STARTS, "end": ENDS[::-1]}, 'is before the start in "start" in row 4'),
        (DATED, {"start": STARTS, "end": [*ENDS[:2], "9999-12-31"]}, "placeholder date.* in row 4"),
        (DATED, {"start": STARTS, "end": [*ENDS[:2], "14/03/2022"]}, "unlike the other dates, in row 4"),
        (DATED, {"start": STARTS, "end": [*ENDS[:2], "2022-02-30"]}, "no date.* in row 4"),
        (DATED, {"start": [43830, 43889], "end": [43831, 43900]}, "no date"),
        (DATED, {"start": ["13/01/2020"], "end": ["01/14/2020"]}, "another order of day and month"),
        ({"outcome": "count"}, {"y": [1, -2]}, "The count is negative in row 3"),
        ({"outcome": "count"}, {"y": [1, 2.5]}, "not a whole number in row 3"),
        ({"outcome": "count", "exposure": "e"}, {"y": [1, 0], "e": [2, 0]}, "exposure is not above 0 in row 3"),
        (
            {"outcome": "number", "range": [300, 6000]},
            {"y": [3.1] * 6 + [3100] * 6},
            "outside data.range.*another unit",
        ),
    ],
)
def test_a_wrong_outcome_is_refused_with_its_cause(read, keys, columns, says):
    with pytest.raises(StudyError, match=says):
        read(keys, **columns)


def test_a_stray_number_outside_the_range_has_no_label_and_a_unit_can_be_converted(read):
    keys = {"outcome": "number", "range": [300, 6000]}
    parsed = read(keys, {"columns": {"y": {"multiply": 1000}}}, y=[3.1, 31, 2.5])
    assert parsed.labels.tolist() == [0, -1, 0]
    assert parsed.values[[0, 2], 0].tolist() == [3100, 2500]


def test_the_cohort_depends_on_each_time_but_not_on_the_order_of_rows(read, tmp_path):
    keys = SURVIVAL | {"drop_duplicates": True}
    schema = Schema(label="y", columns={"x": {"type": "number"}}, **keys)
    cohorts = [admit(read(keys, t=times), schema, tmp_path) for times in ([3, 1, 2, 1], [1, 1, 2, 3], [1, 1, 2, 4])]
    np.testing.assert_array_equal(cohorts[0].records.values[:, 0], [1, 2, 3])
    assert cohorts[0].fingerprint() == cohorts[1].fingerprint() != cohorts[2].fingerprint()


def test_a_time_of_death_for_a_patient_who_is_alive_is_refused_unless_the_status_is_mapped(read):
    keys, columns = SURVIVAL | {"time": ["died", "seen"]}, {"y": [1, 1, 0, 0, 0], "seen": [None, None, 7, 8, 9]}
    assert read(keys, died=[3, 4, None, None, None], **columns).values[:, 0].tolist() == [3, 4, 7, 8, 9]
    with pytest.raises(StudyError, match='yet the status is "0" in row 6'):
        read(keys, died=[3, 4, None, None, 5], **columns)
    source = {"columns": {"y": {"map": {"2": 0}}}}
    assert read(keys, source, died=[3, 4, None, None, 5], **columns).values[-1, 0] == 5


def test_a_copy_of_a_schema_has_its_own_outcome_and_columns():
    columns = {"age": {"type": "number"}, "sex": {"type": "category", "levels": ["f", "m"]}}
    keys = {"outcome": "survival", "label": "died", "classes": ["no", "yes"], "time": "days", "columns": columns}
    schema = Schema.model_validate(keys)
    assert (schema.outcome.horizons, schema.numbers, schema.categories) == ((), [0], [1])
    assert schema.with_horizons([30.0]).outcome.horizons == (30.0,)
    fewer = schema.only(["sex"], schema.kind)
    assert (fewer.numbers, fewer.categories, fewer.level_starts.tolist()) == ([], [0], [0, 2])
    assert schema == Schema.model_validate(keys)
