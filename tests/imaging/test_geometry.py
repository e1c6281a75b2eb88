"""A scan lies where nibabel puts it, and its mask where the lesion is."""

import gzip

import nibabel
import numpy as np
import pytest
import SimpleITK

from fedstudy.data.imaging.decoders import read_original
from fedstudy.data.imaging.originals import Files, UnusableError

VALUES = np.random.default_rng(0).normal(size=(12, 14, 10)).astype(np.float32)
LESION = np.zeros(VALUES.shape, np.uint8)
LESION[3:7, 5:8, 2:6] = 1
RIGHT = nibabel.affines.from_matvec(np.diag([1.0, 1, 1]), [2, -1, 1])
STALE = nibabel.affines.from_matvec(np.diag([1.0, 1, 1]), [-1, 1, 1])


def nifti(path, values, sform=RIGHT, qform=None, code=2, kind=nibabel.Nifti1Image):
    image = kind(values, None)
    image.set_sform(sform, 0 if sform is None else code)
    image.set_qform(qform, int(qform is not None))
    image.to_filename(path)
    return path


def read(scan, mask=None):
    found = read_original("volume", Files(scan, mask))
    return SimpleITK.GetArrayFromImage(found.mask if mask else found.image).T


@pytest.mark.parametrize("code", [1, 2, 3, 4])
@pytest.mark.parametrize("drawn_on", [RIGHT, STALE])
def test_a_stale_qform_does_not_move_the_mask(tmp_path, code, drawn_on):
    scan = nifti(tmp_path / "a.nii.gz", VALUES, RIGHT, STALE, code)
    assert (read(scan, nifti(tmp_path / "m.nii", LESION, drawn_on, drawn_on)) == LESION).all()
    assert read_original("volume", Files(scan)).image.GetOrigin() == (-2, 1, 1)


def test_a_sheared_sform_is_refused_whatever_the_qform(tmp_path):
    with pytest.raises(UnusableError, match="sheared"):
        read(nifti(tmp_path / "a.nii", VALUES, RIGHT + np.eye(4, k=2) * [0, 0, 0.3, 0], RIGHT))


def test_a_nifti_is_read_by_its_own_content(tmp_path):
    nifti(tmp_path / "a.nii", -VALUES)
    assert (read(nifti(tmp_path / "a.nii.gz", VALUES)) == VALUES).all()
    assert (read(nifti(tmp_path / "two.nii", VALUES[..., None], kind=nibabel.Nifti2Image)) == VALUES).all()
    assert (read(nifti(tmp_path / "pair.hdr", VALUES, kind=nibabel.Nifti1Pair)) == VALUES).all()
    (tmp_path / "unzipped.nii.gz").write_bytes(gzip.decompress((tmp_path / "a.nii.gz").read_bytes()))
    assert (read(tmp_path / "unzipped.nii.gz") == VALUES).all()
    scaled = nibabel.Nifti1Image(VALUES, RIGHT, dtype=np.int16)
    scaled.to_filename(tmp_path / "scaled.nii")
    np.testing.assert_allclose(read(tmp_path / "scaled.nii"), VALUES, atol=1e-3)


@pytest.mark.parametrize("how", ["identity", "no codes", "only spacing", "bare array", "transposed"])
def test_a_mask_that_lost_its_geometry_is_refused(tmp_path, how):
    scan, mask = nifti(tmp_path / "a.nii", VALUES), tmp_path / "m.nii"
    if how == "bare array":
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(LESION.T), mask := tmp_path / "m.nrrd")
    else:
        affine = {"no codes": None, "only spacing": np.diag([1.2, 1.2, 1.2, 1])}.get(how, np.eye(4))
        nifti(mask, LESION.T if how == "transposed" else LESION, affine)
    with pytest.raises(UnusableError, match="It has no geometry"):
        read(scan, mask)


@pytest.mark.parametrize("affine", [np.eye(4), None])
def test_a_scan_and_mask_that_both_lack_it_match(tmp_path, affine):
    found = read(nifti(tmp_path / "a.nii", VALUES, affine), nifti(tmp_path / "m.nii", LESION, affine))
    assert (found == (LESION[::-1] if affine is None else LESION)).all()


def test_overlapping_segments_are_one_mask(tmp_path):
    scan, other = nifti(tmp_path / "a.nii", VALUES), np.roll(LESION, 2, axis=0)
    # As 3D Slicer saves them: in layers, and cropped to what is drawn.
    layers = np.stack([LESION, other * 2])[:, 3:9, 5:8, 2:6]
    header = (
        "NRRD0004\ntype: unsigned char\ndimension: 4\nspace: left-posterior-superior\nsizes: 2 6 3 4\n"
        "space directions: none (-1,0,0) (0,-1,0) (0,0,1)\nkinds: list domain domain domain\nencoding: gzip\n"
        "space origin: (-5,-4,3)\nSegment0_Layer:=0\nSegment1_Layer:=1\n\n"
    )
    (tmp_path / "m.seg.nrrd").write_bytes(header.encode() + gzip.compress(layers.tobytes("F")))
    assert (read(scan, tmp_path / "m.seg.nrrd") == LESION | other).all()
    for first in ([], [1 - (LESION | other)]):
        assert (read(scan, nifti(tmp_path / "m.nii", np.stack([*first, LESION, other], -1))) == LESION | other).all()
