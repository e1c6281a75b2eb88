import csv
import json

import numpy as np
import pandas as pd
import pytest
from consortium import Consortium, flat
from sklearn.metrics import brier_score_loss, confusion_matrix, roc_auc_score
from studies import COLUMNS, every_method, one, patients, rows, scorable, train, write_study

import fedstudy
from fedstudy.outcomes.classes.class_metrics import METRICS
from fedstudy.runner.batches import batches
from fedstudy.runner.planning import plan

EVERY_METHOD = every_method()


def notices(results):
    record = json.loads((results.folder / "run.json").read_text())
    return " ".join(notice["text"] for notice in record["variants"]["main"]["notices"])


def risk(results, model, table):
    return fedstudy.load_model(results.folder / "models" / "main" / model).predict_proba(table)[:, 1]


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    """A fixed split, so the test knows which rows were tested. West only tests."""
    table = patients().assign(part=np.resize(["train", "test", "train"], 260))
    evaluation = {"repeats": 1, "test_sites": ["west"], "threshold": 0.4}
    folder = tmp_path_factory.mktemp("known")
    results = train(write_study(folder, table, data={"split": "part"}, methods=EVERY_METHOD, evaluation=evaluation))
    tested = table[(table["part"] == "test") | (table["hospital"] == "west")]
    return results, tested.assign(case=tested["outcome"] == "yes")


def test_the_tables_have_the_promised_columns_and_every_metric(known):
    results, _ = known
    headers = {
        "metrics": "variant,method,site,repeat,fold,seed,metric,value,n,note",
        "summary": "variant,method,site,metric,mean,sd,low,high,std_error",
        "comparisons": "variant,site,method,reference,metric,difference,low,high,p,p_adjusted,test,verdict,note,margin",
    }
    for name, header in headers.items():
        assert (results.folder / f"{name}.csv").read_text().splitlines()[0] == header
    assert len(results.metrics) == len(results.summary) == len(EVERY_METHOD) * 5 * 21
    assert set(results.metrics["metric"]) == {*METRICS, "observed_expected"}
    defined = results.summary.dropna(subset="mean")
    assert ((defined["low"] <= defined["mean"]) & (defined["mean"] <= defined["high"])).all()
    assert (results.metrics.loc[results.metrics["value"].isna(), "note"] != "").all()


@pytest.mark.parametrize("arm", ["majority", "pooled", "fedavg", "incremental", "exact"])
def test_a_shared_models_results_equal_scikit_learn_on_its_predictions(known, arm):
    results, tested = known
    tested = tested.assign(risk=risk(results, arm, tested))
    by_site = tested.groupby("hospital").apply(lambda there: roc_auc_score(there["case"], there["risk"]))
    expected = by_site.to_dict() | {"mean": np.average(by_site, weights=tested.groupby("hospital").size())}
    found = rows(results.metrics, method=arm, metric="auroc").set_index("site")
    assert found["value"].drop("all").to_dict() == pytest.approx(expected)
    assert found.loc["all", "value"] == pytest.approx(roc_auc_score(tested["case"], tested["risk"]), abs=5e-4)
    assert found["n"].to_dict() == {"north": 40, "south": 27, "west": 60, "mean": 127, "all": 127}
    matrix = rows(results.confusion, method=arm, site="all", part="test")["count"]
    assert matrix.tolist() == confusion_matrix(tested["case"], tested["risk"] >= 0.4).ravel().tolist()


@pytest.mark.parametrize("arm", ["local", "transfer"])
def test_own_models_serve_their_site_and_a_test_only_site_gets_their_mean(known, arm):
    results, tested = known

    def brier(model, site):
        there = tested[tested["hospital"] == site]
        return brier_score_loss(there["case"], risk(results, f"{arm}/{model}", there))

    expected = {site: brier(site, site) for site in ("north", "south")}
    expected["west"] = (brier("north", "west") + brier("south", "west")) / 2
    overall = np.average(list(expected.values()), weights=[40, 27, 60])
    found = rows(results.metrics, method=arm, metric="brier").set_index("site")["value"].to_dict()
    assert found == pytest.approx(expected | {"mean": overall, "all": overall})


def test_the_patient_flow_and_table_1_equal_pandas(tmp_path):
    table = patients(gaps=0.2)
    table.loc[[0, 1, 130], "outcome"] = None
    table.loc[5, list(COLUMNS)] = [500, 1, "x", "I"]
    data = {"max_missing": 2, "columns": COLUMNS | {"age": {"type": "number", "range": [0, 120]}}}
    results = train(write_study(tmp_path, table, data=data, simulate={"only": ["north", "south"]}))
    table.loc[5, ["age", "sex"]] = None
    labelled = table[(table["hospital"] != "west") & table["outcome"].notna()]
    kept = labelled[labelled[list(COLUMNS)].isna().sum(axis=1) <= 2]
    assert len(kept) < len(labelled)

    def found(site, item, statistic, level=""):
        return one(results.cohort, site=site, item=item, level=level, statistic=statistic)["value"]

    flow = [found("all", step, "records") for step in ("read", "other_sites", "no_label", "too_many_gaps", "included")]
    assert flow == [260, 60, 3, len(labelled) - len(kept), len(kept)]
    for site, there in {"north": kept[kept["hospital"] == "north"], "all": kept}.items():
        assert (found(site, "age", "mean"), found(site, "age", "sd")) == pytest.approx(
            tuple(there["age"].agg(["mean", "std"]))
        )
        assert found(site, "stage", "count", "II") == (there["stage"] == "II").sum()
        assert found(site, "age", "missing") == there["age"].isna().sum()
        assert found(site, "age", "out_of_range") == found(site, "sex", "undeclared") == 1
    assert found("south", "dose", "q3") == pytest.approx(kept.loc[kept["hospital"] == "south", "dose"].quantile(0.75))
    assert "1 value of age outside the range" in notices(results)


@pytest.mark.parametrize(("classes", "there"), [(("no", "yes"), ["no"]), (("a", "b", "c"), ["a", "c"])])
@pytest.mark.slow
def test_a_site_that_lacks_a_class_has_no_auroc_but_still_counts(tmp_path, classes, there):
    table = patients(classes=classes)
    table.loc[table["hospital"] == "west", "outcome"] = np.resize(there, 60)
    results = train(write_study(tmp_path, table, data={"classes": list(classes)}, methods=EVERY_METHOD))
    auroc = rows(results.metrics, metric="auroc")
    assert rows(auroc, site="west")["value"].isna().all()
    assert set(rows(auroc, site="west")["note"]) == {f"no test row of class {classes[1]}"}
    assert set(rows(auroc, site="mean")[["n", "note"]].itertuples(index=False)) == {(40, "without west")}
    assert (
        set(rows(auroc, site="all").dropna()["n"])
        == set(rows(results.metrics, site="mean", metric="accuracy")["n"])
        == {52}
    )
    assert set(rows(results.comparisons, site="west")["verdict"]) == {"unclear"}
    assert fedstudy.load_model(results.folder / "models/main/local/west").classes == list(classes)
    assert "west has 60 patients and no " in notices(results)


@pytest.mark.slow
def test_the_final_fit_trains_on_every_row_for_the_epochs_that_the_trials_kept(tmp_path):
    training = {"rounds": 20, "local_epochs": 1, "learning_rate": 0.1, "keep_best": "loss"}
    evaluation = {"validation": 0.2, "test_sites": ["west"], "final_fit": True}
    study = write_study(tmp_path, patients(gaps=0), training=training, evaluation=evaluation)
    results = train(study)
    assert results.metrics.equals(train(study, tmp_path / "plain", {"evaluation.final_fit": False}).metrics)
    kept = json.loads((results.folder / "run.json").read_text())["variants"]["main"]["kept_epochs"]
    losses = rows(results.history, method="fedavg", site="all", part="validation").set_index("round").groupby("repeat")
    assert kept["fedavg"]["all"] == losses["value"].idxmin().median() < 20

    from fedstudy.data.cohort.splits import FINAL_FIT

    again = Consortium(study, training__rounds=kept["fedavg"]["all"])
    again.trials = [FINAL_FIT]
    saved = fedstudy.load_model(results.folder / "models/main/fedavg").predictor
    np.testing.assert_array_equal(flat(saved.weights), flat(again.weights("fedavg")))
    assert saved.preprocessing["centre"][0, 0] == pytest.approx(patients(gaps=0)["age"][:200].mean())


def test_a_class_too_rare_for_any_verdict_is_named(tmp_path):
    table = patients()
    table.loc[[0, 150], "outcome"] = "odd"
    results = train(write_study(tmp_path, table, data={"classes": ["no", "yes", "odd"]}))
    assert "No verdict is possible" in notices(results) and set(results.comparisons["verdict"]) == {"unclear"}


def test_with_no_test_rows_models_are_still_saved(tmp_path):
    results = train(write_study(tmp_path, evaluation={"test": 0, "repeats": 1, "classic_tests": True}))
    assert results.metrics.empty and results.comparisons.empty and not results.history.empty
    table = scorable(patients())
    assert roc_auc_score(table["outcome"] == "yes", risk(results, "fedavg", table)) > 0.75
    assert "not compared" in notices(results)


@pytest.mark.slow
def test_a_site_with_no_rows_or_no_test_rows_is_explained(tmp_path):
    table = patients({"north": 80, "south": 60, "pair": 2, "void": 5})
    table.loc[table["hospital"] == "void", "outcome"] = None
    results = train(write_study(tmp_path, table, methods=EVERY_METHOD))
    assert set(results.metrics.loc[results.metrics["site"].isin(["pair", "void"]), "note"]) == {"no test rows"}
    assert "void has no usable record" in notices(results) and "pair has no test rows" in notices(results)
    assert set(rows(results.cohort, statistic="median")["site"]) == {"north", "south"}


@pytest.mark.slow
def test_cutting_the_trials_into_batches_changes_no_estimate(tmp_path, monkeypatch):
    training = {"keep_best": "loss", "patience": 2, "rounds": 8, "local_epochs": 1}
    evaluation = {"repeats": 5, "validation": 0.2, "test_sites": ["west"]}
    study = write_study(tmp_path, methods={"transfer": {}, "fedavg": {}}, training=training, evaluation=evaluation)
    whole = train(study, tmp_path / "whole")
    monkeypatch.setattr("fedstudy.runner.batches.BATCH_BYTES", 1_300_000)
    summary = plan.plan_file(study, {}).summaries[0]
    assert list(map(len, batches(summary, summary.variant.arms["fedavg"]))) == [1, 2, 2]
    cut = train(study, tmp_path / "cut")
    for table in ("metrics", "summary", "comparisons", "history", "curves", "confusion"):
        both = [
            getattr(one, table).drop(columns=["low", "high", "std_error", "p", "p_adjusted"], errors="ignore")
            for one in (cut, whole)
        ]
        pd.testing.assert_frame_equal(*both, rtol=1e-3, atol=1e-3)
    # Influences are found within a batch, so intervals are only about as wide.
    widths = [one.summary["high"] - one.summary["low"] for one in (cut, whole)]
    assert (widths[0] / widths[1]).quantile([0.1, 0.9]).between(0.8, 1.25).all()


def test_each_variant_gives_what_it_would_alone(tmp_path):
    study = write_study(tmp_path, simulate={"by": None, "sites": 2}, methods={"fedavg": {}})
    varied = train(study, tmp_path / "varied", {"vary": {"simulate.sites": [2, 3]}})
    alone = train(study, tmp_path / "alone", {"simulate.sites": 3})
    np.testing.assert_array_equal(rows(varied.metrics, variant="simulate.sites=3")["value"], alone.metrics["value"])
    assert (varied.folder / "models" / "simulate.sites=3" / "fedavg" / "model.json").exists()


def test_users_text_stays_text_and_inside_the_folder(tmp_path):
    names = ["=1+1", "../../up", "NA", "007"]
    source = {"columns": {"hospital": {"map": {"namibia": "NA"}}}}
    table = patients(dict.fromkeys(names, 40)).replace("NA", "namibia")
    results = train(write_study(tmp_path, table, source=source, methods={"@arm": {"type": "local"}, "fedavg": {}}))
    assert set(results.summary["site"]) == {*names, "mean", "all"} and "@arm" in set(results.summary["method"])
    for path in results.folder.glob("*.csv"):
        with path.open(encoding="utf-8") as file:
            assert not [cell for row in csv.reader(file) for cell in row if cell.startswith(("=", "@"))]
    assert len(list((results.folder / "models" / "main" / "@arm").glob("*/model.json"))) == 4


def test_no_patient_id_or_path_is_in_the_folder(known):
    contents = [path.read_bytes() for path in known[0].folder.rglob("*") if path.is_file()]
    assert len(contents) > 20 and not any(b"P00" in content or b"data.csv" in content for content in contents)
