"""The model of one column given the others: a normal regression for a number, and a multinomial one for a category.

Both have a random intercept for each site, which the site works out by itself and never sends.

In a pass, every chain takes one step of Newton's method from the chains' mean. Each patient's score is multiplied by
one plus a secret standard normal number first. That is the multiplier bootstrap, so the step ends at a draw from the
coefficients' large-sample posterior, and it allows for a patient's several rows. The same noise hides any few patients
in the difference of two gradients. The Hessian only scales the step, so its rows can have secret weights.
"""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from scipy.special import ndtr

from fedstudy.arrays import Array, Floats, Mask, State
from fedstudy.cores import cached_property
from fedstudy.data.schema import Column
from fedstudy.federation.state import TypedState
from fedstudy.preprocess.imputation.predictor_layout import outer

# Weak priors, in SDs of a number or in log odds. They keep a fit finite under separation and collinearity.
_SLOPE_SD, _INTERCEPT_SD = 2.5, 10.0
_SITE_VARIANCE, _PRIOR_SITES = 0.1, 2
_LONGEST_STEP = 2.0  # in log odds, beyond which Newton's method overshoots
_DAMPING = 0.8  # a Hessian with secret weights can be too flat for a whole step
_LEAST_VARIANCE = 1e-8
_MOST_LIKENESS = 0.999
_OF_COLUMN = " of column "


@dataclass(frozen=True)
class _OfColumn(TypedState):
    """Arrays that each column has, which are kept in one state under its place."""

    @classmethod
    def at(cls, state: State, column: int) -> Self:
        keys = {one.name: f"{one.name}{_OF_COLUMN}{column}" for one in fields(cls)}
        return cls.of({name: state[key] for name, key in keys.items() if key in state})

    def under(self, column: int) -> State:
        return {f"{name}{_OF_COLUMN}{column}": array for name, array in self.arrays().items()}


def without_columns_models(state: State) -> State:
    """Drops every column's parameters."""
    return {name: array for name, array in state.items() if _OF_COLUMN not in name}


@dataclass(frozen=True)
class Parameters(_OfColumn):
    """Each chain's draw. A number has one logit, which is its mean. A category has one for each later level."""

    chain_slopes: Floats  # [chain, predictor, logit]
    chain_variance: Floats  # [chain]: a number's residual variance, and 1 for a category
    site_variance: Floats  # [chain]: that of the sites' intercepts
    likeness: Array  # the correlation of one patient's residuals
    risk_slopes: Floats | None = None  # [input, cause]: a survival study's risk score, on the other columns


@dataclass(frozen=True)
class ModelSums(_OfColumn):
    """One pass's sums over the rows that record the column. Parameters are [active predictor, logit], flattened."""

    gradients: Floats  # [chain, parameter], with the multipliers
    curvature: Floats  # the Hessian's upper triangle, with secret weights
    squares: Array  # of the residuals, with secret weights
    weights: Array
    pair_products: Array  # of the residuals of one patient's rows
    pairs: Array
    patients: Array
    sites: Array
    site_squares: Floats  # [chain]: of the sites' intercepts

    @classmethod
    def nothing(cls, chains: int, size: int) -> Self:
        zero, curvature = np.array(0.0), np.zeros(size * (size + 1) // 2)
        return cls(np.zeros((chains, size)), curvature, zero, zero, zero, zero, zero, zero, np.zeros(chains))


@dataclass(frozen=True)
class Family:
    """The arithmetic that differs between numbers and categories."""

    column: Column
    shares: Floats  # [level]: among the recorded values, with 0 for a level that is never imputed

    @property
    def logits(self) -> int:
        return max(len(self.column.levels) - 1, 1)

    @property
    def free_logits(self) -> int:
        """The logits of the levels that can be imputed."""
        return max(int(np.count_nonzero(self.shares)) - 1, 1)

    @cached_property
    def prior_precision(self) -> Floats:
        """[logit, logit]. Ordered levels are expected to be like their neighbours, and others all equally alike."""
        places = np.arange(1, self.logits + 1)
        near = np.minimum.outer(places, places) if self.column.has_neighbours else (1 + np.eye(self.logits)) / 2
        return np.asarray(np.linalg.inv(near), dtype=np.float64)

    def start(self, chains: int, predictors: int) -> Parameters:
        """Returns the model without predictors."""
        slopes = np.zeros((chains, predictors, self.logits))
        if self.column.levels:
            logs = np.log(np.where(self.shares > 0, self.shares, 1))
            slopes[:, 0] = logs[1:] - logs[0]
        return Parameters(slopes, np.ones(chains), np.ones(chains), np.array(0.0))

    def truth(self, inputs: Floats) -> Floats:
        """Returns what the means [..., logit] predict, from the column's inputs."""
        return inputs[..., -self.logits :]

    def means(self, linear: Floats) -> Floats:
        if not self.column.levels:
            return linear
        odds = np.exp(np.clip(linear, -200, 200)) * (self.shares[1:] > 0)
        return np.asarray(odds / (odds.sum(axis=-1, keepdims=True) + (self.shares[0] > 0)))

    def information(self, predictors: Floats, means: Floats, weights: Floats) -> Floats:
        """Returns the Hessian [..., parameter, parameter] at a variance of 1, from predictors [row, predictor]."""
        # An array times its own transpose takes half as long as another product.
        rooted = predictors * np.sqrt(weights)[:, None]
        if not self.column.levels:
            return np.asarray(rooted.T @ rooted)
        spread, count = outer(rooted, means), predictors.shape[1]
        own = (rooted.T @ spread).reshape(*means.shape[:-2], count, 1, count, self.logits)
        diagonal = (own * np.eye(self.logits)[:, None]).reshape(*means.shape[:-2], *[count * self.logits] * 2)
        return np.asarray(diagonal - spread.mT @ spread)

    def level_at(self, means: Floats, noise: Floats) -> Floats:
        """Draws a level from each row's probabilities, given standard normal noise [chain, row]."""
        beyond = means[..., ::-1].cumsum(axis=-1)
        # Rounding must not leave room for a first level that cannot be.
        levels = (ndtr(noise)[..., None] < beyond).sum(axis=-1)
        return np.asarray(np.maximum(levels, (self.shares > 0).argmax()), dtype=np.float64)

    def after(self, before: Parameters, active: Mask, sums: ModelSums, rng: np.random.Generator) -> Parameters:
        """Returns the chains' next draws, from the total of a pass."""
        chains, count = len(sums.gradients), int(active.sum())
        size, mean = count * self.logits, before.chain_slopes[:, active].mean(axis=0).ravel()
        prior = np.kron(np.diag(np.append(_INTERCEPT_SD, np.full(count - 1, _SLOPE_SD)) ** -2.0), self.prior_precision)
        noise = rng.standard_normal((chains, size)) @ np.linalg.cholesky(prior).T
        hessian = from_triangle(sums.curvature, sums.gradients.shape[1])[:size, :size] + prior
        steps = np.linalg.solve(hessian, (sums.gradients[:, :size] - prior @ mean + noise).T).T
        step = steps.mean(axis=0)
        longest = np.abs(step).max() if self.column.levels else 0
        free = max(float(sums.patients) - count, 1)
        # Residuals are smaller than errors, by what the fit has used up.
        widened = (steps - step) * np.sqrt(max(float(sums.patients), 1) / free)
        slopes = np.zeros_like(before.chain_slopes)
        drawn = mean + step * min(_DAMPING, _LONGEST_STEP / max(longest, _LONGEST_STEP)) + widened
        slopes[:, active] = drawn.reshape(chains, count, self.logits)

        square = max(float(sums.squares) / max(float(sums.weights), 1), _LEAST_VARIANCE)
        likeness = np.clip(sums.pair_products / max(float(sums.pairs), 1) / square, 0, _MOST_LIKENESS)
        variance = square * (1 + count / max(float(sums.weights) - count, 1)) * free / rng.chisquare(free, chains)
        site_squares = sums.site_squares + _PRIOR_SITES * _SITE_VARIANCE
        site_variance = site_squares / rng.chisquare(sums.sites * self.logits + _PRIOR_SITES, chains)
        if self.column.levels:
            # Indicators are less alike than the normal numbers that they are drawn from.
            variance, likeness = np.ones(chains), np.sin(np.pi * likeness / 2)
        return Parameters(slopes, variance, site_variance, np.array(likeness), before.risk_slopes)


def triangle(matrix: Floats, size: int) -> Floats:
    """Returns the upper triangle of a symmetric matrix that is padded to this size."""
    padded = np.zeros((size, size))
    padded[: len(matrix), : len(matrix)] = matrix
    return np.asarray(padded[np.tri(size, dtype=bool).T])


def from_triangle(values: Floats, size: int) -> Floats:
    upper = np.zeros((size, size))
    upper[np.tri(size, dtype=bool).T] = values
    return np.asarray(upper + np.triu(upper, 1).T)
