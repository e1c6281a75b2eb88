"""`fedstudy init` recognises each kind of outcome, and `harmonise` finds its columns."""

import tomllib

import numpy as np
import pandas as pd
import pytest

from fedstudy.draft.harmonise.source_draft import draft_source
from fedstudy.draft.init.outcome_guess import Asked
from fedstudy.draft.init.table_study import draft_study
from fedstudy.problems import StudyError
from fedstudy.study.loading.load import load_study

ROWS = 240
RNG = np.random.default_rng(0)
DEATH, LOSS = RNG.exponential(900, ROWS).round(), RNG.uniform(100, 1500, ROWS).round()
DAYS, DIED = np.minimum(DEATH, LOSS), (DEATH <= LOSS).astype(int)
START = pd.Timestamp("2015-01-01") + pd.to_timedelta(RNG.integers(900, size=ROWS), "D")
END = START + pd.to_timedelta(DAYS, "D")
FEATURES = {"age": RNG.integers(20, 90, ROWS), "sex": RNG.choice(["male", "female"], ROWS)}


@pytest.fixture
def drafted(tmp_path):
    def draft(label, asked=None, **columns):
        pd.DataFrame(FEATURES | columns).to_csv(tmp_path / "ward.csv", index=False)
        made = draft_study([tmp_path / "ward.csv"], label, tmp_path / "study.toml", asked=asked)
        (tmp_path / "study.toml").write_text(made.text, encoding="utf-8")
        return tomllib.loads(made.text), " ".join(made.remarks)

    return draft


def test_a_time_beside_a_status_is_survival(drafted):
    status = np.array(["censored", "event"])[1 - DIED]
    progression = {"pfs_months": DAYS / 40, "pfs_status": DIED[::-1]}
    study, remarks = drafted("os_status", os_status=status, os_months=DAYS / 30, **progression)
    keys = {key: study["data"][key] for key in ("outcome", "classes", "time", "unit")}
    assert keys == {"outcome": "survival", "classes": ["censored", "event"], "time": "os_months", "unit": "months"}
    assert list(study["data"]["columns"]) == ["age", "sex"]
    assert study["evaluation"]["horizons"] == [24]
    assert study["methods"]["exact"]["model"]["type"] == "cox"
    assert "--outcome class" in remarks


def test_two_dates_beside_a_status_are_survival(drafted):
    dates = {"date_of_birth": START - pd.Timedelta(days=20_000), "diagnosis_date": START}
    study, _ = drafted("dead", dead=DIED, **dates, last_contact=END.strftime("%d.%m.%Y"))
    assert study["data"]["time"] == {"from": "diagnosis_date", "to": "last_contact"}
    study, _ = drafted("dead", dead=DIED, **dates, last_seen=END.where(DIED == 0), death_date=END.where(DIED == 1))
    assert study["data"]["time"] == {"from": "diagnosis_date", "to": ["death_date", "last_seen"]}
    assert list(study["data"]["columns"]) == ["age", "sex"]


def test_a_status_that_was_cut_from_its_time_or_ends_a_stay_is_a_class(drafted):
    assert "outcome" not in drafted("died", died=(DEATH < 200).astype(int), days=DEATH)[0]["data"]
    assert "outcome" not in drafted("died", died=DIED, length_of_stay=DAYS // 50)[0]["data"]
    assert "outcome" not in drafted("died", Asked("class"), died=DIED, days=DAYS)[0]["data"]


def test_a_follow_up_in_doubt_is_asked_for(drafted):
    columns = {"died": DIED, "time": DAYS, "months": DAYS // 30}
    assert 'could be "time" or "months"' in drafted("died", **columns)[1]
    with pytest.raises(StudyError, match='--time: The follow-up could be "time" or "months"'):
        drafted("died", Asked("survival"), **columns)
    assert drafted("died", Asked(time=["months"]), **columns)[0]["data"]["time"] == "months"


def test_a_censored_time_is_not_drafted_as_a_number(drafted):
    with pytest.raises(StudyError, match='--label "status" --time "time"'):
        drafted("time", time=DAYS, status=DIED)


@pytest.mark.parametrize(
    ("name", "values", "outcome", "classes"),
    [
        ("weight", RNG.normal(3300, 500, ROWS).round(), "number", None),
        ("change", RNG.normal(0, 2, ROWS).round(2), "number", None),
        ("visits", RNG.poisson(1, ROWS), "count", None),
        ("y", RNG.negative_binomial(1, 0.15, ROWS), "count", None),
        ("mrs", RNG.integers(7, size=ROWS), "ordinal", [0, 1, 2, 3, 4, 5, 6]),
        ("pain", RNG.choice(["severe", "mild", "moderate"], ROWS), "ordinal", ["mild", "moderate", "severe"]),
        ("subtype", RNG.integers(1, 5, size=ROWS), None, [1, 2, 3, 4]),
    ],
)
def test_numbers_counts_and_ordered_classes(drafted, name, values, outcome, classes):
    data = drafted(name, **{name: values})[0]["data"]
    assert (data.get("outcome"), data.get("classes")) == (outcome, classes)


def test_a_numbers_code_for_a_gap_and_its_twin_are_found(drafted):
    grams = RNG.normal(3300, 500, ROWS).round()
    study, remarks = drafted("grams", grams=np.where(np.arange(ROWS) < 6, 9999, grams), pounds=grams / 453.6)
    assert study["source"]["columns"]["grams"] == {"missing": ["9999"]}
    assert 'Left out "pounds": its values nearly determine the label' in remarks


def test_harmonise_finds_a_time_in_another_unit(drafted, tmp_path):
    drafted("died", died=DIED, followup_days=DAYS)
    pd.DataFrame(FEATURES | {"Died": DIED, "followup_months": DAYS / 30.4375}).to_csv(tmp_path / "other.csv")
    text = draft_source(load_study(tmp_path / "study.toml"), tmp_path / "other.csv", tmp_path / "other.toml").text
    assert '# followup_days = { from = "followup_months", multiply = 30.4375 }' in text


@pytest.mark.parametrize(
    ("label", "time", "values", "classes"),
    [
        ("Censored", "days", ["Yes", "No"], ["Yes", "No"]),
        ("alive", "followup_days", [1, 0], [1, 0]),
        ("CNSR", "AVAL", [1, 0], [1, 0]),
        ("alive", "days", ["alive", "dead"], ["alive", "dead"]),
        ("cens", "time", [0, 1], [0, 1]),
    ],
)
def test_a_status_that_is_named_for_having_no_event_is_read_that_way(drafted, label, time, values, classes):
    data = drafted(label, **{label: np.array(values)[DIED], time: DAYS})[0]["data"]
    assert (data["time"], data["classes"]) == (time, classes)


@pytest.mark.parametrize("asked", [None, Asked(time=["tstart", "tstop"])])
def test_a_start_and_a_stop_are_a_late_entry(drafted, asked):
    data = drafted("event", asked, event=DIED, tstart=DAYS // 4, tstop=DAYS + 1)[0]["data"]
    assert (data["time"], data["entry"], list(data["columns"])) == ("tstop", "tstart", ["age", "sex"])


def test_a_time_in_two_columns_and_a_counts_exposure_are_found(drafted):
    times = {"days_to_last_follow_up": np.where(DIED, np.nan, DAYS), "days_to_death": np.where(DIED, DAYS, np.nan)}
    data = drafted("vital_status", vital_status=np.array(["Alive", "Dead"])[DIED], **times)[0]["data"]
    assert data["time"] == ["days_to_death", "days_to_last_follow_up"]
    years = (LOSS / 365).round(2)
    data = drafted("admissions", admissions=np.random.default_rng(0).poisson(years), person_years=years)[0]["data"]
    assert (data["outcome"], data["exposure"]) == ("count", "person_years")
