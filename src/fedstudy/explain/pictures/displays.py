"""Shows preprocessed images to people. All that differs between drawing a picture and drawing a scan is here."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image

from fedstudy.arrays import Floats
from fedstudy.explain.pictures import painting
from fedstudy.models.imaging.device import seeded
from fedstudy.models.imaging.feed import normalised_scans
from fedstudy.preprocess.images.augment import Augment
from fedstudy.preprocess.images.augment_pictures import augmented_pictures
from fedstudy.preprocess.images.augment_scans import augmented_scans
from fedstudy.preprocess.images.pixels import Pixels, boxed


@dataclass(frozen=True)
class PictureDisplay:
    pixels: Pixels

    in_a_row: ClassVar = 6  # how many fit across a page
    suffix: ClassVar = ".npy"  # of the file that `save` writes
    beside_plain: ClassVar = True  # whether heat maps stand beside the plain image, or need a panel of their own

    def plain(self, row: int, most: int = 256) -> Image:
        """Returns an image as the network is shown it, before it is normalised."""
        return painting.as_picture(self.pixels.one(row), most)

    def painted(self, row: int, evidence: Floats, at_peak: bool) -> Image:
        return painting.as_picture(painting.under(self.pixels.one(row), evidence))

    def augmented(self, augment: Augment, rng: np.random.Generator, most: int) -> list[Image]:
        """Returns a row of augmented copies of the first image."""
        batch = torch.from_numpy(self.pixels.batch(np.zeros(self.in_a_row, dtype=np.int64)))
        return [painting.as_picture(one, most) for one in augmented_pictures(batch, augment, rng).numpy()]

    def save(self, row: int, evidence: Floats, path: Path) -> tuple[int | None, ...]:
        """Saves the evidence. Returns (x, y, None) of the strongest, or of its middle, in the file's own pixels."""
        np.save(path, evidence.astype(np.float32))
        places, facts = np.argwhere(np.abs(evidence) == np.abs(evidence).max()), self.pixels.images[row].entry.facts
        y, x = (places[np.abs(places - places.mean(axis=0)).sum(axis=1).argmin()] + 0.5) / evidence.shape
        return int(x * facts["width"]), int(y * facts["height"]), None


@dataclass(frozen=True)
class ScanDisplay:
    """Draws a scan as three slices, which always have the same size."""

    pixels: Pixels

    in_a_row: ClassVar = 3
    suffix: ClassVar = ".nii.gz"
    beside_plain: ClassVar = False

    def plain(self, row: int, most: int = 256) -> Image:
        return painting.slices(self.pixels.one(row), self.pixels.rendering.spacing)

    def painted(self, row: int, evidence: Floats, at_peak: bool) -> Image:
        """Cuts through the scan's centre, or with `at_peak` through the strongest evidence."""
        through = _peak(evidence) if at_peak else None
        return painting.slices(self.pixels.one(row), self.pixels.rendering.spacing, evidence, through)

    def augmented(self, augment: Augment, rng: np.random.Generator, most: int) -> list[Image]:
        # The scan gets room to move, as it would have among larger ones.
        pixels = replace(self.pixels, box=tuple(side + 16 for side in self.pixels.box))
        batch, spacing = torch.from_numpy(pixels.batch(np.zeros(self.in_a_row, np.int64))), pixels.rendering.spacing
        with seeded(int(rng.integers(2**63))):
            scans = augmented_scans(normalised_scans(batch[:, None], pixels.settings), spacing, augment, rng)
        return [painting.slices((scan - scan.min()) / (np.ptp(scan) or 1), spacing) for scan in scans[:, 0].numpy()]

    def save(self, row: int, evidence: Floats, path: Path) -> tuple[int | None, ...]:
        """Saves the evidence as NIfTI on the scan's own grid, with 0 outside the crop. Returns its strongest voxel."""
        import SimpleITK

        from fedstudy.data.imaging.scans.scan_files import like, read_scan

        scan = read_scan(self.pixels.images[row].files)
        crop = scan.crop(self.pixels.rendering)
        on_crop = like(boxed(evidence, crop.GetSize(), outside=0), crop)
        whole = SimpleITK.Resample(on_crop, scan.stored, SimpleITK.Transform(), SimpleITK.sitkLinear, 0.0)
        SimpleITK.WriteImage(whole, path)
        return _peak(SimpleITK.GetArrayViewFromImage(whole).T)


def display_of(pixels: Pixels) -> PictureDisplay | ScanDisplay:
    return ScanDisplay(pixels) if pixels.settings.spacing else PictureDisplay(pixels)


def _peak(values: NDArray[Any]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.abs(values).argmax(), values.shape)))
