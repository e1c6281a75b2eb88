"""Who is left out of a treatment's effect, what is merged or capped, and what is refused."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hospitals import Hospitals
from pandas.testing import assert_frame_equal
from studies import NO_RULES, one, rows, train
from treated import SIZES, design_of, effect_study, effect_tables, estimated, figure, notices_of, treated_patients

from fedstudy.data.cohort.splits import Trial
from fedstudy.effect.compared import Choices
from fedstudy.effect.propensity_tasks import CountCompared
from fedstudy.federation.failure import SiteError
from fedstudy.hospital.consent.approval_text import disclosure
from fedstudy.problems import StudyError
from fedstudy.report.page import write_report
from fedstudy.runner.planning.plan import plan_file
from fedstudy.study.loading.load import load_study

TABLES = "effect", "balance", "overlap", "weighted_curves"


def difference(table, design):
    given = table["drug"] == "new"
    chance = sm.Logit(given * 1.0, design).fit(disp=0).predict()
    return np.average(table["score"], weights=given / chance) - np.average(
        table["score"], weights=~given / (1 - chance)
    )


def compared(results):
    return rows(results.effect, analysis="unadjusted", measure="patients")["estimate"].sum()


def test_a_gap_in_the_treatment_a_third_treatment_and_a_site_with_one_are_left_out(tmp_path):
    table = treated_patients(SIZES | {"east": 40})
    table.loc[table["hospital"] == "east", "drug"] = "old"
    table.loc[:9, "drug"], table.loc[300:309, "drug"] = None, "both"
    results = estimated(tmp_path, table, "number", {"treated": "NEW", "control": "old"}, levels=["old", "new", "both"])
    kept = table[table["drug"].isin(["old", "new"]) & (table["hospital"] != "east")]
    assert figure(results, "mean_difference")["estimate"] == pytest.approx(difference(kept, design_of(kept)))
    assert compared(results) == 630
    assert "1 site of 4 gave only one" in notices_of(results) and "drug is missing" in notices_of(results)


def test_external_controls_need_the_site_to_be_no_confounder(tmp_path):
    table = treated_patients()
    table = table[(table["drug"] == "new") == (table["hospital"] == "north")]
    with pytest.raises(StudyError, match=r"effect\.adjust_for_site.*external control"):
        plan_file(effect_study(tmp_path, table, "number"), {})
    results = estimated(tmp_path, table, "number", {"adjust_for_site": False})
    assert figure(results, "mean_difference")["estimate"] == pytest.approx(difference(table, design_of(table, False)))


@pytest.mark.slow
def test_a_trial_and_one_site_of_controls_each_keep_the_rules_alone(tmp_path):
    table = treated_patients({"north": 500, "south": 400})
    table = table[(table["drug"] == "new") == (table["hospital"] == "north")]
    table["part"], effect = np.resize(["train", "test"], len(table)), {"adjust_for_site": False, "estimand": "att"}
    results = estimated(tmp_path / "ruled", table, "survival", effect, {"split": "part"})
    exact = figure(estimated(tmp_path, table, "survival", effect, privacy=NO_RULES), "hazard_ratio")
    assert abs(np.log(figure(results, "hazard_ratio")["estimate"] / exact["estimate"])) < exact["std_error"] / 3
    assert compared(results) == len(table)
    assert "only be simulated" not in notices_of(results)
    write_report(results)
    table = table.drop(table.index[(table["hospital"] == "north") & (table["stage"] == "I")][2:])
    assert "recoded to common ones" in notices_of(estimated(tmp_path / "rare", table, "number", effect))


def test_gaps_in_a_confounder_get_an_indicator_unless_few_patients_tell_it_from_another(tmp_path):
    table = treated_patients()
    table.loc[::7, "age"], table.loc[7::7, "dose"], table.loc[:2, "sex"] = np.nan, np.nan, None
    results = estimated(tmp_path, table, "number")
    filled = table.fillna(table[["age", "dose"]].mean()).fillna({"sex": table["sex"].mode()[0]})
    wanted = difference(table, design_of(filled).assign(gap=table["age"].isna() * 1.0))
    assert figure(results, "mean_difference")["estimate"] == pytest.approx(wanted)
    assert [name for name in results.balance["confounder"] if "missing" in name] == ["age (missing)"]


def test_with_no_confounder_it_standardises_by_site(tmp_path):
    table = treated_patients()
    means = table.groupby(["hospital", "drug"])["score"].mean().unstack()
    wanted = np.average(means["new"] - means["old"], weights=table.groupby("hospital").size())
    results = estimated(tmp_path, table, "number", {"confounders": []})
    assert figure(results, "mean_difference")["estimate"] == pytest.approx(wanted)


def test_a_sites_only_treated_patient_still_adds_to_the_error(tmp_path):
    table = treated_patients({f"site {at}": 8 for at in range(24)})
    table["drug"] = np.where(np.arange(len(table)) % 8, "old", "new")
    found = figure(estimated(tmp_path, table, "number", {"confounders": []}), "mean_difference")
    variances = table.groupby("drug")["score"].var() / table.groupby("drug").size()
    assert found["std_error"] == pytest.approx(np.sqrt(variances.sum()), rel=0.1)


@pytest.mark.slow
def test_poor_balance_and_overlap_are_said_plainly(tmp_path):
    table = treated_patients()
    table["drug"] = np.where(table["age"] + np.random.default_rng(5).logistic(size=650) * 2 > 60, "new", "old")
    results = estimated(tmp_path, table)
    note = figure(results, "risk_ratio")["note"]
    assert "Balance is poor" in note and "Overlap is poor" in note
    write_report(results)
    page = (results.folder / "report.html").read_text(encoding="utf-8")
    assert "Overlap is poor" in page and "inverse probability weighting" in page and "TRIPOD" not in page
    assert figure(estimated(tmp_path / "other", table, "class", {"estimand": "overlap"}), "risk_ratio")["note"] == ""


def test_a_level_that_few_of_a_group_have_is_adjusted_for_but_not_shown_by_group(tmp_path):
    table = treated_patients()
    table = table.drop(table.index[(table["stage"] == "III") & (table["drug"] == "new")][3:])
    results = estimated(tmp_path, table, "number", {"estimand": "att"})
    stages = rows(results.balance, confounder="stage").set_index("level")
    assert stages["treated"].isna().sum() == stages["before"].isna().sum() == 2
    assert np.isnan(stages.loc["III", "treated"]) and abs(stages.loc["III", "after"]) < 0.02
    assert "coefficients of stage as known" in notices_of(results)


def test_a_class_that_is_rare_in_a_group_joins_its_neighbour(tmp_path):
    table = treated_patients()
    table = table.drop(table.index[(table["grade"] == 3) & (table["drug"] == "new")][2:])
    results = estimated(tmp_path, table, "ordinal")
    merged = estimated(tmp_path / "merged", table.assign(grade=table["grade"].clip(upper=2)), "ordinal")
    assert figure(results, "odds_ratio")["estimate"] == pytest.approx(figure(merged, "odds_ratio")["estimate"])
    assert set(results.effect["class"]) == {"", "a higher class", "0", "1", "2 or 3"}


@pytest.mark.slow
def test_few_events_in_a_group_are_refused_before_anything_is_fitted(tmp_path):
    table = treated_patients()
    table.loc[table.index[(table["died"] == 1) & (table["drug"] == "new")][4:], "died"] = 0
    with pytest.raises(StudyError, match="Each treatment needs 5 patients with the event"):
        plan_file(effect_study(tmp_path, table, "survival"), {})
    assert figure(estimated(tmp_path, table, "survival", privacy=NO_RULES), "hazard_ratio")["estimate"] < 0.1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"effect": {"treatment": "drugs"}}, r"effect.treatment.*drug"),
        ({"effect": {"treatment": "age"}}, "not a category"),
        ({"effect": {"treatment": "stage"}}, "effect.treated.*two are compared"),
        ({"effect": {"treated": "newer"}}, "not a level"),
        ({"effect": {"treated": "new", "control": "new"}}, "the treated level too"),
        ({"effect": {"confounders": ["age", "drug"]}}, "is the treatment"),
        ({"effect": {"confounders": ["age"], "splines": ["dose"]}}, "effect.splines.*not a confounder"),
        ({"effect": {"estimand": "itt"}}, "effect.estimand"),
        ({"privacy": {"dp": {"epsilon": 3}}}, "privacy.dp cannot cover"),
        ({"preprocess": {"impute": "multiple"}}, "for the arms"),
        ({"evaluation": {"test": 0.3}}, "evaluation.test.*for the arms"),
        ({"methods": {"effect": {"type": "exact"}}, "model": {"type": "logistic", "hidden": None}}, "needs this name"),
    ],
)
def test_mistakes_are_named(tmp_path, changes, message):
    with pytest.raises(StudyError, match=message):
        load_study(effect_study(tmp_path, pd.DataFrame(), **changes))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sizes"), [("survival", {"north": 300, "south": 250}), ("class", SIZES | {"east": 3})], ids=["two", "four"]
)
def test_real_sites_give_the_simulations_effect_beside_an_arm(tmp_path, kind, sizes):
    table = treated_patients(sizes)
    table.loc[:1, "drug"], table.loc[table["hospital"] == "east", "drug"] = None, "old"
    model = {"type": "cox" if kind == "survival" else "logistic", "hidden": None}
    arm = {"model": model, "methods": {"exact": {}}, "evaluation": {"repeats": 1}}
    sites = Hospitals(tmp_path, table, **effect_tables(kind) | arm).approve()
    simulated, deployed = train(sites.study), sites.run()
    for name in TABLES:
        assert_frame_equal(getattr(deployed, name), getattr(simulated, name), check_exact=True)
    assert len(table) - 15 < compared(deployed) <= len(table) - 7
    assert one(deployed.summary, site="mean", metric="loss")["method"] == "exact"
    approval = disclosure(sites.review("north"))
    assert any('the effect of drug "new" against "old"' in point for point in approval["What will be computed here"])
    assert any("nobody has most of the weight" in point for point in approval["What will leave this site"])
    write_report(deployed)
    assert "Balance of the confounders" in (deployed.folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("fields", [{"trials": [Trial(0, 0, 0)]}, {"choices": Choices(indicators=["drug"])}])
def test_a_site_refuses_other_rows_or_columns(tmp_path, fields):
    federation, summary = Hospitals(tmp_path, treated_patients(), **effect_tables()).approve().federation()
    with pytest.raises(SiteError) as refusal:
        federation.total(dict.fromkeys(summary.sites, CountCompared(**fields)))
    assert refusal.value.code == "outside-study"


def test_no_risk_is_given_where_too_few_of_a_group_are_still_followed(tmp_path):
    table = treated_patients().groupby("hospital").head(60)
    late = float(np.sort(table.loc[table["drug"] == "new", "days"])[-2])
    found = estimated(tmp_path, table, "survival", evaluation={"horizons": [late], "repeats": None})
    assert "followed for so long" in figure(found, "risk_difference", time=late)["note"]
    assert found.weighted_curves["risk"].max() < 1
