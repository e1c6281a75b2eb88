"""The method `given` on survival, against statsmodels and sums on paper."""

import numpy as np
import pytest
from published import COLUMN, HAZARDS, HORIZON, PRINTED, followed_with_risks, keys_for, terms
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.duration.survfunc import CumIncidenceRight, SurvfuncRight
from studies import NO_RULES, one, rows, train, write_study

import fedstudy
from fedstudy.problems import StudyError

TABLE = followed_with_risks()
TRAINING, TESTED = rows(TABLE, part="train"), rows(TABLE, part="test")


def run(folder, methods, table=TABLE, **changes):
    return train(write_study(folder, table, **keys_for(table, methods, **changes)))


def risks(results, arm, table, **keys):
    found = fedstudy.load_model(results.folder / "models/main" / arm).predict(table, **keys)
    return found.filter(regex=f"^risk.*{HORIZON}$").iloc[:, -1].to_numpy()


def concordance(table):
    times, scores = table["time"].to_numpy(), table["linear"].round(9).to_numpy()
    pairs = (times[:, None] < times) & (table["outcome"].to_numpy() == 1)[:, None]
    return (np.sign(scores[:, None] - scores)[pairs].mean() + 1) / 2


def observed(table):
    curve = SurvfuncRight(table["time"], table["outcome"])
    return 1 - curve.surv_prob[curve.surv_times <= HORIZON][-1]


def breslow_risks(training, linear, new):
    times, relative = training["time"].to_numpy(), np.exp(np.asarray(linear))
    hazard = sum(1 / relative[times >= time].sum() for time in times[(training["outcome"] == 1) & (times <= HORIZON)])
    return 1 - np.exp(-hazard * np.exp(np.asarray(new)))


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run(tmp_path_factory.mktemp("alone"), {"column": COLUMN, "paper": PRINTED, "ranks": HAZARDS})


@pytest.fixture(scope="module")
def updated(tmp_path_factory):
    methods = {
        "intercept": HAZARDS | {"update": "intercept"},
        "slope": PRINTED | {"update": "slope"},
        "column": COLUMN | {"update": "slope"},
        "refit": HAZARDS | {"update": "refit"},
        "own": PRINTED | {"update": "slope", "by_site": True},
        "exact": {},
    }
    return run(tmp_path_factory.mktemp("updated"), methods, data={"split": "part"}, privacy=NO_RULES)


@pytest.mark.parametrize("arm", ["column", "paper"])
def test_alone_it_is_tested_on_every_row(alone, arm):
    north, found = rows(TABLE, hospital="north"), rows(alone.metrics, method=arm, site="north").set_index("metric")
    assert found["value"]["c_index"] == pytest.approx(concordance(north), abs=1e-4)
    ratio = found["value"].filter(like="observed_expected").item()
    assert ratio == pytest.approx(observed(north) / north["risk"].mean(), abs=1e-5)
    np.testing.assert_allclose(risks(alone, arm, TABLE), TABLE["risk"], atol=1e-6)


def test_with_no_baseline_it_ranks_patients_and_gives_no_risk(alone):
    found = rows(alone.metrics, method="ranks", site="north").set_index("metric")["value"]
    assert found["c_index"] == pytest.approx(concordance(rows(TABLE, hospital="north")), abs=1e-4)
    of_risks = found.filter(regex="brier|observed_expected|calibration")
    assert len(of_risks) >= 2 and of_risks.isna().all()
    predicted = fedstudy.load_model(alone.folder / "models/main/ranks").predict(TABLE)
    np.testing.assert_allclose(np.log(predicted["relative_hazard"]), TABLE["linear"], atol=1e-5)


def test_no_risk_is_made_up_for_a_time_that_the_paper_does_not_give(alone):
    with pytest.raises(StudyError, match="given with risks by time 12 only"):
        risks(alone, "paper", TABLE, times=[6])


@pytest.mark.parametrize("arm", ["intercept", "slope", "column", "refit"])
def test_an_update_is_coxs_regression_within_sites_with_breslows_baseline(updated, arm):
    inputs, new = (terms(own) if arm == "refit" else own[["linear"]].to_numpy() for own in (TRAINING, TESTED))
    slopes = np.ones(1)
    if arm != "intercept":
        fit = PHReg(TRAINING["time"], inputs, TRAINING["outcome"], strata=TRAINING["hospital"], ties="efron").fit()
        slopes, found = fit.params, rows(updated.updates, method=arm)
        np.testing.assert_allclose(found["estimate"], slopes, atol=1e-5)
        np.testing.assert_allclose(found["std_error"], fit.bse, rtol=1e-4)
    expected = breslow_risks(TRAINING, inputs @ slopes, new @ slopes)
    np.testing.assert_allclose(risks(updated, arm, TESTED), expected, atol=0.006)


def test_by_site_each_site_fits_its_own_slope_and_baseline(updated):
    own, tested = rows(TRAINING, hospital="north"), rows(TESTED, hospital="north")
    (slope,) = PHReg(own["time"], own[["linear"]].to_numpy(), own["outcome"], ties="efron").fit().params
    assert one(updated.updates, method="own", site="north")["estimate"] == pytest.approx(slope, abs=1e-5)
    expected = breslow_risks(own, slope * own["linear"], slope * tested["linear"])
    np.testing.assert_allclose(risks(updated, "own/north", tested), expected, atol=0.012)


def test_a_saved_cox_model_gives_its_own_risks_at_other_sites_and_can_be_updated(updated, tmp_path):
    table = followed_with_risks({"east": 150, "hill": 120, "vale": 90}, seed=1)
    given = {"type": "given", "saved": str(updated.folder / "models/main/exact")}
    methods = {"ours": given, "again": given | {"update": "slope"}}
    results = run(tmp_path, methods, table, data={"split": "part"}, privacy=NO_RULES)
    table["old"] = risks(updated, "exact", table)
    np.testing.assert_allclose(risks(results, "ours", table), table["old"], atol=1e-7)
    east, found = rows(table, hospital="east", part="test"), rows(results.metrics, method="ours", site="east")
    ratio = found.set_index("metric")["value"].filter(like="observed_expected").item()
    assert ratio == pytest.approx(observed(east) / east["old"].mean(), abs=1e-5)

    table["linear"] = np.log(-np.log1p(-table["old"]))
    own = rows(table, part="train")
    (slope,) = PHReg(own["time"], own[["linear"]].to_numpy(), own["outcome"], strata=own["hospital"]).fit().params
    expected = breslow_risks(own, slope * own["linear"], slope * table["linear"])
    np.testing.assert_allclose(risks(results, "again", table), expected, atol=0.008)


def test_with_competing_events_its_risks_are_set_against_the_cumulative_incidence(tmp_path):
    table = followed_with_risks(causes=2)
    methods = {"column": COLUMN, "updated": COLUMN | {"update": "slope"}}
    results = run(tmp_path, methods, table, data={"split": "part"})
    north, found = rows(table, hospital="north", part="test"), rows(results.metrics, method="column", site="north")

    def incidence(own):
        # Its variance divides by zero at the last time.
        with np.errstate(all="ignore"):
            curve = CumIncidenceRight(own["time"], own["outcome"])
        return curve.cinc[1][curve.times <= HORIZON][-1]

    ratio = found.set_index("metric")["value"].filter(like="observed_expected").item()
    assert ratio == pytest.approx(incidence(north) / north["risk"].mean(), abs=1e-5)
    training = rows(table, part="train")
    assert risks(results, "updated", training).mean() == pytest.approx(incidence(training), abs=0.02)
