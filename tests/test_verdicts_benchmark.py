"""The benchmark of verdicts takes short cuts and claims to know the truth. Both are checked here."""

import importlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from studies import one, train

from fedstudy.models.regression.families.logistic import Logistic
from fedstudy.study.catalogue import MODELS


@pytest.fixture
def verdicts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    return importlib.import_module("verdicts")


class OwnColumns(Logistic):
    """No study key gives arms different columns."""

    type: str = "own_columns"
    prefix: str = ""

    def start(self, pipeline, preprocessing, sites):
        own = np.char.startswith(pipeline.names(), self.prefix)
        fewer = pipeline.schema.model_copy(
            update={
                "columns": {
                    name: kind for name, kind in pipeline.schema.columns.items() if name.startswith(self.prefix)
                }
            }
        )
        return super().start(replace(pipeline, schema=fewer), preprocessing, sites) | {"used": own}


@pytest.mark.parametrize(
    "changes",
    [{"repeats": 4}, {"repeats": 4, "method": "local"}, {"records": 2, "folds": 3}, {"repeats": 3, "metric": "brier"}],
    ids=str,
)
@pytest.mark.slow
def test_a_whole_run_on_the_same_rows_gives_the_same_results(verdicts, monkeypatch, tmp_path, changes):
    design = verdicts.Design(40, gaps=False, **changes)
    studies = verdicts.Studies(design, tmp_path)
    inputs = studies.inputs(np.random.default_rng(0))
    with verdicts.only_what_verdicts_use():
        quick = pd.DataFrame(verdicts.findings(studies, inputs, np.random.default_rng(0)))

    monkeypatch.setitem(MODELS, "own_columns", OwnColumns)
    columns = pd.concat([pd.DataFrame(own).add_prefix(arm) for arm, own in inputs.items()], axis=1)
    methods = {arm: {"type": design.method, "model": {"type": "own_columns", "prefix": arm, "l2": 1}} for arm in inputs}
    study = design.study(tmp_path, studies.table.join(columns), columns, methods)
    whole = train(study, changes={"evaluation.classic_tests": True})

    for site in ("a", "b", "c", "mean"):
        found, expected = one(quick, arm="twin", site=site), one(whole.comparisons, site=site)
        assert found["verdict"] == expected["verdict"]
        for name in ("low", "high", "p_adjusted"):
            assert found[name] == pytest.approx(expected[name], abs=1e-6, nan_ok=True)
        found = one(quick, arm="reference", site=site)
        expected = one(whole.summary, method="reference", site=site, metric=design.metric)
        assert (found["low"], found["high"]) == pytest.approx((expected["low"], expected["high"]), abs=1e-6)
    for test in ("one-sample t", "two-sample t"):
        expected = one(whole.classic_tests, site="mean", metric=design.metric, test=test)["p"]
        assert one(quick, arm="twin", site="mean")[test] == pytest.approx(expected)


def test_the_truth_is_the_auroc_on_many_new_patients(verdicts, tmp_path):
    few, many = (verdicts.Studies(verdicts.Design(cases, records=2), tmp_path) for cases in (10, 3_000))
    seen, new = (studies.inputs(np.random.default_rng(at)) for at, studies in enumerate((few, many)))
    true = {}
    for arm, inputs in seen.items():
        fits = few.fits(inputs, None)
        true[arm] = few.truths(arm, fits, np.random.default_rng(0))["mean"]
        assert true[arm] == pytest.approx(roc_auc_score(many.labels, new[arm] @ fits["a"].weights[0, 1:]), abs=0.01)
    assert true["reference"] == true["twin"] < true["small"] < true["large"]


@pytest.mark.slow
def test_the_classic_test_invents_differences_and_verdicts_seldom_do(verdicts):
    table = verdicts.simulated("a test", verdicts.Design(100, 20, gaps=False), 30)
    rates = {measured: np.mean(happened) for measured, happened in verdicts.events(table)}
    assert rates["equal arms called different: mean"] <= 0.2
    assert rates["equal arms called different: one-sample t"] >= 0.3
    assert rates["covered, an arm's result: mean"] >= 0.8


@pytest.mark.slow
def test_intervals_cover_the_truth_where_models_learn_only_noise(verdicts):
    table = verdicts.simulated("a test", verdicts.Design(100, 20, auroc=0.5, **verdicts.UNRELATED), 200)
    rates = {measured: np.mean(happened) for measured, happened in verdicts.events(table)}
    assert rates["covered, an arm's result: mean"] >= 0.93
    assert rates["equal arms called different: mean"] <= 0.07
