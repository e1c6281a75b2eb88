"""One picture, however it was saved."""

import struct

import imagecodecs
import numpy as np
import pydicom
import pytest
import SimpleITK
import tifffile
from PIL import Image
from pydicom.dataset import FileMetaDataset

from fedstudy.data.imaging.decoders import read_original
from fedstudy.data.imaging.originals import Files, Rendering, UnusableError
from fedstudy.data.imaging.pictures.stains import REFERENCE, STRONGEST, macenko

GREY = np.random.default_rng(0).integers(256, size=(24, 24), dtype=np.uint8)
RAMP = np.tile(np.linspace(0, 1, 24), (24, 1))


def opened(path):
    return read_original("image", Files(path))


def pixels(path, size=24, **rendering):
    return opened(path).render(Rendering(size=size, **rendering))


def refusal(path):
    with pytest.raises(UnusableError) as caught:
        opened(path)
    return f"{caught.value.cause} {caught.value.remedy}"


def dicom(path, values, colours="MONOCHROME2", **tags):
    file = pydicom.Dataset()
    file.file_meta = FileMetaDataset()
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    file.set_pixel_data(values, colours, values.itemsize * 8)
    file.update(tags)
    file.save_as(path, enforce_file_format=True)
    return path


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [(mode, suffix) for mode in ("L", "LA", "P", "RGB", "RGBA") for suffix in ("png", "tif")]
    + [("RGB", "bmp"), ("P", "bmp"), ("CMYK", "tif")],
)
def test_every_colour_mode_gives_the_same_tensor(tmp_path, mode, suffix):
    Image.fromarray(GREY).convert(mode).save(tmp_path / f"a.{suffix}")
    Image.fromarray(GREY).save(tmp_path / "plain.png")
    assert (pixels(tmp_path / f"a.{suffix}") == GREY[..., None]).all()
    assert opened(tmp_path / f"a.{suffix}").digest() == opened(tmp_path / "plain.png").digest()


@pytest.mark.parametrize("top", [65_535, 4_095])
@pytest.mark.parametrize("name", ["grey.png", "grey.tif", "big-endian.tif", "float.tif", "colour.png", "colour.tif"])
def test_a_deep_ramp_keeps_its_contrast(tmp_path, name, top):
    values = np.rint(RAMP * top).astype(np.float32 if name == "float.tif" else np.uint16)
    if name == "big-endian.tif":
        tifffile.imwrite(tmp_path / name, values, byteorder=">")
    else:
        colour = name.startswith("colour")
        image = SimpleITK.GetImageFromArray(np.dstack([values] * 3) if colour else values, isVector=colour)
        SimpleITK.WriteImage(image, tmp_path / name)
    np.testing.assert_allclose(pixels(tmp_path / name), np.dstack([RAMP * 255] * 3), atol=0.6)


@pytest.mark.parametrize(
    "how",
    [{"orientation": turn} for turn in range(1, 9)]
    + [{"planarconfig": "separate"}, {"planarconfig": "separate", "compression": "lzw"}, {"photometric": "miniswhite"}],
)
@pytest.mark.parametrize("dtype", [np.uint16, np.float32, np.float64])
def test_a_deep_tiff_looks_as_pillow_shows_its_8_bit_twin(tmp_path, how, dtype):
    how = {"photometric": "rgb"} | how
    turn = [(274, "H", 1, how.pop("orientation", 1))]
    values = np.stack([GREY, GREY.T, GREY[::-1]], 0 if "planarconfig" in how else -1)
    values = values if how["photometric"] == "rgb" else GREY
    tifffile.imwrite(tmp_path / "8.tif", values, extratags=turn, **how)
    tifffile.imwrite(tmp_path / "deep.tif", values.astype(dtype) * 16, extratags=turn, **how)
    assert (pixels(tmp_path / "deep.tif", window=(0, 255 * 16)) == pixels(tmp_path / "8.tif")).all()


def test_a_16_bit_bmp_is_read_and_a_picture_of_no_numbers_is_refused(tmp_path):
    header = struct.pack("<2sI4xIIiiHHI20x3I", b"BM", 74, 66, 40, 2, 2, 1, 16, 3, 0xF800, 0x07E0, 0x001F)
    (tmp_path / "red.bmp").write_bytes(header + b"\x00\xf8" * 4)
    assert (pixels(tmp_path / "red.bmp", 2) == [255, 0, 0]).all()
    tifffile.imwrite(tmp_path / "nan.tif", np.full((8, 8), np.nan, np.float32))
    assert "None of its pixels holds a number" in refusal(tmp_path / "nan.tif")


def test_an_8_bit_dicom_is_the_same_picture_as_its_png(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "a.png")
    assert opened(dicom(tmp_path / "1", GREY)).digest() == opened(tmp_path / "a.png").digest()
    assert (pixels(dicom(tmp_path / "2", 255 - GREY, "MONOCHROME1"), window=(0, 4_095))[..., 0] == GREY).all()


def test_a_window_keeps_deep_pictures_comparable(tmp_path):
    Image.fromarray(np.rint(RAMP * 1_000).astype(np.uint16)).save(tmp_path / "dim.png")
    assert pixels(tmp_path / "dim.png", window=(0, 4_000)).max() == 64


def test_what_is_transparent_is_black(tmp_path):
    Image.fromarray(np.dstack([GREY] * 3 + [np.where(RAMP > 0.5, 255, 0).astype(np.uint8)])).save(tmp_path / "a.png")
    assert (pixels(tmp_path / "a.png")[..., 0] == GREY * (RAMP > 0.5)).all()


def test_a_cameras_orientation_is_honoured_and_a_wrong_suffix_does_not_matter(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    Image.fromarray((RAMP * 255).astype(np.uint8)).save(tmp_path / "a.png", "JPEG", exif=exif, quality=98)
    np.testing.assert_allclose(pixels(tmp_path / "a.png")[..., 0], RAMP.T * 255, atol=4)


def test_resizing_averages_what_it_leaves_out(tmp_path):
    Image.fromarray((np.indices((96, 160)).sum(axis=0) % 2 * 255).astype(np.uint8)).save(tmp_path / "checks.png")
    np.testing.assert_allclose(pixels(tmp_path / "checks.png", size=16), np.full((16, 16, 3), 127.5), atol=2)


def test_dicom_is_rescaled_windowed_and_inverted(tmp_path):
    stored = np.rint(RAMP * 1_000).astype(np.uint16)
    tags = {"RescaleSlope": 2, "RescaleIntercept": -1_000, "WindowCenter": [0, 50], "WindowWidth": [801, 10]}
    # The standard's linear window, PS3.3 C.11.2.1.2.
    expected = np.clip((stored * 2.0 - 1_000 + 0.5) / 800 + 0.5, 0, 1) * 255
    np.testing.assert_allclose(pixels(dicom(tmp_path / "1", stored, **tags))[..., 0], expected, atol=0.51)
    inverted = dicom(tmp_path / "2", stored, "MONOCHROME1", **tags)
    np.testing.assert_allclose(pixels(inverted)[..., 0], 255 - expected, atol=0.51)
    colour = np.dstack([GREY, GREY.T, GREY[::-1]])
    assert (pixels(dicom(tmp_path / "3", colour, "RGB")) == colour).all()


def test_lossless_jpeg_dicom_is_decoded(tmp_path):
    writer, stored = SimpleITK.ImageFileWriter(), np.rint(RAMP * 1_000).astype(np.uint16)
    writer.Execute(SimpleITK.GetImageFromArray(stored), str(tmp_path / "a.dcm"), True, -1)
    assert pydicom.dcmread(tmp_path / "a.dcm").file_meta.TransferSyntaxUID.is_compressed
    assert (opened(tmp_path / "a.dcm").values == stored).all()


def test_what_cannot_be_one_picture_is_refused_with_the_cause(tmp_path):
    pages = [Image.fromarray(GREY)] * 3
    pages[0].save(tmp_path / "stack.tif", save_all=True, append_images=pages[1:])
    assert "several pictures" in refusal(tmp_path / "stack.tif")
    pages[0].save(tmp_path / "pyramid.tif", save_all=True, append_images=[pages[0].resize((12, 12))])
    assert (pixels(tmp_path / "pyramid.tif")[..., 0] == GREY).all()
    assert "several frames" in refusal(dicom(tmp_path / "film.dcm", np.stack([GREY, GREY])))
    for side in (9_500, 20_000):
        Image.new("1", (side, side)).save(tmp_path / "huge.png")
        assert "over 80 million pixels. Scale it down" in refusal(tmp_path / "huge.png")
    for suffix in ("png", "jpg", "tif", "bmp"):
        pages[0].resize((200, 200)).save(path := tmp_path / f"cut.{suffix}")
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
        assert "damaged or cut short" in refusal(path)


def test_the_public_pictures_read_as_other_libraries_read_them(real_data):
    files = [*real_data.glob("odd_files/kather_tif/*/*.tif"), *real_data.glob("crc_val7k_sample/*/*.png")]
    assert len(files) == 40
    for path in files:
        theirs = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path))[..., :3]
        assert (pixels(path, len(theirs)) == theirs).all()
    folder = real_data / "odd_files" / "dicom"
    for name in ("CT_small.dcm", "MR_small.dcm", "MR_small_bigendian.dcm"):
        theirs = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(folder / name))[0]
        assert (opened(folder / name).values == theirs).all() and pixels(folder / name).std() > 20
    assert "damaged or cut short" in refusal(folder / "MR_truncated.dcm")


def test_macenko_gives_two_stainings_of_one_tissue_the_reference_look():
    rng = np.random.default_rng(0)
    amounts = (
        rng.uniform(0.8, 1.6, (48 * 48, 2)) * np.array([[1, 0], [0, 1], [0.6, 0.6]])[rng.integers(3, size=48 * 48)]
    )

    def stained(stains, strengths):
        stains = np.array(stains) / np.linalg.norm(stains, axis=0)
        return np.rint(240 * np.exp(-(amounts * strengths) @ stains.T) - 1).reshape(48, 48, 3).astype(np.uint8)

    expected = stained(REFERENCE, STRONGEST / np.percentile(amounts, 99, axis=0)).astype(int)
    for one in (
        stained([[0.65, 0.3], [0.7, 0.9], [0.29, 0.3]], [1, 1.2]),
        stained([[0.5, 0.25], [0.6, 0.7], [0.6, 0.65]], [1.4, 0.9]),
    ):
        assert np.abs(one - expected).mean() > 8 and np.abs(macenko(one) - expected).mean() < 1.5


@pytest.mark.parametrize("colour", [(250, 250, 250), (0, 0, 0), (150, 80, 140)])
def test_macenko_leaves_a_tile_without_two_stains_alone(colour):
    blank = np.full((20, 20, 3), colour, dtype=np.uint8)
    assert (macenko(blank) == blank).all()


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "CMYK"])
@pytest.mark.parametrize(
    ("orientation", "stored"), [(5, np.transpose), (6, np.rot90), (8, lambda one: np.rot90(one, -1))]
)
def test_an_uncompressed_tiff_that_is_not_square_is_turned_whole(tmp_path, mode, orientation, stored):
    Image.fromarray(stored(GREY[:10])).convert(mode).save(tmp_path / "a.tif", tiffinfo={274: orientation})
    assert (opened(tmp_path / "a.tif").values == GREY[:10, :, None]).all()


@pytest.mark.parametrize("compression", ["jpeg2000", "webp", "zstd", "lzma", "jpegxl", "png", "packbits"])
def test_any_lossless_compression_of_a_tiff_is_read_quietly(tmp_path, capfd, compression):
    colour = np.dstack([GREY, GREY.T, GREY[::-1]])
    lossless = {"lossless": True} if compression in ("webp", "jpegxl") else None
    tifffile.imwrite(tmp_path / "a.tif", colour, compression=compression, compressionargs=lossless)
    assert (pixels(tmp_path / "a.tif") == colour).all() and capfd.readouterr() == ("", "")


@pytest.mark.parametrize("suffix", ["webp", "gif", "jp2", "pgm"])
def test_the_rarer_formats_are_read(tmp_path, suffix):
    Image.fromarray(GREY).save(tmp_path / f"a.{suffix}", lossless=True)
    assert (pixels(tmp_path / f"a.{suffix}") == GREY[..., None]).all()
    if suffix in ("jp2", "pgm"):
        Image.fromarray(GREY.astype(np.uint16) * 16).save(tmp_path / f"deep.{suffix}")
        assert (pixels(tmp_path / f"deep.{suffix}", window=(0, 255 * 16)) == GREY[..., None]).all()


def test_a_12_bit_jpeg_is_read_unless_it_is_cut_short(tmp_path):
    content = imagecodecs.jpeg8_encode((RAMP * 4095).astype(np.uint16), level=100, bitspersample=12)
    (tmp_path / "deep.jpg").write_bytes(content)
    np.testing.assert_allclose(pixels(tmp_path / "deep.jpg")[..., 0], RAMP * 255, atol=1.5)
    (tmp_path / "deep.jpg").write_bytes(content[:-20])
    with pytest.raises(UnusableError, match="cut short"):
        opened(tmp_path / "deep.jpg")


def test_a_minc_1_scan_is_refused_for_its_format(tmp_path):
    (tmp_path / "brain.mnc").write_bytes(b"CDF\x01" + bytes(400))
    with pytest.raises(UnusableError, match="MINC 1"):
        read_original("volume", Files(tmp_path / "brain.mnc"))
