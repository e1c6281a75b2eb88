"""Computes SHAP values, which say how far each column moves a record's prediction from the baseline."""

from collections.abc import Callable

import numpy as np

from fedstudy.arrays import Floats, Ints, pick
from fedstudy.models.model import Model
from fedstudy.models.predictor import Predictor
from fedstudy.preprocess.fitted import Scaling, stretch_of
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.steps.bins import Singles

ORDERS = 16  # drawn orders of the columns, each also taken backwards
_NUMBERS_AT_ONCE = 5_000_000


def shap_values(
    model: Model, pipeline: Pipeline, predictor: Predictor, inputs: Singles, place: int | None, rng: np.random.Generator
) -> Floats:
    """Returns [row, column, contrast] for one trial's predictor. They add up to the contrast less the baseline."""
    owners, contrasts = pipeline.owners, pipeline.schema.outcome.contrasts
    own = model.attributions(pick(predictor.weights, 0), inputs) if pipeline.schema.outcome.linear_contrasts else None
    if own is not None:
        firsts = np.unique(owners, return_index=True)[1]
        stretch = stretch_of(predictor.preprocessing)[0, -own.shape[-1] :]
        return np.add.reduceat(contrasts(own[:, :-1] * stretch), firsts, axis=1)

    def score(rows: Singles) -> Floats:
        return contrasts(predictor.logits(model, rows[None], place)[0])

    average = Scaling.of(predictor.preprocessing).typical[0].astype(np.float32)
    orders = [rng.permutation(owners[-1] + 1) for _ in range(ORDERS)]
    blocks = np.array_split(inputs, min(inputs.size * (owners[-1] + 2) // _NUMBERS_AT_ONCE + 1, len(inputs)))
    return np.concatenate([_sampled(score, block, average, owners, orders) for block in blocks])


def _sampled(
    score: Callable[[Singles], Floats], inputs: Singles, average: Singles, owners: Ints, orders: list[Ints]
) -> Floats:
    """Turns the average patient into each record, a column at a time, and credits each column with its step."""
    steps = []
    for order in orders:
        for turns in (order, order.max() - order):
            turned = turns[owners] < np.arange(len(turns) + 1)[:, None]
            path = score(np.where(turned, inputs[:, None], average).reshape(-1, len(average)))
            steps.append(np.diff(path.reshape(len(inputs), len(turned), -1), axis=1)[:, turns])
        # Without interactions the order makes no difference.
        if np.allclose(steps[0], steps[1], rtol=0, atol=1e-5):
            break
    return np.asarray(np.mean(steps, axis=0))
