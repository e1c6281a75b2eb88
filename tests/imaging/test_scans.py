"""Scans are read by where their voxels lie, and never by their order in a file."""

import shutil

import nibabel
import numpy as np
import pandas as pd
import pydicom
import pytest
import SimpleITK
from frozen import network_file
from images import read, saved, scan_study, volume
from pydicom.dataset import FileMetaDataset
from scipy.spatial.transform import Rotation
from studies import NO_RULES, one

from fedstudy.data.cohort.simulate import curve
from fedstudy.data.imaging.cache import digests
from fedstudy.data.imaging.decoders import read_original
from fedstudy.data.imaging.originals import Files, Rendering, UnusableError
from fedstudy.draft.init.table_study import draft_study
from fedstudy.problems import StudyError
from fedstudy.results.tables.cohort_table import cohort_rows
from fedstudy.runner.planning.plan import plan_file

FINE = Rendering(spacing=(1.0, 1.0, 1.0), mask_margin=0.2)
CENTRE, RADIUS = np.array([6.0, -4.0, 3.0]), 10.0  # in ITK's world, which runs left, back and up


def world(spacing=(1, 1, 1), direction=None, side=48):
    """A ball whose brightness rises 1 a millimetre to the right, 2 to the front and 3 to the top, and its mask."""
    direction, shape = np.eye(3) if direction is None else direction, np.rint(side / np.array(spacing)).astype(int)
    origin = -direction @ ((shape - 1) / 2 * spacing)
    places = np.moveaxis(np.indices(shape), 0, -1) * spacing @ direction.T + origin - CENTRE
    values, mask = 500 + places @ [-1, -2, 3], np.linalg.norm(places, axis=-1) <= RADIUS
    return volume(values.astype(np.float32), spacing, origin, direction), volume(
        mask.astype(np.uint8), spacing, origin, direction
    )


def cropped(image, mask=None, rendering=FINE):
    return SimpleITK.GetArrayFromImage(read_original("volume", Files(image, mask)).crop(rendering)).T


def refusal(image, mask=None):
    with pytest.raises(UnusableError) as caught:
        read_original("volume", Files(image, mask))
    return f"{caught.value.reason}: {caught.value.cause}"


def assert_holds_the_ball(crop, spacing=(1, 1, 1)):
    """Grown by a fifth, centred, and with the right slope along each axis."""
    inside = ~np.isnan(crop)
    assert inside.sum() * np.prod(spacing) == pytest.approx(4 / 3 * np.pi * (1.2 * RADIUS) ** 3, rel=0.17)
    places = (np.argwhere(inside) - np.argwhere(inside).mean(axis=0)) * spacing
    fit = np.linalg.lstsq(np.column_stack([places, np.ones(len(places))]), crop[inside])[0]
    np.testing.assert_allclose(fit[:3], [1, 2, 3], atol=0.03)
    assert fit[3] == pytest.approx(500, abs=1.5)


def series(folder, image, uid="1.2.3", skip=()):
    """As slices whose names and numbers run against their positions."""
    folder.mkdir(exist_ok=True)
    values, axes = SimpleITK.GetArrayFromImage(image), np.reshape(image.GetDirection(), (3, 3)).T
    for at in (at for at in range(len(values)) if at not in skip):
        file = pydicom.Dataset()
        file.file_meta = FileMetaDataset()
        file.SOPClassUID, file.SeriesInstanceUID, file.InstanceNumber = pydicom.uid.MRImageStorage, uid, at * 7 % 10
        file.set_pixel_data(np.rint(values[at] * 10 + 100).astype(np.uint16), "MONOCHROME2", 16)
        file.RescaleSlope, file.RescaleIntercept = 0.1, -10
        file.PixelSpacing = list(image.GetSpacing()[1::-1])
        file.ImageOrientationPatient = axes[:2].ravel().round(8).tolist()
        file.ImagePositionPatient = np.round(image.TransformIndexToPhysicalPoint((0, 0, at)), 5).tolist()
        file.save_as(folder / f"{uid}-{999 - at}", enforce_file_format=True)
    return folder


OBLIQUE = Rotation.from_euler("xyz", [20, -35, 50], degrees=True).as_matrix()
SAGITTAL = np.array([[0, 0, -1], [1, 0, 0], [0, -1, 0]], dtype=float)


@pytest.mark.parametrize("suffix", ["nii", "nii.gz", "nrrd", "mha", "dicom"])
@pytest.mark.parametrize(
    ("spacing", "direction"), [((1, 1, 1), np.eye(3)), ((0.6, 0.9, 2), OBLIQUE), ((1.2, 0.8, 1.5), SAGITTAL)]
)
def test_any_format_spacing_and_orientation_gives_the_same_crop(tmp_path, suffix, spacing, direction):
    image, mask = world(spacing, direction)
    path = series(tmp_path / "series", image) if suffix == "dicom" else saved(image, tmp_path / f"a.{suffix}")
    assert_holds_the_ball(cropped(path, saved(mask, tmp_path / "mask.nrrd")))


def test_uneven_target_voxels_are_along_the_patients_axes(tmp_path):
    files = (saved(one, tmp_path / f"{at}.mha") for at, one in enumerate(world((1, 1, 1), SAGITTAL)))
    assert_holds_the_ball(cropped(*files, Rendering(spacing=(3.0, 2.0, 1.0), mask_margin=0.2)), (3, 2, 1))


@pytest.mark.parametrize("difference", ["1e-5", "RAS", "another grid"])
def test_a_mask_is_resampled_onto_its_image(tmp_path, difference):
    image, mask = world()
    same = cropped(saved(image, tmp_path / "a.nii"), saved(mask, tmp_path / "same.nii"))
    if difference == "1e-5":
        mask.SetOrigin(np.add(mask.GetOrigin(), 1e-5).tolist())
        mask.SetSpacing([1 + 1e-5] * 3)
    mask = {
        "1e-5": mask,
        "RAS": SimpleITK.DICOMOrient(mask, "RAS"),
        "another grid": world((0.7, 0.7, 1.3), OBLIQUE)[1],
    }[difference]
    crop = cropped(tmp_path / "a.nii", saved(mask, tmp_path / "mask.nii"))
    assert_holds_the_ball(crop)
    if difference != "another grid":
        np.testing.assert_array_equal(crop, same)


def test_growing_uncovers_no_part_of_a_hollow_tumour(tmp_path):
    away = np.linalg.norm(np.moveaxis(np.indices((40, 40, 40)), 0, -1) - 20, axis=-1)
    shell = ((away > 10) & (away < 13)).astype(np.uint8)
    crop = cropped(saved(volume(shell * 100.0), tmp_path / "a.nii"), saved(volume(shell), tmp_path / "m.nii"))
    assert np.nansum(crop) == pytest.approx(shell.sum() * 100) and np.isnan(crop[tuple(np.array(crop.shape) // 2)])


def test_unusable_scans_are_named_before_training_and_counted(tmp_path):
    study, folder = scan_study(tmp_path), tmp_path / "phantoms"
    image, mask = world()
    saved(image, folder / "ball.nii"), saved(mask * 0, folder / "empty.nii"), saved(mask, folder / "mask.nii")
    for uid in ("1.1", "1.2", "1.3"):
        series(folder / "three", world((4, 4, 4))[0], uid)
    mask.SetOrigin((500, 0, 0))
    saved(mask, folder / "far.nii")
    with (folder / "manifest.csv").open("a") as file:
        file.write("A,low,ball.nii,empty.nii\nB,low,ball.nii,far.nii\nC,high,three,mask.nii\n")
    plan = plan_file(study, {})
    assert [remark.split(". ")[0] for remark in plan.remarks] == [
        "Left out ball.nii, of manifest.csv: Its mask is empty",
        "Left out ball.nii, of manifest.csv: Most or all of its mask lies outside it",
        "Left out three, of manifest.csv: The folder holds 3 DICOM series",
    ]
    flow = pd.DataFrame(
        cohort_rows(plan.summaries[0]), columns=["site", "section", "item", "level", "statistic", "value"]
    )
    counts = [
        one(flow, site="all", item=item, statistic="records")["value"]
        for item in ("read", "empty_mask", "mask_elsewhere", "not_one_scan", "included")
    ]
    assert counts == [19, 1, 1, 1, 16]

    with (folder / "manifest.csv").open("a") as file:
        file.write("D,low,ball.nii,\n")
    with pytest.raises(StudyError, match="no mask, though others have one, in row 21"):
        plan_file(study, {})


@pytest.mark.parametrize("suffix", ["nii", "nii.gz", "nrrd", "mha"])
def test_a_scan_that_is_cut_short_is_not_filled_with_zeros(tmp_path, suffix):
    path = saved(world((1, 1, 1), OBLIQUE)[0], tmp_path / f"a.{suffix}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    assert refusal(path).startswith("unreadable: It is damaged or cut short")


def test_a_series_with_a_gap_is_refused_and_one_with_a_copied_slice_is_not(tmp_path):
    image = world((2, 2, 2))[0]
    assert "some may be missing" in refusal(series(tmp_path / "gap", image, skip=[9]))
    whole = cropped(folder := series(tmp_path / "whole", image))
    shutil.copy(folder / "1.2.3-990", folder / "1.2.3-990 - Copy")
    np.testing.assert_array_equal(cropped(folder), whole)


def test_the_public_scans_read_as_other_libraries_read_them(real_data):
    odd = real_data / "odd_files"
    for name in ("anatomical.nii", "reoriented_anat_moved.nii"):
        theirs = nibabel.as_closest_canonical(nibabel.load(odd / "nifti" / name))
        scan = read_original("volume", Files(odd / "nifti" / name))
        np.testing.assert_allclose(
            SimpleITK.GetArrayFromImage(scan.image).T, np.nan_to_num(theirs.get_fdata()), rtol=1e-6
        )
        np.testing.assert_allclose(np.multiply(scan.image.GetOrigin(), [-1, -1, 1]), theirs.affine[:3, 3], atol=1e-3)
    slices = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(odd / "dicom" / "CT5N")))
    ours = read_original("volume", Files(odd / "dicom" / "CT5N")).stored
    np.testing.assert_array_equal(*map(SimpleITK.GetArrayFromImage, (ours, slices)))
    np.testing.assert_allclose(
        *([*one.GetOrigin(), *one.GetSpacing(), *one.GetDirection()] for one in (ours, slices)), atol=1e-4
    )
    for name in ("brain1", "brain2", "breast1"):
        files = [odd / "nrrd" / f"{name}_{part}.nrrd" for part in ("image", "label")]
        image, mask = map(SimpleITK.ReadImage, files)
        inside = SimpleITK.GetArrayFromImage(image)[SimpleITK.GetArrayFromImage(mask) > 0]
        crop = cropped(*files, Rendering(spacing=(0.5, 0.5, 0.5), mask_margin=0))
        assert np.nanmean(crop) == pytest.approx(inside.mean(), rel=0.05)
        assert np.isfinite(crop).sum() / 8 == pytest.approx(len(inside) * np.prod(mask.GetSpacing()), rel=0.5)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("nifti/example4d.nii.gz", "It holds 2 volumes"),
        ("nifti/functional.nii", "It holds 20 volumes"),
        ("nifti/example_nifti2.nii.gz", "It holds 2 volumes"),
        ("dicom/MR2", "3 DICOM series"),
        ("dicom/MR700", "differ in direction"),
        ("dicom/siemens_mosaic", "mosaic"),
        ("dicom/CT_small.dcm", "one DICOM slice"),
    ],
)
def test_the_other_public_scans_are_refused_with_the_cause(real_data, name, cause):
    assert cause in refusal(real_data / "odd_files" / name)


def test_masks_in_class_folders_are_not_taken_for_scans(tmp_path):
    for grade in ("low", "high"):
        (tmp_path / grade).mkdir()
        for part, name in zip(world(side=24), ("t1.nii", "outline.nii"), strict=True):
            saved(part, tmp_path / grade / name)
    with pytest.raises(StudyError, match=r"must be masks: high/outline\.nii and low/outline\.nii"):
        read(tmp_path, ["low", "high"], data={"kind": "volume"})


def test_a_header_is_read_again_when_its_data_file_changes(tmp_path):
    for grade in ("low", "high"):
        (tmp_path / grade).mkdir()
        saved(world(side=24)[0], tmp_path / grade / "first.mhd").rename(tmp_path / grade / "renamed.mhd")

    def different():
        return len(set(digests(read(tmp_path, ["low", "high"], data={"kind": "volume"})[0].parsed.images)))

    assert different() == 1
    (np.fromfile(raw := tmp_path / "low" / "first.raw", np.float32) + 1).tofile(raw)
    assert different() == 2


def test_one_scan_with_two_masks_is_a_copy_across_the_split(tmp_path):
    study = scan_study(tmp_path, 8, data={"patient": None, "split": "part"}, simulate={"sites": 1, "holdout": None})
    table = pd.read_csv(manifest := tmp_path / "phantoms" / "manifest.csv").assign(part=["train"] * 6 + ["test"] * 2)
    saved(SimpleITK.BinaryDilate(SimpleITK.ReadImage(manifest.parent / table["mask"][0])), manifest.parent / "2.nii")
    pd.concat([table, table[:1].assign(mask="2.nii", part="test")]).to_csv(manifest, index=False)
    rows = cohort_rows(plan_file(study, {"evaluation.validation": 0}).summaries[0])
    assert {row[-1] for row in rows if row[-2] == "copies_in_training"} == {1}


def test_a_histogram_shift_is_monotone_each_sites_own_and_spares_the_holdout(tmp_path):
    for seed in range(20):
        bent = curve(10, np.random.default_rng(seed))
        assert (bent[0], bent[-1]) == (0, 1) and (np.diff(bent) >= 0).all()
    study = scan_study(tmp_path, simulate={"sites": 3, "histogram_shift": [0, 10, 5]})
    cohorts = plan_file(study, {}).simulations[0]._cohorts
    curves = {name: {image.curve for image in own.records.images} for name, own in cohorts.items()}
    assert {name: list(map(len, own)) for name, own in curves.items()} == {
        "site1": [0],
        "site2": [10],
        "site3": [5],
        "holdout": [0],
    }

    pipeline = (
        plan_file(study, {})
        .summaries[0]
        .variant.arms["fedavg"]
        .pipeline(plan_file(study, {}).summaries[0].variant.schema)
    )
    plain = plan_file(study, {"simulate.histogram_shift": False}).simulations[0]._cohorts
    before, after = (
        pipeline.pixels({"box": np.array([16] * 3)}, own["site3"].records.images).batch(slice(2))
        for own in (plain, cohorts)
    )
    np.testing.assert_allclose(after, np.interp(before, np.linspace(0, 1, 5), curves["site3"].pop()), atol=1e-6)
    with pytest.raises(StudyError, match="2 entries for 3 sites"):
        plan_file(study, {"simulate.histogram_shift": [0, 5]})


@pytest.mark.slow
def test_one_manifest_serves_three_grades_and_two_and_init_drafts_from_it(tmp_path, monkeypatch):
    monkeypatch.setattr("fedstudy.draft.init.image_study.has_gpu", lambda: False)
    study, path = scan_study(tmp_path, 18), tmp_path / "phantoms" / "manifest.csv"
    pd.read_csv(path).assign(grade=[1, 2, 3] * 6).to_csv(path, index=False)
    merged = {"source.columns.grade.map": {"1": "low", "2": "high", "3": "high"}}
    for changes, expected in (({"data.classes": [1, 2, 3]}, [6, 6, 6]), (merged, [6, 12])):
        sites = plan_file(study, changes).summaries[0].sites.values()
        assert np.sum([site.records for site in sites], axis=0).tolist() == expected
    (tmp_path / "drafted.toml").write_text(draft_study([path], "grade", tmp_path / "drafted.toml").text)
    tiny = {"privacy": NO_RULES, "preprocess.embedding": str(network_file(tmp_path))}
    (summary,) = plan_file(tmp_path / "drafted.toml", tiny).summaries
    assert (summary.variant.schema.kind, summary.variant.schema.patient) == ("volume", "patient")
    assert all(site.masks for site in summary.sites.values())
