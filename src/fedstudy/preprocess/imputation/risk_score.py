"""A rough score of each patient's hazard, which makes the imputation models of a survival study less biased.

What a patient's follow-up says of a column depends on the hazard that their other columns give them. White and Royston
(2009) take that to be everyone's cumulative hazard, which weakens a strong hazard ratio. So each model is also given
how far the patient's own expected events differ from it. The score is one step of a Poisson regression.
"""

from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import Floats
from fedstudy.federation.state import TypedState
from fedstudy.preprocess.imputation.predictor_layout import PredictorLayout
from fedstudy.preprocess.imputation.site_block import Block

_RIDGE = 2.0
_FARTHEST = 2.5  # log relative hazard, so that no few patients outweigh the rest


@dataclass(frozen=True)
class RiskSums(TypedState):
    risk_gradient: Floats  # [cause, input], with the intercept first
    risk_hessian: Floats  # [cause, input, input]

    @classmethod
    def over(cls, block: Block, inputs: Floats, weights: Floats) -> "RiskSums":
        weighted = inputs.T * weights
        gradient = (weighted @ (block.events - block.hazards)).T
        return cls(gradient, (weighted * block.hazards.T[:, None]) @ inputs)

    def scores(self, layout: PredictorLayout, without: int) -> Floats:
        """Returns slopes [input, cause] on every column but this one."""
        kept = np.delete(np.arange(layout.inputs.stop), layout.own[without])
        hessian = self.risk_hessian[:, kept[:, None], kept] + _RIDGE * np.eye(len(kept))
        slopes = np.zeros(self.risk_gradient.shape[::-1])
        slopes[kept] = np.linalg.solve(hessian, self.risk_gradient[:, kept, None])[..., 0].T
        return slopes


def excess_hazard(block: Block, matrices: Floats, slopes: Floats) -> Floats:
    """Returns each row's expected events less its cumulative hazard, as [chain, row, cause]."""
    scores = np.clip(matrices[..., : len(slopes)] @ slopes, -_FARTHEST, _FARTHEST)
    return block.hazards * np.expm1(scores)
