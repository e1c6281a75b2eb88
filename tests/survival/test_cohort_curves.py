"""The cohort's curves: exact in a simulation, and rounded at real sites."""

import numpy as np
import pandas as pd
import pytest
from follow_up import followed, survival_keys, survival_study
from hospitals import Hospitals
from r import r
from statsmodels.duration.survfunc import CumIncidenceRight, SurvfuncRight, survdiff
from studies import one, rows, train

from fedstudy.evaluation.curves.life_table import LifeTable
from fedstudy.report.page import write_report

SUBGROUPS = {"subgroups": ["stage", {"column": "age", "cuts": [60]}], "horizons": [10]}
SIZES = {"a": 260, "b": 200, "c": 150, "d": 120, "e": 100, "tiny": 12}


def curve(results, name="survival", site="all", column="", level="", **more):
    return rows(results.survival_curves, curve=name, site=site, column=column, level=level, **more).set_index("time")


@pytest.fixture(scope="module")
def table():
    table = followed(SIZES, causes=2, tick=0.01)
    tiny = table.index[table["hospital"] == "tiny"]
    table.loc[tiny, "outcome"] = [2, 2, *[0] * 10]
    table.loc[:2, "stage"] = None
    return table


@pytest.fixture(scope="module")
def both(table, tmp_path_factory):
    keys = survival_keys(
        table, evaluation=SUBGROUPS, methods={"exact": {}, "shared": {"type": "exact", "model": {"baseline": "shared"}}}
    )
    sites = Hospitals(tmp_path_factory.mktemp("curves"), table, **keys).approve()
    return train(sites.study), sites.run()


@pytest.mark.filterwarnings("ignore::RuntimeWarning:statsmodels")  # its last risk set is empty
def test_a_simulations_curves_are_those_of_the_pooled_rows(table, both):
    for group, own in (
        ({}, table),
        ({"site": "b"}, table.query("hospital == 'b'")),
        ({"column": "stage", "level": "II"}, table.query("stage == 'II'")),
    ):
        expected, found = SurvfuncRight(own["time"], own["outcome"] > 0), curve(both[0], **group).query("events > 0")
        assert found.index.to_numpy() == pytest.approx(expected.surv_times)
        assert (
            pytest.approx(np.array([expected.surv_prob, expected.n_risk]))
            == found[["estimate", "at_risk"]].to_numpy().T
        )
        assert found["std_error"].to_numpy()[:-1] == pytest.approx(expected.surv_prob_se[:-1])
    expected = CumIncidenceRight(table["time"].round(2), table["outcome"])
    found = curve(both[0], "incidence", **{"class": "1"}).query("events > 0")[:-1]
    places = expected.times.searchsorted(found.index - 1e-9)
    assert found["estimate"].to_numpy() == pytest.approx(expected.cinc[0][places])
    assert found["std_error"].to_numpy() == pytest.approx(expected.cinc_se[0][places])


def test_the_log_rank_test_is_stratified_by_site(table, both):
    expected = survdiff(table["time"], table["outcome"] == 2, table["age"] > 60, strata=table["hospital"])
    for results in both:
        found = one(results.log_rank, column="age", **{"class": "2"})
        assert (found["chi_square"], found["df"]) == (pytest.approx(expected[0]), 1)


def test_real_sites_give_the_simulations_coefficients_and_tests(both):
    for name in ("coefficients", "proportional_hazards"):
        pd.testing.assert_frame_equal(*(results.tables[name] for results in both), rtol=1e-8)


def test_real_sites_give_only_multiples_of_min_count_and_stay_near_the_exact_curves(both):
    exact, real = (results.survival_curves for results in both)
    assert (real[["at_risk", "events", "censored"]] % 5 == 0).all(axis=None)
    assert (both[1].survival_medians[["records", "events"]].dropna() % 5 == 0).all(axis=None)
    keys = ["site", "column", "level", "curve", "class"]
    pairs = real.query("time == 10").merge(exact.query("time == 10"), on=keys)
    assert len(pairs) > 20 and ((pairs["estimate_x"] - pairs["estimate_y"]).abs() < pairs["std_error_y"]).all()


def test_a_site_that_hides_or_covers_its_events_has_no_curve_and_still_counts(table, both):
    medians, cohort = both[1].survival_medians, both[1].cohort
    hiding = set(cohort[(cohort["section"] == "label") & cohort["value"].isna()]["site"])
    assert "tiny" in hiding and len(hiding) >= 3
    assert set(medians[medians["records"].isna()]["site"]) == hiding
    assert not hiding & set(both[1].survival_curves["site"])
    assert one(medians, site="all", column="")["records"] == pytest.approx(len(table), abs=7.5)


def test_a_few_gaps_join_the_largest_level_so_that_no_difference_shows_them(both):
    notes = rows(both[1].survival_medians, column="stage")["note"]
    assert notes.str.contains("includes the gaps").sum() == 1


@pytest.mark.slow
def test_a_column_that_repeats_another_but_for_a_few_patients_has_no_curves(tmp_path):
    table = followed()
    table["dose"] = np.where(table.index < 2, table["sex"] != "m", table["sex"] == "m").astype(int)
    keys = survival_keys(table, evaluation={"subgroups": ["sex", {"column": "dose", "cuts": [0]}]})
    medians = Hospitals(tmp_path, table, **keys).approve().run().survival_medians
    assert rows(medians, column="sex")["records"].notna().sum() == 2
    assert "a few patients" in one(medians, column="dose")["note"]


@pytest.mark.slow
def test_two_sites_add_up_their_own_rounded_tables(tmp_path):
    table = followed({"a": 200, "b": 150})
    results = Hospitals(tmp_path, table, **survival_keys(table, evaluation={"subgroups": ["sex"]})).approve().run()
    records = results.survival_medians.set_index(["site", "level"])["records"]
    assert records["all", ""] == records["a", ""] + records["b", ""] == pytest.approx(350, abs=10)
    expected = survdiff(table["time"], table["outcome"], table["sex"], strata=table["hospital"])
    assert results.log_rank["chi_square"].item() == pytest.approx(expected[0])


def test_a_curve_that_rests_at_a_half_has_its_median_midway():
    values = np.array([[1.0, 2, 6, 9], [-1] * 4]).T
    assert LifeTable.of_rows(np.ones(4, dtype=int), values, 2).median()[0] == 4
    assert np.isnan(LifeTable.of_rows(np.array([1, 0, 0, 0]), values, 2).median()[0])


@pytest.mark.slow
def test_the_report_draws_the_curves_and_says_how_they_were_made(both):
    for results, words in zip(both, ("each step is at a patient’s own time", "rounded to multiples of 5"), strict=True):
        write_report(results)
        page = " ".join((results.folder / "report.html").read_text(encoding="utf-8").split())
        assert words in page and "Aalen-Johansen" in page
        assert "Number at risk" in next(results.folder.rglob("*kaplan-meier.svg")).read_text(encoding="utf-8")
        assert "Log-rank test of this cause’s hazard" in page and "Grambsch and Therneau" in page


@pytest.mark.slow
def test_with_late_entry_the_curves_and_medians_equal_r(tmp_path):
    table = followed(tick=0.5, late=True)
    results = train(survival_study(tmp_path, table))
    script = """fit <- survival::survfit(survival::Surv(entry, time, outcome) ~ 1, d)
    at <- summary(fit)
    list(rows = cbind(at$time, at$n.risk, at$surv, at$lower, at$upper), median = unname(at$table[7:9]))"""
    expected, found = r(script, d=table), curve(results).query("events > 0").reset_index()
    shown = found[["time", "at_risk", "estimate", "low", "high"]].to_numpy()
    assert shown == pytest.approx(np.array(expected["rows"], dtype=float), nan_ok=True)
    assert one(results.survival_medians, site="all")[["median", "low", "high"]].tolist() == expected["median"]
