"""Curation removes only what a key asks it to."""

import numpy as np
import pytest
import statsmodels.api as sm
from studies import NO_RULES, one, patients, rows, train, write_study

import fedstudy
from fedstudy.results.run_record import read_record

NUMBER = {"type": "number"}
LOGISTIC = {"type": "logistic", "hidden": None}


def test_outliers_leave_the_training_rows_only(tmp_path):
    table = patients({"north": 300, "south": 200, "west": 100}, gaps=0)
    table["age"] = table["age"].clip(40, 80)
    table.loc[[3, 310, 550], "age"] = 600
    study = write_study(
        tmp_path,
        table,
        data={"columns": {"age": NUMBER}},
        model=LOGISTIC,
        methods={"exact": {"preprocess": {"outliers": ["zscore"]}}, "whole": {"type": "exact"}},
        evaluation={"repeats": 1, "test": 0, "test_sites": ["west"]},
    )
    counts = rows(train(study, tmp_path / "ruled").training_rows, site="all", step="outliers")
    # Four others go with each site's one outlier, or two arms' sums would differ by that patient.
    assert (counts["before"].sum(), counts["after"].sum()) == (500, 490)
    results = train(study, changes={"privacy": NO_RULES})
    for arm, used in (("exact", table[:500].query("age < 600")), ("whole", table[:500])):
        reference = sm.Logit(used["outcome"] == "yes", sm.add_constant(used["age"])).fit(disp=False)
        np.testing.assert_allclose(rows(results.coefficients, method=arm)["estimate"], reference.params, atol=1e-6)
    counts = rows(results.training_rows, site="all", step="outliers")
    assert (counts["before"].sum(), counts["after"].sum()) == (500, 498)
    assert one(results.metrics, method="exact", site="west", metric="auroc")["n"] == 100


@pytest.mark.slow
@pytest.mark.parametrize("method", ["exact", "local"])
def test_the_later_of_two_near_duplicates_is_dropped(tmp_path, method):
    table = patients(gaps=0)
    table["months"] = table["age"] * 12 + np.random.default_rng(0).normal(size=len(table))
    changes = {"model": LOGISTIC, "methods": {method: {}}, "evaluation": {"repeats": 1}}
    columns = {"age": NUMBER, "dose": NUMBER}
    plain = train(write_study(tmp_path / "a", table, data={"columns": columns}, **changes))
    columns["months"] = NUMBER
    results = train(
        write_study(tmp_path / "b", table, data={"columns": columns}, preprocess={"drop_correlated": 0.95}, **changes)
    )
    np.testing.assert_allclose(results.metrics["value"], plain.metrics["value"], atol=1e-6)
    assert set(rows(results.coefficients, term="months")["note"]) == {"dropped as nearly a duplicate of age"}
    assert any(
        "drops months (near age)" in notice.text for notice in read_record(results.folder).variants["main"].notices
    )
    model = fedstudy.load_model(next(results.folder.rglob("model.json")).parent)
    np.testing.assert_array_equal(model.predict_proba(table), model.predict_proba(table.assign(months=0)))
