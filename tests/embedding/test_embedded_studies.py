"""Whole studies in which a model for tables is shown embeddings, columns or both."""

import shutil
import threading

import numpy as np
import pandas as pd
import pytest
from consortium import Consortium
from export.test_onnx import metadata, run, session_of
from frozen import COLUMNS, RESNET, VIT, by_predictors, frozen_scans, frozen_tiles, mixed_study, network_file
from images import command
from report.reading import parse, read_page, section, with_class, words
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from studies import one, rows, train

import fedstudy
from fedstudy import StudyError, load_model, load_study
from fedstudy.api.watching import CancelledError, Progress
from fedstudy.draft.demo.generated import PATCH, write_tiles
from fedstudy.draft.init.table_study import draft_study
from fedstudy.export.onnx_models import write_onnx
from fedstudy.models.frozen.embeddings import embeddings_of
from fedstudy.runner.illustration import EMBEDDING
from fedstudy.study.pinning import pinned

RULES = {"min_rows": 10, "min_count": 5, "secure_sum": True}
MLP = {"model": {"type": "mlp", "hidden": []}, "training": {"rounds": 4, "local_epochs": 3, "learning_rate": 0.02}}


def auroc(results, arm, site="mean", metric="auroc"):
    return one(results.summary, method=arm, site=site, metric=metric)["mean"]


def test_each_arm_takes_the_shared_keys_for_what_it_is_shown(tmp_path):
    arms = by_predictors() | {"majority": {}}
    (variant,) = load_study(mixed_study(tmp_path, 0, methods=arms, preprocess={"impute": "mean"})).variants
    written = {name: arm["preprocess"] for name, arm in variant.resolved_arms().items()}
    shown = {name: (own.get("impute"), own["size"], own["embedding"]) for name, own in written.items()}
    name = f"{RESNET}.safetensors"
    expected = {"image": (None, 32, name), "columns": ("mean", None, None), "both": ("mean", 32, name)}
    assert shown == expected | {"majority": (None, 32, None)}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"preprocess.embedding": False}, "set preprocess.embedding"),
        ({"model": {"type": "cnn"}, "methods": {"fedavg": {}}}, "looks at the images themselves"),
        ({"preprocess.predictors": "both", "data.columns": {}}, "has no columns"),
        ({"preprocess.impute": "mean"}, "not for 2D images"),
        ({"methods": {"meta": {}}, "model.l2": 0}, "features of an image are no terms"),
        ({"model": {"type": "naive_bayes"}}, "takes no negative input"),
        ({"methods.exact": {"type": "fedavg", **MLP}, "training.augment": "basic"}, "embedded once"),
        ({"model.splines": ["marker"]}, "shown none"),
        ({"explain.methods": ["shap"]}, "not for these arms"),
        ({"networks.x": {"sha256": "0"}}, "networks.x"),
    ],
)
def test_what_has_no_meaning_is_refused(tmp_path, changes, cause):
    with pytest.raises(StudyError, match=cause):
        load_study(mixed_study(tmp_path, 0), changes)


@pytest.mark.slow
def test_the_exact_fit_is_the_pooled_one_and_scikit_learns_and_its_model_predicts_elsewhere(tmp_path, monkeypatch):
    study = mixed_study(
        tmp_path, 90, methods={"exact": {}, "pooled": {}}, model={"l2": 20}, evaluation={"final_fit": True}
    )
    results, manifest = train(study), tmp_path / "mixed/manifest.csv"
    assert auroc(results, "exact", metric="loss") == pytest.approx(auroc(results, "pooled", metric="loss"), rel=1e-6)
    assert not len(results.coefficients)
    settings, table = pinned(load_study(study)).variants[0].arms["exact"].preprocess, pd.read_csv(manifest)
    images = np.concatenate([site.cohort.records.images for site in Consortium(study).sites.values()])
    inputs = StandardScaler().fit_transform(embeddings_of(np.array(sorted(images, key=lambda one: one.name)), settings))
    expected = LogisticRegression(C=1 / 20, tol=1e-10, max_iter=10_000).fit(inputs, table["ill"]).predict_proba(inputs)

    shutil.copytree(results.folder / "models/main/exact", tmp_path / "elsewhere")
    network_file(tmp_path).unlink()
    monkeypatch.setenv("FEDSTUDY_CACHE", str(tmp_path / "empty"))
    np.testing.assert_allclose(load_model(tmp_path / "elsewhere").predict_proba(manifest), expected, atol=1e-4)
    given = {"given": {"saved": "elsewhere"}}
    tested = train(mixed_study(tmp_path, 0, methods=given, preprocess={"embedding": None}), tmp_path / "tested")
    loss = -np.log(expected[np.arange(90), (table["ill"] == "yes") * 1]).mean()
    assert auroc(tested, "given", "all", "loss") == pytest.approx(loss, rel=1e-4)
    (network,) = (tmp_path / "elsewhere").glob("network-*")
    shutil.copytree(tmp_path / "elsewhere", tmp_path / "cut")
    (tmp_path / "cut" / network.name).write_bytes(network.read_bytes()[:-4] + b"\1\2\3\4")
    with pytest.raises(StudyError, match="missing or damaged"):
        load_model(tmp_path / "cut").predict(manifest)


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    evaluation = {"repeats": 3, "test": 0.4, "reference": ["image", "columns"], "metric": "auroc"}
    explain = {"methods": ["importance", "hirescam"]}
    study = mixed_study(folder, 600, methods=by_predictors(), evaluation=evaluation, explain=explain, privacy=RULES)
    return fedstudy.run(study, folder / "out"), folder / "mixed/manifest.csv"


@pytest.mark.slow
def test_where_the_columns_hold_what_the_image_does_not_the_two_together_beat_either(compared):
    results, _ = compared
    verdicts = rows(results.comparisons, site="mean", method="both").set_index("reference")["verdict"]
    assert verdicts.to_dict() == {"image": "better", "columns": "better"}
    # The outcome's log odds rise by 1.5 for each unit of the marker.
    terms = rows(results.coefficients, method="both", kind="slope").set_index("term")["estimate"]
    assert list(terms.index) == ["marker", "ward=b"] and 1.1 < terms["marker"] < 1.9
    ranked = rows(results.importance, method="both")["feature"].tolist()
    assert set(ranked[:2]) == {"(image)", "marker"} and ranked[2:] == ["ward"]
    page = " ".join((results.folder / "report.html").read_text(encoding="utf-8").split())
    for text in ("turned each image into 96 features", "shown each record’s picture and the clinical predictors"):
        assert text in page


@pytest.mark.slow
def test_the_report_leads_with_what_the_image_adds(compared):
    results, _ = compared
    page, gain = read_page(results), one(results.comparisons, site="mean", method="both", reference="columns")
    assert "This is both (federated)." in words(with_class(page, "quality")[0])
    answer = words(with_class(page, "overall")[0])
    assert answer.startswith("What does the image add, and where? Adding the image beat using the columns alone.")
    assert f"a difference of +{gain['difference']:.3f}" in answer
    assert "for both (federated) and" in words(section(page, "answer")).partition("Other comparisons")[2]


@pytest.mark.slow
def test_the_paper_is_true_of_an_embedding(compared):
    results, _ = compared
    page = read_page(results)
    items = {words(row[0]): words(row) for row in section(page, "checklist").iter("tr")}
    assert RESNET in items["22"] and RESNET in items["24"]
    assert "For image, columns and both, the penalty was chosen in the training rows." in items["26"]
    remark = "Arm image. The saved model has l2 = "
    assert remark in " ".join((results.folder / "report.html").read_text(encoding="utf-8").split())
    assert "That counts only the columns" in words(section(page, "methods"))
    assert "Signed heat maps" in items["31"] and "by size" not in words(section(page, "explanations"))
    assert "predictor parameter" not in words(parse(results.folder / "models/main/image/card.html"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reference", "question", "pair"),
    [("both", "What does the image add", "both columns"), ("image", "What do the columns add", "both image")],
)
def test_the_arm_with_both_is_judged_whichever_is_the_reference(tmp_path, reference, question, pair):
    methods = by_predictors()
    methods["both"]["model"] = {"l2": 1}
    study = mixed_study(tmp_path, 80, methods=methods, evaluation={"reference": reference, "test": 0.5})
    said, (arm, other) = words(section(read_page(fedstudy.run(study, tmp_path / "out")), "answer")), pair.split()
    assert question in said and f"for {arm} (federated) and" in said and f"against {other}:" in said
    assert f"The arms {arm} and {other} also differ in their model, which" in said


@pytest.mark.slow
def test_a_transformers_map_of_one_colour_is_not_called_signed(tmp_path):
    methods, explain = {"exact": {}}, {"methods": ["hirescam"]}
    study = frozen_tiles(tmp_path, 16, network=VIT, model={"l2": 10}, methods=methods, explain=explain)
    results = fedstudy.run(study, tmp_path / "out")
    shown, said = (words(section(read_page(results), name)) for name in ("explanations", "methods"))
    assert "HiResCAM by size" in shown and "shows only where the model looked" in shown
    assert "Signed" not in said and "not which way a patch speaks" in said
    image = next((tmp_path / "tiles").rglob("*.png"))
    command("explain", results.folder / "models/main/exact", image, "--out", tmp_path / "why", "--method", "hirescam")
    evidence = np.load(next((tmp_path / "why").rglob("*.npy")))
    assert evidence.min() * evidence.max() >= 0 and evidence.any()
    assert "shows only where the model looked" in words(parse(next((tmp_path / "why").glob("*.html"))))


@pytest.mark.slow
def test_a_model_of_both_reads_a_manifest_and_is_exported_and_explained(compared, tmp_path):
    (results, manifest), new = compared, tmp_path / "new.csv"
    model, table = load_model(results.folder / "models/main/both"), pd.read_csv(manifest).head(5)
    table["path"] = [manifest.parent / name for name in table["path"]]
    table.loc[1, "marker"], table.loc[2, "marker"] = np.nan, 99
    table.to_csv(new, index=False)
    found = model.predictions(new, None).table
    assert found["filled"][1].startswith("marker = ") and "marker" in found["reason"][2]
    assert found["p_yes"].isna().tolist() == [False, False, True, False, False]
    with pytest.raises(StudyError, match="needs columns beside each image"):
        model.predict(manifest.parent)

    session = session_of(model, tmp_path)
    with model.reading(new, None) as reading:
        feed = {"pixels": model.pixels(reading.parsed).batch(slice(None))}
    feed |= {"marker": table["marker"].to_numpy(float), "ward": table["ward"].to_numpy(object)}
    np.testing.assert_allclose(run(session, feed)["p_yes"], found["p_yes"], atol=1e-4)
    assert set(metadata(session)["inputs"]) == {*COLUMNS, "pixels"}

    table.drop(index=2).to_csv(new, index=False)
    command("explain", results.folder / "models/main/both", new, "--out", tmp_path / "why")
    assert len(pd.read_csv(tmp_path / "why/explanations.csv")) == 4
    command("export", results.folder, "--out", tmp_path / "paper")
    written = {path.relative_to(tmp_path / "paper/models").as_posix() for path in tmp_path.glob("paper/models/*/*")}
    assert written == {"columns/calculator.html", *(f"{arm}/model.onnx" for arm in by_predictors())}


@pytest.mark.slow
def test_other_models_and_methods_learn_from_an_embedding_beside_columns_with_gaps(tmp_path):
    arms = dict.fromkeys(("local", "transfer", "fedavg", "incremental"), MLP)
    models = {
        "trees": {"type": "boosting", "trees": 10, "depth": 2, "bins": 8},
        "bayes": {"type": "naive_bayes", "kind": "gaussian"},
        "splines": {"splines": ["marker"], "l2": 1},
    }
    arms |= {name: {"type": "exact", "model": model} for name, model in models.items()}
    arms["imputed"] = {"type": "exact", "model": {"l2": 1}, "preprocess": {"impute": "multiple", "imputations": 2}}
    arms["curated"] = {
        "type": "exact",
        "model": {"l2": 1},
        "preprocess": {"outliers": "iqr", "encode": "target", "drop_correlated": 0.9},
        "training": {"balance": {"match": ["ward"]}},
    }
    study = mixed_study(tmp_path, 480, methods=arms, preprocess={"predictors": "both"}, privacy=RULES)
    table = pd.read_csv(manifest := tmp_path / "mixed/manifest.csv")
    table.assign(marker=table["marker"].mask(table.index % 10 == 0)).to_csv(manifest, index=False)
    results = train(study)
    # Naive Bayes takes the image's many features for independent, so they outvote the columns.
    assert [name for name in arms if auroc(results, name) < (0.6 if name == "bayes" else 0.72)] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "data", "metric", "least"),
    [
        ("linear", {"outcome": "number", "label": "amount", "classes": None}, "r2", 0.6),
        ("cox", {"outcome": "survival", "label": "died", "time": "days"}, "c_index", 0.68),
    ],
)
def test_other_outcomes_are_learnt(tmp_path, model, data, metric, least):
    changes = {"preprocess": {"predictors": "both"}, "explain": {"methods": ["gradcam"]}}
    study = mixed_study(tmp_path, 200, model={"type": model}, data=data, **changes)
    assert auroc(train(study), "exact", metric=metric) > least


@pytest.mark.slow
def test_under_differential_privacy_nothing_is_fitted_and_each_row_is_bounded(tmp_path):
    privacy = {"dp": {"epsilon": 8, "delta": 1e-4}}
    training = {"rounds": 10, "local_epochs": 3, "learning_rate": 0.05, "batch_size": 32}
    arms = {"fedavg": MLP | {"training": training}}
    results = fedstudy.run(
        frozen_tiles(tmp_path, 160, methods=arms, privacy=privacy, preprocess={"embedding": "resnet18.a1_in1k"}),
        tmp_path / "out",
    )
    model = load_model(results.folder / "models/main/fedavg")
    assert not model.predictor.preprocessing["centre"].any() and (model.predictor.preprocessing["factor"] == 1).all()
    with model.reading(tmp_path / "tiles", None) as reading:
        inputs, pictures = model.inputs(model.features(reading.parsed)), model.pixels(reading.parsed).batch(slice(None))
    np.testing.assert_allclose((inputs**2).mean(axis=1), 1, rtol=1e-5)
    assert auroc(results, "fedavg", "holdout") > 0.8
    found = run(session_of(model, tmp_path), {"pixels": pictures})["p_brown"]
    np.testing.assert_allclose(found, model.predict(tmp_path / "tiles")["p_brown"], atol=1e-3)
    assert "features were scaled by themselves" in (results.folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "size", "model", "methods"),
    [
        (f"{RESNET}.safetensors", 224, {"type": "boosting", "l2": None, "trees": 10, "bins": 8}, ["hirescam"]),
        ("resnet18.a1_in1k", 224, {"l2": 10}, ["gradcam"]),
        ("vit_small_patch14_dinov2.lvd142m", 70, {"l2": 10}, ["gradcam", "hirescam"]),
    ],
)
def test_heat_maps_point_at_the_patch(tmp_path, network, size, model, methods):
    study = frozen_tiles(tmp_path, 20, model=model, preprocess={"embedding": network, "size": size})
    saved, corners = train(study).folder / "models/main/exact", write_tiles(tmp_path / "new", 4, 1, seed=1)
    for method in methods:
        command("explain", saved, tmp_path / "new", "--out", tmp_path / method, "--method", method)
        inside, outside = [], []
        for row in pd.read_csv(tmp_path / method / "explanations.csv").itertuples():
            evidence, patch = np.load(tmp_path / method / row.map), np.zeros((size, size), dtype=bool)
            x, y, side = (round(length * size / 64) for length in (*corners[tmp_path / "new" / row.id], PATCH))
            patch[y : y + side, x : x + side] = True
            inside.append(evidence[patch].mean()), outside.append(np.abs(evidence[~patch]).mean())
        assert min(inside) > 0 and np.mean(inside) > 2 * np.mean(outside), (method, inside, outside)


@pytest.mark.slow
def test_lime_finds_the_patch_through_an_embedding(tmp_path):
    saved = train(frozen_tiles(tmp_path, 24, model={"l2": 10}, preprocess={"size": 64})).folder / "models/main/exact"
    ((path, (x, y)),) = write_tiles(tmp_path / "new", 1, 1, seed=1).items()
    command("explain", saved, path, "--out", tmp_path / "why", "--method", "lime")
    (row,) = pd.read_csv(tmp_path / "why/explanations.csv").itertuples()
    assert np.hypot(row.peak_x - x - PATCH / 2, row.peak_y - y - PATCH / 2) < PATCH


@pytest.mark.slow
@pytest.mark.parametrize("in_3d", [False, True])
def test_scans_are_learnt_from_and_explained(tmp_path, in_3d):
    import SimpleITK
    import torch

    from fedstudy.models.imaging.resnet3d import Resnet3d

    preprocess = {"spacing": 2, "slices": 3}
    if in_3d:
        torch.manual_seed(0)
        torch.save(Resnet3d().backbone(0).module.state_dict(), tmp_path / "3d.pth")
        preprocess = {"spacing": 2.5, "embedding": "3d.pth", "size": None}
    changes = {"evaluation": {"repeats": 2, "test": 0.3}, "simulate": {"holdout": None}, "model": {"l2": 10}}
    study = frozen_scans(tmp_path, 20, preprocess=preprocess, explain={"methods": ["gradcam"]}, **changes)
    results = train(study)
    assert auroc(results, "exact", "all") > 0.65  # the networks' weights are random
    pd.read_csv(tmp_path / "phantoms/manifest.csv").head(1).to_csv(first := tmp_path / "phantoms/one.csv", index=False)
    command("explain", saved := results.folder / "models/main/exact", first, "--out", tmp_path / "why")
    files = next(tmp_path.glob("why/pictures/*.nii.gz")), first.with_name("P000_mask.nii.gz")
    evidence, mask = (np.abs(SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(file))) for file in files)
    assert evidence[mask > 0].mean() > 5 * evidence[mask == 0].mean()
    with pytest.raises(StudyError, match="which ONNX cannot hold"):
        write_onnx(load_model(saved), tmp_path / "model.onnx")


@pytest.mark.slow
def test_embedding_shows_progress_and_a_cancelled_run_resumes_to_the_same_numbers(tmp_path):
    study, cancel, shares = frozen_tiles(tmp_path / "stopped", 40, model={"l2": 10}), threading.Event(), []

    def watch(event):
        if isinstance(event, Progress) and event.arm == EMBEDDING:
            shares.append(event.done)
            if event.done == 0.5:
                cancel.set()

    with pytest.raises(CancelledError):
        fedstudy.run(study, tmp_path / "out", on_event=watch, cancel=cancel)
    assert shares == [at / 20 for at in range(11)]
    whole = train(frozen_tiles(tmp_path / "whole", 40, model={"l2": 10}))
    pd.testing.assert_frame_equal(train(study, tmp_path / "out").metrics, whole.metrics, check_exact=True)


@pytest.mark.slow
def test_without_a_gpu_init_drafts_an_embedding_and_the_draft_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("fedstudy.draft.init.image_study.has_gpu", lambda: False)
    write_tiles(tmp_path / "tiles", 90, 1)
    text = draft_study([tmp_path / "tiles"], None, study := tmp_path / "study.toml", patient_pattern=r"^P\d+").text
    study.write_text(text.replace("# fedavg = ", "fedavg = "), encoding="utf-8")
    arms = load_study(study).variants[0].arms
    assert [(arm.model.type, arm.preprocess.size) for arm in arms.values()] == [("logistic", 70)] * 3 + [("cnn", 70)]
    study.write_text(text, encoding="utf-8")
    small = {"preprocess.embedding": str(network_file(tmp_path)), "evaluation.repeats": 1}
    assert auroc(train(study, changes=small), "exact") > 0.9
