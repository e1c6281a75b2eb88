"""Trees while they grow, in terms of bins, and the fixed-point sums that they grow from."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedstudy.arrays import Array, Floats, State
from fedstudy.cores import cached_property
from fedstudy.federation.wire import Message
from fedstudy.models.losses.loss import Loss
from fedstudy.models.predictor import Recipe
from fedstudy.preprocess.fitted import StrataCounts
from fedstudy.preprocess.steps.bins import Bins

_MOST_BITS = 30
_ROOM_BITS = 10  # only a class's gradient is at most 1. Any other may have a mean of up to 2 to this power
_POISSON_STEP = 0.7  # XGBoost's, for counts
_HAZARD_STEP = 3.0


@dataclass(frozen=True)
class TreeSetup:
    """What one trial's trees start from. Every site and the coordinator work it out alike, from the preprocessing."""

    loss: Loss
    state: State  # the fitted preprocessing
    bins: Bins
    counts: Floats  # training rows, by class
    weights: Floats  # a row's weight, by class
    min_count: int  # the fewest patients behind a leaf or a sum of gradients

    @classmethod
    def of(cls, recipe: Recipe, loss: Loss, preprocessing: State) -> Self:
        counts = StrataCounts.of(preprocessing).seen
        weights = recipe.training.weights_of_classes(counts[None])[0]
        return cls(loss, preprocessing, Bins.of(preprocessing), counts, weights, recipe.rules.min_count)

    @cached_property
    def outputs(self) -> int:
        """The number of trees in a round. Two classes share one."""
        return self.loss.pipeline.schema.outcome.outputs

    @property
    def first_factors(self) -> Floats:
        """What the null model's hazard or rate is multiplied by at first, as [output, period]."""
        return np.ones((self.outputs, self.loss.periods))

    @property
    def learns_baseline(self) -> bool:
        return self.loss.periods > 1

    @property
    def longest_step(self) -> float:
        """The limit on a leaf's value before the learning rate, or 0 for none. Newton's step can overshoot a rate."""
        return _HAZARD_STEP if self.learns_baseline else _POISSON_STEP * self.loss.periods

    @property
    def damping(self) -> float:
        """What the Poisson loss's hessian is multiplied by. For counts, it is its growth over the longest step."""
        return 1.0 if self.learns_baseline else float(np.exp(self.longest_step))

    @cached_property
    def prior(self) -> Floats:
        """The logits before the first tree. A class with no row counts as half of one, to keep them finite."""
        if not self.loss.of_classes:
            return np.zeros(self.outputs)
        logs = np.log(np.maximum(self.counts * self.weights, 0.5))
        return np.asarray(logs[1:] - logs[0] if self.outputs == 1 else logs - logs.mean())

    @cached_property
    def unit(self) -> float:
        """Gradients are integers, of which this many make 1. Twice their total still fits float64 exactly."""
        bits = 51 - int(self.counts @ self.weights).bit_length() - _ROOM_BITS * (not self.loss.of_classes)
        return float(2 ** min(_MOST_BITS, bits))


class Forest(Message):
    """The trees so far. They are only ever appended to, so a site can tell what is new to it.

    Nodes are numbered within their round: first a root for each output, then each split's left and right child.
    """

    splits: Array  # [split, (node, input, first code that goes right, whether gaps go left)]
    ends: Array  # [finished round]: the splits up to its end
    values: Array  # [node of a finished round]: what a row that ends there adds to its logit
    factors: Array  # [output, period]: for the growing round, they multiply the null model's hazard

    @classmethod
    def bare(cls, setup: TreeSetup) -> Self:
        splits, ends, values = np.zeros((0, 4), np.int32), np.zeros(0, np.int32), np.zeros(0, np.float32)
        return cls(splits=splits, ends=ends, values=values, factors=setup.first_factors)

    def span(self, number: int, outputs: int) -> tuple[slice, slice]:
        """Returns where a round's splits and nodes are. The round after the finished ones is still growing."""
        first = int(self.ends[number - 1]) if number else 0
        last = int(self.ends[number]) if number < len(self.ends) else len(self.splits)
        return slice(first, last), slice(number * outputs + 2 * first, (number + 1) * outputs + 2 * last)

    def extends(self, earlier: "Forest") -> bool:
        pairs = (self.splits, earlier.splits), (self.ends, earlier.ends), (self.values, earlier.values)
        same = all(new[: len(old)].tobytes() == old.tobytes() for new, old in pairs)
        same &= len(self.ends) > len(earlier.ends) or self.factors.tobytes() == earlier.factors.tobytes()
        return same and bool((self.ends[len(earlier.ends) :] >= len(earlier.splits)).all())


class Grown(Message):
    """Finished rounds, with what explanations need of them."""

    forest: Forest
    gains: Array  # [split]
    covers: Array  # [node]: its rows' sum of hessians

    @classmethod
    def bare(cls, setup: TreeSetup) -> Self:
        return cls(forest=Forest.bare(setup), gains=np.zeros(0), covers=np.zeros(0))
