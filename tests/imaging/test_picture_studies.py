"""Whole studies on generated tiles, whose class is a planted patch."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from consortium import Consortium, flat
from images import command, follow_tutorial, tile_study
from PIL import Image
from studies import one, rows, train

import fedstudy
from fedstudy.data.records import Part
from fedstudy.draft.demo.generated import PATCH, write_tiles
from fedstudy.models.imaging.cnn import Cnn
from fedstudy.problems import StudyError
from fedstudy.runner.planning.notices import notices
from fedstudy.runner.planning.plan import plan_file
from fedstudy.runner.variant_run import run_plan
from fedstudy.study.catalogue import METHODS

SGD = {"training": {"optimizer": "sgd", "learning_rate": 0.05}}
ARMS = {
    name: {"scaffold": SGD, "fedopt": {"server_rate": 0.005}, "ensemble": {"epochs": 1, "freeze": 2}}.get(name, {})
    for name, kind in METHODS.items()
    if issubclass(Cnn, kind.needs)
}


def test_a_study_learns_reports_and_saves_a_model_that_points_at_the_patch(tmp_path):
    training = {"rounds": 3, "local_epochs": 2, "augment": "basic"}
    study = tile_study(tmp_path, 60, 3, training=training, explain={"methods": ["gradcam"]}, preprocess={"size": 64})
    results = fedstudy.run(study, tmp_path / "out")
    assert one(results.summary, method="fedavg", site="holdout", metric="auroc")["mean"] > 0.95
    page = (results.folder / "report.html").read_text(encoding="utf-8")
    assert "heat maps were drawn by XGrad-CAM on the network’s deepest" in page and "by Grad-CAM" not in page
    corners = write_tiles(tmp_path / "new", 6, 1, seed=1)
    command("explain", results.folder / "models/main/fedavg", tmp_path / "new", "--out", tmp_path / "why")
    table = pd.read_csv(tmp_path / "why" / "explanations.csv")
    assert table["predicted"].tolist() == ["blue"] * 3 + ["brown"] * 3
    for row in table.itertuples():
        (x, y), evidence = corners[tmp_path / "new" / row.id], np.load(tmp_path / "why" / row.map)
        assert evidence[y : y + PATCH, x : x + PATCH].mean() > np.abs(evidence).mean()


@pytest.fixture(scope="module")
def every_method(tmp_path_factory):
    folder = tmp_path_factory.mktemp("methods")
    training = {"rounds": 3, "local_epochs": 2, "keep_best": "loss", "keep_best_local": "loss", "augment": "basic"}
    study = tile_study(
        folder, 60, 3, methods=ARMS, training=training, privacy={"secure_sum": True}, evaluation={"validation": 0.2}
    )
    return train(study), Consortium(study).sites["holdout"].cohort.records


@pytest.mark.parametrize("name", ARMS)
@pytest.mark.slow
def test_every_method_learns_and_its_saved_model_gives_the_reported_result(every_method, tmp_path, name):
    results, tested = every_method
    auroc = one(results.summary, method=name, site="holdout", metric="auroc")["mean"]
    assert auroc == 0.5 if name == "majority" else auroc > 0.8
    pd.DataFrame({"path": [image.files.image for image in tested.images]}).to_csv(tmp_path / "list.csv", index=False)
    home, losses = results.folder / "models" / "main" / name, []
    for card in home.glob("model.json" if METHODS[name].personalises else "**/model.json"):
        risks = fedstudy.load_model(card.parent).predict_proba(tmp_path / "list.csv")
        losses.append(-np.log(risks[np.arange(len(risks)), tested.labels]).mean())
    assert np.mean(losses) == pytest.approx(
        one(results.metrics, method=name, site="holdout", metric="loss")["value"], rel=1e-4
    )


@pytest.mark.slow
def test_no_fit_depends_on_test_images_a_repeated_task_or_masks(tmp_path):
    changes = {
        "methods": {name: ARMS[name] for name in ("local", "fedavg", "ensemble")},
        "model": {"head": [8], "dropout": 0.3},
        "training": {"augment": "histology", "keep_best": "accuracy"},
        "preprocess": {"normalise": "macenko"},
    }
    sites = Consortium(tile_study(tmp_path / "a", **changes))
    before = sites.fitted_bytes()
    study = tile_study(tmp_path / "b", **changes)
    for image in sites.sites["holdout"].rows(sites.trials[0], Part.TEST).images:
        noise = np.random.default_rng(image.slot).integers(256, size=(40, 50, 3), dtype=np.uint8)
        Image.fromarray(noise).save(tmp_path / "b" / image.files.image.relative_to(tmp_path / "a"))
    twice = Consortium(study)
    twice.tap(lambda site, request, reply: twice.sites[site].handle(request))
    assert [key for key, fitted in twice.fitted_bytes().items() if fitted != before[key]] == []
    masked = Consortium(study, work="masked", privacy__secure_sum=True).weights("fedavg")
    np.testing.assert_allclose(flat(masked), flat(sites.weights("fedavg")), rtol=0, atol=1e-7)


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_numbers_unless_its_weights_file_changed(tmp_path):
    import timm
    import torch

    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "w.pth")
    changes = {"methods": {"pooled": {}, "fedavg": {}}, "training": {"rounds": 3, "augment": "basic"}}
    study = tile_study(tmp_path, model={"weights": "w.pth", "dropout": 0.2}, **changes)
    for arm in ("pooled", "fedavg"):

        def stop(variant, name, done, arm=arm):
            if name == arm and done > 0.5:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            run_plan(plan_file(study, {}), tmp_path / "broken", stop)
    resumed, whole = train(study, tmp_path / "broken"), train(study)
    pd.testing.assert_frame_equal(resumed.history, whole.history, check_exact=True)
    pd.testing.assert_frame_equal(resumed.metrics, whole.metrics, check_exact=True)
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "w.pth")
    with pytest.raises(StudyError, match=r"weights in w\.pth have changed"):
        train(study)


@pytest.mark.slow
def test_differential_privacy_trains_the_head_of_a_frozen_backbone(tmp_path):
    study = tile_study(
        tmp_path,
        600,
        1,
        model={"name": "resnet18.a1_in1k", "weights": "pretrained", "freeze": 4},
        training={"rounds": 2, "local_epochs": 20, "batch_size": 250, "learning_rate": 0.01},
        simulate={"sites": 1, "holdout": 100},
        evaluation={"validation": None},
        privacy={"dp": {"epsilon": 8.0}},
    )
    results = train(study)
    assert 7.9 < results.privacy["epsilon"].item() <= 8
    assert one(results.summary, site="holdout", metric="auroc")["mean"] > 0.8


def test_private_noise_depends_on_the_images_and_repeats_with_augmentation(tmp_path):
    changes = {
        "model": {"freeze": 4, "dropout": 0.2},
        "training": {"augment": "basic"},
        "privacy": {"dp": {"epsilon": 0.5}},
    }
    study = tile_study(tmp_path, simulate={"sites": 1}, source={"patient_pattern": r"^P\d+_\d"}, **changes)
    first, again = (Consortium(study, work=work) for work in ("a", "b"))
    weights = first.weights("fedavg")["head.out.weight"]
    assert (weights == again.weights("fedavg")["head.out.weight"]).all()
    # The same noise on two data sets could be subtracted away. So much noise decides the sign of nearly every step.
    Image.new("RGB", (9, 9)).save(first.training_rows("site1").images[0].files.image)
    other = Consortium(study, work="c").weights("fedavg")["head.out.weight"]
    assert np.abs(other - weights).mean() > 0.003


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    follow_tutorial("tutorials/pictures.md", folder)
    return folder / "tiles-demo", write_tiles(folder / "new", 10, 1, seed=1), folder / "new"


@pytest.mark.slow
def test_the_demo_learns_and_its_report_has_its_pictures(demo):
    folder = demo[0]
    assert one(pd.read_csv(folder / "summary.csv"), method="fedavg", site="mean", metric="accuracy")["mean"] > 0.95
    page = (folder / "report.html").read_text(encoding="utf-8")
    for words in (
        "Classes at each site",
        "<h3>Samples<",
        "Grad-CAM",
        "HiResCAM",
        "LIME: kept",
        "Hits",
        "Validation accuracy",
    ):
        assert words in page
    assert page.count("data:image/png") == len(list(folder.glob("pictures/**/*.png"))) > 60
    stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.suffix in (".json", ".csv", ".html"))
    assert b"P007" not in stored.replace(page.encode(), b"") and str(folder).encode() not in stored


@pytest.mark.slow
def test_the_report_can_be_rebuilt_without_the_pictures(demo, tmp_path):
    shutil.copytree(demo[0], tmp_path / "shared", ignore=shutil.ignore_patterns("pictures", "tiles", "models"))
    command("report", tmp_path / "shared")
    assert "data:image/png" not in (tmp_path / "shared" / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("method", ["gradcam", "hirescam", "lime"])
@pytest.mark.slow
def test_each_explanation_points_at_the_patch(demo, tmp_path, method):
    folder, corners, new = demo
    shutil.copytree(new, tmp_path / "new", ignore=shutil.ignore_patterns("P00[2-9]*" if method == "lime" else ""))
    model = folder / "models" / "main" / "fedavg"
    command("explain", model, tmp_path / "new", "--out", tmp_path / "out", "--method", method)
    table = pd.read_csv(tmp_path / "out" / "explanations.csv")
    assert len(table) == (2 if method == "lime" else 10)
    for row in table.itertuples():
        (x, y), evidence = corners[new / row.id], np.load(tmp_path / "out" / row.map)
        assert x <= row.peak_x < x + PATCH and y <= row.peak_y < y + PATCH
        assert evidence[y : y + PATCH, x : x + PATCH].mean() > 2 * np.abs(evidence).mean()
        assert (tmp_path / "out" / row.picture).exists() and row.predicted == row.id.split("/")[0]


@pytest.mark.slow
def test_predict_takes_a_folder_a_manifest_or_one_file(demo, tmp_path):
    model, new = demo[0] / "models" / "main" / "fedavg", demo[2]

    def predicted(data):
        command("predict", model, data, "--out", tmp_path / "out.csv", "--device", "cpu")
        return pd.read_csv(tmp_path / "out.csv")

    whole = predicted(new)
    assert list(whole) == ["id", "predicted", "p_blue", "p_brown"]
    assert whole["id"].tolist() == sorted(path.relative_to(new).as_posix() for path in demo[1])
    assert (whole["predicted"] == whole["id"].str.split("/").str[0]).all()
    shutil.copytree(new, tmp_path / "new")
    whole["id"][::-1].rename("path").to_csv(tmp_path / "new" / "list.csv", index=False)
    pd.testing.assert_frame_equal(
        predicted(tmp_path / "new" / "list.csv"), whole[::-1].reset_index(drop=True), atol=1e-5
    )
    alone = predicted(new / whole["id"][3])
    assert alone["id"][0] == "P006_0.png" and alone["p_blue"][0] == pytest.approx(whole["p_blue"][3], abs=1e-5)

    (tmp_path / "new" / "blue" / "cut.png").write_bytes(b"\x89PNG")
    with pytest.raises(StudyError, match=r"blue/cut\.png"):
        predicted(tmp_path / "new")
    with pytest.raises(StudyError, match="no device cuda:99"):
        command("predict", model, new, "--device", "cuda:99")


@pytest.mark.slow
def test_explain_replaces_only_its_own_pictures_and_names_files_that_it_passes_over(demo, tmp_path):
    model, out = demo[0] / "models" / "main" / "fedavg", tmp_path / "out"
    shutil.copy(next(iter(demo[1])), tmp_path / "a.png")
    shutil.copy(tmp_path / "a.png", tmp_path / "b.png.bak")
    with pytest.warns(UserWarning, match=r"passed over 1 file of other kinds: b\.png\.bak"):
        assert len(fedstudy.load_model(model).predict_proba(tmp_path)) == 1
    command("explain", model, tmp_path / "a.png", "--out", out)
    with pytest.raises(StudyError, match="holds images that are to be explained"):
        command("explain", model, out / "pictures" / "1.png", "--out", out)
    (out / "pictures" / "notes.txt").write_text("mine")
    with pytest.raises(StudyError, match=r"holds other files: notes\.txt"):
        command("explain", model, tmp_path / "a.png", "--out", out)
    assert {"1.png", "notes.txt"} < {path.name for path in (out / "pictures").iterdir()}


@pytest.mark.slow
def test_a_candidate_too_large_for_the_studys_own_size_is_compared_but_cannot_win(tmp_path):
    select = {"over": {"model.name": ["densenet121", "test_resnet"]}, "set": {"preprocess.size": 32}}
    study = tile_study(
        tmp_path, 12, 1, select=select, preprocess={"size": 16}, simulate={"sites": 1}, model={"freeze": 4}
    )
    assert any("densenet121 is tried, but cannot win" in one.text for one in notices(plan_file(study, {}).summaries[0]))
    table = train(study).selection
    assert table["chosen"].tolist() == [0, 1] and table["note"][0].startswith("16 pixels is too small")
    with pytest.raises(StudyError, match="16 pixels is too small"):
        plan_file(study, {"select.over": {"model.name": ["densenet121", "vgg16"]}})


@pytest.mark.slow
def test_a_selection_among_networks_and_the_number_of_sites_are_in_the_report(tmp_path):
    select = {
        "method": "pooled",
        "over": {"model.name": ["test_resnet", "test_convnext"]},
        "set": {"preprocess.size": 40},
    }
    study = tile_study(
        tmp_path, select=select, vary={"simulate.sites": [2, 3]}, explain={"methods": ["lime"], "samples": 50}
    )
    results = fedstudy.run(study, tmp_path / "out")
    page = (results.folder / "report.html").read_text(encoding="utf-8")
    assert "Accuracy against the number of sites" in page and "pooled, the winner of selection stage 1" in page
    for variant in ("simulate.sites=2", "simulate.sites=3"):
        winner = rows(results.selection, variant=variant, chosen=1)["candidate"].item().removeprefix("model.name=")
        cards = [
            json.loads((results.folder / home / "model.json").read_bytes())
            for home in (f"models/{variant}/fedavg", f"selected/{variant}/stage1/pooled")
        ]
        assert [(card["model"]["name"], card["preprocess"]["size"]) for card in cards] == [(winner, 32), (winner, 40)]


@pytest.mark.slow
@pytest.mark.parametrize("pattern", [None, r"^P\d+"])
def test_pictures_without_their_patients_are_the_first_screens_doubt(tmp_path, pattern):
    study = tile_study(tmp_path, source={"patient_pattern": pattern}, explain={"methods": []})
    page = (fedstudy.run(study, tmp_path / "out").folder / "report.html").read_text(encoding="utf-8")
    first_screen = page.partition("What should make me doubt this?")[2].partition("</ul>")[0]
    assert ("the test flatters" in first_screen) == (pattern is None)
