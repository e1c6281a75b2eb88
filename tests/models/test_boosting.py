"""Our trees, against XGBoost's own on the same bins."""

import json
import subprocess
import sys

import numpy as np
import pytest
import xgboost
from consortium import Consortium
from sklearn.utils.class_weight import compute_sample_weight
from studies import COLUMNS, NO_RULES, patients, write_study

from fedstudy.arrays import pick
from fedstudy.data.records import Rows
from fedstudy.models.trees import booster
from fedstudy.preprocess.steps.bins import Bins

TWO, THREE = ("no", "yes"), ("low", "middle", "high")
ARMS = {
    "exact": {},
    "incremental": {},
    "transfer": {},
    "dart": {"type": "incremental", "model": {"dropout": 0.3}},
    "pooled_dart": {"type": "pooled", "model": {"dropout": 0.3}},
    "transfer_dart": {"type": "transfer", "model": {"dropout": 0.3}},
}


def consortium(folder, classes=TWO, table=None, columns=COLUMNS, training=None, **model):
    if table is None:
        table = patients({"north": 700, "south": 400, "west": 200}, classes=classes)
        # Gaps that tell, so that their direction matters.
        table["dose"] = table["dose"].mask((table["outcome"] == classes[-1]) & (table.index % 3 == 0))
    study = write_study(
        folder,
        table,
        data={"classes": list(classes), "columns": columns},
        model={"type": "boosting", "hidden": None, "trees": 6, "learning_rate": 0.3} | model,
        training=training or {},
        methods=ARMS,
        evaluation={"repeats": 1, "test": 0},
        privacy=NO_RULES,
    )
    return Consortium(study)


class Fit:
    """An arm's first trial, with all sites' training rows as its inputs."""

    def __init__(self, sites, arm, site="shared"):
        predictor, self.model = sites.predictors(arm)[site], sites.variant.arms[arm].model
        self.weights, fitted = predictor.weights, pick(predictor.preprocessing, 0)
        rows = Rows.join([sites.training_rows(name) for name in sites.sites])
        self.inputs, self.labels = sites.run(arm).pipeline.apply(fitted, rows.features), rows.labels
        self.bins, (self.bytes,) = Bins(fitted["edges"]), booster.in_state(self.weights)
        self.booster = booster.load(self.bytes)

    def logits(self, inputs=None):
        return self.model.outputs(self.weights, (self.inputs if inputs is None else inputs).astype(np.float32)[None])[0]


def trees_of(loaded):
    model = json.loads(loaded.save_raw("json"))["learner"]["gradient_booster"]
    return model.get("gbtree", model)["model"]["trees"]


def assert_equals_xgboost(fit, weights=None):
    """Each tree must part the rows as XGBoost's does, with the same leaves, covers and gains.

    In a leaf of a few rows two splits can tie, and XGBoost's rounding picks either. So leaves here are larger.
    """
    codes, model, classes = fit.bins.codes(fit.inputs).T, fit.model, fit.labels.max() + 1
    rows = xgboost.DMatrix(np.where(codes, codes, np.nan), fit.labels, weight=weights, nthread=1)
    shares = np.bincount(fit.labels, weights) / np.bincount(fit.labels, weights).sum()
    start = {"objective": "binary:logistic", "base_score": shares[1]}
    if classes > 2:
        start = {
            "objective": "multi:softprob",
            "num_class": classes,
            "base_score": np.log(shares) - np.log(shares).mean(),
        }
    settings = {
        "max_depth": model.depth,
        "eta": model.learning_rate,
        "lambda": model.l2,
        "gamma": model.min_gain,
        "min_child_weight": model.min_child_weight,
    }
    theirs = xgboost.train(settings | start | {"max_bin": 2_000, "nthread": 1}, rows, model.trees)
    np.testing.assert_allclose(fit.logits(), theirs.predict(rows, output_margin=True, strict_shape=True), atol=1e-5)
    leaves = (
        loaded.predict(given, pred_leaf=True).reshape(len(codes), -1).T
        for loaded, given in ((fit.booster, xgboost.DMatrix(fit.inputs, nthread=1)), (theirs, rows))
    )
    for ours, their in zip(*leaves, strict=True):
        assert len(set(ours)) == len(set(their)) == len(set(zip(ours, their, strict=True)))
    for ours, their in zip(trees_of(fit.booster), trees_of(theirs), strict=True):
        for field in ("sum_hessian", "loss_changes"):
            np.testing.assert_allclose(sorted(ours[field]), sorted(their[field]), rtol=1e-4, atol=1e-4)
    return theirs, rows


@pytest.mark.parametrize("classes", [TWO, THREE])
@pytest.mark.parametrize(
    "model", [{}, {"depth": 6, "min_child_weight": 5, "bins": 32}, {"depth": 4, "l2": 0, "min_gain": 4}], ids=str
)
def test_exact_trees_are_xgboosts(tmp_path, classes, model):
    assert_equals_xgboost(Fit(consortium(tmp_path, classes, **model), "exact"))


def test_class_weights_are_xgboosts_row_weights(tmp_path):
    table = patients({"north": 900, "south": 600})
    table = table[(table["outcome"] == "no") | (table.index % 5 == 0)]
    fit = Fit(consortium(tmp_path, table=table, training={"class_weights": True}), "exact")
    assert_equals_xgboost(fit, compute_sample_weight("balanced", fit.labels))


@pytest.mark.slow
def test_a_level_too_large_for_one_reply_takes_several(tmp_path):
    table = patients({"north": 3_000, "south": 2_500})
    noise = np.random.default_rng(0).normal(size=(len(table), 150)).round(4)
    table = table.join(type(table)(noise).add_prefix("x"))
    columns = COLUMNS | {f"x{at}": {"type": "number"} for at in range(150)}
    sites, sizes = (
        consortium(tmp_path, table=table, columns=columns, trees=1, depth=8, bins=1024, min_child_weight=9),
        [],
    )
    sites.tap(lambda site, request, reply: sizes.append(len(reply)) if b"SumGradients" in request else None)
    assert_equals_xgboost(Fit(sites, "exact"))
    assert len(sizes) > 2 * 8 and 14e6 < max(sizes) < 17e6


@pytest.fixture(scope="module", params=[TWO, THREE], ids=["two", "three"])
def sites(request, tmp_path_factory):
    return consortium(tmp_path_factory.mktemp("boosting"), request.param)


@pytest.fixture(params=ARMS)
def fit(request, sites):
    return Fit(sites, request.param, "west" if request.param.startswith("transfer") else "shared")


@pytest.mark.parametrize("classes", [TWO, THREE])
def test_shap_values_and_importance_are_those_of_xgboosts_own_trees(tmp_path, classes):
    # Where a node has empty bins, several cuts part its rows alike but differ for SHAP. Large nodes have none.
    fit = Fit(consortium(tmp_path, classes, bins=8, depth=2, min_child_weight=30), "exact")
    theirs, rows = assert_equals_xgboost(fit)
    # Mirrored one-hot inputs can tie, so only the numbers are compared.
    values = fit.model.attributions(pick(fit.weights, 0), fit.inputs.astype(np.float32))
    expected = theirs.predict(rows, pred_contribs=True, strict_shape=True).mT
    np.testing.assert_allclose(values[:, [0, 1, -1]], expected[:, [0, 1, -1]], atol=1e-5)
    found = fit.model.splits(pick(fit.weights, 0))
    for name, kind in (("splits", "weight"), ("gain", "total_gain")):
        scores = theirs.get_score(importance_type=kind)
        np.testing.assert_allclose(found[name][:2], [scores["f0"], scores["f1"]], rtol=1e-4)


def test_logits_are_those_of_xgboosts_own_reading_of_the_model(fit):
    expected = fit.booster.inplace_predict(fit.inputs, predict_type="margin", strict_shape=True)
    np.testing.assert_allclose(fit.logits(), expected, atol=1e-6)


def test_shap_values_add_up_to_the_logits(fit):
    values = fit.model.attributions(pick(fit.weights, 0), fit.inputs.astype(np.float32))
    assert values.shape[:2] == (len(fit.inputs), fit.inputs.shape[1] + 1)
    np.testing.assert_allclose(values.sum(axis=1), fit.logits(), atol=1e-5)
    assert np.abs(values[:, :-1]).mean(axis=(0, 2)).argmax() == 0


def test_every_threshold_is_an_edge(fit):
    splits = [
        (at, np.float32(threshold))
        for tree in trees_of(fit.booster)
        for left, at, threshold in zip(
            tree["left_children"], tree["split_indices"], tree["split_conditions"], strict=True
        )
        if left >= 0
    ]
    assert len(splits) == fit.model.splits(pick(fit.weights, 0))["splits"].sum() > 20
    assert all(threshold in fit.bins.floors[at] for at, threshold in splits)


def test_gaps_are_learnt_from_and_no_number_is_taken_for_one(fit):
    doses = np.repeat([np.nan, 1e30, 1e38, np.inf, -1e30, -np.inf], 200)
    inputs = np.tile(fit.inputs[:200], (6, 1))
    inputs[:, 1] = doses
    gap, *numbers = fit.logits(inputs)[:, -1].reshape(6, -1)
    assert gap.mean() > max(each.mean() for each in numbers) + 0.3
    np.testing.assert_array_equal(numbers[:3], [numbers[0]] * 3)
    np.testing.assert_array_equal(numbers[3], numbers[4])


def test_no_rows_give_no_scores(fit):
    assert fit.logits(fit.inputs[:0]).shape == (0, fit.logits().shape[1])


def test_a_row_falls_on_one_side_in_training_and_in_scoring(tmp_path):
    """As float64, the second value is below the edge that parts the classes. As float32, it is the edge."""
    table = patients({"north": 60, "south": 60}).assign(age=np.resize([0.1, 0.3], 120), outcome=np.resize(TWO, 120))
    fit = Fit(consortium(tmp_path, table=table), "exact")
    edge, inputs = fit.bins.edges[0, 0], fit.inputs[:3].copy()
    inputs[:, 0] = np.nextafter(edge, np.float32(0)), float(edge) - 1e-12, edge
    assert fit.bins.codes(inputs)[0].tolist() == [1, 2, 2]
    assert (fit.logits(inputs)[:, 0] > 0).tolist() == [False, True, True]


@pytest.mark.slow
def test_xgboost_is_imported_only_to_train_and_torch_never(tmp_path):
    consortium(tmp_path)
    program = (
        "import sys, fedstudy, fedstudy.cli.main\n"
        "study = fedstudy.load_study('study.toml', {'methods': {'exact': {}}})\n"
        "assert not {'xgboost', 'torch'} & set(sys.modules)\n"
        "fedstudy.run(study, 'out')\n"
        "assert {'xgboost', 'torch'} & set(sys.modules) == {'xgboost'}"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.slow
def test_check_says_what_to_install_where_xgboost_cannot_load_openmp(tmp_path):
    """Every shared library with XGBoost's name fails to load, as its own does on a Mac without libomp."""
    study = write_study(tmp_path, model={"type": "boosting", "hidden": None}, methods={"exact": {}})
    script = f"""
import ctypes, runpy, sys
load = ctypes.cdll.LoadLibrary
ctypes.cdll.LoadLibrary = lambda name: load("absent" if "xgboost" in name else name)
sys.argv = ["fedstudy", "check", {str(study)!r}]
runpy.run_module("fedstudy", run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 2 and "brew install libomp" in " ".join(done.stderr.split())
    assert "Traceback" not in done.stderr
