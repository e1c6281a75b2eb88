"""`init` knows a patient id, a code and a follow-up time by what they do, and asks what it cannot know."""

import tomllib

import numpy as np
import pandas as pd
import pytest

from fedstudy.draft.init.table_study import draft_study
from fedstudy.problems import StudyError
from fedstudy.runner.planning.plan import plan_file

ROWS = 600


def generator():
    return np.random.default_rng(7)


def cohort(**columns):
    rng = np.random.default_rng(0)
    made = {
        "centre": rng.choice(["east", "hill", "port"], ROWS),
        "years_old": rng.normal(62, 12, ROWS).round(),
        "stature": rng.normal(170, 9, ROWS).round(),
        "smokes": rng.choice(["no", "yes"], ROWS),
        "relapse": rng.choice([0, 1], ROWS, p=[0.7, 0.3]),
    }
    return pd.DataFrame(made | columns)


RELAPSE = cohort().relapse.to_numpy()


@pytest.fixture
def drafted(tmp_path):
    def draft(frame, label="relapse"):
        frame.to_csv(tmp_path / "ward.csv", index=False)
        made = draft_study([tmp_path / "ward.csv"], label, tmp_path / "study.toml", "centre")
        (tmp_path / "study.toml").write_text(made.text)
        return tomllib.loads(made.text)["data"], " ".join(made.remarks)

    return draft


def stays(ids):
    """One to four rows of each of 200 patients, shuffled."""
    rng = generator()
    table = cohort()[:200].assign(k=ids)
    table = table.loc[table.index.repeat(rng.integers(1, 5, 200))]
    return table.assign(pulse=rng.normal(80, 12, len(table)).round()).sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    "ids",
    [np.arange(200), generator().choice(90_000, 200, replace=False), [f"{at * 7919:x}z" for at in range(200)]],
    ids=["counted", "scattered", "text"],
)
def test_the_patient_is_found_under_any_name(drafted, ids):
    data, _ = drafted(stays(ids))
    assert data["patient"] == "k"
    assert list(data["columns"]) == ["years_old", "stature", "smokes", "pulse"]


def test_the_patient_is_preferred_to_their_stays(drafted):
    table = stays(np.arange(200) + 7_000_001)
    table = table.assign(stay_id=np.arange(len(table)) + 5_000_001)
    assert drafted(pd.concat([table, table.assign(pulse=table.pulse + 3)]))[0]["patient"] == "k"


def test_each_site_may_count_its_patients_from_one(drafted):
    assert drafted(stays(cohort()[:200].groupby("centre").cumcount()))[0]["patient"] == "k"


def test_a_measurement_with_bands_cut_from_it_is_no_patient(drafted):
    age = cohort().years_old
    data, _ = drafted(cohort(decade=age // 10, old=age > 65, born=2020 - age))
    assert "patient" not in data and "years_old" in data["columns"]


def test_an_id_that_repeats_and_shows_nothing_is_asked_about(drafted):
    data, remarks = drafted(cohort(k=[f"K{at // 2:04}" for at in range(ROWS)]))
    assert "patient" not in data and 'Values of "k" repeat' in remarks


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("k", ["0031", "031", "0389", "389", "4019"]),
        ("k", [250, 401, 414, 428, 486, 5849]),
        ("k", ["0031", "2859", "4019"]),
        ("k", range(1, 9)),
        ("admission_type_id", [*range(1, 9), *[2] * 9]),
        ("diag_1", ["250.01", "250.8", "401.9", "414.01", "428.22", "486", "584.9"]),
        ("ward", [12, 14, 31]),
        ("gp_practice", range(101, 131)),
        ("cancer_site", [16, 18, 20, 22, 25, 34, 50, 61]),
        ("k", ["250.1", "250.10", "401.9", "428.0", "486"]),
    ],
)
def test_codes_are_a_category(drafted, name, codes):
    data, _ = drafted(cohort(**{name: generator().choice(codes, ROWS)}))
    assert len(data["columns"][name]["levels"]) == len(set(codes))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("k", generator().choice([25, 50, 100, 150, 400], ROWS)),
        ("k", (generator().lognormal(0.3, 0.4, ROWS).round(1) * 88.4).round()),
        ("k", generator().poisson(3, ROWS)),
        ("k", generator().lognormal(10, 1.2, ROWS).round()),
        ("k", [f"{value:03.0f}" for value in generator().normal(110, 20, ROWS)]),
        ("prothrombin_time", generator().normal(13, 2, ROWS).round(1)),
        ("days_since_onset", generator().exponential(30 - 15 * RELAPSE).round()),
        ("age_at_diagnosis", generator().normal(50, 9, ROWS).round()),
        ("cd4", generator().exponential(400 - 150 * RELAPSE).round()),
        ("prothrombin_time", generator().normal(13 - RELAPSE, 2).round(1)),
        ("exercise_time", generator().normal(9 - 2 * RELAPSE, 2).round(1)),
        ("T", generator().normal(37, 0.7, ROWS).round(1)),
        ("psa_diagnosis", generator().lognormal(2, 0.7, ROWS).round()),
        (
            "k",
            generator().normal(np.where(cohort().centre == "hill", 84, 52), np.where(cohort().centre == "hill", 4, 11)),
        ),
    ],
    ids=range(14),
)
def test_measurements_stay_numbers(drafted, name, values):
    assert drafted(cohort(**{name: values}))[0]["columns"][name]["type"] == "number"


TIMES = generator().exponential(900 - 500 * RELAPSE).round()
FOLLOWED = "time2event daysalive days_since_enrolment time_since_randomisation ttdeath pyears age_at_last_contact T"


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        *((name, TIMES, "follow-up") for name in ("futime", "OS_MONTHS", "days_to_relapse", "watched_weeks")),
        ("k", np.where(RELAPSE, TIMES % 365, np.minimum(TIMES, 365)), "follow-up"),
        ("k", generator().choice(900_000, ROWS) + 1, "identifier"),
        ("years_followed", np.minimum(TIMES // 365, 5), "follow-up"),
        ("drg", generator().integers(1, 900, ROWS), "codes"),
        ("k", generator().normal(80, 9, ROWS).round(1) * np.where(cohort().centre == "hill", 2.2, 1), '"hill"'),
        ("k", np.where(cohort().centre == "hill", *generator().choice(["a", "b"], ROWS) + np.c_[["", "x"]]), '"hill"'),
        *((name, generator().exponential(500, ROWS).round(), "follow-up") for name in FOLLOWED.split()),
        ("k", generator().normal(13, 1.6, ROWS).round(1) * np.where(cohort().centre == "hill", 0.62, 1), '"hill"'),
        ("k", generator().lognormal(3, 1.1, ROWS).round() * np.where(cohort().centre == "hill", 0.1, 1), '"hill"'),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_what_would_mislead_as_a_feature_is_left_out(drafted, name, values, reason):
    data, remarks = drafted(cohort(**{name: values}))
    assert list(data["columns"]) == ["years_old", "stature", "smokes"]
    assert reason in remarks


def test_a_code_typed_with_and_without_its_zero_is_one_level(drafted):
    data, remarks = drafted(
        cohort(k=generator().choice(["1", "01", "2"], ROWS), relapse=np.resize(["0", "1", "01"], ROWS))
    )
    assert data["columns"]["k"]["levels"] == [1, 2] and data["classes"] == [0, 1]
    assert "1 and 01 are taken to be one" in remarks


def test_the_draft_asks_what_a_blank_means_and_runs_once_it_is_told(drafted, tmp_path):
    ticked = generator().choice(["", "X"], ROWS)
    data, remarks = drafted(cohort(fever=ticked, relapse=np.where(RELAPSE, "yes", "")))
    assert data["classes"] == ["no", "yes"] and 'what a blank means in "relapse" and "fever"' in remarks
    study = tmp_path / "study.toml"
    with pytest.raises(StudyError, match="only you know what a blank means"):
        plan_file(study, {})
    study.write_text(study.read_text().replace('"?"', '"no"'))
    sites = plan_file(study, {}).summaries[0].sites.values()
    assert sum(site.size for site in sites) == ROWS
    assert sum(site.columns["fever"].levels[0] for site in sites) == (ticked == "").sum()


def test_a_site_that_counts_its_codes_from_one(drafted):
    shift = cohort().centre == "hill"
    data, remarks = drafted(cohort(k=generator().integers(0, 2, ROWS) + shift))
    assert "k" not in data["columns"] and '"hill"' in remarks
    with pytest.raises(StudyError, match=r'"hill".* spell its two classes differently'):
        drafted(cohort(relapse=RELAPSE + shift))


def test_a_small_site_in_a_far_other_unit(drafted):
    frame = cohort(k=generator().lognormal(0, 0.3, ROWS).round(2))
    frame.loc[:6, "centre"], frame.loc[:6, "k"] = "isle", frame.k[:7] * 88.4
    data, remarks = drafted(frame)
    assert "k" not in data["columns"] and '"isle"' in remarks


def test_an_uncommon_label_alone_shows_the_patient(drafted):
    ids = np.arange(ROWS) // 4
    frame = cohort(k=ids + 1, centre=np.where(ids < 75, "east", "hill"), relapse=(generator().random(150) < 0.1)[ids])
    assert drafted(frame)[0]["patient"] == "k"


@pytest.mark.parametrize("name", ["hosp_no", "unit_number"])
def test_a_hospital_number_that_is_a_patient_s(drafted, name):
    ids = generator().choice(900_000, 200, replace=False)
    assert drafted(stays(ids).rename(columns={"k": name}))[0]["patient"] == name


def test_a_ward_is_no_patient_though_its_beds_stay_the_same(drafted):
    ward = generator().integers(1, 25, ROWS)
    assert "patient" not in drafted(cohort(ward=ward, beds=ward * 7 % 31, floor=ward % 5))[0]


def test_patients_that_repeat_with_no_id_are_asked_about(drafted, tmp_path):
    data, remarks = drafted(stays(0).drop(columns="k"))
    assert data["patient"] == "?" and '"years_old", "stature"' in remarks.replace(" and ", ", ")
    with pytest.raises(StudyError, match="Patients seem to have several rows"):
        plan_file(tmp_path / "study.toml", {})


def test_columns_worked_out_from_others_are_no_sign_of_repeats(drafted):
    table = cohort(weight=generator().normal(80, 9, ROWS).round())
    table = table.assign(bmi=table.weight / table.stature**2, area=np.sqrt(table.weight * table.stature))
    assert "patient" not in drafted(table)[0]


def values_of(tmp_path, name):
    return [site.columns[name] for site in plan_file(tmp_path / "study.toml", {}).summaries[0].sites.values()]


def test_a_zero_far_below_the_rest_is_a_gap_unless_none_can_be_given(drafted, tmp_path):
    amounts = np.where(np.arange(ROWS) % 5, generator().normal(220, 30, ROWS).round(), 0)
    drafted(cohort(k=amounts, dose=amounts, pressure=np.where(amounts, amounts, 888)))
    rules = tomllib.loads((tmp_path / "study.toml").read_text())["source"]["columns"]
    assert rules == {"k": {"missing": ["0"]}, "pressure": {"missing": ["888"]}}


def test_a_blank_among_complications_is_a_level_of_its_own(drafted, tmp_path):
    found = generator().choice(["", "bleeding", "infection"], ROWS, p=[0.7, 0.2, 0.1])
    assert drafted(cohort(k=found))[0]["columns"]["k"]["levels"] == ["not given", "bleeding", "infection"]
    assert sum(column.levels[0] for column in values_of(tmp_path, "k")) == (found == "").sum()


def test_a_range_holds_every_value_and_no_slipped_digit(drafted):
    skewed = generator().lognormal(0, 0.8, ROWS).round(2)
    columns = drafted(cohort(k=skewed, change=generator().normal(0, 5, ROWS).round()))[0]["columns"]
    assert columns["years_old"]["range"] in ([0, 150], [0, 200]) and columns["stature"]["range"] == [0, 300]
    assert columns["k"]["range"][1] > 5 * skewed.max() and "range" not in columns["change"]


@pytest.mark.parametrize(
    ("sites", "says"), [(["1.1", "1.10", "2.1"], "two sites or one"), (["NA", "ZA", "BW"], "a gap")]
)
def test_a_site_s_name_that_could_be_misread_is_asked_about(drafted, sites, says):
    with pytest.raises(StudyError, match=says):
        drafted(cohort(centre=generator().choice(sites, ROWS, p=[0.05, 0.45, 0.5])))
