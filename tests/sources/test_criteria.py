"""Inclusion criteria choose the rows that pandas chooses, and the patient flow counts them one by one."""

import numpy as np
import pandas as pd
import pytest
from databases import cohort_of, refusal
from hospitals import Hospitals
from report.reading import figures, labels, parse, words
from studies import COLUMNS, patients, rows, train, write_study
from typer.testing import CliRunner

import fedstudy
from fedstudy.cli.main import app
from fedstudy.data.schema import Schema
from fedstudy.export.disclosure import shareable_views
from fedstudy.hospital.consent.approval_text import disclosure
from fedstudy.report.page import write_report

INCLUDE = [
    {"column": "age", "at_least": 50, "below": 75},
    {"column": "ward", "none_of": ["day case"]},
    {"column": "dose", "above": 1, "missing": "include"},
]
WARD = {"ward": {"type": "category", "levels": ["medical", "surgical", "day case"], "label": "<Ward>"}}
DATA = {"include": INCLUDE, "criteria_columns": WARD}
EXACT = {"model": {"type": "logistic", "hidden": None}, "methods": {"exact": {}}, "evaluation": {"repeats": 1}}


def with_wards(sizes=None):
    table = patients(sizes)
    table.loc[:2, "age"] = 50, 75, 49.9
    return table.assign(
        ward=np.random.default_rng(0).choice([*WARD["ward"]["levels"], None], len(table), p=[0.4, 0.4, 0.15, 0.05])
    )


def steps(table):
    left = [table, table.query("50 <= age < 75")]
    left.append(left[-1].query("ward in ['medical', 'surgical']"))
    return [*left, left[-1].query("not dose <= 1")]


def flow(results, site="all"):
    return rows(results.cohort, site=site, section="flow", statistic="records").set_index("item")["value"]


def test_a_study_with_criteria_is_the_study_of_those_rows(tmp_path):
    left = steps(with_wards())
    results = train(write_study(tmp_path / "all", left[0], data=DATA, **EXACT))
    pd.testing.assert_frame_equal(results.coefficients, train(write_study(tmp_path, left[-1], **EXACT)).coefficients)
    for site in ("all", "west"):
        sizes = [len(one) if site == "all" else (one["hospital"] == site).sum() for one in left]
        counts = flow(results, site)[["read", "criterion_1", "criterion_2", "criterion_3", "included"]]
        assert counts.tolist() == [sizes[0], *-np.diff(sizes), sizes[-1]]
    assert "ward" not in set(results.cohort["item"])
    with pytest.warns(UserWarning) as said:
        fedstudy.load_model(results.folder / "models/main/exact").predict(left[0][:2].drop(columns="ward"))
    assert "only if age is at least 50 and below 75, which is not so in row 2" in str(
        [str(one.message) for one in said]
    )


@pytest.mark.slow
def test_check_the_report_and_the_approval_name_each_criterion(tmp_path):
    left = steps(with_wards({"north": 300, "south": 250, "west": 200}))
    sites, count = Hospitals(tmp_path, left[0], data=DATA, **EXACT), len(left[1]) - len(left[2])
    printed = CliRunner().invoke(app, ["check", str(sites.study)]).output
    assert f"<Ward> is not day case {count}" in " ".join(printed.split())
    west = [(one["hospital"] == "west").sum() for one in left]
    said = disclosure(sites.review("west"))["What will be read"]
    assert f"Included only if <Ward> is not day case. This leaves out {west[1] - west[2]} rows." in said
    assert "Only for the inclusion criteria: ward" in said
    real = sites.approve().run()
    pd.testing.assert_frame_equal(real.coefficients, train(sites.study).coefficients, rtol=1e-6)
    write_report(real)
    report, line = parse(real.folder / "report.html"), f"not meet “<Ward> is not day case”: {count}"
    page = words(report)
    assert line in page and line in " ".join(labels(figures(report)["Figure 1. Patient flow"]))
    assert "were: age is at least 50 and below 75; <Ward> is not day case; dose is above 1, or is not recorded." in page
    assert "has changed" in refusal(sites.plan, 'data.include=[{column="age",at_least=51}]')


@pytest.mark.slow
def test_an_export_of_sites_that_were_dealt_at_random_counts_the_criteria_or_hides_them(tmp_path):
    table, include = patients(gaps=0), [{"column": "sex", "one_of": ["f"]}, {"column": "age", "at_least": 18}]
    men, found = (table["sex"] == "m").sum(), []
    for children in (0, 2):
        table.loc[table.index[table["sex"] == "f"][:children], "age"] = 9
        keys = {"data": {"include": include}, "simulate": {"by": None, "sites": 3}}
        (view,) = shareable_views(train(write_study(tmp_path / str(children), table, **keys, **EXACT)))
        found.append([view.flow(step) for step in ("read", "criterion_1", "criterion_2")])
    np.testing.assert_array_equal(found, [[260, men, 0], [np.nan] * 3])


def test_a_value_that_is_not_understood_never_meets_a_criterion(tmp_path):
    table = with_wards().assign(age=60, dose=2, ward="medical")
    table.loc[0, "ward"], table.loc[1, "dose"] = "daycase", 999
    table.loc[2, ["age", "outcome"]] = 10, "not applicable"
    table.to_csv(tmp_path / "data.csv", index=False)
    columns = COLUMNS | {"dose": {"type": "number", "range": [0, 50]}}
    schema = Schema(label="outcome", classes=["no", "yes"], columns=columns, required=["sex"], **DATA)
    excluded = cohort_of(schema, path=str(tmp_path / "data.csv")).excluded
    assert [excluded[f"criterion_{at}"] for at in (1, 2, 3)] == [1, 1, 1]
    assert (excluded["no_label"], excluded["incomplete"]) == (0, table["sex"][3:].isna().sum())


@pytest.mark.parametrize("simulate", [{"by": "hospital"}, {"by": None, "sites": 3}])
def test_another_coding_is_not_taken_for_patients_who_do_not_qualify(tmp_path, simulate):
    table = with_wards().replace({"ward": {"surgical": "SURG"}})
    said = refusal(fedstudy.check, write_study(tmp_path, table, data=DATA, simulate=simulate))
    assert 'column "ward"' in said and "other codes" in said


@pytest.mark.parametrize(
    ("criterion", "cause"),
    [
        ("age > 50", "is not a table"),
        ({"column": "age"}, "needs one kind of test"),
        ({"column": "age", "above": 5, "at_most": 5}, "contradict"),
        ({"column": "agee", "above": 5}, 'Did you mean "age"'),
        ({"column": "age", "one_of": [5]}, "is a number"),
        ({"column": "stage", "above": 1}, "is a category"),
        ({"column": "stage", "none_of": ["IV"]}, "is not a level"),
        ({"column": "age", "abov": 5}, "above"),
        ({"column": "outcome", "one_of": ["yes"]}, "part of the outcome"),
    ],
)
def test_a_mistaken_criterion_is_named(tmp_path, criterion, cause):
    said = refusal(fedstudy.check, write_study(tmp_path, data={"include": [criterion]}))
    assert said.startswith("data.include") and cause in said
