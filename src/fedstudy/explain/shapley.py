"""SHAP values by study column: how far each moves a record's log odds from the baseline."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, pick
from fedstudy.models.model import Model, Predictor
from fedstudy.preprocess.pipeline import Pipeline

ORDERS = 16  # drawn orders of the columns, each also taken backwards
_NUMBERS_AT_ONCE = 5_000_000

Inputs = NDArray[np.float32]


def contrasts(logits: Floats) -> Floats:
    """Of two classes the log odds. Of more, each class's logit less the classes' mean."""
    if logits.shape[-1] > 2:
        return np.asarray(logits - logits.mean(axis=-1, keepdims=True))
    return np.asarray(logits[..., -1:] - logits[..., :-1].sum(axis=-1, keepdims=True))


def shap_values(
    model: Model, pipeline: Pipeline, predictor: Predictor, inputs: Inputs, place: int | None, rng: np.random.Generator
) -> Floats:
    """[row, column, contrast], for a predictor of one trial. They add up to the record's contrast less the baseline."""
    owners = pipeline.owners
    own = model.attributions(pick(predictor.weights, 0), inputs)
    if own is not None:
        return np.add.reduceat(
            contrasts(own[:, :-1].astype(np.float64)), np.unique(owners, return_index=True)[1], axis=1
        )

    def score(rows: Inputs) -> Floats:
        return contrasts(predictor.logits(model, rows[None], place)[0])

    average = pipeline.mean_inputs(pick(predictor.preprocessing, 0)).astype(np.float32)
    orders = [rng.permutation(owners[-1] + 1) for _ in range(ORDERS)]
    blocks = np.array_split(inputs, min(inputs.size * (owners[-1] + 2) // _NUMBERS_AT_ONCE + 1, len(inputs)))
    return np.concatenate([_sampled(score, block, average, owners, orders) for block in blocks])


def _sampled(
    score: Callable[[Inputs], Floats], inputs: Inputs, average: Inputs, owners: Ints, orders: list[Ints]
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
