"""Table 1 by outcome, differences between subgroups, a rare outcome's threshold, and notices that are said once."""

import numpy as np
import pandas as pd
import pytest
from hospitals import Hospitals
from published import COLUMN, keys_for, with_risks
from scipy.special import expit
from studies import COLUMNS, one, patients, rows, train, write_study

import fedstudy
from fedstudy.results.notice_kinds import once_each
from fedstudy.results.run_record import Notice
from fedstudy.testing.sample_study import OUTCOMES, with_outcome

UNTRAINED = {"methods": {"majority": {}}, "evaluation": {"repeats": 1}}


def by_pandas(table, numbers=("age", "dose")):
    found = {}
    for name, own in table.groupby("outcome"):
        for column in {*COLUMNS, *numbers}:
            found[name, column, "", "missing"] = own[column].isna().sum()
            found |= {
                (name, column, "", key): own[column].agg(how)
                for key, how in (("mean", "mean"), ("sd", "std"))
                if column in numbers
            }
            found |= {
                (name, column, level, "count"): (own[column] == level).sum()
                for level in COLUMNS.get(column, {}).get("levels", [])
            }
    return found


def by_outcome(results):
    return (
        results.cohort_by_outcome.fillna({"level": ""})
        .set_index(["class", "item", "level", "statistic"])["value"]
        .to_dict()
    )


@pytest.mark.parametrize("kind", ["class", "survival"])
def test_table_one_by_outcome_is_what_pandas_gives(tmp_path, kind):
    table = with_outcome(patients(), kind)
    found = by_outcome(train(write_study(tmp_path, table, data=OUTCOMES[kind], **UNTRAINED)))
    expected = by_pandas(table, ["age", "dose", *["time"] * (kind == "survival")])
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("sites", [2, 3])
def test_real_sites_give_the_same_counts_and_rounded_means(tmp_path, sites):
    table = patients(dict.fromkeys(["north", "south", "west"][:sites], 200), gaps=0.12)
    found, expected = by_outcome(Hospitals(tmp_path, table, **UNTRAINED).approve().run()), by_pandas(table)
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        assert found[key] == pytest.approx(value, abs=0.05 * table[key[1]].std() if key[3] in ("mean", "sd") else 0), (
            key
        )


@pytest.mark.parametrize("repeats", [1, 8])
def test_a_difference_between_subgroups_has_the_error_of_two_independent_samples(tmp_path, repeats):
    table = with_risks({"north": 500, "south": 300})
    # Equal groups in the same order would be resampled alike.
    men = table.assign(sex="m", patient=table["patient"] + "m", risk=expit(table["linear"] + 0.3))
    table = pd.concat([table.assign(sex="f"), men])
    methods = {"column": COLUMN} | ({"majority": {}} if repeats > 1 else {})
    evaluation = {"subgroups": ["sex"], "repeats": repeats, "test": 0.8}
    results = train(write_study(tmp_path, table, **keys_for(table, methods, evaluation=evaluation)))
    found = one(results.subgroup_differences, method="column", metric="brier")
    errors = ((table["y"] - table["risk"]) ** 2).groupby(table["sex"].to_numpy())
    difference, error = errors.mean()["m"] - errors.mean()["f"], np.sqrt((errors.var() / errors.size()).sum())
    assert found[["level", "reference"]].tolist() == ["m", "f"]
    assert found["difference"] == pytest.approx(difference, abs=1e-6 if repeats == 1 else error / 2)
    assert (found["high"] - found["low"]) / 2 == pytest.approx(1.96 * error, rel=0.12)


def test_subgroups_are_compared_within_sites(tmp_path):
    table = with_risks({"north": 400, "south": 300})
    # Nearly all men are at the site where the model is worst.
    north = table["hospital"] == "north"
    table = table.assign(sex=np.where(north == (table.index % 8 > 0), "m", "f"), risk=table["risk"].mask(north, 0.9))
    results = train(write_study(tmp_path, table, **keys_for(table, {"it": COLUMN}, evaluation={"subgroups": ["sex"]})))
    cells = ((table["y"] - table["risk"]) ** 2).groupby([table["hospital"], table["sex"]])
    means, weights = cells.mean().unstack(), 1 / (1 / cells.size().unstack()).sum(axis=1)
    found = one(results.subgroup_differences, metric="brier")
    assert found["difference"] == pytest.approx(np.average(means["m"] - means["f"], weights=weights), abs=1e-6)
    assert found["low"] < 0 < found["high"] and found["p"] > 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cases", "changes", "expected"),
    [
        (43, {}, 0.07),
        (557, {}, 0.93),
        (180, {}, 0.5),
        (43, {"evaluation.threshold": 0.3}, 0.3),
        (43, {"evaluation.metric": "accuracy"}, 0.5),
    ],
)
def test_the_threshold_of_a_rare_outcome_is_its_share(tmp_path, cases, changes, expected):
    table = with_risks({"north": 300, "south": 300})
    worst = (table["linear"] + np.random.default_rng(0).logistic(size=600)).rank(ascending=False) <= cases
    table["outcome"] = np.where(worst, "yes", "no")
    keys = keys_for(table, {"exact": {}, "local": {}, "column": COLUMN}, data={"split": "part"})
    results, tested = (
        train(write_study(tmp_path, table, **keys), changes=changes),
        rows(table, part="test", hospital="north"),
    )
    np.testing.assert_allclose(results.thresholds["threshold"], expected)
    for arm, home in {"exact": "exact", "local": "local/north", "column": "column"}.items():
        predicted = fedstudy.load_model(results.folder / "models/main" / home).predict(tested)
        called = (predicted["p_yes"] >= expected).to_numpy()
        assert (called == (predicted["predicted"] == "yes")).all()
        found = one(results.metrics, method=arm, site="north", metric="sensitivity")["value"]
        assert found == pytest.approx(called[tested["outcome"] == "yes"].mean())


def test_each_kind_of_notice_is_said_once():
    def at(site, text):
        return Notice(topic="design", site=site, text=f"{site} {text}")

    notices = [
        at("north", "has 1 patient of class yes."),
        at("north", "has no value of dose 1."),
        at("south 2", "has 1,204 patients of class yes."),
        at("west", "has 3 patients of class no."),
        at("west", "has no value of dose 2."),
        at("west", "has 3 patients of class 1 only."),
        at("east", "has 3 patients of class 0 only."),
        *(at(f"site{number}", f"has only {number} records.") for number in range(2, 8)),
        *(Notice(topic="design", text=f"Arm {number} is slow.") for number in (1, 2)),
    ]
    assert once_each(notices) == [
        "north has 1 patient of class yes. Likewise at south 2.",
        "north has no value of dose 1.",
        "west has 3 patients of class no.",
        "west has no value of dose 2.",
        "west has 3 patients of class 1 only.",
        "east has 3 patients of class 0 only.",
        "site2 has only 2 records. Likewise at 5 other sites.",
        "Arm 1 is slow.",
        "Arm 2 is slow.",
    ]
