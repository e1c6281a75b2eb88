"""Generated pictures and scans, whose class is known to lie in one place."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial.transform import Rotation

from fedstudy.seeds import generator

SIDE, PATCH = 64, 14  # pixels
PATCHES = {"blue": (70, 70, 190), "brown": (130, 75, 25)}  # by class
GRADES = {"low": 3.0, "high": 1.0}  # by class: the grain of the lesion's texture, in millimetres
_FIELD = 64  # millimetres


def tile(name: str, rng: np.random.Generator) -> tuple[NDArray[np.uint8], tuple[int, int]]:
    """Returns a mottled pink tile with one patch in its class's colour, and the patch's top left corner as (x, y)."""
    mottle = ndimage.gaussian_filter(rng.normal(size=(SIDE, SIDE, 1)), (2, 2, 0)) * 130
    picture = np.array([220, 165, 195]) + rng.normal(0, 8, 3) + mottle + rng.normal(0, 5, (SIDE, SIDE, 3))
    x, y = rng.integers(2, SIDE - PATCH - 1, 2).tolist()
    picture[y : y + PATCH, x : x + PATCH] = PATCHES[name] + rng.normal(0, 15, (PATCH, PATCH, 3))
    return picture.clip(0, 255).astype(np.uint8), (x, y)


def write_tiles(folder: Path, patients: int, each: int = 4, seed: int = 0) -> dict[Path, tuple[int, int]]:
    """Writes class folders of files such as P007_2.png, and returns the corner of each one's patch."""
    from PIL import Image

    corners = {}
    for patient in range(patients):
        name = list(PATCHES)[patient % len(PATCHES)]
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(each):
            path = folder / name / f"P{patient:03}_{number}.png"
            picture, corners[path] = tile(name, generator(seed, "tile", patient, number))
            Image.fromarray(picture).save(path)
    return corners


class Phantom(NamedTuple):
    values: NDArray[np.float32]  # [x, y, z]
    mask: NDArray[np.uint8]
    spacing: list[float]
    direction: list[float]
    origin: list[float]


def phantom(name: str, rng: np.random.Generator) -> Phantom:
    """Returns a scan with its own spacing, tilt, axes and gain. Only its lesion's texture shows its class."""
    spacing = rng.permutation([*[rng.uniform(0.8, 1.2)] * 2, rng.uniform(1.2, 2.0)])
    shape = np.rint(_FIELD / spacing).astype(int)
    axes = np.eye(3)[rng.permutation(3)] * rng.choice([-1, 1], 3)
    direction = Rotation.from_euler("xyz", rng.uniform(-15, 15, 3), degrees=True).as_matrix() @ axes

    def texture(grain: float) -> NDArray[np.float64]:
        smooth = ndimage.gaussian_filter(rng.normal(size=shape), grain / spacing)
        return np.asarray(smooth / smooth.std())

    places = (np.moveaxis(np.indices(shape), 0, -1) - (shape - 1) / 2) * spacing
    mask = (((places - rng.uniform(-10, 10, 3)) / rng.uniform(10, 14, 3)) ** 2).sum(axis=-1) <= 1
    values = np.where(mask, 170 + 25 * texture(GRADES[name]), 100 + 8 * texture(4)) + rng.normal(0, 3, shape)
    origin = rng.uniform(-40, 40, 3) - direction @ ((shape - 1) / 2 * spacing)
    scaled = (values * rng.uniform(1, 8)).astype(np.float32)
    return Phantom(scaled, mask.astype(np.uint8), spacing.tolist(), direction.ravel().tolist(), origin.tolist())


def write_phantoms(folder: Path, patients: int, seed: int = 0) -> Path:
    """Writes scans with their masks, and returns the path of their manifest."""
    import SimpleITK

    folder.mkdir(parents=True, exist_ok=True)
    lines = ["patient,grade,image,mask"]
    for patient in range(patients):
        name, stem = list(GRADES)[patient % len(GRADES)], f"P{patient:03}"
        one = phantom(name, generator(seed, "phantom", patient))
        for values, file in ((one.values.astype(np.int16), f"{stem}.nii.gz"), (one.mask, f"{stem}_mask.nii.gz")):
            image = SimpleITK.GetImageFromArray(values.T)
            image.SetSpacing(one.spacing)
            image.SetDirection(one.direction)
            image.SetOrigin(one.origin)
            SimpleITK.WriteImage(image, folder / file)
        lines.append(f"{stem},{name},{stem}.nii.gz,{stem}_mask.nii.gz")
    (folder / "manifest.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder / "manifest.csv"
