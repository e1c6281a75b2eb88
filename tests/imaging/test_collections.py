"""Folders and manifests as public collections lay them out."""

import numpy as np
import pandas as pd
import pytest
from frozen import network_file
from images import read
from PIL import Image
from studies import NO_RULES

from fedstudy.draft.demo.generated import write_phantoms
from fedstudy.draft.init.table_study import draft_study
from fedstudy.problems import StudyError
from fedstudy.runner.planning.plan import plan_file

OUTLINE = np.pad(np.full((8, 8), 255, np.uint8), 12)


def save(path, values=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(list(path.name.encode())).integers(256, size=(32, 32, 3), dtype=np.uint8)
    Image.fromarray(noise if values is None else values).save(path)


def with_masks(folder, picture, mask):
    for label in ("blue", "brown"):
        for at in range(3):
            save(folder / label / picture.format(at)), save(folder / label / mask.format(at), OUTLINE)
    return folder


@pytest.mark.parametrize(
    ("picture", "mask"),
    [
        ("case ({}).png", "case ({})_mask_1.png"),
        ("ISIC_{}.jpg", "ISIC_{}_Segmentation.png"),
        ("{}.png", "mask-{}.jpg"),
        ("images/{}.png", "masks/{}.png"),
    ],
)
def test_masks_that_are_named_so_are_left_out_and_named(tmp_path, picture, mask):
    reading, _ = read(with_masks(tmp_path, picture, mask))
    assert len(reading.parsed.labels) == 6
    assert f"passed over 6 masks of its pictures: blue/{mask.format(0)}" in reading.remarks[0]


@pytest.mark.parametrize(
    ("picture", "mask"), [("{}.jpg", "{}.png"), ("{}.png", "{}_kontur.png"), ("a{}.png", "b{}.png")]
)
def test_masks_under_other_names_are_refused(tmp_path, picture, mask):
    with pytest.raises(StudyError, match=f"must be masks: blue/{mask.format(0)}"):
        read(with_masks(tmp_path, picture, mask))


def test_blank_tiles_silhouettes_and_the_word_mask_are_no_masks(tmp_path):
    for at in range(3):
        save(tmp_path / "blue" / f"mask_{at}.png"), save(tmp_path / "brown" / f"{at}.png", np.roll(OUTLINE, at))
    save(tmp_path / "blue" / "mask_0_blank.png", np.full((32, 32), 255, np.uint8))
    assert len(read(tmp_path)[0].parsed.labels) == 7


def lesions(folder, place):
    ids = [f"IM.{at:04}" for at in range(24)]
    for at, name in enumerate(ids):
        save(folder / place.format(name=name, part=at % 2))
    table = {"lesion_id": np.arange(24) // 2 + 100, "image_id": ids, "dx": ["nv"] * 12 + ["mel"] * 12, "age": 50}
    pd.DataFrame(table).to_csv(folder / "metadata.csv", index=False)
    return folder / "metadata.csv"


@pytest.mark.parametrize("place", ["{name}.jpg", "part_{part}/{name}.PNG"])
def test_init_drafts_from_ids_with_no_suffix_and_keeps_a_lesion_together(tmp_path, place, monkeypatch):
    monkeypatch.setattr("fedstudy.draft.init.image_study.has_gpu", lambda: False)
    (study := tmp_path / "study.toml").write_text(draft_study([lesions(tmp_path, place)], "dx", study).text)
    tiny = {"privacy": NO_RULES, "preprocess.embedding": str(network_file(tmp_path))}
    (summary,) = plan_file(study, tiny).summaries
    assert (summary.variant.schema.kind, summary.variant.schema.patient) == ("image", "lesion_id")
    assert sum(sum(site.records) for site in summary.sites.values()) == 24


def test_an_id_is_never_given_the_wrong_file(tmp_path):
    manifest, keys = (
        lesions(tmp_path, "{name}.jpg"),
        {"data": {"label": "dx"}, "columns": {"path": {"from": "image_id"}}},
    )
    save(tmp_path / "IM.0003.png")
    with pytest.raises(StudyError, match=r"could mean .*IM\.0003\.jpg or .*IM\.0003\.png"):
        read(manifest, ["nv", "mel"], **keys)
    (tmp_path / "IM.0003.png").unlink(), (tmp_path / "IM.0003.jpg").unlink(), save(tmp_path / "old" / "IM.0003.jpg")
    with pytest.raises(StudyError, match=r"IM\.0003.*no such file"):
        read(manifest, ["nv", "mel"], **keys)


def test_init_finds_scans_and_masks_under_other_headings(tmp_path):
    write_phantoms(tmp_path, 8)
    table = pd.read_csv(manifest := tmp_path / "manifest.csv")
    table.rename(columns={"image": "T1", "mask": "seg_file"}).to_csv(manifest, index=False)
    text = draft_study([manifest], "grade", tmp_path / "study.toml").text
    assert 'kind = "volume"' in text and 'from = "T1"' in text and 'from = "seg_file"' in text


@pytest.mark.parametrize("name", ["a" * 300, "a" * 300 + "/b.png"], ids=["long", "long folder"])
def test_a_name_that_no_file_can_have_is_named(tmp_path, name):
    save(tmp_path / "1.png")
    (tmp_path / "list.csv").write_text(f"path,label\n1.png,blue\n{name},brown\n")
    with pytest.raises(StudyError, match="no such file"):
        read(tmp_path / "list.csv")
