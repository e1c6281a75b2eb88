"""Whole studies on generated scans."""

import nibabel
import numpy as np
import pandas as pd
import pytest
from consortium import Consortium
from images import command, follow_tutorial, saved, scan_study, volume
from studies import one, train

import fedstudy
from fedstudy.data.imaging.cache import rendered
from fedstudy.data.records import Part
from fedstudy.draft.demo.generated import write_phantoms
from fedstudy.problems import StudyError


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    follow_tutorial("tutorials/scans.md", folder)
    return folder / "scans-demo", write_phantoms(folder / "new", 6, seed=1)


@pytest.mark.parametrize("arm", ["fedavg", "ensemble"])
@pytest.mark.slow
def test_the_lesions_texture_is_learnt_across_spacings_and_orientations(demo, arm):
    assert one(pd.read_csv(demo[0] / "summary.csv"), method=arm, site="holdout", metric="auroc")["mean"] >= 0.9


@pytest.mark.parametrize(("arm", "method"), [("fedavg", "gradcam"), ("ensemble", "hirescam")])
@pytest.mark.slow
def test_a_saved_map_overlays_its_scan_and_peaks_in_the_lesion(demo, tmp_path, arm, method):
    folder, manifest = demo
    command("explain", folder / "models" / "main" / arm, manifest, "--out", tmp_path, "--method", method)
    table = pd.read_csv(tmp_path / "explanations.csv")
    assert len(table) == 6
    for row in table.itertuples():
        heat, mask = (
            nibabel.load(tmp_path / row.map),
            nibabel.load(manifest.with_name(row.id.replace(".nii", "_mask.nii"))),
        )
        np.testing.assert_allclose(heat.affine, mask.affine, atol=1e-3)
        peak = np.unravel_index(np.abs(heat.get_fdata()).argmax(), heat.shape)
        assert peak == (row.peak_x, row.peak_y, row.peak_z) and mask.get_fdata()[peak]


@pytest.mark.slow
def test_predict_needs_masks_if_training_had_them(demo):
    model = fedstudy.load_model(demo[0] / "models" / "main" / "ensemble")
    risks = model.predict_proba(demo[1])[:, 1]
    assert risks[1::2].mean() > risks[::2].mean()
    with pytest.raises(StudyError, match="cut to their masks"):
        model.predict_proba(demo[1].with_name("P000.nii.gz"))


@pytest.mark.slow
def test_the_report_has_the_protocols_figures_and_names_no_winner_among_few_scans(tmp_path):
    study = scan_study(
        tmp_path,
        simulate={"histogram_shift": [0, 5]},
        model={"freeze": 3},
        training={"keep_best": "f1_macro", "class_weights": True, "augment": {"preset": "extended"}},
        methods={"majority": {}, "fedavg": {}, "ensemble": {"epochs": 1, "freeze": 4}},
        evaluation={"validation": None, "folds": 3, "metric": "f1_macro", "classic_tests": True},
        explain={"methods": ["gradcam", "hirescam"]},
    )
    results = fedstudy.run(study, tmp_path / "out")
    assert set(results.comparisons["verdict"]) == {"unclear"}
    page = (results.folder / "report.html").read_text(encoding="utf-8")
    wanted = [
        "too small to name a winner", "A violin is", "summed over trials",
        "on validation and test rows", "The copies’ weights", "while the copies are fine-tuned", "Hits",
        "Tumour positions by class", "Central slices", "5 control points", "extended", "HiResCAM of a scan of high",
        "Trial 3",
    ]  # fmt: skip
    assert [words for words in wanted if words not in page] == []
    assert len(list(results.folder.glob("pictures/main/holdout/*/*.nii.gz"))) == 2 * 2 * 2


@pytest.mark.slow
def test_the_box_holds_the_largest_training_scan_and_owes_nothing_to_a_test_scan(tmp_path):
    sites = Consortium(scan_study(tmp_path, preprocess={"spacing": [2.0, 1.0, 0.5]}))
    rendering = sites.variant.arms["fedavg"].preprocess.rendering()
    shapes = [
        scan.shape for site in ("site1", "site2") for scan in rendered(sites.training_rows(site).images, rendering)
    ]
    expected = (-(-np.max(shapes, axis=0) // 16) * 16).tolist()
    assert sites.run("fedavg").shared_preprocessing()["box"].tolist() == [expected]

    files = sites.sites["holdout"].rows(sites.trials[0], Part.TEST).images[0].files
    saved(volume(np.random.default_rng(0).random((90, 90, 90))), files.image)
    saved(volume(np.ones((90, 90, 90), np.uint8)), files.mask)
    again = Consortium(tmp_path / "study.toml", work="again")
    assert again.run("fedavg").shared_preprocessing()["box"].tolist() == [expected]


@pytest.mark.parametrize("freeze", [0, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_the_peak_lies_in_a_bright_cube_with_or_without_a_frozen_backbone(tmp_path, freeze):
    rng, corners = np.random.default_rng(0), {}
    for at in range(36):
        values, folder = rng.normal(0.2, 0.03, (32, 32, 32)), tmp_path / "scans" / ("cube" if at % 2 else "plain")
        folder.mkdir(parents=True, exist_ok=True)
        corners[f"{at}.nii"] = x, y, z = rng.integers(3, 18, 3)
        values[x : x + 11, y : y + 11, z : z + 11] += 0.7 * (at % 2)
        saved(volume(values.astype(np.float32)), folder / f"{at}.nii")
    study = scan_study(
        tmp_path,
        0,
        data={"classes": ["plain", "cube"], "label": None, "patient": None},
        source={"path": "scans"},
        preprocess={"spacing": 1.0},
        model={"freeze": freeze},
        training={"local_epochs": 60 if freeze else 4, "learning_rate": 0.03 if freeze else 0.0005},
        simulate={"holdout": 8},
        methods={"pooled": {}},
        evaluation={"validation": None},
    )
    results = train(study)
    assert one(results.summary, site="holdout", metric="auroc")["mean"] == 1
    for path in sorted((tmp_path / "scans" / "cube").iterdir())[4:]:
        path.unlink()
    # Under a frozen random backbone, HiResCAM shows how much of the score is noise.
    for method in ("gradcam",) if freeze else ("gradcam", "hirescam"):
        command(
            "explain",
            results.folder / "models/main/pooled",
            tmp_path / "scans/cube",
            "--out",
            tmp_path / method,
            "--method",
            method,
        )
        for row in pd.read_csv(tmp_path / method / "explanations.csv").itertuples():
            away = np.array([row.peak_x, row.peak_y, row.peak_z]) - corners[row.id]
            assert row.predicted == "cube" and (away >= 0).all() and (away < 11).all(), (method, away)
