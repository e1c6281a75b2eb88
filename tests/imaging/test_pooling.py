"""A patient's or a slide's images are one record, with one prediction."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from images import TINY, command, read, scan_study, tile_study
from PIL import Image
from slides import TILING, write_bags, write_slides
from studies import one, train

import fedstudy
from fedstudy.data.cohort.admission import admit
from fedstudy.data.imaging.copies import at_other_sites
from fedstudy.data.imaging.originals import Rendering
from fedstudy.data.readers.reader import read_source, read_unlabelled
from fedstudy.data.schema import Schema
from fedstudy.data.source import Source
from fedstudy.draft.demo.generated import write_tiles
from fedstudy.export.onnx_models import write_onnx
from fedstudy.models.imaging.cnn import Cnn
from fedstudy.models.imaging.feed import fed
from fedstudy.models.imaging.image_scoring import outputs_of, scoring_module
from fedstudy.preprocess.images.bag_inputs import EmbeddedBags
from fedstudy.preprocess.images.pixels import Pixels
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.problems import StudyError

# Each file is one pixel of the grey in its name. Rows are: file, patient, slide, label, age.
ROWS = [(1, "A", 1, "x", 50), (2, "a", 1, "x", ""), (3, "A", 2, "x", 50), (4, "B", 1, "y", 61), (5, "B", 1, "y", 61)]
AGE = {"columns": {"age": {"type": "number"}}}


def schema_of(**data):
    return Schema.model_validate({"kind": "image", "classes": ["x", "y"], "patient": "id", "pool": "patient"} | data)


def manifest(folder, rows):
    table = pd.DataFrame(rows, columns=["path", "id", "slide", "label", "age"])
    for grey in table["path"]:
        Image.new("L", (1, 1), grey).save(folder / f"{grey}.png") if grey else (folder / "0.png").write_bytes(b"")
    table.to_csv(folder / "list.csv", index=False)
    return folder / "list.csv"


def cohort_of(folder, rows, source=(), **data):
    schema, path = schema_of(**data), manifest(folder, rows)
    return admit(read_source(schema, Source(path=str(path), **dict(source))).parsed, schema, path)


def names(images):
    return [sorted(int(image.name) for image in bag.images) for bag in images]


def test_images_are_joined_by_patient_or_by_a_column_within_a_patient_whatever_their_order(tmp_path):
    cohort = cohort_of(tmp_path, ROWS, **AGE)
    assert names(cohort.records.images) == [[1, 2, 3], [4, 5]]
    assert cohort.records.labels.tolist() == [0, 1] and cohort.records.features.tolist() == [[50], [61]]
    assert cohort_of(tmp_path, ROWS[::-1], **AGE).fingerprint() == cohort.fingerprint()
    assert cohort_of(tmp_path, ROWS[:-1], **AGE).fingerprint() != cohort.fingerprint()
    records = cohort_of(tmp_path, ROWS, pool="slide").records
    assert sorted(zip(records.patients.tolist(), names(records.images), strict=True)) == [
        (0, [1, 2]),
        (0, [3]),
        (1, [4, 5]),
    ]


def test_the_flow_counts_patients_who_are_left_out_and_not_their_images(tmp_path):
    more = [(6, "B", 1, "", 61), (7, "C", 1, "", 70), (8, "C", 1, "", 70), (9, "D", 1, "x", 10), (10, "D", 1, "x", 10)]
    more += [
        (0, "A", 1, "x", 50),
        (0, "E", 1, "x", 50),
        (0, "E", 2, "x", 50),
        (1, "F", 1, "x", 50),
        (2, "F", 1, "x", 50),
    ]
    include = [{"column": "age", "at_least": 18, "missing": "include"}]
    cohort = cohort_of(tmp_path, ROWS + more, {"skip_unreadable": True}, include=include, **AGE)
    assert names(cohort.records.images) == [[1, 2, 3], [4, 5]]
    left_out = {reason: count for reason, count in cohort.excluded.items() if count}
    assert left_out == dict.fromkeys(
        [*schema_of(include=include, **AGE).criteria_words, "no_label", "unreadable", "duplicate"], 1
    )


@pytest.mark.parametrize(
    ("row", "data", "cause"),
    [
        ((6, "B", 2, "x", 61), {}, "images of one patient differ in their outcome, in 1 case: 4 and 6"),
        ((6, "B", 2, "y", 62), AGE, 'differ in their "age"'),
        ((6, "B", "", "y", 61), {"pool": "slide"}, "no value"),
        ((6, "B", 1, "y", 61), {"patient": None}, "the images have no ids"),
    ],
)
def test_what_cannot_be_pooled_is_refused(tmp_path, row, data, cause):
    with pytest.raises(StudyError, match=cause):
        cohort_of(tmp_path, [*ROWS, row], **data)


def test_a_copy_inside_another_sites_bag_is_found_and_a_bag_of_one_is_its_image(tmp_path):
    sites = {"a": cohort_of(tmp_path, ROWS).records, "b": cohort_of(tmp_path, [ROWS[0], (9, "A", 1, "x", 1)]).records}
    assert at_other_sites(sites) == {"a": 1, "b": 1}
    # Else a site would take two cohorts that differ in one patient for wholly different ones.
    pooled, plain = (cohort_of(tmp_path, ROWS[2:], pool=pool).records.image_digests() for pool in ("patient", None))
    assert pooled[0] == plain[0] and pooled[1] not in plain


def test_in_class_folders_a_slide_is_a_folder(tmp_path):
    for grey, name in enumerate(["blue/s1/a", "blue/s1/b", "blue/s2/a", "brown/s1/a"]):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1), grey).save(tmp_path / f"{name}.png")
    bags = read(tmp_path, data={"pool": "slide"})[0].parsed.images
    assert [(bag.name, len(bag.images)) for bag in bags] == [("blue/s1", 2), ("blue/s2", 1), ("brown/s1", 1)]
    Image.new("L", (1, 1), 9).save(tmp_path / "blue/loose.png")
    with pytest.raises(StudyError, match=r"blue/loose\.png"):
        read(tmp_path, data={"pool": "slide"})


def test_new_images_are_pooled_as_in_training_or_refused(tmp_path):
    path = manifest(tmp_path, ROWS[::-1])
    parsed = read_unlabelled(schema_of(), Source(), path).parsed
    assert parsed.ids.tolist() == ["B", "A"] and names(parsed.images) == [[4, 5], [1, 2, 3]]
    assert [one.upper() for one in read_unlabelled(schema_of(pool="slide"), Source(), path).parsed.ids] == [
        "B/1",
        "A/2",
        "A/1",
    ]
    with pytest.raises(StudyError, match="patient_pattern"):
        read_unlabelled(schema_of(), Source(), tmp_path)
    with pytest.raises(StudyError, match="row 3"):
        read_unlabelled(schema_of(), Source(), manifest(tmp_path, [ROWS[0], (2, "NA", 1, "x", 1)]))


@pytest.mark.slow
@pytest.mark.parametrize("freeze", [0, 4])
def test_a_networks_head_is_shown_the_mean_embedding(tmp_path, freeze):
    write_tiles(tmp_path, 3, 35)
    settings, network = Preprocess(size=32, normalise="network"), Cnn(**TINY, head=[8], freeze=freeze)
    schema = schema_of(classes=["blue", "brown"])
    bags = read_source(
        schema, Source(path=str(tmp_path), patient_pattern=r"P\d+"), None, [Rendering(size=32)]
    ).parsed.images
    weights = network.start(32, 1, np.random.default_rng(0))
    module, expected = scoring_module(network, weights), []
    for bag in bags:
        with torch.no_grad():
            images = fed(module, Pixels(np.array(bag.images), settings).batch(slice(None)), settings)
            expected.append(module.head(module.embed(images).mean(0)).numpy())
    outputs = outputs_of(network, weights, Pixels(bags, settings), np.zeros((3, 0), np.float32))
    assert outputs == pytest.approx(np.array(expected), abs=1e-5)


def slide_study(folder, patients=30, each=2, data=(), **changes):
    write_slides(folder / "tiles", patients, each)
    data = {"classes": ["pink", "brown"], "slides": TILING, "pool": "patient"} | dict(data)
    return tile_study(folder, 0, data=data, **changes)


@pytest.mark.slow
def test_a_fine_tuned_network_on_whole_slides_is_scored_reported_and_used_by_patient(tmp_path):
    training = {"rounds": 4, "local_epochs": 3, "batch_size": 4, "images_per_record": 6, "augment": "basic"}
    study = slide_study(
        tmp_path,
        32,
        training=training,
        simulate={"sites": 2},
        evaluation={"validation": 0},
        explain={"methods": ["gradcam"]},
    )
    results = fedstudy.run(study, tmp_path / "out", predictions=tmp_path / "held")
    assert one(results.summary, method="fedavg", site="holdout", metric="auroc")["mean"] == 1
    page = (results.folder / "report.html").read_text(encoding="utf-8")
    for words in (
        "32 records, one for each patient",
        "at 2 microns per pixel",
        "drew up to 6",
        "Which images mattered",
        "of one patient were pooled",
    ):
        assert words in page
    held = pd.read_csv(next(Path(tmp_path / "held").rglob("holdout.csv")))
    assert len(held) == 8 and held["patient"].is_unique and (held["images"] == 12).all()

    model, source = fedstudy.load_model(results.folder / "models/main/fedavg"), tmp_path / "source.toml"
    source.write_text("patient_pattern = '^P[0-9]+'", encoding="utf-8")
    risks = model.predict(tmp_path / "tiles", source).set_index("id")["p_brown"]
    assert len(risks) == 32 and risks[held["patient"]].tolist() == pytest.approx(held["p_brown"].tolist(), abs=1e-5)
    with pytest.warns(UserWarning, match="each is scored by itself"):
        assert len(model.predict(tmp_path / "tiles/brown")) == 32
    assert model.predict(tmp_path / "tiles/brown/P001_0.svs")["id"].tolist() == ["P001_0.svs"]
    command(
        "explain", results.folder / "models/main/fedavg", tmp_path / "tiles/brown/P001_0.svs", "--out", tmp_path / "why"
    )
    brown = pd.read_csv(tmp_path / "why/images.csv")[:2]
    assert sorted(brown[["x_microns", "y_microns"]].values.tolist()) == [[64, 64], [64, 128]]


@pytest.mark.slow
@pytest.mark.parametrize("augment", [False, "basic"])
def test_pooled_images_train_under_differential_privacy(tmp_path, augment):
    changes = {"model": {"freeze": 4}, "training": {"augment": augment}, "evaluation": {"validation": 0}}
    study = tile_study(tmp_path, data={"pool": "patient"}, privacy={"dp": {"epsilon": 8.0, "delta": 1e-3}}, **changes)
    assert np.isfinite(one(train(study).summary, method="fedavg", site="holdout", metric="loss")["mean"])


def test_a_feature_that_the_rules_took_from_a_mean_is_taken_from_its_images_too(tmp_path):
    bags = cohort_of(tmp_path, ROWS).records.images

    def embed(images):
        return np.array([[int(image.name), image.name == "5"] for image in images], dtype=float)

    shown = EmbeddedBags(bags, np.array([[7], [8]], np.float32), np.array([[2, 0], [4.5, 0]]), embed, lambda own: own)
    assert sorted(shown.of(1).tolist()) == [[8, 4, 0], [8, 5, 0]]


@pytest.mark.slow
def test_pooled_images_go_with_columns_an_exact_head_and_a_sites_own_statistics(tmp_path):
    path = write_bags(tmp_path / "bags", 40, 3, telling=3)
    data = {"label": "ill", "classes": ["no", "yes"], "patient": "id", "pool": "patient"}
    arms = {
        "fedavg": {"model": {"head_start": "exact"}, "preprocess": {"predictors": "both"}},
        "fedbn": {"model": {"name": "test_convnext"}},
    }
    source, data = {"path": str(path), "patient_pattern": None}, data | {"columns": {"marker": {"type": "number"}}}
    results = train(tile_study(tmp_path, 0, data=data, source=source, methods=arms, simulate={"sites": 2}))
    assert one(results.summary, method="fedavg", site="holdout", metric="auroc")["mean"] > 0.9
    assert np.isfinite(one(results.summary, method="fedbn", site="holdout", metric="loss")["mean"])
    model = fedstudy.load_model(results.folder / "models/main/fedavg")
    assert (model.predict(path)["predicted"] == ["no", "yes"] * 20).mean() > 0.8
    with pytest.raises(StudyError, match="pools a record's images"):
        write_onnx(model, tmp_path / "model.onnx")


@pytest.mark.slow
def test_a_patients_scans_are_pooled_too(tmp_path):
    study = scan_study(tmp_path, 12, data={"pool": "patient"}, preprocess={"spacing": 4.0}, simulate={"holdout": 2})
    table = pd.read_csv(tmp_path / "phantoms/manifest.csv")
    table["patient"] = table["grade"] + (table.groupby("grade").cumcount() // 2).astype(str)
    table.to_csv(tmp_path / "phantoms/manifest.csv", index=False)
    results = train(study)
    assert one(results.cohort, site="all", section="flow", item="included", statistic="records")["value"] == 6
    predicted = fedstudy.load_model(results.folder / "models/main/fedavg").predict(tmp_path / "phantoms/manifest.csv")
    assert predicted["id"].tolist() == table["patient"].unique().tolist()
