"""A site with another unit or coding stops the study, and a few stray values do not."""

import re

import numpy as np
import pandas as pd
import pytest
from hospitals import Hospitals
from studies import write_study

from fedstudy.problems import StudyError
from fedstudy.runner.planning.notices import notices
from fedstudy.runner.planning.plan import plan_file

STUDY = {
    "data": {
        "label": "died",
        "classes": ["no", "yes"],
        "patient": None,
        "columns": {
            "glucose": {"type": "number", "range": [1, 40], "unit": "mmol/L"},
            "smokes": {"type": "category", "levels": ["never", "former", "current"]},
        },
    }
}


def cohort():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "hospital": np.repeat(["east", "hill", "port"], 200),
            "glucose": rng.uniform(4, 12, 600).round(1),
            "smokes": np.resize(["never"] * 12 + ["former"] * 7 + ["current"], 600),
            "died": rng.choice(["no", "yes"], 600),
        }
    )


def planned(folder, table):
    return plan_file(write_study(folder, table, **STUDY), {})


def test_each_site_and_column_is_named(tmp_path):
    table = cohort()
    table.loc[table.hospital == "hill", "glucose"] *= 18
    table.loc[(table.hospital == "port") & (table.smokes == "current"), "smokes"] = "daily"
    with pytest.raises(StudyError) as caught:
        planned(tmp_path, table)
    unit, codes = caught.value.problems
    assert (unit.where, codes.where) == ('hill, column "glucose"', 'port, column "smokes"')
    assert "200 of its 200 values" in unit.cause and "`multiply`" in unit.remedy
    assert "10 of its 200 values" in codes.cause and "`map`" in codes.remedy


def test_stray_values_become_gaps(tmp_path):
    table = cohort()
    table.loc[:7, "glucose"], table.loc[:7, "smokes"] = 555, "nevr"
    east = planned(tmp_path, table).summaries[0].sites["east"]
    assert (east.columns["glucose"].out_of_range, east.columns["smokes"].undeclared) == (8, 8)


def test_a_level_with_a_trailing_period_is_counted_and_reported(tmp_path):
    table = cohort()
    table.loc[:7, "smokes"] = "never."
    summary = planned(tmp_path, table).summaries[0]
    assert summary.sites["east"].columns["smokes"].undeclared == 8
    assert any(re.search("8 values of .*smokes.* outside the levels", one.text) for one in notices(summary))
    table.loc[:99, "smokes"] = "never."
    with pytest.raises(StudyError, match="100 of its 200 values are outside the study's levels"):
        planned(tmp_path, table)


def test_a_real_site_tells_its_staff_the_detail_and_the_hub_only_the_column(tmp_path):
    table = cohort()
    hospitals = Hospitals(tmp_path, table, **STUDY).approve()
    hill = table[table.hospital == "hill"]
    hill.assign(glucose=hill.glucose * 18).to_csv(tmp_path / "hill.csv", index=False)
    replies = {}
    hospitals.listen = lambda site, request, reply: replies.update({site: reply})
    with pytest.raises(StudyError, match=r"Site hill refused.*another unit.*glucose") as caught:
        hospitals.plan()
    assert "200" not in str(caught.value) and b"200" not in replies["hill"]
    with pytest.raises(StudyError, match="200 of its 200 values"):
        hospitals.review("hill")

    hill.assign(glucose=hill.glucose * 18)[:3].to_csv(tmp_path / "hill.csv", index=False)
    with pytest.raises(StudyError, match="another unit") as caught:
        hospitals.plan()
    assert "glucose" not in str(caught.value)
