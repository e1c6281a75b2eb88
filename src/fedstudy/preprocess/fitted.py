"""The typed parts of a fitted preprocessing.

The whole is a `State`, because each step adds its own arrays and a plug-in model may bring steps. Read a part with
`of`, or with `find` if it may be absent. Shapes are those of one trial. Saved models store the fields by these names.
"""

from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, State
from fedstudy.federation.state import TypedState


@dataclass(frozen=True)
class Scaling(TypedState):
    """How a table's columns become a model's inputs: gaps are filled, then each input is (value - centre) x factor."""

    fill: Floats  # [column], with NaN where a gap stays
    centre: Floats  # [input]
    factor: Floats  # [input], with 0 for an input that is not used
    typical: Floats  # [input]: the mean input in training, or the declared middle. Explanations start from here


@dataclass(frozen=True)
class StrataCounts(TypedState):
    """The training rows in each stratum. A saved model does not hold them."""

    strata: Floats
    trained: Floats | None = None  # after balancing, if there is any

    @property
    def seen(self) -> Floats:
        """The counts as the model sees them."""
        return self.strata if self.trained is None else self.trained


@dataclass(frozen=True)
class Balancing(TypedState):
    balanced: Mask  # whether the rows could be balanced
    trained: Floats  # [stratum]: the rows that the model sees
    shift: Floats  # [stratum]: added to the logits, it brings the risks back to the true prevalence


@dataclass(frozen=True)
class ScreenedStrata(TypedState):
    """What the disclosure rules allow of the strata. It is absent where no rule applies."""

    learnt: Mask  # [stratum]: whether it has enough patients to be learnt from
    validates: Mask  # whether the validation rows are of enough patients to be summed


@dataclass(frozen=True)
class ScreenedColumns(TypedState):
    """What the disclosure rules allow of a table's columns. It is absent where no rule applies."""

    used: Mask  # [column]: whether enough patients differ from the rest
    rare: Mask  # [level], in one list of all columns' levels
    few_gaps: Mask | None = None  # [column]. It is kept only while the steps are being fitted


@dataclass(frozen=True)
class MergedLevels(TypedState):
    merged: Ints  # [level]: the level of the same column that it counts as


def prior_shift(fitted: State) -> Floats:
    """Returns what is added to the logits: the null model's, or for classes the correction for any balancing."""
    return fitted["shift"] if "shift" in fitted else 0 * StrataCounts.of(fitted).strata


def stretch_of(fitted: State) -> Floats:
    """Returns what a model's outputs are multiplied by before the shift: a number's SD, and otherwise 1."""
    return fitted["stretch"] if "stretch" in fitted else np.ones_like(prior_shift(fitted))
