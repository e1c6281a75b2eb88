"""What each model lets out: to the hub, to the other sites, and in its saved files."""

import json

import numpy as np
import pytest
import statsmodels.formula.api as smf
import xgboost
from hospitals import Hospitals
from studies import COLUMNS, NO_RULES, patients, train, write_study

import fedstudy
from fedstudy.arrays import pick
from fedstudy.federation.coordinator import Coordinator
from fedstudy.methods.passes import SumRows
from fedstudy.methods.trees import SumGradients
from fedstudy.models.class_shares import ClassShares
from fedstudy.models.trees import booster

EVERY_ROW = {"repeats": 1, "test": 0}
DEEP = {"type": "boosting", "hidden": None, "trees": 3, "depth": 6, "learning_rate": 0.3, "min_child_weight": 0}
LOGISTIC = {"type": "logistic", "hidden": None}
SIZES = {"north": 240, "south": 180, "west": 120}
PREPROCESSING = {"fill", "centre", "factor", "codes", "merged", "shift", "box", "typical"}


@pytest.fixture
def totals(monkeypatch):
    """Every task whose total the coordinator is given, with that total."""
    seen, total = [], Coordinator.total

    def watched(self, tasks):
        seen.append((next(iter(tasks.values())), total(self, tasks)))
        return seen[-1][1]

    monkeypatch.setattr(Coordinator, "total", watched)
    return seen


def saved(results, arm):
    return fedstudy.load_model(results.folder / "models/main" / arm)


def loaded(model):
    return booster.load(booster.in_state(model.predictor.weights)[0])


def trees_of(model):
    content = json.loads(loaded(model).save_raw("json"))["learner"]["gradient_booster"]
    return content.get("gbtree", content)["model"]["trees"]


def leaves_of(model, table):
    """[row, tree], by XGBoost."""
    with model.reading(table, None) as reading:
        rows = xgboost.DMatrix(model.inputs(reading.parsed.features), nthread=1)
    return loaded(model).predict(rows, pred_leaf=True).reshape(len(table), -1).astype(int)


@pytest.mark.parametrize("classes", [("no", "yes"), ("a", "b", "c")], ids=len)
@pytest.mark.parametrize("guarded", [True, False])
def test_every_leaf_rests_on_five_patients_of_the_site_that_grew_it(tmp_path, classes, guarded):
    table = patients(SIZES, classes=classes)
    table = table.loc[table.index.repeat(1 + 5 * (table.index % 4 == 0))].reset_index(drop=True)
    dart = {"model": {"dropout": 0.3}}
    visits = {"type": "incremental", "order": list(SIZES)}
    methods = {"exact": {}, "incremental": visits, "dart": visits | dart, "transfer": {}, "local": dart}
    study = write_study(
        tmp_path,
        table,
        data={"classes": list(classes)},
        model=DEEP,
        methods=methods,
        evaluation=EVERY_ROW,
        privacy={} if guarded else NO_RULES,
    )
    results, each = train(study), [[site] for site in SIZES]
    grown_by = {"exact": [list(SIZES)], "incremental": each, "dart": each}
    for arm, growers in (grown_by | {"transfer/west": [["north"], ["west"]], "local/west": [["west"]]}).items():
        model, fewest = saved(results, arm), []
        leaves = leaves_of(model, table)
        for at, tree in enumerate(trees_of(model)):
            own = table["hospital"].isin(growers[at * len(growers) // leaves.shape[1]])
            counts = table[own].groupby(leaves[own, at])["patient"].nunique()
            assert len(counts) == tree["left_children"].count(-1)
            fewest.append(counts.min())
        assert (min(fewest) >= 5) == guarded, arm


def test_a_pruned_trees_new_leaf_takes_the_step_of_all_its_rows(tmp_path):
    """Two patients of six records each are the cases among the oldest, and the dose sets them apart."""
    table = patients({"north": 100}, gaps=0).assign(age=np.repeat([40.0, 80.0], 50), outcome="no")
    table.loc[:39, "outcome"] = "yes"
    table["dose"] = np.where(table.index < 50, table.index % 2 * 8 + 1.0, 1.0)
    table.loc[98:, ["dose", "outcome"]] = [9.0, "yes"]
    table = table.loc[table.index.repeat(np.where(table.index >= 98, 6, 1))].reset_index(drop=True)
    columns, old = {name: COLUMNS[name] for name in ("age", "dose")}, table["age"] == 80
    changes = {"model": DEEP | {"trees": 1, "depth": 2}, "methods": {"incremental": {}}, "evaluation": EVERY_ROW}

    def logits(name, privacy):
        results = train(write_study(tmp_path / name, table, data={"columns": columns}, privacy=privacy, **changes))
        risks = saved(results, "incremental").predict_proba(table[old])
        return np.log(risks[:, 1] / risks[:, 0])

    share, cases = (table["outcome"] == "yes").mean(), (table["outcome"][old] == "yes").sum()
    step = (cases - share * old.sum()) / (old.sum() * share * (1 - share) + 1)
    assert np.ptp(logits("off", NO_RULES)) > 0.5
    np.testing.assert_allclose(logits("on", {}), np.log(share / (1 - share)) + 0.3 * step, atol=1e-5)


def test_the_hub_can_sum_or_subtract_no_gradients_of_under_five_patients(tmp_path, totals):
    """In the first tree all rows have one hessian, so a cell's sum counts its patients."""
    table = patients(SIZES)
    hospitals = Hospitals(tmp_path, table, model=DEEP | {"trees": 1}, methods={"exact": {}}, evaluation=EVERY_ROW)
    hospitals.approve().run()
    below, checked = {}, 0  # by node: the patients up to the end of each of its cells
    for task, total in ((task, total["0"]) for task, total in totals if isinstance(task, SumGradients)):
        (wanted,), ends = task.wanted.values(), task.ends[0]
        counts = total[:, 1] / (2**30 * 0.25)
        assert np.allclose(counts, counts.round())
        for node, own, cells in zip(wanted.nodes, ends, np.split(counts, ends.sum(axis=1).cumsum()), strict=False):
            below[node] = dict(zip(np.flatnonzero(own), cells.round().cumsum(), strict=True))
            if node:
                parent, sibling = below[wanted.forest.splits[(node - 1) // 2, 0]], node + (1 if node % 2 else -1)
                below[sibling] = {end: parent[end] - count for end, count in below[node].items()}
    for ends in below.values():
        cells = np.diff([0, *ends.values()])
        assert not ((cells > 0) & (cells < 5)).any()
        checked += np.count_nonzero(cells)
    assert len(below) > 15 and checked > 400


def test_real_sites_a_simulation_and_the_pool_grow_the_same_trees(tmp_path):
    table = patients(SIZES, classes=("a", "b", "c")).assign(patient=np.arange(540) * 2 // 3)
    hospitals = Hospitals(
        tmp_path,
        table,
        data={"classes": ["a", "b", "c"]},
        model=DEEP | {"depth": 4},
        methods={"exact": {}, "pooled": {}},
        evaluation=EVERY_ROW,
    )
    simulated, real = train(hospitals.study), hospitals.approve().run()
    found = [trees_of(saved(*each)) for each in ((simulated, "exact"), (simulated, "pooled"), (real, "exact"))]
    assert found[0] == found[1] == found[2] and sum(len(tree["parents"]) for tree in found[0]) > 100


def test_a_real_site_refuses_gradients_by_bin(tmp_path):
    hospitals = Hospitals(tmp_path, model=DEEP, methods={"exact": {}}, evaluation=EVERY_ROW).approve()
    federation, survey = hospitals.federation()
    task = SumGradients(arm="exact", trials=survey.variant.evaluation.trials(), bins="", wanted={})
    with pytest.raises(fedstudy.RunError, match="outside"):
        federation.total(dict.fromkeys(SIZES, task))


@pytest.mark.parametrize("guarded", [True, False])
def test_two_first_hessians_do_not_differ_by_the_one_patient_who_left(tmp_path, totals, guarded):
    table, changes = patients(gaps=0), {"methods": {"exact": {}}, "evaluation": EVERY_ROW}
    for name, own in (("before", table), ("after", table.drop(7))):
        privacy = {} if guarded else NO_RULES
        train(
            write_study(tmp_path / name, own, model=LOGISTIC, preprocess={"scale": "none"}, privacy=privacy, **changes)
        )
    before, after = (
        total["hessian"][0]
        for task, total in totals
        if isinstance(task, SumRows) and not task.predictor.weights["passes"]
    )
    difference = 4 * (before - after)
    assert (np.linalg.matrix_rank(difference, tol=1e-6) == 1) != guarded
    assert np.allclose(difference[0, 1:3], table.loc[7, ["age", "dose"]].tolist(), rtol=0.01) != guarded


@pytest.mark.parametrize("records", [1, 4])
@pytest.mark.slow
def test_sites_get_only_parameters_and_send_scores_products_only_for_several_records(tmp_path, totals, records):
    table = patients(SIZES).assign(patient=np.arange(540) // records)
    methods = {"exact": {}, "bayes": {"type": "exact", "model": {"type": "naive_bayes", "kind": "gaussian"}}}
    evaluation, explain = {"repeats": 1, "threshold": "youden"}, {"methods": ["importance", "shap"]}
    train(write_study(tmp_path, table, model=LOGISTIC, methods=methods, evaluation=evaluation, explain=explain))
    passes = [(task, total) for task, total in totals if isinstance(task, SumRows)]
    assert any("meat" in total for _, total in passes) == (records > 1)
    sent = {name for task, _ in passes for name in task.predictor.weights}
    design = {"used", "site_shares", "splined", "knots", "products", "kept_products"}
    flags = {"passes", "clustered", "blurred", "held", "mixes", "firth_asks"}
    assert sent == design | flags | {"parameters", "extras", "offsets", "site_variance", "firth_root", "origin", "seen"}
    # That root is of the total Hessian, so only Firth's correction may fill it in.
    assert not any(np.any(task.predictor.weights.get("firth_root", 0)) for task, _ in passes)
    scored = [predictor for task, _ in totals for predictor in getattr(task, "predictors", [])]
    assert len(scored) >= 6 and {name for predictor in scored for name in predictor.preprocessing} <= PREPROCESSING
    sent = {name for predictor in scored for name in predictor.weights}
    assert sent == design | {
        *("unbounded", "parameters", "offsets"),
        *("origin", "seen", "intercepts", "slopes", "curvatures"),
    }


@pytest.fixture(scope="module")
def every_model(tmp_path_factory):
    methods = {
        "majority": {},
        "logistic": {"type": "exact", "model": {"type": "logistic"}, "preprocess": {"scale": "none"}},
        "bayes": {"type": "incremental", "model": {"type": "naive_bayes"}, "training": {"balance": {}}},
        "trees": {"type": "exact", "model": {"type": "boosting", "trees": 3}, "preprocess": {"encode": "target"}},
    }
    table = patients(SIZES | {"east": 3}, gaps=0)
    folder = tmp_path_factory.mktemp("saved")
    return train(write_study(folder, table, model={"hidden": None}, methods=methods, evaluation=EVERY_ROW)), table


def test_a_saved_model_holds_only_what_predicts(every_model):
    expected = {
        "majority": {"logits"},
        "logistic": {
            "used",
            "parameters",
            "site_shares",
            "std_errors",
            "splined",
            "knots",
            "products",
            "kept_products",
        },
        "bayes": {"origin", "seen", "intercepts", "slopes", "curvatures"},
        "trees": {"booster", "length"},
    }
    for arm, names in expected.items():
        predictor = saved(every_model[0], arm).predictor
        assert set(predictor.weights) == names and set(predictor.preprocessing) <= PREPROCESSING
    assert saved(every_model[0], "trees").predictor.preprocessing["codes"].shape[1] == 1


def test_a_saved_regression_has_statsmodels_standard_errors(every_model):
    results, table = every_model
    reference = smf.logit("case ~ age + dose + sex + stage", table.assign(case=1 * (table["outcome"] == "yes")))
    expected = reference.fit(disp=0).bse[["Intercept", "age", "dose", "sex[T.m]", "stage[T.II]", "stage[T.III]"]]
    np.testing.assert_allclose(pick(saved(results, "logistic").predictor.weights, 0)["std_errors"][0], expected, 1e-6)


def test_the_majoritys_shares_do_not_give_the_count_of_cases(every_model):
    results, table = every_model
    assert table["outcome"].value_counts()[["no", "yes"]].tolist() == [272, 271]
    risks = saved(results, "majority").predict_proba(table[:1])[0]
    assert risks[0] / risks[1] == pytest.approx(54.5 / 54)
    assert np.array_equal(*ClassShares().fit(np.array([[272.0, 271.0], [270.0, 268.0]]), 5)["logits"])


def test_saved_trees_keep_rough_shares_in_place_of_covers_and_no_gain(every_model):
    results, table = every_model
    model = saved(results, "trees")
    first, rows = trees_of(model)[0], np.bincount(leaves_of(model, table)[:, 0])
    shares = np.array(first["sum_hessian"])[np.flatnonzero(rows)] * len(table)
    np.testing.assert_allclose(shares, rows[rows > 0], rtol=0.3)
    assert not np.allclose(shares, rows[rows > 0], atol=1)
    for tree in trees_of(model):
        assert tree["sum_hessian"][0] == 1 and not any(tree["loss_changes"])
        assert not any(
            weight for weight, left in zip(tree["base_weights"], tree["left_children"], strict=True) if left > 0
        )


@pytest.mark.parametrize("model", ["logistic", "naive_bayes", "boosting"])
def test_a_site_that_sits_out_changes_nothing(tmp_path, model):
    """With sums unmasked, a site of three patients cannot keep the rules, and so has no training rows."""
    table = patients(SIZES | {"east": 3})
    methods = {"exact": {}} | ({} if model == "logistic" else {"incremental": {}, "transfer": {}})
    changes = {"model": DEEP if model == "boosting" else {"type": model, "hidden": None}, "methods": methods}
    both = [
        train(write_study(tmp_path / name, own, privacy={"secure_sum": False}, evaluation=EVERY_ROW, **changes))
        for name, own in (("with", table), ("without", table[:-3]))
    ]
    for arm in methods:
        folder = "transfer/west" if arm == "transfer" else arm
        np.testing.assert_allclose(*(saved(results, folder).predict_proba(table) for results in both), atol=1e-6)
