"""DICOM as the standard says it. The expected values are worked out from PS3.3, not by pydicom."""

import imagecodecs
import numpy as np
import pydicom
import pytest
import SimpleITK
from images import saved, volume
from pydicom import uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate

from fedstudy.data.imaging.decoders import read_original
from fedstudy.data.imaging.listing import listed
from fedstudy.data.imaging.originals import Files, Rendering, UnusableError

STORED = np.add.outer(np.arange(32) * 40, np.arange(32) * 85).astype(np.uint16)
SCAN = np.random.default_rng(0).integers(1, 900, size=(6, 8, 10), dtype=np.uint16)  # [z, y, x]


def item(**tags):
    own = pydicom.Dataset()
    own.update(tags)
    return own


def dataset(values, colours="MONOCHROME2", bits=None, **tags):
    file = item(SOPClassUID=uid.SecondaryCaptureImageStorage)
    file.file_meta = FileMetaDataset()
    file.set_pixel_data(values, colours, bits or values.itemsize * 8)
    file.update(tags)
    return file


def written(path, file):
    file.save_as(path, enforce_file_format=True)
    return path


def greys(tmp_path, file, **rendering):
    picture = read_original("image", Files(written(tmp_path / "a.dcm", file)))
    return picture.render(Rendering(size=32, **rendering))[..., 0]


def table(entries, first, bits, packed="<u2"):
    own = pydicom.Dataset()
    own.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(entries), first, bits])
    own.add_new("LUTData", "OW", np.asarray(entries).astype(packed).tobytes())
    return [own]


@pytest.mark.parametrize("colours", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("spelling", ["signed", "unsigned", "range"])
def test_padding_is_black_and_sets_no_extreme(tmp_path, colours, spelling):
    stored, padded = STORED.astype(np.int16), np.eye(32, dtype=bool)[::-1]
    stored[padded] = -3_000 + (np.arange(32) if spelling == "range" else 0)
    file = dataset(stored, colours, RescaleSlope=1, RescaleIntercept=-1_024)
    file.add_new("PixelPaddingValue", *(("US", 62_536) if spelling == "unsigned" else ("SS", -3_000)))
    if spelling == "range":
        file.add_new("PixelPaddingRangeLimit", "SS", -2_900)
    share = STORED / STORED.max()
    expected = np.where(padded, 0, share if colours == "MONOCHROME2" else 1 - share) * 255
    np.testing.assert_allclose(greys(tmp_path, file), expected, atol=0.51)


@pytest.mark.parametrize(("bits", "packed"), [(16, "<u2"), (12, "<u2"), (8, "<u2"), (8, "u1")])
def test_a_voi_table_follows_the_rescaling_and_a_studys_window_replaces_it(tmp_path, bits, packed):
    entries = np.rint(np.linspace(0, 1, 2_000) ** 0.5 * (2**bits - 1))
    file = dataset(STORED, RescaleSlope=1, RescaleIntercept=-1_000, VOILUTSequence=table(entries, -500, bits, packed))
    expected = entries[np.clip(STORED.astype(int) - 500, 0, 1_999)] / (2**bits - 1) * 255
    np.testing.assert_allclose(greys(tmp_path, file), expected, atol=0.51)
    np.testing.assert_allclose(greys(tmp_path, file, window=(-1_000, 3_000)), STORED / 4_000 * 255, atol=0.51)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("SIGMOID", 1 / (1 + np.exp(-4 * (STORED / 100 - 20) / 9))),
        ("LINEAR_EXACT", np.clip((STORED / 100 - 20) / 9 + 0.5, 0, 1)),
        ("", np.clip((STORED / 100 - 19.5) / 8 + 0.5, 0, 1)),
    ],
)
@pytest.mark.parametrize("enhanced", [False, True])
def test_each_window_function_is_applied(tmp_path, function, expected, enhanced):
    rescale, window = {"RescaleSlope": 0.01}, {"WindowCenter": 20, "WindowWidth": 9, "VOILUTFunction": function}
    groups = {
        "SharedFunctionalGroupsSequence": [item(PixelValueTransformationSequence=[item(**rescale)])],
        "PerFrameFunctionalGroupsSequence": [item(FrameVOILUTSequence=[item(**window)])],
    }
    file = dataset(STORED, **(groups if enhanced else rescale | window))
    np.testing.assert_allclose(greys(tmp_path, file), expected * 255, atol=0.51)


def test_a_modality_table_an_inverse_shape_and_a_palette_are_applied(tmp_path):
    share, squares = STORED / STORED.max(), np.arange(4_096) ** 2 // 256
    file = dataset(STORED, ModalityLUTSequence=table(squares, 0, 16))
    np.testing.assert_allclose(greys(tmp_path, file), share**2 * 255, atol=0.6)
    for colours in ("MONOCHROME1", "MONOCHROME2"):
        file = dataset(STORED, colours, PresentationLUTShape="INVERSE")
        np.testing.assert_allclose(greys(tmp_path, file), (1 - share) * 255, atol=0.51)
    file = dataset((STORED // 32).astype(np.uint8), "PALETTE COLOR")
    for colour in ("Red", "Green", "Blue"):
        file.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        file.add_new(f"{colour}PaletteColorLookupTableData", "OW", (np.arange(256, dtype="<u2") * 257).tobytes())
    assert (greys(tmp_path, file) == STORED // 32).all()


CODECS = {
    uid.JPEGExtended12Bit: lambda values: imagecodecs.jpeg8_encode(values, level=100, bitspersample=12),
    uid.JPEGLosslessSV1: lambda values: imagecodecs.jpeg8_encode(values, lossless=True, bitspersample=12),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: lambda values: imagecodecs.jpeg2k_encode(values, codecformat="j2k", reversible=True),
    uid.HTJ2KLossless: lambda values: imagecodecs.htj2k_encode(values, reversible=True),
}


@pytest.mark.parametrize(
    "syntax", [*CODECS, uid.RLELossless, uid.DeflatedExplicitVRLittleEndian], ids=lambda one: one.keyword
)
@pytest.mark.filterwarnings("ignore:End of file")
def test_each_common_compression_is_decoded_and_refused_if_cut_short(tmp_path, syntax):
    stored = np.kron(STORED, np.ones((2, 2), np.uint16))
    file = dataset(stored, bits=12)
    if syntax == uid.RLELossless:
        file.compress(syntax)
    elif syntax in CODECS:
        file.add_new("PixelData", "OB", encapsulate([bytes(CODECS[syntax](stored))]))
    file.file_meta.TransferSyntaxUID = syntax
    path = written(tmp_path / "a.dcm", file)
    np.testing.assert_allclose(
        read_original("image", Files(path)).values, stored, atol=2 * (syntax == uid.JPEGExtended12Bit)
    )
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UnusableError, match="damaged or cut short"):
        read_original("image", Files(path))


def test_a_video_is_not_called_damaged(tmp_path):
    file = dataset(STORED)
    file.add_new("PixelData", "OB", encapsulate([bytes(100)]))
    file.file_meta.TransferSyntaxUID = uid.MPEG2MPML
    with pytest.raises(UnusableError, match="Its compression, MPEG2"):
        greys(tmp_path, file)


@pytest.mark.parametrize("implicit", [True, False])
def test_a_file_with_no_preamble_is_found_and_read(tmp_path, implicit):
    stored = np.tile(STORED, (2, 2))
    file = dataset(stored)
    del file.file_meta
    file.save_as(tmp_path / "IM0001", implicit_vr=implicit, little_endian=True)
    assert [path.name for path in listed(tmp_path, "image").images] == ["IM0001"]
    assert (read_original("image", Files(tmp_path / "IM0001")).values == stored).all()


def enhanced(values, heights, each=None, **tags):
    shared = item(
        PixelMeasuresSequence=[item(PixelSpacing=[0.5, 0.8], SliceThickness=2)],
        PlaneOrientationSequence=[item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
    )
    frames = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=[3, 4, 5 + 2 * int(height)])], **(each[at] if each else {})
        )
        for at, height in enumerate(heights)
    ]
    return dataset(values, SharedFunctionalGroupsSequence=[shared], PerFrameFunctionalGroupsSequence=frames, **tags)


def test_each_frame_has_its_own_rescaling_and_place_and_padding_is_the_least_value(tmp_path):
    order, stored = [3, 0, 5, 1, 4, 2], SCAN.copy()
    stored[:, 0, 0] = 60_000
    each = [{"PixelValueTransformationSequence": [item(RescaleSlope=z + 1, RescaleIntercept=-z)]} for z in order]
    file = enhanced(stored[order], order, each)
    file.add_new("PixelPaddingValue", "US", 60_000)
    scan = read_original("volume", Files(written(tmp_path / "a.dcm", file))).stored
    expected = SCAN * np.arange(1.0, 7)[:, None, None] - np.arange(6)[:, None, None]
    expected[:, 0, 0] = expected[stored != 60_000].min()
    np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(scan), expected)
    assert (scan.GetOrigin(), scan.GetSpacing()) == ((3, 4, 5), (0.8, 0.5, 2))


def test_a_dicom_segmentation_is_the_union_of_its_segments(tmp_path):
    frames, heights = np.zeros((3, 8, 10), np.uint8), [4, 1, 4]
    frames[0, 1:3, 2:5] = frames[1, 5, 6] = frames[2, 2:6, 4] = 1
    file = enhanced(frames, heights, Modality="SEG", SOPClassUID=uid.SegmentationStorage)
    file.update({"BitsAllocated": 1, "BitsStored": 1, "HighBit": 0, "PixelData": pydicom.pixels.pack_bits(frames)})
    scan = saved(volume(SCAN.T, (0.8, 0.5, 2), (3, 4, 5)), tmp_path / "a.nrrd")
    expected = np.zeros(SCAN.shape, np.uint8)
    expected[1], expected[4] = frames[1], frames[0] | frames[2]
    mask = read_original("volume", Files(scan, written(tmp_path / "seg.dcm", file))).mask
    np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(SimpleITK.DICOMOrient(mask, "LPS")), expected)
