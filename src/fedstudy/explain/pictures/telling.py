"""Finds which of a record's images its prediction rests on, and draws them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image as Pictures
from scipy.special import logsumexp

from fedstudy.arrays import Floats, Ints, pick
from fedstudy.data.imaging.bags import images_of, unpacked
from fedstudy.data.imaging.cache import Image
from fedstudy.data.records import Rows
from fedstudy.explain.pictures import painting
from fedstudy.explain.pictures.displays import display_of
from fedstudy.explain.pictures.gallery import Gallery
from fedstudy.models.model import Model
from fedstudy.models.predictor import Predictor
from fedstudy.preprocess.images.pixels import Pixels
from fedstudy.preprocess.pipeline import Pipeline

_MAP, _LEAST_CELL, _MOST_CELL = 384, 2, 48  # pixels a side
_MOST_MAPS = 2  # of one record's slides


@dataclass(frozen=True)
class Telling:
    """One trial's model, and some records that hold bags. A `label` is a class, or None for a higher prediction."""

    model: Model
    predictor: Predictor
    pipeline: Pipeline
    rows: Rows
    pixels: Pixels
    place: int | None
    _known: dict[tuple[int, int | None], Floats] = field(default_factory=dict)

    @property
    def measure(self) -> str:
        return "attention" if self.model.takes_bags else "evidence"

    def images(self, row: int) -> list[Image]:
        return list(images_of(self.pixels.images[row]))

    def weights(self, row: int, label: int | None) -> Floats:
        """Returns each image's share of the attention, or else how far its own score is above the others' mean."""
        if (row, label) not in self._known:
            record = self.rows.take(np.array([row]))
            self._known[row, label] = self._attention(record) if self.model.takes_bags else self._alone(record, label)
        return self._known[row, label]

    def _attention(self, record: Rows) -> Floats:
        bags = self.pipeline.of_rows(self.predictor.preprocessing, record).bags
        assert bags
        voters, inputs = self.predictor.voters(self.place), bags[0].of(0)
        shares = [self.model.attention(pick(own, 0), inputs) for own, _ in voters]
        return np.asarray(np.average(shares, axis=0, weights=[vote[0] for _, vote in voters]))

    def _alone(self, record: Rows, label: int | None) -> Floats:
        assert record.images is not None
        images = unpacked(record.images)[0]
        each = replace(record.take(np.zeros(len(images), dtype=np.int64)), images=images)
        inputs = self.pipeline.of_rows(self.predictor.preprocessing, each)
        logits = self.predictor.logits(self.model, inputs, self.place)[0]
        scores = logits[:, -1] if label is None else logits[:, label] - logsumexp(np.delete(logits, label, 1), axis=1)
        return np.asarray(scores - scores.mean())

    def foremost(self, labels: Mapping[int, int | None]) -> Pixels:
        """Returns one image for each record: the weightiest for the rows of `labels`, and any for the others."""
        chosen = {row: int(self.weights(row, label).argmax()) for row, label in labels.items()}
        images = [self.images(row)[chosen.get(row, 0)] for row in range(len(self.pixels))]
        return replace(self.pixels, images=np.array(images, dtype=object), scored={})

    def draw(self, gallery: Gallery, row: int, label: int | None, panel: str, title: str) -> None:
        """Adds a line with a map of each slide, and the weightiest images."""
        weights, images = self.weights(row, label), self.images(row)
        display = display_of(own := replace(self.pixels, images=np.array(images, dtype=object), scored={}))
        order = np.argsort(-weights, kind="stable")
        maps = list(_maps(own, weights, order))
        for picture in maps:
            gallery.add(picture, "telling", panel, title, "Slide")
        for rank, at in enumerate(order[: display.in_a_row - len(maps)].tolist(), 1):
            weight = f"{weights[at]:.1%} of the attention" if self.model.takes_bags else f"{weights[at]:+.2f}"
            gallery.add(display.plain(at, 128), "telling", panel, title, f"{rank} of {len(images):,}", weight)


def _maps(tiles: Pixels, weights: Floats, order: Ints) -> Iterator[Pictures.Image]:
    """Yields the slides with the weightiest tiles. They are pieced together from the tiles, so no label can show."""
    slides: dict[object, dict[int, tuple[int, int]]] = {}
    for at in order.tolist():
        if cut := (files := tiles.images[at].files).cut:
            slides.setdefault(files.image, {})[at] = cut.cell
    for own in list(slides.values())[:_MOST_MAPS]:
        cells = np.array(list(own.values()))
        cells -= cells.min(axis=0)
        side = int(np.clip(_MAP // (cells.max() + 1), _LEAST_CELL, _MOST_CELL))
        picture = np.full((*(cells.max(axis=0)[::-1] + 1) * side, 3), 255, np.uint8)
        evidence = np.zeros(picture.shape[:2])
        for at, (x, y) in zip(own, cells * side, strict=True):
            small = Pictures.fromarray(tiles.one(at)).resize((side, side), Pictures.Resampling.BOX)
            picture[y : y + side, x : x + side], evidence[y : y + side, x : x + side] = small, weights[at]
        yield painting.as_picture(painting.under(picture, evidence, np.abs(weights).max()), 2 * _MAP)
