"""Computes SHAP values, which say how far each column moves a record's prediction from the baseline."""

from collections.abc import Callable

import numpy as np

from fedstudy.arrays import Floats, Ints, pick
from fedstudy.explain.column_terms import ColumnTerms
from fedstudy.models.model import Model
from fedstudy.models.predictor import Predictor
from fedstudy.preprocess.fitted import Scaling, stretch_of
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.steps.bins import Singles

ORDERS = 16  # drawn orders of the columns, each also taken backwards
_NUMBERS_AT_ONCE = 2_000_000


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

    terms = ColumnTerms(model, predictor, owners, place)
    average = Scaling.of(predictor.preprocessing).typical[:1].astype(np.float32)
    orders = [rng.permutation(owners[-1] + 1) for _ in range(ORDERS)]
    numbers = len(inputs) * ((owners[-1] + 2) * terms.units + terms.tangled.sum() * len(owners))
    blocks = np.array_split(inputs, min(numbers // _NUMBERS_AT_ONCE + 1, len(inputs)))
    return np.concatenate([_sampled(terms, contrasts, block, average, owners, orders) for block in blocks])


def _sampled(
    terms: ColumnTerms,
    contrasts: Callable[[Floats], Floats],
    inputs: Singles,
    average: Singles,
    owners: Ints,
    orders: list[Ints],
) -> Floats:
    """Turns the average patient into each record, a column at a time, and credits each column with its step."""
    both = terms.terms(np.vstack([average, inputs]), np.arange(len(terms.tangled)))
    changes = both[:, 1:] - both[:, :1]

    def steps(turns: Ints) -> Floats:
        """Returns [row, column, contrast], given each column's turn."""
        order, sums = np.argsort(turns), np.zeros((len(turns) + 1, *changes.shape[1:]))
        np.cumsum(changes[order], axis=0, out=sums[1:])
        # The sums are found anew after each tangled column's turn, with all other columns still average.
        anew = np.append(True, terms.tangled[order])
        turned = terms.tangled[owners] & (turns[owners] < np.flatnonzero(anew)[:, None])
        mixed = np.where(turned[:, None], inputs, average).reshape(-1, len(owners))
        sums += terms.sums(mixed).reshape(len(turned), len(inputs), -1)[np.cumsum(anew) - 1]
        return np.asarray(np.diff(contrasts(terms.logits(sums)), axis=0)[turns].swapaxes(0, 1))

    forwards, backwards = steps(orders[0]), steps(orders[0].max() - orders[0])
    # Without interactions the order makes no difference.
    others = [] if np.allclose(forwards, backwards, rtol=0, atol=1e-5) else orders[1:]
    total = sum((steps(order) + steps(order.max() - order) for order in others), forwards + backwards)
    return np.asarray(total / (2 + 2 * len(others)))
