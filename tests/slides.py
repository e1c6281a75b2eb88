"""Generated whole slides, as pyramidal files that OpenSlide reads."""

import numpy as np
import pandas as pd
import tifffile
from PIL import Image
from scipy import ndimage

GLASS = (243, 243, 243)
TILING = {"microns_per_pixel": 2.0, "tile": 32}  # so a cell of the grid is 64 microns, or 32 pixels of a scene
CELL = 32
SECRET = "Ada Lovelace 1815"


def tissue(rows, columns, seed=0, colour=(220, 150, 195)):
    """Returns so many cells of mottled pink with purple nuclei."""
    rng, shape = np.random.default_rng(seed), (rows * CELL, columns * CELL, 1)
    nuclei = (ndimage.gaussian_filter(rng.normal(size=shape), (1.5, 1.5, 0)) * 6 - 0.4).clip(0, 1)
    grain = ndimage.gaussian_filter(rng.normal(size=shape), (1, 1, 0)) * 30
    return (np.array(colour) * (1 - nuclei) + np.array([90, 50, 140]) * nuclei + grain).clip(0, 255).astype(np.uint8)


def scene(rows, columns, *pieces, glass=GLASS):
    """Returns glass at 2 microns per pixel, with each (row, column, picture) laid on it."""
    whole = np.full((rows * CELL, columns * CELL, len(glass)), glass, np.uint8)
    for row, column, piece in pieces:
        whole[row * CELL :, column * CELL :][: len(piece), : piece.shape[1]] = piece
    return whole


def write_slide(path, picture, microns=2.0, stated=True, levels=3, enlarge=1, label=None, **options):
    """Writes an Aperio file or a plain pyramidal TIFF, by the suffix. `enlarge` mimics a finer scanner."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image, aperio = Image.fromarray(picture), path.suffix == ".svs"
    image, microns = image.resize([side * enlarge for side in image.size], Image.Resampling.BICUBIC), microns / enlarge
    about = f"Aperio Image Library v12\n{image.width}x{image.height}|Patient = {SECRET}" + f"|MPP = {microns}" * stated
    resolution = {"resolution": (1e4 / microns,) * 2, "resolutionunit": "CENTIMETER"} if stated and not aperio else {}
    options = {"photometric": "rgb", "metadata": None, "compression": "zlib"} | options
    with tifffile.TiffWriter(path) as file:
        for level in range(levels):
            smaller, kind = np.asarray(image.reduce(2**level)), int(level > 0 and not aperio)
            text = about if aperio else SECRET
            file.write(smaller, tile=(128, 128), subfiletype=kind, description=text, **resolution, **options)
        if label is not None:
            tiled = {} if aperio else {"tile": (16, 16)}
            file.write(label, subfiletype=1, description="Aperio Image Library v12\nlabel", **tiled, **options)
    return path


def write_slides(folder, patients, each=1, seed=0):
    """Writes class folders of slides such as P007_1.svs. In the class "brown", a third of the tissue is brown."""
    for patient in range(patients):
        name = ("pink", "brown")[patient % 2]
        for number in range(each):
            own = [seed, patient, number]
            pieces = [(1, 1, tissue(2, 3, own)), *[(1, 1, tissue(2, 1, own, (150, 100, 50)))] * (name == "brown")]
            write_slide(folder / name / f"P{patient:03}_{number}.svs", scene(4, 5, *pieces), levels=2)
    return folder


def write_bags(folder, patients, each=12, telling=1, seed=0):
    """Writes pink tiles and a manifest. Of a case's tiles, the first few have a brown patch.

    Each patient's tissue has its own shade, which moves the mean of the tiles more than the patch does.
    """
    rng, rows = np.random.default_rng(seed), []
    folder.mkdir(parents=True, exist_ok=True)
    for patient in range(patients):
        ill, shade = patient % 2, np.array([210, 150, 190]) + rng.normal(0, 12, 3)
        outcomes = {"amount": 3 * ill + rng.normal(), "visits": rng.poisson(1 + 4 * ill), "died": "yes"}
        outcomes |= {"days": round(rng.exponential(30 if ill else 300)) + 1, "marker": round(rng.normal(), 2)}
        for number in range(each):
            tile = tissue(1, 1, rng.integers(2**32), shade)
            if ill and number < telling:
                tile[4:28, 4:28] = tissue(1, 1, patient, (130, 75, 25))[4:28, 4:28]
            Image.fromarray(tile).save(folder / f"P{patient}_{number}.png", compress_level=0)
            rows.append({"path": f"P{patient}_{number}.png", "id": f"P{patient}", "ill": ("no", "yes")[ill]} | outcomes)
    pd.DataFrame(rows).to_csv(folder / "manifest.csv", index=False)
    return folder / "manifest.csv"
