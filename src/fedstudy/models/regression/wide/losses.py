"""What a family gives for a fit from gradients: its loss and first derivatives, for several fits of the same rows."""

from collections.abc import Callable
from typing import NamedTuple

from fedstudy.arrays import Floats, State

BY_GRADIENTS = "by_gradients"  # a state has an array of this name if it is fitted so, and then it has no square matrix


class Losses(NamedTuple):
    loss: float  # of all fits, each with its own weights of the rows
    held_out: float  # of the rows that have no weight in a fit, under that fit
    residuals: Floats  # [fit, predictor, row]: the log-likelihood's derivatives by the linear predictors
    extras: Floats  # [fit, extra]: those by the extra parameters
    beyond: bool = False  # whether the family's bound on an overshoot changed the loss


# Takes the state, the linear predictors [fit, predictor, row] and the extra parameters [fit, extra].
LossesAt = Callable[[State, Floats, Floats], Losses]
