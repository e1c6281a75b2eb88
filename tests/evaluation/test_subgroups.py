"""evaluation.subgroups, against scikit-learn on the saved model's own predictions."""

import numpy as np
import pandas as pd
import pytest
from consortium import Consortium
from hospitals import Hospitals
from report.reading import cells, figures, labels, read_page, section
from sklearn.metrics import brier_score_loss, recall_score, roc_auc_score
from studies import one, patients, rows, scorable, train, write_study

import fedstudy
from fedstudy.evaluation.evaluation_settings import Subgroup
from fedstudy.evaluation.scoring.subgroup_scores import ScoreSubgroups
from fedstudy.federation.failure import SiteError
from fedstudy.problems import StudyError

SUBGROUPS = ["sex", {"column": "age", "cuts": [55, 65]}]
EXACT = {"model": {"type": "logistic", "hidden": None}, "methods": {"exact": {}}}


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    """The results, and the test rows with their risks."""
    folder, table = tmp_path_factory.mktemp("subgroups"), scorable(patients({"north": 900, "south": 500}))
    table.loc[:59, "age"] = 55
    table["part"] = np.resize(["train", "test"], len(table))
    evaluation = {"repeats": 1, "subgroups": SUBGROUPS}
    results = fedstudy.run(
        write_study(folder, table, data={"split": "part"}, evaluation=evaluation, **EXACT), folder / "o"
    )
    tested = table[table["part"] == "test"]
    risks = fedstudy.load_model(results.folder / "models/main/exact").predict_proba(tested)[:, 1]
    bands = pd.cut(tested["age"], [0, 55, 65, 200], labels=["up to 55", "over 55 to 65", "over 65"]).astype(object)
    return results, tested.assign(risk=risks, case=tested["outcome"] == "yes", age=bands).fillna(
        {"age": "(missing)", "sex": "(missing)"}
    )


@pytest.mark.parametrize("column", ["sex", "age"])
def test_each_levels_metrics_are_scikit_learns_and_their_mean_is_weighted_by_its_records(fixed, column):
    results, tested = fixed
    for level, both in tested.groupby(column):
        found, aurocs = rows(results.subgroups, column=column, level=level), {}
        for site, own in both.groupby("hospital"):
            aurocs[len(own), site] = roc_auc_score(own["case"], own["risk"])
            for metric, expected in {
                "auroc": aurocs[len(own), site],
                "sensitivity": recall_score(own["case"], own["risk"] >= 0.5),
                "brier": brier_score_loss(own["case"], own["risk"]),
            }.items():
                assert one(found, site=site, metric=metric)[["mean", "n"]].tolist() == pytest.approx(
                    [expected, len(own)]
                )
        overall = np.average(list(aurocs.values()), weights=[size for size, _ in aurocs])
        assert one(found, site="mean", metric="auroc")[["mean", "n"]].tolist() == pytest.approx([overall, len(both)])


def test_an_interval_is_as_wide_as_the_binomial_one_and_a_small_level_is_marked(fixed):
    found = one(fixed[0].subgroups, site="north", level="f", metric="accuracy")
    error = np.sqrt(found["mean"] * (1 - found["mean"]) / found["n"])
    assert found["high"] - found["low"] == pytest.approx(2 * 1.96 * error, rel=0.12) and not found["note"]
    assert (
        "under 10 patients"
        in one(fixed[0].subgroups, site="south", column="sex", level="(missing)", metric="auroc").note
    )


def test_the_report_shows_the_table(fixed):
    part, found = (
        section(read_page(fixed[0]), "subgroups"),
        one(fixed[0].subgroups, site="mean", level="m", metric="auroc"),
    )
    assert cells(part.find(".//table"))["sex", "m"] == {
        "Test records": f"{found['n']:.0f}",
        "exact": f"{found['mean']:.3f} {found.low:.3f} to {found.high:.3f}",
    }
    assert {"Everyone", "over 55 to 65"} < set(labels(figures(part)["AUROC by subgroup"]))


@pytest.mark.parametrize("evaluation", [{"repeats": 3}, {"repeats": 1, "leave_one_site_out": True}])
@pytest.mark.slow
def test_a_level_that_holds_everyone_has_the_sites_own_results(tmp_path, evaluation):
    table = patients(gaps=0).assign(sex="f")
    methods = {"local": {}, "fedavg": {}}
    results = train(write_study(tmp_path, table, methods=methods, evaluation=evaluation | {"subgroups": "sex"}))
    columns = ["method", "site", "metric", "mean", "sd", "low", "high"]
    pd.testing.assert_frame_equal(
        rows(results.subgroups, level="f", metric="auroc")[columns].reset_index(drop=True),
        rows(results.summary, metric="auroc").query("site != 'all'")[columns].reset_index(drop=True),
        atol=0.01,
    )
    assert set(results.subgroups["level"]) == {"f", "m"}
    assert set(rows(results.subgroups, level="m", site="north")["note"]) == {"no test rows"}


def test_a_real_site_withholds_a_small_level_and_enough_others_to_hide_it(tmp_path):
    table = patients({"north": 300, "south": 300, "west": 300}, gaps=0)
    table["part"], table["stage"] = np.resize(["train", "test"], 900), np.resize(np.repeat(["I", "II", "III"], 2), 900)
    table.loc[:3, "stage"] = None
    west = table.index[(table["hospital"] == "west") & (table["stage"] == "III") & (table["part"] == "test")]
    table.loc[west, "outcome"] = ["yes"] * 2 + ["no"] * (len(west) - 2)
    sites = Hospitals(tmp_path, table, data={"split": "part"}, evaluation={"repeats": 1, "subgroups": "stage"}, **EXACT)
    real, simulated = sites.approve().run().subgroups, train(sites.study).subgroups
    held = real[real["note"].str.startswith("withheld") & (real["site"] != "mean")]
    assert set(zip(held["site"], held["level"], strict=True)) == {
        ("north", "(missing)"), ("north", "I"), ("west", "III"), ("west", "I"),
        # So few have a gap at all sites together that none may say it has none.
        ("south", "(missing)"), ("west", "(missing)"),
    }  # fmt: skip
    assert held[["mean", "low", "n"]].isna().all(axis=None)
    pd.testing.assert_frame_equal(rows(real, level="II"), rows(simulated, level="II"), check_exact=True)
    assert "(north and west)" in one(real, site="mean", level="I", metric="auroc")["note"]


def test_a_level_that_table_one_hides_is_withheld_in_every_trial(tmp_path):
    table = patients({"north": 600, "south": 171}, gaps=0)
    # At south, the other two levels are withheld for their few cases. Showing the first would count the one gap.
    table.loc[600:, "stage"] = ["I"] * 100 + ["II"] * 30 + ["III"] * 40 + [None]
    cases = ["yes"] * 30 + ["no"] * 70 + ["yes"] * 3 + ["no"] * 27 + ["yes"] * 2 + ["no"] * 39
    table.loc[600:, "outcome"], table.loc[0, "stage"] = cases, None
    evaluation = {"repeats": 6, "test": 0.4, "test_sites": ["south"], "subgroups": "stage"}
    found = rows(
        Hospitals(tmp_path, table, evaluation=evaluation, **EXACT).approve().run().subgroups, metric="accuracy"
    )
    assert rows(found, site="south")["n"].isna().all() and one(found, site="north", level="III")["n"] > 50
    # North's one gap is among the test rows of some trials only.
    assert one(found, site="north", level="(missing)")["note"].startswith("withheld")


def test_a_site_refuses_other_cuts(tmp_path):
    sites = Consortium(write_study(tmp_path, evaluation={"subgroups": SUBGROUPS}))
    other = [Subgroup(column="sex"), Subgroup(column="age", cuts=[55.0, 66.0])]
    task = ScoreSubgroups(arm="fedavg", trials=sites.trials, predictors=[], bootstrap=False, subgroups=other)
    with pytest.raises(SiteError, match="outside"):
        sites.federation.ask({"north": task})


@pytest.mark.parametrize(
    ("subgroups", "words"),
    [
        (["sexx"], 'Did you mean "sex"'),
        (["age"], r'"age" is a number\. Write \{ column = "age", cuts'),
        ([{"column": "sex", "cuts": [1]}], "Remove its cuts"),
        (["sex", "sex"], "listed twice"),
        ([{"column": "age", "cuts": [70, 50]}], "do not rise"),
        ([{"column": "age", "cuts": list(range(100))}], "101 subgroups"),
    ],
)
def test_a_mistake_is_named(tmp_path, subgroups, words):
    with pytest.raises(StudyError, match=words):
        fedstudy.load_study(write_study(tmp_path, evaluation={"subgroups": subgroups}))
