"""A whole study with multiple imputation: at real sites, in their approval, and in the report."""

import numpy as np
import pytest
from gaps import settings, whole, with_gaps
from hospitals import Hospitals, assert_same_numbers
from pandas.testing import assert_frame_equal
from studies import one, rows, train

from fedstudy.hospital.consent.approval_text import disclosure
from fedstudy.report.page import write_report

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    methods = {"exact": {}, "local": {}, "sites": {"type": "exact", "model": {"site_intercepts": True}}}
    methods["trees"] = {"type": "exact", "model": {"type": "boosting", "trees": 2, "depth": 2}}
    table = with_gaps(whole())
    table.loc[[3, 300], "age"] = np.nan
    changes = settings(methods=methods, evaluation={"test": 0.25, "repeats": 2})
    sites = Hospitals(tmp_path_factory.mktemp("imputed"), table, **changes).approve()
    return sites, train(sites.study), sites.run()


def test_real_sites_give_the_simulations_numbers(runs):
    _, simulated, deployed = runs
    assert_same_numbers(simulated, deployed)
    for name in ("coefficients", "joint_tests", "imputation"):
        ours, theirs = (rows(getattr(run, name), site="all").reset_index(drop=True) for run in (deployed, simulated))
        assert_frame_equal(ours, theirs, check_exact=True)
        assert set(ours["method"]) == {"exact", "sites"}


def test_the_results_give_each_terms_missing_information(runs):
    table = runs[1].imputation
    assert set(rows(table, method="local")["site"]) == {"north", "south", "west"} and "site" not in set(table["kind"])
    marker = one(table, method="exact", term="marker")
    assert marker["missing_information"] > 0.1 and marker["df"] < 200 and marker["imputations"] == 5
    assert marker["std_error"] == one(runs[1].coefficients, method="exact", term="marker")["std_error"]


def test_the_approval_names_the_sums(runs):
    words = " ".join(line for lines in disclosure(runs[0].review("west")).values() for line in lines)
    assert "for the models that impute gaps" in words and "once for each of 5 completed" in words


def test_the_report_says_what_was_done(runs):
    write_report(runs[2])
    page = " ".join((runs[2].folder / "report.html").read_text(encoding="utf-8").split())
    for words in (
        "imputed by chained equations",
        "never from its outcome",
        "each of 5 completed training sets",
        "Barnard-Rubin",
        "Other models (trees) were trained once",
        "missing at random",
        "Monte Carlo error",
        "under 5 training patients lack age",
    ):
        assert words in page
    assert "imputed values as known" not in page
