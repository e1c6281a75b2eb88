"""Class folders and manifests, as laboratories keep them."""

import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
from images import read, tile_study
from PIL import Image
from studies import one

import fedstudy
from fedstudy.data.imaging import cache
from fedstudy.data.imaging.cache import rendered, temporary_cache
from fedstudy.data.imaging.originals import Rendering
from fedstudy.data.readers.reader import read_source
from fedstudy.data.schema import Schema
from fedstudy.data.source import Source
from fedstudy.draft.demo.generated import write_tiles
from fedstudy.draft.init.table_study import draft_study
from fedstudy.problems import StudyError
from fedstudy.results.tables.cohort_table import cohort_rows
from fedstudy.runner.planning.notices import notices
from fedstudy.runner.planning.plan import plan_file

SMALL = Rendering(size=16)


def refusal(study, **changes):
    with pytest.raises(StudyError) as caught:
        plan_file(study, changes)
    return str(caught.value)


def fingerprints(study, changes=None):
    return {name: site.fingerprint for name, site in plan_file(study, changes or {}).summaries[0].sites.items()}


def cohort(plan):
    return pd.DataFrame(
        cohort_rows(plan.summaries[0]), columns=["site", "section", "item", "level", "statistic", "value"]
    )


def manifest(folder):
    files = sorted(path.relative_to(folder).as_posix() for path in folder.glob("*/*.png"))
    return pd.DataFrame(
        {
            "path": files,
            "label": [name.split("/")[0] for name in files],
            "who": [name.split("/")[1][:4] for name in files],
        }
    )


@pytest.mark.slow
def test_one_truncated_file_among_1000_is_named_and_clutter_is_ignored(tmp_path):
    study = tile_study(tmp_path, patients=250, each=4)
    for name in ("blue/Thumbs.db", "blue/.DS_Store", "blue/._P000_0.png", "__MACOSX/blue/P000_0.png", ".ipynb/a.png"):
        (tmp_path / "tiles" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "tiles" / name).write_bytes(b"\0\5\26\7")
    cut = tmp_path / "tiles" / "brown" / "P101_2.png"
    cut.write_bytes(cut.read_bytes()[:3_000])
    (said,) = refusal(study).splitlines()
    assert said.startswith("brown/P101_2.png, of tiles: It is damaged or cut short") and "skip_unreadable" in said

    plan = plan_file(study, {"source.skip_unreadable": True})
    assert [remark[:26] for remark in plan.remarks] == ["Left out brown/P101_2.png,"]
    flow = {
        item: one(cohort(plan), site="all", item=item, statistic="records")["value"]
        for item in ("read", "unreadable", "included")
    }
    assert flow == {"read": 1_000, "unreadable": 1, "included": 999}


def test_folders_a_manifest_and_renamed_files_are_the_same_data(tmp_path):
    study = tile_study(tmp_path)
    expected, listed = fingerprints(study), manifest(tmp_path / "tiles")
    assert plan_file(study, {}).summaries[0].sites["holdout"].people == 6

    windows = listed.assign(path=listed["path"].str.replace("/", "\\")).sample(frac=1, random_state=0)
    windows.rename(columns={"path": "File"}).to_csv(tmp_path / "tiles" / "list.csv", index=False, sep=";")
    source = {"path": str(tmp_path / "tiles" / "list.csv"), "columns": {"path": {"from": "file"}}}
    assert fingerprints(study, {"source": source, "data.patient": "who"}) == expected
    assert fingerprints(study, {"source": source | {"patient_pattern": r"^(P\d+)_"}}) == expected

    for at, path in enumerate(sorted((tmp_path / "tiles").glob("*/*.png"), reverse=True)):
        (path.parent / path.name[:4]).mkdir(exist_ok=True)
        Image.open(path).save(path.parent / path.name[:4] / f" é {at}.BMP")
        path.unlink()
    assert fingerprints(study, {"source.patient_pattern": r"/(P\d+)/"}) == expected


def test_folders_can_name_sites_and_parts(tmp_path):
    for seed, place in enumerate(["north/train", "north/val", "north/test", "south/Training", "south/test"]):
        write_tiles(tmp_path / "tiles" / place, 4 + seed, 1, seed)
    changes = {"data": {"split": "part"}, "source": {"patient_pattern": None}, "evaluation": {"validation": None}}
    study = tile_study(tmp_path, simulate={"by": "lab", "sites": None, "holdout": None}, **changes)
    sites = plan_file(study, {}).summaries[0].sites
    assert {name: site.sizes[0].tolist() for name, site in sites.items()} == {"north": [4, 5, 6], "south": [7, 0, 8]}
    assert "are parts of a split" in refusal(study, **{"data.split": False})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"data.classes": ["blue", "brown", "green"]}, 'No site has a usable image of class "green"'),
        ({"data.classes": ["blue", "browm"]}, 'the folder "brown". Did you mean "browm"?'),
        ({"source.patient_pattern": "^P00"}, "It finds no id in 28 names"),
        ({"source.patient_pattern": "("}, "no regular expression"),
        ({"source.patient_pattern": False, "data.patient": "who"}, "folders have no columns"),
        ({"model": {"type": "mlp"}}, 'Use "cnn", set preprocess.embedding, or set data.kind = "table"'),
        ({"preprocess.impute": "mean"}, "preprocess.impute: This is not for 2D images"),
        ({"preprocess.size": "largest"}, "resized to a square"),
        ({"training.augment": "extended"}, 'Use "basic", "histology", "hed-light" or "hed-strong"'),
        ({"explain.methods": ["shap"]}, '"shap" is not for 2D images'),
        ({"model.name": "resnet51"}, 'timm has no network "resnet51". Did you mean'),
        ({"model.name": "hf-hub:timm/resnet18"}, "not the name of a network"),
        (
            {"model.name": "inception_v3", "preprocess.size": 50},
            "too small for inception_v3.tv_in1k. Set it to 75 or more",
        ),
        ({"model.weights": "absent.pth"}, "There is no file"),
        ({"privacy.dp": {}}, "BatchNorm, and those mix the records of a batch"),
    ],
)
@pytest.mark.slow
def test_a_mistake_is_named_before_training(tmp_path, changes, words):
    (tmp_path / "tiles" / "green").mkdir(parents=True)
    write_tiles(tmp_path / "tiles", 24, 2)
    assert words in refusal(tile_study(tmp_path), **changes)


def test_copies_are_reported_across_splits_sites_and_classes(tmp_path):
    for seed, place in enumerate(["a/train", "a/test", "b/train", "b/test"]):
        write_tiles(tmp_path / place, 4, 1, seed)
    Image.open(tmp_path / "a/train/blue/P000_0.png").save(tmp_path / "a/test/blue/again.tif")
    shutil.copy(tmp_path / "a/train/brown/P001_0.png", tmp_path / "b/test/brown/borrowed.png")
    shutil.copy(tmp_path / "b/train/blue/P002_0.png", tmp_path / "b/train/brown/misfiled.png")
    sites = {"a": {"path": "a"}, "b": {"path": "b"}}
    study = tile_study(
        tmp_path, 0, data={"split": "part"}, source=None, simulate=None, sites=sites, evaluation={"validation": None}
    )
    plan = plan_file(study, {"data.drop_duplicates": False})
    counts = cohort(plan).query("statistic.str.startswith('copies') and site != 'all' and value > 0")
    assert counts[["site", "statistic", "value"]].to_numpy().tolist() == [
        ["a", "copies_in_training", 1],
        ["a", "copies_at_other_sites", 1],
        ["b", "copies_in_two_classes", 2],
        ["b", "copies_at_other_sites", 1],
    ]
    assert sum("duplicate images" in notice.text for notice in notices(plan.summaries[0])) == 3
    assert "test/blue/again.tif = train/blue/P000_0.png" in plan.remarks[0]
    dropped = plan_file(study, {}).summaries[0].sites["a"]
    assert (dropped.excluded["duplicate"], dropped.sizes[0].tolist()) == (1, [4, 0, 4])


def test_files_are_decoded_once_and_again_when_they_change(tmp_path):
    write_tiles(tmp_path, 4, 1)
    reading, before = read(tmp_path, rendering=SMALL)
    folder = reading.parsed.images[0].among.folder
    stamps = {path: path.stat().st_mtime_ns for path in folder.glob("*.bin")}
    assert folder.stat().st_mode & 0o077 == 0 and sum(path.stat().st_size for path in stamps) == 4 * 16 * 16 * 3
    read(tmp_path, rendering=SMALL)
    assert {path: path.stat().st_mtime_ns for path in folder.glob("*.bin")} == stamps

    first = tmp_path / "blue" / "P000_0.png"
    times = first.stat()
    Image.new("RGB", (9, 9), "white").save(first)
    os.utime(first, ns=(times.st_atime_ns, times.st_mtime_ns))
    after = read(tmp_path, rendering=SMALL)[1]
    assert (after[0] == 255).all() and (after[1] == before[1]).all() and not any(map(Path.exists, stamps))
    # A run that is under way keeps what it began with.
    assert (cache.rendered(reading.parsed.images, SMALL)[0] == before[0]).all()


def test_a_file_that_could_not_be_read_is_tried_again(tmp_path):
    write_tiles(tmp_path, 4, 1)
    images = read(tmp_path, rendering=SMALL)[0].parsed.images
    # As the cache stands after a drive has failed for a moment.
    entries = images[0].among._path("entries")
    entries.write_text(
        json.dumps([cache.Entry("", {}, "unreadable", "Cause.", "Remedy."), *images[0].among.entries[1:]])
    )
    assert cache.digests(read(tmp_path)[0].parsed.images).tolist() == cache.digests(images).tolist()


def test_a_name_that_is_not_utf_8_is_named(tmp_path):
    study = tile_study(tmp_path)
    shutil.copy(tmp_path / "tiles/blue/P000_0.png", tmp_path / "tiles/blue" / os.fsdecode(b"P000_M\xfcller.png"))
    assert "not in UTF-8: blue/P000_M\ufffdller.png" in refusal(study)


def test_a_manifest_finds_a_name_in_either_form_of_its_accent_and_names_a_lack_of_labels(tmp_path):
    study = tile_study(tmp_path, source={"path": "tiles/m.csv"})
    (tmp_path / "tiles/blue/P000_0.png").rename(tmp_path / "tiles/blue/P000_\u00e9.png")
    table = manifest(tmp_path / "tiles")
    table.assign(path=table["path"].str.normalize("NFD")).to_csv(tmp_path / "tiles" / "m.csv", index=False)
    assert sum(site.size for site in plan_file(study, {}).summaries[0].sites.values()) == 48
    table.assign(label="").to_csv(tmp_path / "tiles" / "m.csv", index=False)
    assert "0 patients" in refusal(study)


def test_init_names_a_class_folder_without_images(tmp_path):
    write_tiles(tmp_path / "tiles", 8, 1)
    (tmp_path / "tiles" / "green").mkdir()
    assert "No image lies in green" in " ".join(draft_study([tmp_path / "tiles"], None, tmp_path / "s.toml").remarks)


def test_whoever_opted_out_is_never_opened_and_leaves_the_cache(tmp_path):
    write_tiles(tmp_path / "tiles", 4, 2)
    folder = read(tmp_path / "tiles", rendering=SMALL)[0].parsed.images[0].among.folder
    (tmp_path / "tiles" / "blue" / "P002_1.png").write_bytes(b"not a picture")
    (tmp_path / "out.txt").write_text("P002\n")
    reading, _ = read(tmp_path / "tiles", rendering=SMALL, patient_pattern=r"^P\d+", exclude=str(tmp_path / "out.txt"))
    assert set(reading.parsed.ids) == {"P000", "P001", "P003"}
    assert sum(path.stat().st_size for path in folder.glob("*.bin")) == 6 * 16 * 16 * 3


@pytest.mark.parametrize("form", ["folder", "folders", "manifest"])
def test_init_drafts_a_study_that_checks(tmp_path, form, monkeypatch):
    monkeypatch.setattr("fedstudy.draft.init.image_study.has_gpu", lambda: True)
    for seed, name in enumerate(["north", "south"]):
        write_tiles(tmp_path / name, 48, 1, seed)
        (tmp_path / name / "blue").rename(tmp_path / name / "Uninfected")
    manifest(tmp_path / "north").rename(columns={"who": "patient_id"}).to_csv(tmp_path / "north" / "m.csv", index=False)
    data = {"folder": ["north"], "folders": ["north", "south"], "manifest": ["north/m.csv"]}[form]
    label, pattern = ("label", None) if form == "manifest" else (None, r"^P\d+")
    draft = draft_study([tmp_path / one for one in data], label, tmp_path / "study.toml", patient_pattern=pattern)
    (tmp_path / "study.toml").write_text(draft.text, encoding="utf-8")
    (variant,) = fedstudy.load_study(tmp_path / "study.toml").variants
    assert variant.arms["fedavg"].preprocess.size == 64 and variant.schema.classes == ["Uninfected", "brown"]
    sites = plan_file(tmp_path / "study.toml", {"model.weights": "random"}).summaries[0].sites.values()
    assert sum(site.people for site in sites) == 48 * len(data)


def test_a_temporary_cache_closes_its_files_so_that_windows_can_delete_them(tmp_path):
    write_tiles(tmp_path / "tiles", 2, 1)
    schema, source = Schema(kind="image", classes=["blue", "brown"]), Source(path=str(tmp_path / "tiles"))
    lasting = read_source(schema, source, None, [SMALL], tmp_path / "cache").parsed.images
    with temporary_cache() as cache:
        images = read_source(schema, source, None, [SMALL], cache).parsed.images
        assert len(rendered(images, SMALL)) == 2
    assert not cache.exists() and len(rendered(lasting, SMALL)) == 2
    with pytest.raises(ValueError, match="closed file"):
        rendered(images, SMALL)
