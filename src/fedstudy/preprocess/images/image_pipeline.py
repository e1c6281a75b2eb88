"""The pipeline of pictures and scans. It fits the classes' counts and the box that holds the largest scan."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import Objects, State, count_distinct, pick
from fedstudy.data.imaging.bags import unpacked
from fedstudy.data.imaging.cache import by_set
from fedstudy.data.imaging.originals import Rendering
from fedstudy.data.modalities import LARGEST
from fedstudy.data.records import Rows
from fedstudy.preprocess.images.pixels import Pixels
from fedstudy.preprocess.inputs import Inputs, padded_values
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.preprocess_settings import MAX_SIDE
from fedstudy.preprocess.step import Step, Total, trials_in
from fedstudy.preprocess.steps.declared import ClassCounts
from fedstudy.preprocess.steps.null_model import declared_null_model

BOX_STEP = 16  # voxels


@dataclass(frozen=True)
class LargestBox(Step):
    """Finds a box for the scans. A side grows while min_count patients' scans exceed it, and once more for fewer."""

    rendering: Rendering
    min_count: int

    sums = "counts of the patients whose scans exceed a size"

    def summarise(self, state: State, rows: Rows) -> State:
        assert rows.images is not None
        images, counts = unpacked(rows.images)
        exceeding, patients = np.zeros((len(images), 3), dtype=bool), rows.patients.repeat(counts)
        for among, places, slots in by_set(images):
            exceeding[places] = among.stack(self.rendering).shapes[slots] > state["box"]
        return {"patients": np.array([count_distinct(patients[side]) for side in exceeding.T])}

    def fit(self, fitted: State, total: Total) -> State:
        box = np.full((trials_in(fitted), 3), BOX_STEP)
        while True:
            patients = total(fitted | {"box": box})["patients"]
            if not (growing := (patients >= self.min_count) & (box < MAX_SIDE)).any():
                break
            box = box + BOX_STEP * growing
        margin = np.maximum(box // 4 // BOX_STEP, 1) * BOX_STEP * (patients > 0)
        return fitted | {"box": np.minimum(box + margin, MAX_SIDE)}


class ImagePipeline(Pipeline):
    """Its schema is a table's if the network is shown the columns too, and those are then prepared as a table's are."""

    @property
    def width(self) -> int:
        """The side of a picture, or 0 for scans, whose networks take any size."""
        return self.settings.rendering().size

    def input_steps(self) -> list[Step]:
        box = [LargestBox(self.settings.rendering(), self.rules.min_count)] * (self.settings.size == LARGEST)
        return [*(super().input_steps() if self.schema.predictors else [ClassCounts(self.schema)]), *box]

    def finished(self, state: State) -> State:
        return super().finished(state) if self.schema.predictors else state

    def unfitted(self) -> State:
        if self.schema.predictors:
            return super().unfitted()
        return {"strata": np.ones(len(self.schema.outcome.strata))} | declared_null_model(self.schema.outcome)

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
        columns = np.zeros((*labels.shape, len(self.owners) if self.schema.predictors else 0), dtype=np.float32)
        for at, rows in enumerate(trials):
            assert rows.images is not None
            if self.schema.predictors:
                columns[at, : len(rows)] = self.apply(
                    pick(fitted, at), rows.features, rows.groups if cross_fit else None
                )
            labels[at, : len(rows)], patients[at, : len(rows)] = rows.labels, rows.patients
            pixels.append(self.pixels(pick(fitted, at), rows.images))
        values = padded_values([rows.values for rows in trials])
        return Inputs(columns, labels, sizes, pixels, patients, values)
