"""Explains one predictor's output for single images, as maps of evidence and as pictures."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from fedstudy.arrays import Floats, pick
from fedstudy.explain.pictures import painting
from fedstudy.explain.pictures.heat_maps import HeatMaps, heat_maps
from fedstudy.explain.pictures.lime import lime
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.models.imaging.feed import fed
from fedstudy.models.imaging.image_network import ImageNetwork
from fedstudy.models.imaging.image_scoring import rows_at_once, scoring_module
from fedstudy.models.model import Predictor
from fedstudy.preprocess.images.pixels import Pixels, boxed
from fedstudy.seeds import generator

TITLES = {"gradcam": "Grad-CAM", "hirescam": "HiResCAM", "lime": "LIME"}
_EARLIER_TITLES = TITLES | {"gradcam": "XGrad-CAM"}


class Explained(NamedTuple):
    method: str
    evidence: Floats  # by pixel or voxel of the network's input; positive is for the class
    pictures: dict[str, Image.Image]  # by title
    last_map: bool | None = None  # whether a heat map explains the network's last feature map, or an earlier one


class Explainer:
    def __init__(self, network: ImageNetwork, predictor: Predictor, pixels: Pixels, place: int | None) -> None:
        """The predictor is of one trial."""
        self._pixels = pixels
        self._voters = [
            (scoring_module(network, pick(own, 0)), float(vote[0])) for own, vote in predictor.voters(place)
        ]

    def explain(
        self, row: int, label: int, methods: Sequence[str], samples: int, at_peak: bool = False
    ) -> Iterator[Explained]:
        """Yields each method's explanation. A scan is cut through its centre, or `at_peak` its strongest evidence."""
        pixels = self._pixels
        batch = pixels.batch(slice(row, row + 1))
        image, maps = batch[0], list[HeatMaps]()
        for method in dict.fromkeys(methods):
            stop_if_cancelled()
            if method == "lime":
                yield self._lime(image, label, samples)
                continue
            maps = maps or [heat_maps(one, fed(one, batch, pixels.settings), label) for one, _ in self._voters]
            # The votes weigh logits, so they weigh gradients alike.
            evidence = np.sum([own.maps[method] * vote for own, (_, vote) in zip(maps, self._voters, strict=True)], 0)
            if pixels.box:
                picture = painting.slices(
                    image, pixels.rendering.spacing, evidence, _peak(evidence) if at_peak else None
                )
            else:
                picture = painting.as_picture(painting.under(image, evidence))
            titles = TITLES if maps[0].last else _EARLIER_TITLES
            yield Explained(method, evidence, {titles[method]: picture}, maps[0].last)

    def _lime(self, picture: NDArray[np.uint8], label: int, samples: int) -> Explained:
        def log_odds(batch: NDArray[np.uint8]) -> Floats:
            stop_if_cancelled()
            with torch.no_grad():
                each = [one(fed(one, batch, self._pixels.settings)).cpu().numpy() * vote for one, vote in self._voters]
            outputs = np.sum(each, axis=0, dtype=np.float64)
            logs = np.pad(outputs, [(0, 0), (outputs.shape[1] == 1, 0)])
            return np.asarray(logs[:, label] - np.logaddexp.reduce(np.delete(logs, label, axis=1), axis=1))

        found = lime(picture, log_odds, samples, rows_at_once(self._pixels), generator(0, "lime"))
        views: dict[str, NDArray[Any]] = {
            "LIME: kept": painting.only(picture, found.kept),
            "LIME: for and against": painting.under(picture, found.evidence),
        }
        pictures = {title: painting.as_picture(view) for title, view in views.items()}
        return Explained("lime", found.weights[found.superpixels], pictures)


def plain(pixels: Pixels, row: int, most: int = 256) -> Image.Image:
    """Returns an image as the network is shown it, before it is normalised."""
    image = pixels.batch(slice(row, row + 1))[0]
    return painting.slices(image, pixels.rendering.spacing) if pixels.box else painting.as_picture(image, most)


def save_in_geometry(evidence: Floats, pixels: Pixels, row: int, path: Path) -> tuple[int, ...]:
    """Saves the evidence as NIfTI on the scan's own grid, with 0 outside the crop. Returns its strongest voxel."""
    import SimpleITK

    from fedstudy.data.imaging.scans.scan_files import like, read_scan

    scan = read_scan(pixels.images[row].files)
    crop = scan.crop(pixels.rendering)
    on_crop = like(boxed(evidence, crop.GetSize(), outside=0), crop)
    whole = SimpleITK.Resample(on_crop, scan.stored, SimpleITK.Transform(), SimpleITK.sitkLinear, 0.0)
    SimpleITK.WriteImage(whole, path)
    return _peak(SimpleITK.GetArrayViewFromImage(whole).T)


def _peak(values: NDArray[Any]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.abs(values).argmax(), values.shape)))
