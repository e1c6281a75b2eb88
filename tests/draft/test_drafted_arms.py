"""The arms that `init` drafts, on generated patients of many small units."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from studies import fedstudy as command
from studies import one, train

import fedstudy
from fedstudy.draft.init.table_study import draft_study


@pytest.mark.slow
def test_every_shared_arm_comes_near_the_true_risks_at_many_small_sites(tmp_path):
    rng, size = np.random.default_rng(0), 1_000
    table = pd.DataFrame({"age": rng.uniform(0, 90, size), "area": rng.gamma(1.2, 11, size)}).round(1)
    true = expit(-7 + 0.07 * table["age"] + 0.09 * table["area"])
    table = table.assign(unit=[f"unit {at % 40}" for at in range(size)], died=(rng.random(size) < true) * 1)
    table.to_csv(tmp_path / "burns.csv", index=False)
    assert not command("init", "burns.csv", "--label", "died", "--site-column", "unit", cwd=tmp_path).returncode
    results = train(tmp_path / "study.toml", changes={"evaluation.repeats": 2})
    for arm in ("exact", "trees", "fedavg"):
        folder = results.folder / "models" / "main" / arm
        assert "every row" in (folder / "model.json").read_text(encoding="utf-8")
        risks = fedstudy.load_model(folder).predict_proba(table)[:, 1]
        assert risks.max() > 0.8 and np.abs(risks - true).mean() < 0.04, arm
        assert logit(risks.mean()) == pytest.approx(logit(table["died"].mean()), abs=0.15), arm
    assert not results.comparisons["note"].str.contains("still improving").any()
    assert one(results.summary, method="fedavg", site="all", metric="calibration_slope")["mean"] < 1.4


def test_a_drafted_model_refuses_an_impossible_row_and_says_where_a_rare_grade_went(tmp_path):
    rng, size = np.random.default_rng(1), 300
    table = pd.DataFrame({"age": rng.normal(60, 9, size).round(), "grade": rng.choice(3, size, p=[0.2, 0.6, 0.2])})
    table.loc[:1, "grade"] = 3
    table.assign(died=(rng.random(size) < expit(table["grade"] - 1.5)) * 1).to_csv(tmp_path / "ward.csv", index=False)
    study = tmp_path / "study.toml"
    study.write_text(draft_study([tmp_path / "ward.csv"], "died", study).text)
    only = {"methods": {"exact": {"model": {"type": "logistic", "l2": "auto"}}}, "evaluation.repeats": 2}
    model = fedstudy.load_model(train(study, changes=only).folder / "models/main/exact")
    with pytest.warns(UserWarning, match="age is outside 0 to 120"):
        found = model.predict(pd.DataFrame({"age": [60, 60, 60, -5, 200], "grade": [1, 2, 3, 1, 1]}))
    assert found["p_1"][0] < found["p_1"][1] == found["p_1"][2] and found["p_1"][3:].isna().all()
    assert found["filled"].tolist() == ["", "", "grade 3 counts as 2", "", ""]
