import numpy as np
import pandas as pd
import pytest
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.preprocessing import MinMaxScaler
from studies import COLUMNS, NO_RULES, patients, train, write_study

import fedstudy


def study(tmp_path, table, classes=("no", "yes"), **model):
    return write_study(
        tmp_path,
        table,
        data={"classes": list(classes)},
        model={"type": "naive_bayes", "hidden": None} | model,
        methods={"exact": {}, "pooled": {}, "incremental": {"cycles": 3}},
        evaluation={"test": 0, "repeats": 1},
        # scikit-learn scales by the extremes.
        privacy={} if model.get("kind") == "gaussian" else NO_RULES,
    )


@pytest.mark.parametrize("classes", [("no", "yes"), ("a", "b", "c")])
@pytest.mark.parametrize("kind", ["multinomial", "gaussian"])
def test_exact_pooled_and_three_cycles_equal_scikit_learn(tmp_path, kind, classes):
    table = patients(classes=classes, gaps=0)
    results = train(study(tmp_path, table, classes, kind=kind))
    inputs = pd.get_dummies(table[list(COLUMNS)]).to_numpy(dtype=float)
    if kind == "multinomial":
        inputs = MinMaxScaler().fit_transform(inputs)
    expected = (
        (MultinomialNB() if kind == "multinomial" else GaussianNB()).fit(inputs, table["outcome"]).predict_proba(inputs)
    )
    for arm in ("exact", "pooled", "incremental"):
        found = fedstudy.load_model(results.folder / "models" / "main" / arm).predict_proba(table)
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_negative_counts_are_refused(tmp_path):
    with pytest.raises(fedstudy.StudyError, match="no negative input, and dose has some"):
        train(study(tmp_path, patients().assign(dose=-1)), changes={"preprocess.scale": "none"})


def test_declared_scaling_is_refused_since_it_centres(tmp_path):
    with pytest.raises(fedstudy.StudyError, match="declared scaling makes some"):
        train(study(tmp_path, patients()), changes={"preprocess.scale": "declared"})


def test_transfer_counts_a_value_below_the_sources_lowest_as_the_lowest(tmp_path):
    table = patients({"north": 200, "south": 150}, gaps=0)
    north = table["hospital"] == "north"
    table.loc[~north, "age"] -= 50
    results = train(study(tmp_path, table), changes={"methods": {"transfer": {}}})
    inputs = pd.get_dummies(table[list(COLUMNS)]).to_numpy(dtype=float)
    inputs = MinMaxScaler().fit(inputs[north]).transform(inputs)
    expected = MultinomialNB().fit(np.maximum(inputs, 0), table["outcome"]).predict_proba(inputs)
    found = fedstudy.load_model(results.folder / "models/main/transfer/south").predict_proba(table)
    np.testing.assert_allclose(found, expected, atol=1e-6)
