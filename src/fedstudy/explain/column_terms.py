"""A predictor's logits as its columns change, without running the whole model again for each column."""

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.models.model import Model
from fedstudy.models.predictor import Predictor
from fedstudy.preprocess.steps.bins import Singles


class ColumnTerms:
    """One trial's predictor, with the first layers of all its voters side by side."""

    def __init__(self, model: Model, predictor: Predictor, owners: Ints, place: int | None) -> None:
        self._predictor, self._place = predictor, place
        self._layers = [model.first_layer(model.at_site(own, place), len(owners)) for own, _ in predictor.voters(place)]
        self._ends = np.cumsum([layer.weights.shape[-1] for layer in self._layers])
        self.units, self.starts = int(self._ends[-1]), np.searchsorted(owners, np.arange(owners[-1] + 2))
        # A tangled column has no term of its own, and the sums must be found anew when it changes.
        self.tangled: Mask = np.bincount(owners, np.any([layer.tangled for layer in self._layers], axis=0)) > 0
        self._weights = np.concatenate([layer.weights for layer in self._layers], axis=-1) * ~self.tangled[owners, None]
        self.additive: Mask = np.bincount(owners, self._weights.any(axis=(0, 2))) > 0  # any others have no effect

    def sums(self, inputs: Singles) -> Floats:
        """Returns the first layers' sums [row, unit]."""
        return np.hstack([layer.sums(inputs) for layer in self._layers])

    def terms(self, inputs: Singles, columns: Ints) -> Floats:
        """Returns what these columns add to the sums, as [column, row, unit]."""
        firsts, ends = self.starts[columns], self.starts[columns + 1]
        terms, values = np.zeros((len(columns), len(inputs), self.units)), inputs[:, firsts].T.astype(np.float64)
        for power, weights in enumerate(self._weights, 1):
            terms += values[..., None] ** power * weights[firsts, None]
            for at in np.flatnonzero(ends - firsts > 1).tolist():
                others = slice(firsts[at] + 1, ends[at])
                terms[at] += inputs[:, others].astype(np.float64) ** power @ weights[others]
        return terms

    def logits(self, sums: Floats) -> Floats:
        """Turns sums [..., unit] into logits [..., logit], rounded as `Model.scores` are."""
        each = zip(self._layers, np.split(sums.reshape(-1, self.units), self._ends[:-1], axis=1), strict=True)
        scores = [layer.outputs(own).astype(np.float32).astype(np.float64)[None] for layer, own in each]
        return self._predictor.joined(scores, self._place).reshape(*sums.shape[:-1], -1)
