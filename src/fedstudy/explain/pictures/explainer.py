"""Explains one predictor's output for single images, as maps of evidence and as pictures."""

from abc import ABC, abstractmethod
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
    signed: bool = True


class BaseExplainer(ABC):
    """Explains the rows of some pixels. Its predictor must be of one trial."""

    _pixels: Pixels

    @abstractmethod
    def _heat_maps(self, row: int, image: NDArray[Any], label: int | None) -> HeatMaps: ...

    @abstractmethod
    def _outputs(self, row: int, pictures: NDArray[np.uint8]) -> Floats:
        """Returns outputs [picture, output] for changed copies of a row's picture."""

    def explain(
        self, row: int, label: int | None, methods: Sequence[str], samples: int, at_peak: bool = False
    ) -> Iterator[Explained]:
        """Yields each method's evidence for a class, or with None for a higher number, rate or hazard of the event.

        With `at_peak`, a scan is cut through its strongest evidence.
        """
        pixels, image, maps = self._pixels, self._pixels.one(row), None
        for method in dict.fromkeys(methods):
            stop_if_cancelled()
            if method == "lime":
                yield self._lime(row, image, label, samples)
                continue
            maps = maps or self._heat_maps(row, image, label)
            picture = display_of(pixels).painted(row, maps.maps[method], at_peak)
            title = (TITLES if maps.last else _EARLIER_TITLES)[method] + " by size" * (not maps.signed)
            yield Explained(method, maps.maps[method], {title: picture}, maps.last, maps.signed)

    def _lime(self, row: int, picture: NDArray[np.uint8], label: int | None, samples: int) -> Explained:
        def log_odds(batch: NDArray[np.uint8]) -> Floats:
            stop_if_cancelled()
            outputs = self._outputs(row, batch)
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


class Explainer(BaseExplainer):
    def __init__(
        self, model: Model, predictor: Predictor, pixels: Pixels, place: int | None, columns: Floats | None = None
    ) -> None:
        """`columns` are the rows' preprocessed ones, if the network is shown any. They stay as they are."""
        assert isinstance(model, ImageNetwork), "only these draw heat maps"
        self._pixels, self._columns = pixels, torch.zeros(len(pixels), 0) if columns is None else torch.tensor(columns)
        voters = predictor.voters(place)
        self._voters = [(scoring_module(model, pick(own, 0), "explaining"), float(vote[0])) for own, vote in voters]

    def _heat_maps(self, row: int, image: NDArray[Any], label: int | None) -> HeatMaps:
        settings, columns = self._pixels.settings, self._columns[[row]]
        each = [heat_maps(one, fed(one, image[None], settings), label, columns) for one, _ in self._voters]
        # The votes weigh logits, so they weigh gradients alike.
        votes = [vote for _, vote in self._voters]
        summed = {method: np.tensordot(votes, [own.maps[method] for own in each], 1) for method in each[0].maps}
        return HeatMaps(summed, each[0].last)

    def _outputs(self, row: int, pictures: NDArray[np.uint8]) -> Floats:
        settings, columns = self._pixels.settings, self._columns[[row]]
        with torch.no_grad():
            each = [one(fed(one, pictures, settings), columns).cpu().numpy() * vote for one, vote in self._voters]
        return np.asarray(np.sum(each, axis=0, dtype=np.float64))
