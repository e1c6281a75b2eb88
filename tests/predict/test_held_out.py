"""A site's own test predictions give its metrics back, and are nowhere else."""

import threading

import numpy as np
import pandas as pd
import pytest
from eavesdropping import Processes
from hospitals import Hospitals
from images import tile_study
from pandas.testing import assert_frame_equal
from sklearn import metrics as sk
from studies import arm, fedstudy, patients, rows, scorable, write_study

from fedstudy import StudyError, load_model, load_results, run
from fedstudy.api import CancelledError, Progress
from fedstudy.hospital.consent.approval_text import disclosure
from fedstudy.runner.planning.plan import plan_file
from fedstudy.runner.variant_run import run_plan
from fedstudy.testing.sample_study import OUTCOMES, with_outcome

TRIAL = ["variant", "site", "method", "repeat", "fold", "seed"]
LOGISTIC = {"local": arm("local", "logistic"), "exact": arm("exact", "logistic")}


def c_index(table):
    """Harrell's, pair by pair."""
    time, event = table["time"].to_numpy(), (table["observed"] == "event").to_numpy()
    pairs = event[:, None] & ((time[:, None] < time) | ((time[:, None] == time) & ~event))
    hazard = table["relative_hazard"].to_numpy()
    return ((np.sign(hazard[:, None] - hazard)[pairs] + 1) / 2).mean()


def accuracy(table):
    return sk.accuracy_score(table["observed"], table["predicted"])


RECOMPUTED = {
    "class": {
        # Risks near 1 are rounded to a tie, and their odds are not.
        "auroc": lambda table: sk.roc_auc_score(table["observed"] == "yes", table["p_yes"] / (table["p_no"] + 1e-300)),
        "brier": lambda table: sk.brier_score_loss(table["observed"] == "yes", table["p_yes"]),
        "accuracy": accuracy,
    },
    "survival": {"c_index": c_index},
    "number": {"r2": lambda table: sk.r2_score(table["observed"], table["predicted"])},
    "count": {"deviance": lambda table: sk.mean_poisson_deviance(table["observed"], table["expected"])},
    "ordinal": {
        "loss": lambda table: sk.log_loss(table["observed"], table[["p_high", "p_low", "p_middle"]]),
    },
}
REGRESSIONS = {"class": "logistic", "survival": "cox", "number": "linear", "count": "poisson", "ordinal": "ordinal"}


def read(*folders):
    return pd.concat([pd.read_csv(path) for folder in folders for path in sorted(folder.rglob("*.csv"))])


def simulated(study, progress=lambda *_: None):
    run_plan(plan_file(study, {}), study.parent / "out", progress, predictions=study.parent / "private")
    return load_results(study.parent / "out"), read(study.parent / "private")


def assert_give_the_metrics(table, results, recomputed=RECOMPUTED["class"]):
    """Every value that a site shows. With several models, it is the mean of theirs."""
    assert not table.duplicated([*TRIAL, "model", "row" if "row" in table else "image"]).any()
    for metric, compute in recomputed.items():
        shown = rows(results.metrics, metric=metric).query("site not in ['mean', 'all']").dropna(subset="value")
        expected = shown.set_index(TRIAL)["value"]
        found = table.groupby([*TRIAL, "model"]).apply(compute).groupby(TRIAL).mean()
        assert len(expected) > 0
        np.testing.assert_allclose(found[expected.index], expected, rtol=1e-6)


def holding(folder, *texts):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if any(text.encode() in path.read_bytes() for text in texts)]


@pytest.mark.parametrize("kind", RECOMPUTED)
@pytest.mark.slow
def test_each_outcomes_predictions_give_its_metrics_and_are_those_of_predict(tmp_path, kind):
    table = with_outcome(patients(), kind)
    methods = {name: arm(name, REGRESSIONS[kind]) for name in ("local", "exact")}
    if kind == "survival":  # a baseline for each site would not be the saved model's
        methods["exact"]["model"]["baseline"] = "shared"
    evaluation = {"repeats": 2, "test": 0.3, "horizons": [12] if kind == "survival" else None}
    results, found = simulated(
        write_study(tmp_path, table, data=OUTCOMES[kind], methods=methods, evaluation=evaluation)
    )
    assert_give_the_metrics(found, results, RECOMPUTED[kind])

    # A spreadsheet's first patient is in row 2.
    own = table.iloc[found["row"] - 2]
    for column, origin in {"patient": "patient", "site": "hospital", "observed": "outcome", "time": "time"}.items():
        assert origin not in own or found[column].tolist() == own[origin].tolist()
    predicted = load_model(results.folder / "models/main/exact").predict(scorable(table)).set_index("id")
    first = rows(found, method="exact", repeat=0).set_index("patient").rename_axis("id")
    both, columns = first.index.intersection(predicted.index), predicted.columns.drop(["filled", "reason"])
    assert len(both) > 70 and first.columns[-len(columns) :].tolist() == columns.tolist()
    assert_frame_equal(first.loc[both, columns], predicted.loc[both, columns], rtol=1e-5, check_dtype=False)
    assert holding(results.folder, "P00") == []


def test_risks_by_a_sites_own_baseline_give_its_brier_score(tmp_path):
    table = with_outcome(patients({"north": 200, "south": 150, "west": 150}), "survival")
    # With nobody censored by the horizon, every record has the same weight.
    table = table[(table["outcome"] != "censored") | (table["time"] > 12)]
    keys = {"methods": {"exact": arm("exact", "cox")}, "evaluation": {"repeats": 2, "horizons": [12]}}
    results, found = simulated(write_study(tmp_path, table, data=OUTCOMES["survival"], **keys))

    def brier(own):
        return sk.brier_score_loss((own["observed"] == "event") & (own["time"] <= 12), own["risk_12"])

    assert_give_the_metrics(found, results, {"brier_12": brier})


PRINTED = {"type": "given", "intercept": -6.0, "coefficients": {"age": 0.1}, "fill": {"age": 60}}
DESIGNS = {
    "left out": {"evaluation": {"repeats": 1, "leave_one_site_out": True}},
    "folds and seeds": {"evaluation": {"repeats": 1, "folds": 2, "seeds": 2, "final_fit": True}},
    "dealt": {"simulate": {"by": None, "sites": 2, "holdout": 0.3}, "evaluation": {"repeats": 1, "test": 0}},
    "variants": {"vary": {"seed": [1, 2]}, "evaluation": {"repeats": 1, "threshold": "youden", "validation": 0.3}},
    "networks": {"methods": {"pooled": {}, "fedavg": {}}, "evaluation": {"repeats": 2}},
    "given": {"methods": {"printed": PRINTED}, "evaluation": {"repeats": None}},
    "candidates": {
        "select": {"method": "exact", "over": {"preprocess.scale": ["minmax", "standard"]}},
        "evaluation": {"repeats": 1, "validation": 0.3},
    },
    "nested": {
        "select": {"method": "exact", "over": {"preprocess.scale": ["minmax", "standard"]}},
        "evaluation": {"repeats": 1, "validation": 0.3, "leave_one_site_out": True},
    },
}


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.slow
def test_each_design_gives_its_metrics_for_patients_with_several_records(tmp_path, design):
    table = patients()
    table["patient"] = [f"P{row // 2:05}" for row in range(len(table))]
    results, found = simulated(write_study(tmp_path, table, **{"methods": LOGISTIC} | DESIGNS[design]))
    assert_give_the_metrics(found, results)
    assert found["patient"].tolist() == table["patient"][found["row"] - 2].tolist()
    if design == "left out":
        assert found.groupby("method").size().to_dict() == {"exact": len(table), "local": 2 * len(table)}


@pytest.mark.slow
def test_images_are_named_as_predict_names_them(tmp_path):
    results, found = simulated(tile_study(tmp_path))
    assert_give_the_metrics(found, results, {"accuracy": accuracy})
    predicted = load_model(results.folder / "models/main/fedavg").predict(tmp_path / "tiles").set_index("id")
    np.testing.assert_allclose(found["p_brown"].astype(float), predicted["p_brown"][found["image"]], atol=1e-5)
    assert all(f"{row.observed}/{row.patient}" in row.image for row in found.itertuples())


def test_ids_stay_text_and_a_site_of_one_patient_has_no_rows(tmp_path):
    table = patients({"north": 120, "=south": 100, "tiny": 1})
    table["patient"] = [f"=A{row}" if row % 2 else f"{row:05}" for row in range(len(table))]
    simulated(write_study(tmp_path, table, methods={"exact": LOGISTIC["exact"]}))
    found = pd.read_csv(tmp_path / "private/main/=south.csv", dtype=str)
    assert set(found["site"]) == {"'=south"} and set(found["patient"].str[:2]) == {"'=", "00"}
    assert pd.read_csv(tmp_path / "private/main/tiny.csv").empty


def stopped(study, out, **options):
    cancel = threading.Event()

    def watch(event):
        if isinstance(event, Progress) and event.arm == "exact":
            cancel.set()

    with pytest.raises(CancelledError):
        run(study, out, on_event=watch, cancel=cancel, **options)


def test_a_resumed_simulation_has_all_its_predictions_or_is_refused(tmp_path):
    study = write_study(tmp_path, methods=LOGISTIC, evaluation={"repeats": 1})
    out, private = tmp_path / "out", tmp_path / "private"
    stopped(study, out, predictions=private)
    for _ in range(2):
        results, found = simulated(study)
        assert_give_the_metrics(found, results)
    assert {path.name for path in private.iterdir()} == {".gitignore", "PATIENT-DATA.txt", "main"}
    with pytest.raises(StudyError, match="was done without writing predictions"):
        run(study, out, predictions=tmp_path / "later")

    stopped(study, tmp_path / "gap", predictions=tmp_path / "gappy")
    stopped(study, tmp_path / "gap")
    with pytest.raises(StudyError, match="was done without writing predictions"):
        run(study, tmp_path / "gap", predictions=tmp_path / "gappy")
    with pytest.raises(StudyError, match="holds other files, or another run's"):
        run(study, tmp_path / "other", predictions=private, changes={"seed": 1})


def test_predictions_go_neither_into_the_results_nor_to_a_hub(tmp_path):
    study = write_study(tmp_path, methods=LOGISTIC)
    for folder in ("out", "out/private", "."):
        with pytest.raises(StudyError, match="Predictions are patient data"):
            run(study, tmp_path / "out", predictions=tmp_path / folder)
    done = fedstudy("run", study, "--hub", "hub", "--predictions", "private", cwd=tmp_path)
    assert done.returncode and "never reach the hub" in done.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"data.csv", "study.toml"}


def keeping(sites, *names):
    for name in names:
        sites.review(name, predictions=True).draft.give(sites.kits[name])


@pytest.mark.parametrize("left_out", [False, True])
@pytest.mark.slow
def test_a_real_site_writes_its_own_and_the_hub_hears_the_same_bytes(tmp_path, left_out):
    table, heard = patients({"north": 200, "south": 150, "west": 150}), {}
    keys = {"methods": LOGISTIC, "evaluation": {"repeats": 1, "leave_one_site_out": left_out}}
    for name in ("plain", "keeping"):
        sites, heard[name] = Hospitals(tmp_path / name, table, **keys).approve(), []
        sites.listen = lambda site, request, reply, own=heard[name]: own.append(reply)
        keeping(sites, *["north"] * (name == "keeping"))
        results = sites.run()
    # Masked sums differ from run to run, and are as long as ever.
    assert list(map(len, heard["plain"])) == list(map(len, heard["keeping"]))
    scores = ([reply for reply in own if b"thresholds" in reply] for own in heard.values())
    assert next(scores) == next(scores) != []

    (path,) = tmp_path.glob("*/kits/*/studies/*/predictions/*/*/*")
    assert path.is_relative_to(sites.kits["north"]) and holding(results.folder, "P00") == []
    found = pd.read_csv(path)
    assert set(found["method"]) == ({"exact"} if left_out else {"exact", "local"})
    results.tables["metrics"] = rows(results.metrics, site="north")
    assert_give_the_metrics(found, results)
    assert str(path.parent.parent) in " ".join(sites.told) and ("trials of local" in " ".join(sites.told)) == left_out
    assert "predictions" in disclosure(sites.review("north", predictions=True))["What never leaves"][-1]
    assert "Test predictions are no longer written here." in disclosure(sites.review("north"))["What has changed"]


def test_a_site_that_withholds_its_results_still_has_its_own_true_outcomes(tmp_path):
    table = with_outcome(patients({"north": 200, "south": 150, "west": 150, "small": 20}), "number")
    table.loc[table["hospital"] == "small", "outcome"] += np.array([50_000, *[0] * 19])
    keys = {"data": OUTCOMES["number"], "methods": {"exact": arm("exact", "linear")}, "evaluation": {"repeats": 20}}
    sites = Hospitals(tmp_path, table, **keys).approve()
    keeping(sites, "small")
    assert rows(sites.run().metrics, site="small")["value"].isna().all()
    found = read(sites.kits["small"])
    assert found["observed"].tolist() == table.set_index("patient")["outcome"][found["patient"]].tolist()
    assert len(found) == 80 and found["observed"].max() > 50_000


def test_a_site_that_asks_part_way_through_a_run_is_told_what_it_lacks(tmp_path):
    sites = Hospitals(tmp_path, methods=LOGISTIC, evaluation={"repeats": 1}).approve()

    def progress(variant, name, done):
        if (name, done) == ("local", 1):
            keeping(sites, "north")

    run_plan(sites.plan(), tmp_path / "out", progress)
    assert set(read(sites.kits["north"])["method"]) == {"exact"}
    assert "They lack some or all trials of local." in " ".join(sites.told)


@pytest.mark.slow
def test_across_processes_nothing_of_them_is_at_the_hub(tmp_path):
    with Processes.started(tmp_path / "net") as sites:
        sites.prepare(tmp_path, patients({"north": 200, "south": 150, "west": 150}), "", methods=LOGISTIC)
        for site, kit in sites.kits.items():
            source = tmp_path / f"{site}.toml"
            done = fedstudy("site", "approve", kit, sites.study, "--source", source, "--predictions", "--yes")
            assert done.returncode == 0, done.stderr
        results = run(sites.study, tmp_path / "out", hub=sites.network.folder)
    found = read(*sites.kits.values())
    assert_give_the_metrics(found, results)
    telling = found["patient"].tolist() + [repr(risk)[:14] for risk in found["p_yes"][:50]]
    held = holding(results.folder, *telling) + holding(sites.network.folder, *telling)
    assert sorted(path.name for path in held) == ["north.csv", "south.csv", "west.csv"]
    assert all(any(path.is_relative_to(kit / "studies") for kit in sites.kits.values()) for path in held)
