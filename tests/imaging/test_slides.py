"""Whole slides are cut into the same tiles of tissue, whoever scanned them."""

import numpy as np
import openslide
import pydicom
import pytest
import tifffile
from images import command, read
from PIL import Image
from slides import CELL, GLASS, SECRET, TILING, scene, tissue, write_slide

import fedstudy
from fedstudy.data.cohort.admission import admit
from fedstudy.data.imaging.bags import unpacked
from fedstudy.data.imaging.cache import rendered, usual_folder
from fedstudy.data.imaging.originals import Cut, Rendering
from fedstudy.data.imaging.slides import slide_files
from fedstudy.data.imaging.slides.tiling import Tiling
from fedstudy.data.schema import Schema
from fedstudy.problems import StudyError

SECTION = scene(6, 8, (1, 2, tissue(3, 4)))
ON_SECTION = {(column, row) for column in range(2, 6) for row in range(1, 4)}


def cells(path, **tiling):
    return set(slide_files.survey(path, Cut(Tiling(**TILING | tiling))).cells)


def reading(folder, **source):
    return read(folder, data={"slides": TILING}, **source)[0]


def tiles(bag):
    """Returns each tile's pixels by its cell."""
    pixels = rendered(unpacked(np.array([bag]))[0], Rendering(size=CELL))
    return {one.files.cut.cell: own.astype(int) for one, own in zip(bag.images, pixels, strict=True)}


def part(picture, column, row):
    return picture[row * CELL :, column * CELL :][:CELL, :CELL]


def test_scanners_of_any_resolution_and_format_give_the_sections_own_pixels(tmp_path):
    write_slide(tmp_path / "blue/a.svs", SECTION)
    write_slide(tmp_path / "blue/b.svs", SECTION, enlarge=3, levels=1)
    write_slide(tmp_path / "blue/c.tif", SECTION, enlarge=2)
    exact, *finer = map(tiles, reading(tmp_path).parsed.images)
    assert all((pixels == part(SECTION, *cell)).all() for cell, pixels in exact.items())
    for own in (exact, *finer):
        assert set(own) == ON_SECTION
        # A shift by one pixel would make this 15.
        assert max(np.abs(own[cell] - exact[cell]).mean() for cell in own) < 3


def test_a_region_read_in_pieces_equals_one_read_whole(tmp_path, monkeypatch):
    slide = slide_files.Slide(write_slide(tmp_path / "a.svs", SECTION))
    monkeypatch.setattr(slide_files, "_AT_ONCE", 50)
    assert (slide.region(64, 32, 2, 171, 101) == SECTION[16:117, 32:203]).all()


def test_borders_ink_dust_and_unscanned_parts_are_left_out_but_fat_and_dark_cells_are_not(tmp_path):
    rng, y, x = np.random.default_rng(0), *np.indices((2 * CELL, 3 * CELL))

    def even(colour):
        return (np.array(colour) + rng.normal(0, 1, (*y.shape, 3))).astype(np.uint8)

    fat = np.where(((y % 21 == 0) | (x % 19 == 0))[..., None], (232, 218, 230), GLASS)
    dust = np.repeat(np.where(rng.random(y.shape) < 0.2, 120, 243)[..., None], 3, axis=2)
    kept = [tissue(2, 3), fat, tissue(2, 3) * (0.6, 0.3, 0.5)]
    marked = [tissue(2, 3) * ink for ink in ((0.2, 0.4, 0.85), (0.25, 0.7, 0.45), (0.15, 0.15, 0.17))]
    others = [*map(even, ((5, 5, 5), (40, 70, 170), (210, 50, 70), (240, 232, 205))), dust]
    pieces = [(1 + 5 * (at // 4), 1 + 6 * (at % 4), one) for at, one in enumerate([*kept, *marked, *others])]
    whole = np.dstack([scene(14, 24, *pieces), np.full((14 * CELL, 24 * CELL), 255, np.uint8)])
    whole[11 * CELL :, 18 * CELL :] = np.dstack([tissue(3, 6), np.zeros((3 * CELL, 6 * CELL), np.uint8)])
    path = write_slide(tmp_path / "a.tif", whole, extrasamples=["unassalpha"])

    def covered(some):
        return {(column + x, row + y) for row, column, _ in some for x in range(3) for y in range(2)}

    assert cells(path) == covered(pieces[:3])
    assert cells(path, leave_out_ink=False) >= covered(pieces[:5])
    assert cells(path, leave_out_ink=False).isdisjoint(covered(pieces[6:]))


@pytest.mark.slow
def test_real_tissue_of_every_kind_is_found_and_real_glass_is_not(tmp_path, real_data):
    found = {}
    for folder in sorted(real_data.glob("crc_kather2016/0*")):
        pictures = [np.asarray(Image.open(path)) for path in sorted(folder.iterdir())[:225]]
        mosaic = np.vstack([np.hstack(pictures[first : first + 15]) for first in range(0, 225, 15)])
        path = write_slide(tmp_path / f"{folder.name}.svs", mosaic, 0.5, compression="jpeg")
        try:
            found[folder.name] = len(slide_files.survey(path, Cut(Tiling())).cells)
        except slide_files.UnusableError:
            found[folder.name] = 0
    assert found.pop("08_EMPTY") <= 2 and min(found.values()) >= 97


def test_a_cap_spreads_its_tiles_evenly_and_a_higher_one_only_adds_some(tmp_path):
    path = write_slide(tmp_path / "a.svs", tissue(12, 12), levels=1)
    few, more = cells(path, most_tiles=16), cells(path, most_tiles=36)
    assert (len(few), len(more)) == (16, 36) and few < more
    ninths = np.bincount([column // 4 * 3 + row // 4 for column, row in more], minlength=9)
    assert ninths.min() >= 3 and ninths.max() <= 5


@pytest.mark.parametrize("name", ["a.svs", "a.tif"])
def test_no_label_or_metadata_is_read(tmp_path, monkeypatch, name):
    # It looks like tissue, so it would be taken if it were read.
    path = write_slide(tmp_path / "blue" / name, SECTION, levels=1 + (name == "a.svs"), label=tissue(2, 2, 1)[:40, :80])
    Image.fromarray(tissue(2, 2, 2)).save(tmp_path / "blue" / "a_macro.jpg")
    with openslide.OpenSlide(path) as slide:
        assert SECRET in str(dict(slide.properties))
        assert "label" in slide.associated_images if name == "a.svs" else slide.level_count == 2
    monkeypatch.delattr(openslide.lowlevel, "read_associated_image")
    (bag,) = reading(tmp_path).parsed.images
    assert set(tiles(bag)) == ON_SECTION
    assert not any(SECRET.encode() in one.read_bytes() for one in usual_folder().rglob("*") if one.is_file())


def test_a_slide_is_opened_once_and_again_when_it_changes(tmp_path, monkeypatch):
    write_slide(tmp_path / "blue/a.svs", SECTION)
    first = read(tmp_path, data={"slides": TILING})[0].parsed.images[0]
    with monkeypatch.context() as patch:
        patch.delattr(slide_files, "Slide")
        assert reading(tmp_path).parsed.images[0].entry == first.entry
    write_slide(tmp_path / "blue/a.svs", scene(6, 8, (0, 0, tissue(1, 2))))
    assert set(tiles(reading(tmp_path).parsed.images[0])) == {(0, 0), (1, 0)}


def damaged(path):
    write_slide(path, SECTION)
    with tifffile.TiffFile(path) as file:
        start = file.pages.first.dataoffsets[0]
    content = path.read_bytes()
    path.write_bytes(content[:start] + bytes(64) + content[start + 64 :])


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("a.svs", lambda path: write_slide(path, SECTION, stated=False), "how many microns a pixel is"),
        ("a.tif", lambda path: write_slide(path, SECTION, microns=25_400 / 72), "how many microns a pixel is"),
        ("a.svs", lambda path: write_slide(path, SECTION, microns=4), "4 microns per pixel, too coarse"),
        ("a.svs", damaged, "damaged or cut short"),
        ("a.ndpi", lambda path: path.write_bytes(b"II*\0"), "no format of whole slides"),
    ],
)
def test_a_faulty_slide_is_named_or_counted(tmp_path, name, write, cause):
    write_slide(tmp_path / "blue/good.svs", SECTION)
    write_slide(tmp_path / "blue/blank.svs", scene(2, 2))
    write(tmp_path / "blue" / name)
    with pytest.raises(StudyError, match=f"blue/{name}.*{cause}") as error:
        reading(tmp_path)
    assert "blank.svs" not in str(error.value) and SECRET not in str(error.value)
    found = reading(tmp_path, skip_unreadable=True)
    cohort = admit(found.parsed, Schema(kind="image", classes=["blue", "brown"], slides=True), tmp_path)
    assert len(cohort.records) == cohort.excluded["unreadable"] == cohort.excluded["no_tissue"] == 1
    assert any("blank.svs" in remark and "tissue" in remark for remark in found.remarks)


def test_a_source_gives_the_resolution_only_of_slides_that_state_none(tmp_path):
    write_slide(tmp_path / "blue/a.svs", SECTION, enlarge=2, stated=False)
    write_slide(tmp_path / "blue/b.svs", SECTION)
    assert [set(tiles(one)) for one in reading(tmp_path, microns_per_pixel=1.0).parsed.images] == [ON_SECTION] * 2


def test_a_slide_is_never_taken_for_one_picture(tmp_path):
    write_slide(tmp_path / "blue/a.svs", SECTION)
    with pytest.raises(StudyError, match=r"whole slide.*slides = true"):
        read(tmp_path)


def write_dicom(path, picture, series, kind="VOLUME"):
    """Writes one picture of a DICOM slide, in frames of one cell."""
    own, measures = pydicom.Dataset(), pydicom.Dataset()
    frames = [part(picture, x, y) for y in range(len(picture) // CELL) for x in range(picture.shape[1] // CELL)]
    own.SOPClassUID, own.SeriesInstanceUID = pydicom.uid.VLWholeSlideMicroscopyImageStorage, series
    own.ImageType, own.PatientName = ["ORIGINAL", "PRIMARY", kind, "NONE"], SECRET
    own.TotalPixelMatrixRows, own.TotalPixelMatrixColumns = picture.shape[:2]
    own.DimensionOrganizationType, measures.PixelSpacing = "TILED_FULL", [0.002, 0.002]
    own.SharedFunctionalGroupsSequence = [pydicom.Dataset()]
    own.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence = [measures]
    own.set_pixel_data(np.stack(frames), "RGB", 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    own.save_as(path, enforce_file_format=True)


def test_a_folder_of_dicom_files_is_one_slide(tmp_path):
    write_dicom(tmp_path / "blue/a/1.dcm", tissue(1, 1), "1.2.3", "LABEL")
    write_dicom(tmp_path / "blue/a/2.dcm", SECTION, "1.2.3")
    (bag,) = reading(tmp_path).parsed.images
    assert set(own := tiles(bag)) == ON_SECTION and (own[3, 2] == part(SECTION, 3, 2)).all()
    write_dicom(tmp_path / "blue/a/3.dcm", SECTION, "1.2.4")
    with pytest.raises(StudyError, match="does not hold one DICOM slide"):
        reading(tmp_path)


@pytest.mark.parametrize("from_manifest", [False, True])
def test_init_drafts_tiles_that_every_slide_can_give_and_pools_by_patient(tmp_path, from_manifest):
    names = [f"{label}/P{at}_{number}.tif" for at, label in enumerate(["no", "yes"]) for number in range(2)]
    for at, name in enumerate(names):
        write_slide(tmp_path / "slides" / name, scene(32, 8, (0, 0, tissue(8, 8, at))), 0.9 if at else 1.1, levels=2)
    table = "slide,ill\n" + "".join(f"{name},{name.split('/')[0]}\n" for name in names)
    (tmp_path / "slides/list.csv").write_text(table, encoding="utf-8")
    data = [tmp_path / "slides/list.csv", "--label", "ill"] if from_manifest else [tmp_path / "slides"]
    command("init", *data, "--patient-pattern", "^P.", "--out", tmp_path / "study.toml")
    (variant,) = fedstudy.load_study(tmp_path / "study.toml").variants
    assert (variant.schema.slides, variant.schema.pool) == (Tiling(microns_per_pixel=1.0), "patient")
    assert [arm.model.type for arm in variant.arms.values()] == ["attention"] * 3 + ["logistic"]
