"""Trees while they grow, in terms of bins, and the fixed-point sums that they grow from."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fedstudy.arrays import Array, Floats, State
from fedstudy.federation.wire import Message
from fedstudy.models.predictor import Recipe
from fedstudy.preprocess.fitted import StrataCounts
from fedstudy.preprocess.steps.bins import Bins

_MOST_BITS = 30


@dataclass(frozen=True)
class TreeSetup:
    """What one trial's trees start from. Every site and the coordinator work it out alike, from the preprocessing."""

    bins: Bins
    counts: Floats  # training rows, by class
    weights: Floats  # a row's weight, by class
    min_count: int  # the fewest patients behind a leaf or a sum of gradients

    @classmethod
    def of(cls, recipe: Recipe, preprocessing: State) -> Self:
        counts = StrataCounts.of(preprocessing).seen
        weights = recipe.training.weights_of_classes(counts[None])[0]
        return cls(Bins.of(preprocessing), counts, weights, recipe.rules.min_count)

    @property
    def outputs(self) -> int:
        """The number of trees in a round. Two classes share one."""
        return len(self.counts) if len(self.counts) > 2 else 1

    @cached_property
    def prior(self) -> Floats:
        """The logits before the first tree. A class with no row counts as half of one, to keep them finite."""
        logs = np.log(np.maximum(self.counts * self.weights, 0.5))
        return np.asarray(logs[1:] - logs[0] if self.outputs == 1 else logs - logs.mean())

    @cached_property
    def unit(self) -> float:
        """Gradients are integers, of which this many make 1. Twice their total still fits float64 exactly."""
        return float(2 ** min(_MOST_BITS, 51 - int(self.counts @ self.weights).bit_length()))


class Forest(Message):
    """The trees so far. They are only ever appended to, so a site can tell what is new to it.

    Nodes are numbered within their round: first a root for each output, then each split's left and right child.
    """

    splits: Array  # [split, (node, input, first code that goes right, whether gaps go left)]
    ends: Array  # [finished round]: the splits up to its end
    values: Array  # [node of a finished round]: what a row that ends there adds to its logit

    @classmethod
    def bare(cls) -> Self:
        return cls(splits=np.zeros((0, 4), np.int32), ends=np.zeros(0, np.int32), values=np.zeros(0, np.float32))

    def span(self, number: int, outputs: int) -> tuple[slice, slice]:
        """Returns where a round's splits and nodes are. The round after the finished ones is still growing."""
        first = int(self.ends[number - 1]) if number else 0
        last = int(self.ends[number]) if number < len(self.ends) else len(self.splits)
        return slice(first, last), slice(number * outputs + 2 * first, (number + 1) * outputs + 2 * last)

    def extends(self, earlier: "Forest") -> bool:
        pairs = (self.splits, earlier.splits), (self.ends, earlier.ends), (self.values, earlier.values)
        same = all(np.array_equal(new[: len(old)], old) for new, old in pairs)
        return same and bool((self.ends[len(earlier.ends) :] >= len(earlier.splits)).all())


class Grown(Message):
    """Finished rounds, with what explanations need of them."""

    forest: Forest
    gains: Array  # [split]
    covers: Array  # [node]: its rows' sum of hessians

    @classmethod
    def bare(cls) -> Self:
        return cls(forest=Forest.bare(), gains=np.zeros(0), covers=np.zeros(0))
