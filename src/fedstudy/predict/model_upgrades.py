"""Saved models of format 1, which held their whole fit: counts, moments, medians and extremes.

`upgraded` keeps their risks, for reading. `scrubbed` also removes the values of single patients, for writing.
"""

import numpy as np

from fedstudy.arrays import Floats, Mask, State, pick, stack
from fedstudy.federation.wire import Message
from fedstudy.models.model import Model
from fedstudy.models.naive_bayes import NaiveBayes
from fedstudy.models.predictor import Predictor
from fedstudy.models.regression.newton import Newton
from fedstudy.models.regression.regression import Regression
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.steps import declared


class _Origin(Message):
    """An ensemble's base.safetensors. The file names this class."""

    base: Predictor
    fingerprints: dict[str, str]
    splits: str
    recipe: str


OldOrigin = _Origin


def is_old(predictor: Predictor) -> bool:
    """Tells format 1 from the weights and not from model.json, so that a half-rewritten model can still be read."""
    return "classes" in predictor.preprocessing


def class_counts(predictor: Predictor) -> Floats:
    return predictor.preprocessing["classes"]


def upgraded(pipeline: Pipeline, model: Model, predictor: Predictor) -> Predictor:
    if not is_old(predictor):
        return predictor
    old, weights = pick(predictor.preprocessing, 0), predictor.weights
    state = old | {"strata": old["classes"]} | (_applied(pipeline, old) if pipeline.schema.predictors else {})
    if isinstance(model, NaiveBayes):
        weights = stack([model.fitted(pick(weights, 0))])
    if isinstance(model, Regression):
        # What a fit has gained since then stands as it does at the start.
        _, outputs, columns = weights["parameters"].shape
        start = stack([Newton.start(outputs, np.ones(columns, dtype=bool), model.l2).arrays()])
        weights = start | weights | {"separation": weights["runaway"]}
    whole = predictor.model_copy(update={"preprocessing": stack([state]), "weights": weights})
    return whole.reduced(pipeline, model.for_saving)


def _applied(pipeline: Pipeline, old: State) -> State:
    """Returns the fills and scaling that format 1 worked out from its statistics each time it predicted."""
    schema, settings, owners = pipeline.schema, pipeline.settings, pipeline.owners
    if settings.impute == "none":
        fill = np.full(len(schema.columns), np.nan)
    else:
        fill = declared.fill(schema, settings) if settings.impute == "declared" else old["fill"].copy()
    if "middle" in old:
        fill[schema.numbers] = np.where(old["recorded"][schema.numbers] > 0, old["middle"].mean(axis=1), 0)
    centre, spread = _centre_and_spread(pipeline, old)
    centre, spread = np.where(_is_level(pipeline), 0, centre), np.where(_is_level(pipeline), 1, spread)
    used = (old["recorded"] > 0) & (old.get("dropped_for", -1) == -1)
    varies = used[owners] & (spread > 1e-12 * np.abs(centre))
    centre, factor = np.where(varies, centre, 0), np.divide(1, spread, out=np.zeros_like(spread), where=varies)
    return {"fill": fill, "centre": centre, "factor": factor, "typical": (old["moment_1"] - centre) * factor}


def _centre_and_spread(pipeline: Pipeline, old: State) -> tuple[Floats, Floats]:
    schema, settings = pipeline.schema, pipeline.settings
    if settings.scale == "standard":
        return old["moment_1"], np.sqrt(old["moment_2"])
    if settings.scale == "none":
        return np.zeros(pipeline.width), np.ones(pipeline.width)
    bounds, starts = declared.bounds(schema), schema.level_starts
    if "extreme" in old:
        bounds[_has_no_range(pipeline)] = old["extreme"]
    for at in schema.categories if settings.encode == "target" else ():
        codes = old["codes"][:, starts[at] : starts[at + 1]]
        bounds[at] = codes.min(), codes.max()
    lowest, highest = bounds[pipeline.owners].T
    span = highest - lowest
    return (lowest, span) if settings.scale == "minmax" else ((lowest + highest) / 2, span / 6)


def _has_no_range(pipeline: Pipeline) -> Mask:
    """Whether each column is a number with no declared range."""
    return np.array([column.type == "number" and not column.range for column in pipeline.schema.columns.values()])


def _is_level(pipeline: Pipeline) -> Mask:
    """Whether each input is one level of a one-hot category."""
    return np.asarray(np.isin(pipeline.owners, pipeline.schema.categories) & (pipeline.settings.encode == "onehot"))


def scrubbed(pipeline: Pipeline, model: Model, predictor: Predictor) -> Predictor:
    """Upgrades a predictor, and puts round numbers in place of its extremes, its medians and its levels' shares.

    The change of scale is folded into the weights, so only the risks of rows with gaps can move.
    """
    new = upgraded(pipeline, model, predictor)
    if not is_old(predictor) or not pipeline.schema.predictors:
        return new
    old, before = pick(predictor.preprocessing, 0), pick(new.preprocessing, 0)
    moved = _has_no_range(pipeline)[pipeline.owners] & (before["factor"] > 0) & ("extreme" in old)
    spread = 10 ** np.ceil(-np.log10(np.where(moved, before["factor"], 1)))
    centre = np.where(moved, np.floor(2 * before["centre"] / spread) * spread / 2, before["centre"])
    factor = np.where(moved, 1 / spread, before["factor"])
    # An input of the old scale is one of the new, times `ratio`, plus `offset`.
    ratio, offset = np.where(moved, before["factor"] * spread, 1), (centre - before["centre"]) * before["factor"]
    typical, step = (old["moment_1"] - centre) * factor, max(10 / max(old["classes"].sum(), 100), 0.01)
    typical = np.where(_is_level(pipeline), np.rint(typical / step) * step, typical)
    after = before | {"centre": centre, "factor": factor, "typical": typical}
    if "middle" in old:
        after["fill"] = _round_medians(pipeline, before)

    def refitted(states: State) -> State:
        state = model.with_inputs_rescaled(pick(states, 0), ratio, offset) if moved.any() else pick(states, 0)
        if isinstance(model, NaiveBayes):
            gaps = np.full((1, len(pipeline.schema.columns)), np.nan)
            state = model.about(state, np.nan_to_num(pipeline.apply(after, gaps)[0]))
        return stack([state])

    return new.model_copy(update={"preprocessing": stack([after])}).reduced(pipeline, refitted)


def _round_medians(pipeline: Pipeline, state: State) -> Floats:
    """Rounds each median by under an eighth of its column's SD, or with no scaling by 2.5% at most."""
    numbers, fill = pipeline.schema.numbers, state["fill"].copy()
    factor = state["factor"][np.searchsorted(pipeline.owners, numbers)]
    parts = {"standard": 4, "declared": 4, "minmax": 25, "none": 0}[pipeline.settings.scale]
    room = np.divide(1, parts * factor, out=np.abs(fill[numbers]) / 20, where=parts * factor > 0)
    step = 10 ** np.floor(np.log10(np.where(room > 0, room, 1)))
    fill[numbers] = np.rint(fill[numbers] / step) * step
    return fill
