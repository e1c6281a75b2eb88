"""Real sites give what their simulation gives, and say so where they cannot."""

import json

import numpy as np
import pytest
from hospitals import Hospitals, assert_same_numbers, write_sites
from pandas.testing import assert_frame_equal
from studies import every_method, one, patients, rows, train

import fedstudy
from fedstudy.hospital.consent.review import review
from fedstudy.problems import StudyError
from fedstudy.report.page import write_report
from fedstudy.runner.batches import batches

TREES = {"type": "boosting", "trees": 3, "depth": 2}
FOUR = {"north": 120, "south": 80, "west": 70, "east": 60}


@pytest.mark.slow
def test_every_method_gives_the_simulations_numbers(tmp_path):
    methods = every_method(validating=True) | {
        "dart": {"type": "incremental", "cycles": 2, "model": TREES | {"dropout": 0.3}},
        "trees": {"type": "exact", "model": TREES},
        "odds": {"type": "exact", "model": {"type": "logistic", "site_intercepts": True}},
        "matched": {"type": "fedavg", "training": {"balance": {"match": ["age"]}}},
    }
    evaluation = {"repeats": 2, "validation": 0.2, "threshold": "youden", "final_fit": True}
    sites = Hospitals(tmp_path, methods=methods, evaluation=evaluation, training={"keep_best": "auroc"}).approve()
    simulated, deployed = train(sites.study), sites.run()
    assert_same_numbers(simulated, deployed)
    assert_frame_equal(deployed.coefficients, simulated.coefficients, check_exact=True)

    assert set(rows(deployed.metrics, method="pooled")["note"]) == {
        "unavailable on real sites, whose rows cannot be pooled"
    }
    assert rows(deployed.summary, method="pooled")["mean"].isna().all()
    assert "pooled" not in {*deployed.comparisons["method"], *deployed.comparisons["reference"]}
    overall = [rows(run.metrics, method="fedavg", site="all", metric="auroc") for run in (simulated, deployed)]
    assert overall[1]["note"].str.startswith("approximate").all()
    assert 0 < np.abs(overall[0]["value"].to_numpy() - overall[1]["value"].to_numpy()).max() < 0.06

    assert not (deployed.folder / "models/main/local").exists()
    (kept,) = sites.kits["south"].glob("studies/*/models/main/local")
    both = (fedstudy.load_model(home) for home in (kept, simulated.folder / "models/main/local/south"))
    np.testing.assert_array_equal(*(model.predict_proba(tmp_path / "data.csv") for model in both))
    assert not list(sites.kits["south"].glob("studies/*/runs/*/stores"))

    write_report(deployed)
    page = (deployed.folder / "report.html").read_text(encoding="utf-8")
    audit = json.loads((deployed.folder / "run.json").read_text())["audit"]
    assert "Arm pooled is unavailable on real sites" in page and "approximate" in page and audit["west"] in page
    assert "simulated on one machine" not in page and "Sums were <b>not masked</b>" not in page


@pytest.mark.slow
def test_variants_folds_three_classes_a_split_column_and_batches_give_the_same_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr("fedstudy.runner.batches.BATCH_BYTES", 2_000_000)
    table = patients({"north": 150, "South": 120, "west": 90}, classes=("no", "mild", "yes"))
    table["part"] = np.resize(["train", "train", "train", "test"], len(table))
    sites = Hospitals(
        tmp_path,
        table,
        data={"classes": ["no", "mild", "yes"]},
        methods={"local": {}, "fedavg": {"participation": 0.7}},
        evaluation={"repeats": 1, "folds": 2, "seeds": 2},
        variants={"drawn": {}, "fixed": {"data.split": "part", "training.keep_best": "f1"}},
    ).approve()
    simulated, deployed = train(sites.study), sites.run()
    assert len(batches(sites.plan().summaries[0], sites.plan().summaries[0].variant.arms["fedavg"])) > 1
    assert_same_numbers(simulated, deployed)
    assert_frame_equal(deployed.comparisons, simulated.comparisons, check_exact=True)
    assert (
        sites.review("South").draft.approval.site
        == review(sites.kits["South"], "s outh", sites.study, [], tmp_path / "South.toml", None).draft.approval.site
    )


def test_masked_sums_give_the_simulations_figures_for_all_records_but_for_merged_scores(tmp_path):
    methods = {"local": {}, "fedavg": {}, "trees": {"type": "exact", "model": TREES}}
    changes = {"privacy": {"secure_sum": True}, "evaluation": {"repeats": 1}, "explain": {"methods": ["importance"]}}
    sites = Hospitals(tmp_path, methods=methods, policy="require_secure_sum = true", **changes).approve()
    simulated, deployed = train(sites.study), sites.run()
    for table in ("comparisons", "importance"):
        assert_frame_equal(getattr(deployed, table), getattr(simulated, table), check_exact=True)
    merged = deployed.metrics["note"].str.startswith("approximate")
    assert set(deployed.metrics[merged]["site"]) == {"all", "mean"}
    overall = set(deployed.metrics[merged].query("site == 'mean'")["metric"])
    assert overall == {"auprc", "calibration_slope", "calibration_intercept", "observed_expected"}
    assert_frame_equal(deployed.metrics[~merged], simulated.metrics[~merged], check_exact=True)
    for metric, error in (("auroc", 0.05), ("brier", 0.015), ("loss", 0.06)):
        both = (rows(run.summary, site="all", metric=metric)[["mean", "low", "high"]] for run in (deployed, simulated))
        np.testing.assert_allclose(*both, atol=error)


@pytest.mark.slow
def test_a_local_model_is_not_tested_away_from_home(tmp_path):
    methods = {"local": {}, "transfer": {}, "fedavg": {}}
    sites = Hospitals(tmp_path, patients(FOUR), methods=methods, evaluation={"test_sites": ["east"]}).approve()
    simulated, deployed = train(sites.study), sites.run()
    assert_same_numbers(simulated, deployed, without=["local"])
    for site in ("east", "all"):
        away = rows(deployed.metrics, method="local", site=site)
        assert away["value"].isna().all() and away["note"].str.contains("tested only at home").all()
    at_home = [rows(deployed.summary, metric="auroc", site=site).set_index("method")["mean"] for site in list(FOUR)[:3]]
    gains = [each["fedavg"] - each["local"] for each in at_home]
    found = one(deployed.comparisons, site="mean", method="fedavg", reference="local")
    assert found["difference"] == pytest.approx(np.average(gains, weights=[24, 16, 14]))
    write_report(deployed)
    assert "Arm local is unavailable at east" in (deployed.folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_leaving_one_site_out_works_without_local_models(tmp_path):
    methods = {"local": {}, "fedavg": {}, "odds": {"type": "exact", "model": {"type": "logistic"}}}
    evaluation = {"leave_one_site_out": True, "repeats": 1}
    sites = Hospitals(tmp_path, methods=methods, evaluation=evaluation, explain={"methods": ["shap"]}).approve()
    deployed = sites.run()
    assert_same_numbers(train(sites.study), deployed, without=["local"])
    assert set(zip(deployed.comparisons["method"], deployed.comparisons["reference"], strict=True)) == {
        ("odds", "fedavg")
    }
    write_report(deployed)
    assert "Arm local is unavailable" in (deployed.folder / "report.html").read_text(encoding="utf-8")


def test_a_salt_decides_a_sites_splits_and_no_other_sites(tmp_path):
    study = write_sites(tmp_path, methods={"local": {}})
    first, second = train(study).metrics, train(study, tmp_path / "other", {"sites.north.salt": "another"}).metrics
    assert rows(first, site="south").equals(rows(second, site="south"))
    assert (
        rows(first, site="north", metric="loss")["value"] != rows(second, site="north", metric="loss")["value"]
    ).all()


@pytest.mark.slow
def test_a_drawn_salt_is_secret_kept_and_repeats_in_a_simulation(tmp_path):
    sites, sent = Hospitals(tmp_path, methods={"fedavg": {}}), []
    (tmp_path / "north.toml").write_text('path = "north.csv"')
    drawn = [sites.review("north").draft.approval.source.salt for _ in range(2)]
    salt = sites.approve().review("north").draft.approval.source.salt
    assert len({*drawn, salt}) == 3 and salt == sites.approve().review("north").draft.approval.source.salt
    sites.listen = lambda site, request, reply: sent.append(reply)
    assert_same_numbers(train(sites.study, changes={"sites.north.salt": salt}), sites.run())
    assert not any(salt.encode() in reply for reply in sent)


def test_a_simulations_folder_is_not_resumed_across_hospitals(tmp_path):
    sites = Hospitals(tmp_path, methods={"majority": {}}).approve()
    train(sites.study)
    with pytest.raises(StudyError, match="holds a simulation of this study"):
        sites.run(out="out")
