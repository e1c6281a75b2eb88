import numpy as np
import pandas as pd
import pytest
from consortium import Consortium
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler, TargetEncoder
from studies import COLUMNS, NO_RULES, patients, write_study

from fedstudy.arrays import pick
from fedstudy.data.records import Part, Rows
from fedstudy.preprocess.pipeline import Pipeline


class Fitted:
    """Preprocessing fitted across sites, beside the pooled training rows that it never saw as one."""

    def __init__(self, tmp_path, table=None, data=None, privacy=None, **preprocess):
        self.sites = Consortium(write_study(tmp_path, table, preprocess=preprocess, data=data or {}, privacy=privacy))
        self.pipeline = Pipeline(self.sites.variant.schema, self.sites.variant.arms["fedavg"].preprocess)
        self.state = pick(self.sites.run("fedavg").shared_preprocessing(), 1)
        self.train, self.test = (
            Rows.join([site.rows(self.sites.trials[1], part) for site in self.sites.sites.values()])
            for part in (Part.TRAIN, Part.TEST)
        )

    def __call__(self, features, groups=None):
        return self.pipeline.apply(self.state, np.array(features, dtype=float), groups)


@pytest.mark.parametrize("impute", ["median", "mean"])
@pytest.mark.parametrize(("scale", "scaler"), [("standard", StandardScaler), ("minmax", MinMaxScaler)])
def test_numbers_equal_scikit_learn_on_the_pooled_training_rows(tmp_path, impute, scale, scaler):
    table = patients(gaps=0.2)
    table.loc[table["hospital"] == "west", "dose"] += 40  # a median of medians would now be far off
    table["age"] += 1e9  # and raw squares would cancel
    fitted = Fitted(tmp_path, table, privacy=NO_RULES, impute=impute, scale=scale)
    imputer = SimpleImputer(strategy=impute).fit(fitted.train.features[:, :2])
    reference = scaler().fit(imputer.transform(fitted.train.features[:, :2]))
    expected = reference.transform(imputer.transform(fitted.test.features[:, :2]))
    np.testing.assert_allclose(fitted(fitted.test.features)[:, :2], expected, atol=1e-6)


def test_one_hot_inputs_equal_scikit_learn_and_are_not_scaled(tmp_path):
    fitted = Fitted(tmp_path, impute="mean")
    filled = SimpleImputer(strategy="most_frequent").fit(fitted.train.features[:, 2:])
    expected = OneHotEncoder(sparse_output=False).fit_transform(filled.transform(fitted.test.features[:, 2:]))
    np.testing.assert_array_equal(fitted(fitted.test.features)[:, 2:], expected)


@pytest.mark.parametrize(("impute", "level"), [("median", 1), ("mean", 2)])
def test_an_ordered_category_takes_its_median_level_under_median(tmp_path, impute, level):
    table = patients().assign(stage=np.resize(["I"] * 7 + ["II"] * 4 + ["III"] * 9, 260))
    table["stage"] = table["stage"].mask(np.resize([True] + [False] * 19, 260))
    assert Fitted(tmp_path, table, impute=impute, encode="ordinal", scale="none")([[1, 1, 0, np.nan]])[0, 3] == level


@pytest.mark.parametrize("classes", [("no", "yes"), ("a", "b", "c")])
def test_target_codes_equal_scikit_learns(tmp_path, classes):
    table = patients(classes=classes, gaps=0)
    fitted = Fitted(tmp_path, table, data={"classes": list(classes)}, encode="target", scale="none", smoothing=7)
    reference = TargetEncoder(smooth=7).fit(fitted.train.features[:, 2:], fitted.train.labels)
    np.testing.assert_allclose(fitted(fitted.test.features)[:, 2:], reference.transform(fitted.test.features[:, 2:]))


def test_a_training_rows_code_leaves_out_its_own_group(tmp_path):
    fitted = Fitted(tmp_path, patients(gaps=0), encode="target", scale="none")
    train = fitted.train
    expected = []
    for stage, group in zip(train.features[:, 3], train.groups, strict=True):
        others = train.labels[(train.features[:, 3] == stage) & (train.groups != group)]
        expected.append((others.sum() + 10 * train.labels.mean()) / (len(others) + 10))
    np.testing.assert_allclose(fitted(train.features, train.groups)[:, 3], expected)
    assert set(train.groups) == set(range(5))


def test_training_sees_cross_fitted_codes(tmp_path):
    """A level for each patient would give the label away, and the training loss would fall to nothing."""
    table = patients({"north": 150, "south": 150}).assign(outcome=np.resize(["no", "yes"], 300), room=range(300))
    data = {"columns": {"room": {"type": "category", "levels": list(range(300))}}}
    sites = Consortium(write_study(tmp_path, table, data=data, preprocess={"encode": "target"}))
    for arm in ("local", "pooled", "fedavg"):
        assert all(site["train/loss"].min() > 0.65 for site in sites.fit(arm).history.values())


def test_a_level_has_one_code_at_sites_that_hold_different_levels(tmp_path):
    table = patients({"north": 40, "south": 40}, gaps=0)
    table["stage"] = [*np.resize(["I", "II"], 40), *np.resize(["II", "III"], 40)]
    sites = Consortium(write_study(tmp_path, table))
    pipeline = Pipeline(sites.variant.schema, sites.variant.arms["local"].preprocess)
    for name, predictor in sites.predictors("local").items():
        records = sites.sites[name].cohort.records
        is_two = (table.loc[table["hospital"] == name, "stage"] == "II").to_numpy()
        inputs = pipeline.apply(pick(predictor.preprocessing, 0), records.features[is_two])
        assert inputs[:, -3:].tolist() == [[0, 1, 0]] * 20


@pytest.mark.parametrize("encode", ["onehot", "target", "ordinal"])
@pytest.mark.parametrize("scale", ["standard", "minmax", "none"])
def test_a_wholly_missing_column_stays_constant_when_values_turn_up(tmp_path, encode, scale):
    fitted = Fitted(tmp_path, patients().assign(dose=pd.NA, stage=pd.NA), encode=encode, scale=scale)
    inputs = fitted([[60, 1e4, 0, 2], [60, np.nan, 0, np.nan]])
    assert np.isfinite(inputs).all() and np.array_equal(inputs[0], inputs[1])


def test_minmax_prefers_the_declared_range_to_a_patients_extreme(tmp_path):
    columns = COLUMNS | {"age": {"type": "number", "range": [0, 120]}}
    assert Fitted(tmp_path, data={"columns": columns}, scale="minmax")([[30, 1, 0, 0]])[0, 0] == 0.25
