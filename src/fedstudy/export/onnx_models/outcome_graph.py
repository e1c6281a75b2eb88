"""From logits to the columns of a prediction, as `Forecast` goes."""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from fedstudy.export.onnx_models.graph import DOUBLE, ML, STRING, Value
from fedstudy.models.mixed.quadrature import NODES, SHARES
from fedstudy.outcomes.amounts.amount_outcomes import _MOST_LOG, CountOutcome
from fedstudy.outcomes.survival.survival_metrics import horizon_name, time_text
from fedstudy.predict.saved_model import SavedModel
from fedstudy.preprocess.follow_up.baseline_hazard import MOST_LOGIT
from fedstudy.report.regression.equation import BaselineHazards, bars_of, baseline_of


class Output(NamedTuple):
    name: str
    meaning: str
    value: Value  # [row]
    kind: int = DOUBLE


def predicted_columns(model: SavedModel, logits: Value, refused: Value) -> Iterator[Output]:
    """Yields the columns in the order of `predict`. A row that is `refused` [row] gets NaN, and "" for its class."""
    if model.class_names:
        yield _called(model, logits, refused)
    for name, meaning, value in _numbers(model, logits):
        yield Output(name, meaning, refused.where(np.nan, value))


def _called(model: SavedModel, logits: Value, refused: Value) -> Output:
    bars, names, meaning = bars_of(model), model.class_names, "The predicted class."
    if model.outcome.has_threshold:
        called = (logits.take(1) - logits.take(0) >= bars[1] - bars[0]).where(1, 0)
        meaning += f" It is {names[1]} from a probability of {model.outcome.threshold(bars[None])[0]:.6g}."
    else:
        called = (logits - bars).op("ArgMax", axis=1, keepdims=0)
    keys = {"keys_int64s": list(range(len(names))), "values_strings": names, "default_string": ""}
    return Output("predicted", meaning, refused.where(-1, called).op("LabelEncoder", domain=ML, **keys), STRING)


def _numbers(model: SavedModel, logits: Value) -> Iterator[tuple[str, str, Value]]:
    outcome, unit = model.outcome, model.pipeline.schema.unit
    expected = f"The expected {outcome.label}{f' in {unit}' * bool(unit)}."
    if model.class_names:
        risks = logits.op("Softmax", axis=1)
        for at, name in enumerate(model.class_names):
            yield f"p_{name}", f"The probability that {outcome.label} is {name}.", risks.take(at)
    elif baseline := baseline_of(model):
        yield "relative_hazard", "The hazard against the model's baseline.", logits.take(-1).exp()
        yield from _risks(model, baseline, logits)
    elif not isinstance(outcome, CountOutcome):
        yield "predicted", expected, logits.take(0)
    else:
        rate = logits.take(0).at_most(_MOST_LOG).exp()
        if outcome.exposure:
            yield "rate", f"The expected {outcome.label} for one unit of {outcome.exposure}.", rate
            exposure = logits.graph.input(outcome.exposure, DOUBLE)
            rate = ((exposure > 0.0) & (exposure < np.inf)).where(rate * exposure, np.nan)
        yield "expected", expected, rate


def _risks(model: SavedModel, baseline: BaselineHazards, logits: Value) -> Iterator[tuple[str, str, Value]]:
    sd, risks = float(model.predictor.weights.get("site_variance", [0])[0]) ** 0.5, None
    if baseline.horizons:
        each = zip(sd * NODES, SHARES, strict=True) if sd else [(0.0, 1.0)]
        risks = reduce(Value.__add__, (_incidence(baseline, logits + node) * share for node, share in each))
    *competing, event = enumerate(baseline.causes)
    for place, cause in (event, *competing):
        for time in model.outcome.measured_at:
            name = f"risk_{horizon_name(time)}" + f"_{cause}" * (place < len(competing))
            meaning = f"The risk that {model.outcome.label} is {cause} by {time_text(time, baseline.unit)}."
            if risks is not None and time in baseline.horizons:
                yield name, meaning, risks.take(baseline.times.index(time), axis=1).take(place)
            else:
                yield name, f"{meaning} The model has none, so it is always NaN.", logits.take(0) * np.nan


def _incidence(baseline: BaselineHazards, logits: Value) -> Value:
    """Returns [row, time, cause]. Those who leave within a step are shared among the causes by their hazards."""
    own = logits.at_most(4 * MOST_LOGIT).exp().expanded(1) * np.diff(baseline.hazards, axis=0, prepend=0)
    total = own.total()
    leaving = (-total.op("CumSum", 1, exclusive=1)).exp() - (-total.op("CumSum", 1)).exp()
    return (own * (leaving / total.equals(0.0).where(1.0, total))).op("CumSum", 1)
