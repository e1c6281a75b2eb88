"""The step from a pipeline's inputs to a regression's columns, and from its parameters back to named terms."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Mask, State
from fedstudy.federation.state import TypedState
from fedstudy.preprocess.fitted import Scaling
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.steps.encode import one_hot


class Term(NamedTuple):
    """One effect in the study's own units."""

    name: str
    column: str  # terms of one column of the study belong together; an intercept has none
    contrast: Floats  # [design column]: the weighted sum of the parameters that gives this effect


@dataclass(frozen=True)
class Design(TypedState):
    """A design matrix's columns: one intercept, or one for each site, and then the slopes.

    A category's first level is its reference, and has no column. The arrays travel and are saved with the model.
    """

    used: Mask  # [input]: whether it has a column
    site_shares: Floats  # [intercept]: its weight in the intercepts' mean

    @staticmethod
    def for_inputs(pipeline: Pipeline, intercepts: int = 1) -> "Design":
        references = one_hot(pipeline.schema, pipeline.settings) & (np.diff(pipeline.owners, prepend=-1) > 0)
        return Design(~references, np.full(intercepts, 1 / intercepts))

    @property
    def intercepts(self) -> int:
        return int(self.site_shares.shape[-1])

    @property
    def is_slope(self) -> Mask:
        """Marks the columns that are not intercepts."""
        return np.asarray(np.arange(self.intercepts + self.used.sum()) >= self.intercepts)

    def slope_columns(self, features: NDArray[Any]) -> NDArray[Any]:
        """Turns inputs [..., input] into the columns that follow the intercepts."""
        return features[..., self.used]

    def matrix(self, features: Floats, sites: Ints) -> Floats:
        """Returns [row, column], from inputs [row, input] and each row's place among the training sites."""
        return np.hstack([np.eye(self.intercepts)[sites * (self.intercepts > 1)], self.slope_columns(features)])

    def inputs_behind(self, columns: Mask) -> Mask:
        """Marks the inputs that the marked columns are made from."""
        inputs = np.zeros_like(self.used)
        inputs[self.used] = columns[self.intercepts :]
        return inputs

    def terms(self, pipeline: Pipeline, preprocessing: State, sites: Mapping[int, str]) -> list[Term]:
        """Returns the mean intercept, the difference from it of each of these sites by place, and the slopes.

        Their contrasts undo the preprocessing's centring and scaling.
        """
        scaling = Scaling.of(preprocessing)
        centre, factor = scaling.centre[self.used], scaling.factor[self.used]
        shares, columns = self.site_shares, list(pipeline.schema.columns)
        terms = [Term("intercept", "", np.concatenate([shares, -centre * factor]))]
        for place, site in sites.items():
            terms.append(Term(f"site={site}", "", np.concatenate([np.eye(len(shares))[place] - shares, 0 * factor])))
        names, owners = pipeline.names(), pipeline.owners
        for at, slope in zip(np.flatnonzero(self.used), np.diag(np.where(factor > 0, factor, 1)), strict=True):
            terms.append(Term(names[at], columns[owners[at]], np.concatenate([0 * shares, slope])))
        return terms
