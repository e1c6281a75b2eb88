"""Whether a network was still improving when its training stopped. More rounds might then have closed any gap."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedstudy.arrays import Floats, State

# The last fifth of the rounds must have taken this share off the loss, or given this share of its whole fall.
_OF_LOSS, _OF_FALL = 0.01, 0.1
# A loss that is above another by less than this share of its own whole fall has caught up with it.
_LEVEL = 0.02
# Averaging weights in single precision moves a loss by less than this.
_ROUNDING = 1e-6


class Ending(NamedTuple):
    falling: bool
    validated: bool  # whether the loss is of validation rows, or else of training rows
    loss: float
    fall: float  # from the first round to the last

    def cut_short(self, others_loss: float) -> bool:
        """Whether it stopped too soon. An overfitting network's training loss falls too, but is down to its rival's."""
        return self.falling and (self.validated or self.loss - others_loss > _LEVEL * self.fall)


def ending(histories: Sequence[tuple[State, float]], rounds: int) -> Ending | None:
    """Judges the weighted mean of some models' loss curves. Returns None if they have no curve."""
    for part in ("validation", "train"):
        curves = [(own[name], weight) for own, weight in histories if (name := f"{part}/loss") in own]
        if curves := [(own, weight) for own, weight in curves if np.isfinite(own[0]).any()]:
            means, weights = [_mean_curve(own, rounds) for own, _ in curves], [weight for _, weight in curves]
            best = np.average(means, axis=0, weights=weights)
            late = best[-1 - max(rounds // 5, 1)] - best[-1] if rounds > 1 else np.inf
            falling = late > max(min(_OF_LOSS * best[-1], _OF_FALL * (best[0] - best[-1])), _ROUNDING)
            return Ending(bool(falling), part == "validation", float(best[-1]), float(best[0] - best[-1]))
    return None


def _mean_curve(losses: Floats, rounds: int) -> Floats:
    """Returns the lowest loss up to each round, averaged over trials. A trial that stopped early stays at its own."""
    lowest = np.fmin.accumulate(np.pad(losses[:rounds], [(0, max(rounds - len(losses), 0)), (0, 0)], "edge"))
    return np.asarray(lowest[:, ~np.isnan(lowest[0])].mean(axis=1))
