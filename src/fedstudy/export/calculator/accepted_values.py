"""The rules of `Triage` as numbers, so that an exported model refuses the rows that `predict` refuses."""

from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import pick
from fedstudy.predict.saved_model import SavedModel
from fedstudy.predict.triage import _DEVIATIONS, _SPANS
from fedstudy.preprocess.fitted import Scaling
from fedstudy.preprocess.steps.bins import BEYOND


@dataclass(frozen=True)
class Accepted:
    most_gaps: int  # among the columns that the model uses
    near: dict[str, tuple[float, float]]  # the centre and reach of each number that has no range. 0 and 1 always pass
    closed: list[str]  # the categories in which an unknown level is impossible, and not a gap


def accepted_by(model: SavedModel) -> Accepted:
    pipeline, scaling = model.pipeline, Scaling.of(pick(model.predictor.preprocessing, 0))
    used, spans = np.bincount(pipeline.owners, scaling.factor != 0) > 0, model.triage.spans
    near, closed = {}, []
    for place, (name, column) in enumerate(pipeline.schema.columns.items()):
        if column.levels:
            closed += [name] * (column.ordered or len(column.levels) <= 2)
        elif not column.range and (span := spans.get(name)):
            near[name] = sum(span) / 2, _SPANS * (span[1] - span[0])
        elif not column.range:
            at = np.searchsorted(pipeline.owners, place)
            unit = 1 / (scaling.factor[at] or 1)
            reach = {"none": float(BEYOND), "minmax": _SPANS * unit}.get(pipeline.settings.scale, _DEVIATIONS * unit)
            near[name] = float(scaling.centre[at]), float(reach)
    count = int(used.sum())
    most = min(max(count // 2, pipeline.schema.max_missing or 0), max(count - 1, 0))
    return Accepted(most, near, closed)
