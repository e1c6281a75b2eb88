"""The pipeline of pictures and scans. It fits the classes' counts and the box that holds the largest scan."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from fedstudy.data.imaging.cache import by_set
from fedstudy.data.imaging.originals import Rendering
from fedstudy.data.records import Objects, Rows
from fedstudy.data.schema import Schema
from fedstudy.federation.wire import State, pick
from fedstudy.preprocess.declared import ClassCounts
from fedstudy.preprocess.pipeline import Inputs, Pipeline
from fedstudy.preprocess.pixels import Pixels
from fedstudy.preprocess.step import LARGEST, MAX_SIDE, FromSums

BOX_STEP = 16  # voxels


@dataclass(frozen=True)
class LargestBox:
    """Sites count the scans that exceed each multiple of BOX_STEP, so no scan's own size leaves."""

    rendering: Rendering

    def summarise(self, state: State, rows: Rows) -> State:
        assert rows.images is not None
        shapes = [among.stack(self.rendering).shapes[slots] for among, _, slots in by_set(rows.images)]
        sides = np.concatenate([np.zeros((0, 3)), *shapes])
        return {"exceeding": (sides[..., None] > np.arange(0, MAX_SIDE, BOX_STEP)).sum(axis=0)}

    def update(self, state: State, sums: State) -> State:
        return state | {"box": np.maximum((sums["exceeding"] > 0).sum(axis=1), 1) * BOX_STEP}


class ImagePipeline(Pipeline):
    @property
    def width(self) -> int:
        """A picture's side. A network for scans takes any size."""
        return self.settings.rendering().size

    def steps(self) -> list[FromSums]:
        steps: list[FromSums] = [] if self.private else [ClassCounts(self.schema)]
        return steps + [LargestBox(self.settings.rendering())] * (self.settings.size == LARGEST and not self.private)

    def unfitted(self) -> State:
        return {"classes": np.ones(len(self.schema.classes))}

    def pixels(self, state: State, images: Objects) -> Pixels:
        size = self.settings.size
        box = size if isinstance(size, list) else state.get("box", np.zeros(0)).tolist()
        if any(not 0 < side <= MAX_SIDE for side in box):
            raise ValueError("The box is outside the limits")
        return Pixels(images, self.settings, tuple(map(int, box)))

    def padded(self, fitted: State, each: Callable[[], Iterator[Rows]], cross_fit: bool) -> Inputs:
        trials = list(each())
        sizes = np.array([len(rows) for rows in trials])
        (labels, patients), pixels = np.zeros((2, len(sizes), sizes.max()), dtype=np.int64), []
        for at, rows in enumerate(trials):
            assert rows.images is not None
            labels[at, : len(rows)], patients[at, : len(rows)] = rows.labels, rows.patients
            pixels.append(self.pixels(pick(fitted, at), rows.images))
        return Inputs(np.zeros((*labels.shape, 0), dtype=np.float32), labels, sizes, pixels, patients)


def pipeline_kind(schema: Schema) -> type[Pipeline]:
    return Pipeline if schema.kind == "table" else ImagePipeline
