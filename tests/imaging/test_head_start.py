"""A head that starts from the exact fit on its backbone's embeddings."""

from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from consortium import Consortium
from frozen import mixed_network, network_file, write_mixed
from hospitals import Hospitals
from images import scan_study, tile_study
from PIL import Image
from scipy.optimize import minimize_scalar
from sklearn.linear_model import LogisticRegression
from studies import train

import fedstudy
from fedstudy.arrays import pick
from fedstudy.data.records import Part
from fedstudy.evaluation.scoring.scores import logits_of
from fedstudy.hospital.consent.approval_text import disclosure
from fedstudy.methods import passes
from fedstudy.methods.head_start.probe import probe_of
from fedstudy.methods.head_start.probe_fits import shared_start
from fedstudy.models.predictor import Predictor
from fedstudy.problems import RunError, StudyError
from fedstudy.study.duties import duties
from fedstudy.study.loading.load import load_study

EXACT = {"head_start": "exact"}
# So low a rate leaves the weights as they started.
UNMOVED = {"learning_rate": 1e-30, "precision": "float32"}
OUTCOMES = {
    "two classes": {},
    "ordered classes": {"outcome": "ordinal", "label": "grade", "classes": ["low", "middle", "high"]},
    "number": {"outcome": "number", "label": "amount", "classes": None},
    "count": {"outcome": "count", "label": "visits", "classes": None},
    "survival": {"outcome": "survival", "label": "died", "time": "days"},
}


def by_timm(folder, images):
    """The embeddings, with none of fedstudy's code."""
    network = timm.create_model("test_resnet", checkpoint_path=network_file(folder)).eval()
    config = network.pretrained_cfg
    prepared = timm.data.create_transform(
        32, crop_pct=1, interpolation="bicubic", mean=config["mean"], std=config["std"]
    )
    with torch.no_grad():
        maps = network.forward_features(torch.stack([prepared(Image.open(one.files.image)) for one in images]))
    return maps.mean((2, 3)).double().numpy()


def started(sites, arm="fedavg"):
    """Returns the network before any training, and the fit that it came from."""
    run = sites.run(arm)
    start = Predictor(preprocessing=(fitted := run.shared_preprocessing()), weights=shared_start(run, fitted))
    own = replace(run, arm=probe_of(run.arm, run.schema))
    return start, own, passes.fit_across(own, own.shared_preprocessing())


def scores(sites, arm, predictor, site="site1"):
    logits = logits_of(sites.sites[site], sites.variant.arms[arm], sites.trials, predictor, Part.TEST)[0][0]
    return logits if logits.shape[1] == 1 or sites.variant.schema.outcome.kind == "survival" else np.diff(logits)


@pytest.mark.parametrize(
    ("outcome", "predictors"),
    [
        ("two classes", "both"),
        *(
            pytest.param(name, shown, marks=pytest.mark.slow)
            for name in OUTCOMES
            for shown in ("image", "both")
            if (name, shown) != ("two classes", "both")
        ),
    ],
)
def test_before_any_training_the_network_scores_as_the_exact_fit_does(tmp_path, outcome, predictors):
    preprocess = {"predictors": predictors} | ({"scale": "minmax"} if predictors == "both" else {})
    sites = Consortium(mixed_network(tmp_path, 60, model=EXACT, data=OUTCOMES[outcome], preprocess=preprocess))
    start, run, fit = started(sites)
    rows = sites.sites["site1"].rows(sites.trials[0], Part.TEST)
    inputs = run.pipeline.apply(pick(fit.preprocessing, 0), np.hstack([rows.features, by_timm(tmp_path, rows.images)]))
    expected = fit.logits(run.arm.model, inputs.astype(np.float32)[None])[0]
    expected = np.diff(expected) if "classes" in outcome else expected
    assert np.ptp(expected) > 0.2
    np.testing.assert_allclose(scores(sites, "fedavg", start), expected, atol=2e-3)


@pytest.mark.slow
def test_the_head_is_scikit_learns_ridge_on_all_rows_or_on_a_sites_own(tmp_path):
    methods = {name: {} for name in ("fedavg", "pooled", "incremental", "local")} | {"transfer": {"source": "site2"}}
    sites = Consortium(mixed_network(tmp_path, 90, model=EXACT, training=UNMOVED, methods=methods))
    _, _, fit = started(sites)
    tested = by_timm(tmp_path, sites.sites["site1"].rows(sites.trials[0], Part.TEST).images)

    def ridge(names, l2):
        rows = [sites.training_rows(name) for name in names]
        x, y = np.vstack([by_timm(tmp_path, own.images) for own in rows]), np.hstack([own.labels for own in rows])
        centre, spread = x.mean(axis=0), np.sqrt(x.var(axis=0)[x.var(axis=0) > 0].mean())
        theirs = LogisticRegression(C=1 / l2, tol=1e-10, max_iter=10_000).fit((x - centre) / spread, y)
        return theirs.decision_function((tested - centre) / spread)[:, None]

    expected = ridge(["site1", "site2", "site3"], fit.weights["l2"].item())
    for arm in ("fedavg", "pooled", "incremental"):
        np.testing.assert_allclose(scores(sites, arm, sites.predictors(arm)["shared"]), expected, atol=2e-3)
    own = scores(sites, "local", sites.predictors("local")["site2"])
    np.testing.assert_allclose(scores(sites, "transfer", sites.predictors("transfer")["site1"]), own, atol=1e-5)
    # A site chooses its own penalty.
    nearest = minimize_scalar(
        lambda log: np.abs(ridge(["site2"], 10**log) - own).max(), bounds=(-2, 5), method="bounded"
    )
    assert nearest.fun < 5e-3 < np.abs(own - expected).max() / 10


@pytest.mark.slow
def test_training_goes_on_behind_the_statistics_that_the_head_was_fitted_behind(tmp_path):
    methods = {"fedavg": {}, "batch": {"type": "fedavg", "model": {"batch_norm": "batch"}}}
    sites = Consortium(mixed_network(tmp_path, 45, model=EXACT, methods=methods))
    start = started(sites)[0].weights
    for arm, moves in (("fedavg", False), ("batch", True)):
        moved = {name for name, own in sites.weights(arm).items() if (own != start[name]).any()}
        assert {"backbone.bn1.weight", "head.out.weight"} <= moved and ("backbone.bn1.running_var" in moved) == moves


def test_the_fit_is_an_arm_of_its_own_with_its_rules_and_only_the_duties_of_a_fit(tmp_path):
    methods = {"fedavg": {}, "local": {}, "ensemble": {"base": "fedprox"}}
    variant = load_study(tile_study(tmp_path, 0, model=EXACT, methods=methods)).variants[0]
    asked = {arm: {task.__name__ for task in own} for arm, own in duties(variant, 3, True, True).items()}
    assert [arm for arm in asked if arm.startswith("head")] == ["head of base of ensemble", "head of fedavg"]
    assert [arm for arm in asked if "EmbedForHead" in asked[arm]] == ["base of ensemble", "fedavg"]
    assert {"SumRows", "Summarise"} <= asked["head of fedavg"] and not {"Score", "TrainRound"} & asked["head of fedavg"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"privacy": {"dp": {"epsilon": 8}}}, "model.head_start: The head would be fitted from exact sums"),
        (
            {"preprocess": {"predictors": "both", "impute": "multiple"}},
            "preprocess.impute: This needs sums of products",
        ),
        ({"methods": {"fedavg": {}, "head of fedavg": {"type": "local"}}}, 'needs the name "head of fedavg"'),
        ({"methods": {"fedbn": {}}}, "model.batch_norm: This network's normalisation stays as it came"),
    ],
)
def test_what_it_cannot_go_with_is_refused(tmp_path, changes, words):
    with pytest.raises(StudyError, match=words):
        load_study(mixed_network(tmp_path, 0, model=EXACT, **changes))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["scans", "bags"])
def test_scans_and_pooled_images_start_from_it_too(tmp_path, kind):
    changes = {"model": EXACT, "training": UNMOVED, "methods": {"fedavg": {}, "pooled": {}}}
    if kind == "scans":
        study = scan_study(tmp_path, 24, preprocess={"spacing": 5}, **changes)
    else:
        study = tile_study(tmp_path, 36, 3, data={"pool": "patient"}, **changes)
    sites = Consortium(study)
    together, pooled = (scores(sites, arm, sites.predictors(arm)["shared"], "holdout") for arm in ("fedavg", "pooled"))
    np.testing.assert_allclose(together, pooled, atol=1e-3)
    labels = sites.sites["holdout"].rows(sites.trials[0], Part.TEST).labels
    # A random backbone sees the colour of a patch, and too little of a phantom.
    assert np.ptp(together) > 0.01 if kind == "scans" else together[labels == 1].mean() > together[labels == 0].mean()


@pytest.mark.slow
def test_hospitals_that_run_out_of_memory_send_a_code_and_the_run_resumes_to_the_same_model(tmp_path, monkeypatch):
    """Real sites that allow a wide fit, with columns. One fails during the head's fit, and then in a round."""
    sites = {name: {"path": f"{name}/manifest.csv", "salt": f"only at {name}"} for name in ("north", "south", "west")}
    for seed, name in enumerate(sites):
        write_mixed(tmp_path / name, 60, seed)
    changes = {"source": None, "simulate": None, "sites": sites, "privacy": None, "training": {"rounds": 2}}
    study = mixed_network(tmp_path, 0, EXACT | {"adapters": 2}, {"predictors": "both"}, **changes)
    hospitals = Hospitals.of_study(study, "allow_wide_fits = true").approve()
    shown = " ".join(point for points in disclosure(hospitals.review("north")).values() for point in points)
    assert (
        "For head of fedavg: " in shown and "The embeddings stay here" in shown and "kind of processor or GPU" in shown
    )

    def full(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB for P0007.")

    replies = []
    hospitals.listen = lambda site, request, reply: replies.append(reply)
    for failing in ("fedstudy.methods.gradients.gradient_tasks.TurnSlopesBack.run", "torch.autograd.backward"):
        with monkeypatch.context() as patch, pytest.raises(RunError, match=r"its GPU ran out of memory. Stop other"):
            patch.setattr(failing, full)
            hospitals.run()
        for name in sites:
            hospitals.restart(name)
    assert not any(b"P0007" in reply for reply in replies) and any(
        "(gpu-memory). Stop other" in one for one in hospitals.told
    )
    assert any("P0007" in path.read_text(encoding="utf-8") for path in tmp_path.glob("hospitals/kits/*/errors.log"))
    real, same = (fedstudy.load_model(one.folder / "models/main/fedavg") for one in (hospitals.run(), train(study)))
    np.testing.assert_equal(real.predictor.weights, same.predictor.weights)


@pytest.mark.slow
def test_the_rules_of_the_fit_hold_before_anything_is_embedded(tmp_path):
    """A fit from gradients needs 20 training patients. Two sites can each be seen, so each needs as many."""
    changes = {"model": EXACT, "privacy": None, "simulate": {"sites": 2, "holdout": None}}
    with pytest.raises(
        StudyError, match=r'model.head_start: The head starts from a regression. .* set this to "random"'
    ):
        fedstudy.check(mixed_network(tmp_path / "few", 26, evaluation={"test": 0.3}, **changes))
    study = mixed_network(tmp_path / "enough", 120, training={"rounds": 1}, **changes)
    page = (fedstudy.run(study, tmp_path / "out").folder / "report.html").read_text(encoding="utf-8")
    assert "linear probing, then fine-tuning" in page
