"""Explains one predictor's output for single images, as maps of evidence and as pictures."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from fedstudy.arrays import Floats, pick
from fedstudy.explain.pictures import painting
from fedstudy.explain.pictures.displays import display_of
from fedstudy.explain.pictures.heat_maps import HeatMaps, heat_maps
from fedstudy.explain.pictures.lime import lime
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.models.imaging.feed import fed
from fedstudy.models.imaging.image_network import ImageNetwork
from fedstudy.models.imaging.image_scoring import rows_at_once, scoring_module
from fedstudy.models.model import Model
from fedstudy.models.predictor import Predictor
from fedstudy.preprocess.images.pixels import Pixels
from fedstudy.seeds import generator

TITLES = {"gradcam": "Grad-CAM", "hirescam": "HiResCAM", "lime": "LIME"}
_EARLIER_TITLES = TITLES | {"gradcam": "XGrad-CAM"}


class Explained(NamedTuple):
    method: str
    evidence: Floats  # by pixel or voxel of the network's input; positive is for the class, or a higher prediction
    pictures: dict[str, Image.Image]  # by title
    last_map: bool | None = None  # whether a heat map explains the network's last feature map, or an earlier one


class Explainer:
    def __init__(self, model: Model, predictor: Predictor, pixels: Pixels, place: int | None) -> None:
        """The predictor must be of one trial."""
        assert isinstance(model, ImageNetwork), "only these draw heat maps"
        self._pixels = pixels
        voters = predictor.voters(place)
        self._voters = [(scoring_module(model, pick(own, 0), "explaining"), float(vote[0])) for own, vote in voters]

    def explain(
        self, row: int, label: int | None, methods: Sequence[str], samples: int, at_peak: bool = False
    ) -> Iterator[Explained]:
        """Yields each method's evidence for a class, or with None for a higher number, rate or hazard of the event.

        With `at_peak`, a scan is cut through its strongest evidence.
        """
        pixels, image, maps = self._pixels, self._pixels.one(row), list[HeatMaps]()
        for method in dict.fromkeys(methods):
            stop_if_cancelled()
            if method == "lime":
                yield self._lime(image, label, samples)
                continue
            maps = maps or [heat_maps(one, fed(one, image[None], pixels.settings), label) for one, _ in self._voters]
            # The votes weigh logits, so they weigh gradients alike.
            evidence = np.sum([own.maps[method] * vote for own, (_, vote) in zip(maps, self._voters, strict=True)], 0)
            picture = display_of(pixels).painted(row, evidence, at_peak)
            titles = TITLES if maps[0].last else _EARLIER_TITLES
            yield Explained(method, evidence, {titles[method]: picture}, maps[0].last)

    def _lime(self, picture: NDArray[np.uint8], label: int | None, samples: int) -> Explained:
        def log_odds(batch: NDArray[np.uint8]) -> Floats:
            stop_if_cancelled()
            with torch.no_grad():
                each = [one(fed(one, batch, self._pixels.settings)).cpu().numpy() * vote for one, vote in self._voters]
            outputs = np.asarray(np.sum(each, axis=0, dtype=np.float64))
            if label is None:
                return np.asarray(outputs[:, -1])
            logs = np.pad(outputs, [(0, 0), (outputs.shape[1] == 1, 0)])
            return np.asarray(logs[:, label] - np.logaddexp.reduce(np.delete(logs, label, axis=1), axis=1))

        found = lime(picture, log_odds, samples, rows_at_once(self._pixels), generator(0, "lime"))
        views: dict[str, NDArray[Any]] = {
            "LIME: kept": painting.only(picture, found.kept),
            "LIME: for and against": painting.under(picture, found.evidence),
        }
        pictures = {title: painting.as_picture(view) for title, view in views.items()}
        return Explained("lime", found.weights[found.superpixels], pictures)
