"""A site's half of the chained equations: it draws each chain's values, and sums the rows for each column's model.

The values follow from the chains' parameters and the site's secret seed, so a site stores nothing between passes.
"""

from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import Floats, Mask, State
from fedstudy.preprocess.imputation.conditional_model import Family, ModelSums, Parameters, triangle
from fedstudy.preprocess.imputation.predictor_layout import ImputationPlan, PredictorLayout, Units
from fedstudy.preprocess.imputation.risk_score import excess_hazard
from fedstudy.preprocess.imputation.site_block import Block

# The first sweeps over the columns settle the site's intercepts. The rest only matter to patients with several gaps.
_SITE_SWEEPS, _LATER_SWEEPS = 3, 7
_LONGEST_STEP = 2.0  # of a site's intercept, in log odds
_FARTHEST = 30.0  # in a number's units. Models that contradict one another could otherwise drive it without end


@dataclass(frozen=True)
class ChainedModels:
    """One trial's models, as they stand before a pass."""

    layout: PredictorLayout
    plan: ImputationPlan
    units: Units
    families: dict[int, Family]  # by column
    parameters: dict[int, Parameters]

    @classmethod
    def of(cls, layout: PredictorLayout, state: State) -> "ChainedModels":
        plan = ImputationPlan.of(state)
        columns = np.flatnonzero(plan.imputed).tolist()
        families = {at: Family(layout.columns[at], plan.level_shares[layout.own[at]]) for at in columns}
        return cls(layout, plan, Units.of(state), families, {at: Parameters.at(state, at) for at in columns})

    def open_gaps(self, block: Block, at: int) -> Mask:
        """Marks the gaps that are drawn. Those that another row of the patient can fill are not."""
        return np.isnan(block.known_of_patient(at)) if self.plan.per_patient[at] else block.gaps[:, at]

    def fitted_rows(self, block: Block, at: int) -> Mask:
        """Marks the rows that a column's model is fitted on: those that record it, or one for each such patient."""
        rows, family = ~block.gaps[:, at], self.families[at]
        if family.column.levels:
            rows &= block.matrix[:, self.layout.own[at]] @ family.shares > 0
        if self.plan.per_patient[at]:
            places = np.flatnonzero(rows)
            rows[places[1:][np.diff(block.ids[places]) == 0]] = False
        return rows


class Chains:
    """One block's rows, completed once in each chain."""

    def __init__(self, models: ChainedModels, block: Block, chains: int, rng: np.random.Generator) -> None:
        self.models, self.block, self._rng = models, block, rng
        self.matrices = np.tile(block.matrix, (chains, 1, 1))  # [chain, row, predictor]
        self.values = {at: np.tile(block.features[:, at], (chains, 1)) for at in models.families}  # [chain, row]
        self._modes = {at: np.zeros((chains, family.logits)) for at, family in models.families.items()}
        self._intercepts = dict(self._modes)  # the site's, by column: [chain, logit]
        self._open = {at: models.open_gaps(block, at) for at in models.families}
        self._fitted = {at: models.fitted_rows(block, at) for at in models.families}

    @classmethod
    def drawn(cls, models: ChainedModels, block: Block, chains: int, number: int) -> "Chains":
        """Draws the values of one pass by Gibbs sampling, starting from each column's own distribution."""
        whole = cls(models, block, chains, block.rng("values", number))
        for at in models.families:
            whole._start(at)
        for _ in range(_SITE_SWEEPS):
            for at in models.families:
                linear = whole._linear(at)
                whole._draw_intercept(at, linear)
                whole._draw(at, linear)
        lacking = sum((block.by_patient(gaps) > 0 for gaps in whole._open.values()), np.zeros(len(block.firsts)))
        if (rows := (lacking > 1)[block.patients]).any():
            whole._settle(rows)
        return whole

    def _settle(self, rows: Mask) -> None:
        """Makes the later sweeps over these rows."""
        some = Chains(self.models, self.block.take(rows), len(self.matrices), self._rng)
        some.matrices, some._intercepts = self.matrices[:, rows], self._intercepts
        some.values = {at: values[:, rows] for at, values in self.values.items()}
        for at in [at for at, gaps in some._open.items() if gaps.any()] * _LATER_SWEEPS:
            some._draw(at, some._linear(at) if some.block.repeats else some._linear_in_gaps(at))
        self.matrices[:, rows] = some.matrices
        for at, values in some.values.items():
            self.values[at][:, rows] = values

    def _start(self, at: int) -> None:
        family, gaps, chains = self.models.families[at], self._open[at], len(self.matrices)
        if (copied := self.block.gaps[:, at] & ~gaps).any():
            self._put(at, copied, np.tile(self.block.known_of_patient(at)[copied], (chains, 1)))
        noise = self._rng.standard_normal((chains, gaps.sum()))
        self._put(at, gaps, family.level_at(family.shares[1:], noise) if family.column.levels else self._own(at, noise))

    def _own(self, at: int, inputs: Floats) -> Floats:
        return self.models.units.decoded(self.models.layout.columns[at], at, np.clip(inputs, -_FARTHEST, _FARTHEST))

    def _put(self, at: int, rows: Mask, values: Floats) -> None:
        layout = self.models.layout
        self.values[at][:, rows] = values
        layout.put(self.matrices, at, rows, self.models.units.coded(layout.columns[at], at, values))

    def _as_predictors(self, at: int, arrays: Floats) -> Floats:
        """Returns [chain, row, ...] as a column's model sees it: as the patient's mean, if it has one value."""
        block = self.block
        if not (self.models.plan.per_patient[at] and block.repeats):
            return arrays
        return np.asarray((block.by_patient(arrays, axis=1) / np.bincount(block.patients)[:, None])[:, block.patients])

    def _matrices_for(self, at: int) -> Floats:
        """Returns the matrices with the excess hazard that this column's model uses."""
        if (slopes := self.models.parameters[at].risk_slopes) is not None:
            self.matrices[..., self.models.layout.excess] = excess_hazard(self.block, self.matrices, slopes)
        return self.matrices

    def _linear(self, at: int) -> Floats:
        return self._as_predictors(at, self._matrices_for(at) @ self.models.parameters[at].chain_slopes)

    def _linear_in_gaps(self, at: int) -> Floats:
        """Leaves the other rows at 0. A draw needs those only for a patient's other records."""
        slopes, gaps = self.models.parameters[at].chain_slopes, self._open[at]
        linear = np.zeros((*self.matrices.shape[:2], slopes.shape[-1]))
        linear[:, gaps] = self._matrices_for(at)[:, gaps] @ slopes
        return linear

    def _truth(self, at: int) -> Floats:
        return self.models.families[at].truth(self.block.matrix[:, self.models.layout.own[at]])

    def _draw_intercept(self, at: int, linear: Floats) -> None:
        """Takes a step towards the mode of the site's intercept, and draws from the posterior around it."""
        family, own, rows = self.models.families[at], self.models.parameters[at], self._fitted[at]
        means, ones = family.means(linear[:, rows] + self._modes[at][:, None]), np.ones(rows.sum())
        prior, variance = family.prior_precision / own.site_variance[:, None, None], own.chain_variance[:, None, None]
        covariance = np.linalg.inv(family.information(ones[:, None], means, ones) / variance + prior)
        score = (self._truth(at)[rows] - means).sum(axis=1)[..., None] / variance - prior @ self._modes[at][..., None]
        longest = _LONGEST_STEP if family.column.levels else np.inf
        self._modes[at] = self._modes[at] + np.clip(covariance @ score, -longest, longest)[..., 0]
        noise = np.linalg.cholesky(covariance) @ self._rng.standard_normal(score.shape)
        self._intercepts[at] = self._modes[at] + noise[..., 0]

    def _draw(self, at: int, linear: Floats) -> None:
        family, gaps = self.models.families[at], self._open[at]
        linear, sd = linear + self._intercepts[at][:, None], np.sqrt(self.models.parameters[at].chain_variance)[:, None]
        noise = self._rng.standard_normal((len(linear), gaps.sum()))
        if self.block.repeats:
            noise = self._shared_by_patient(at, noise, (self._truth(at) - linear)[..., 0] / sd)
        if family.column.levels:
            self._put(at, gaps, family.level_at(family.means(linear[:, gaps]), noise))
        else:
            self._put(at, gaps, self._own(at, linear[:, gaps, 0] + sd * noise))

    def _shared_by_patient(self, at: int, noise: Floats, residuals: Floats) -> Floats:
        """Gives a patient's rows a part of their noise in common. For a number, their recorded rows tell of it."""
        block, models = self.block, self.models
        likeness = 1.0 if models.plan.per_patient[at] else float(models.parameters[at].likeness)
        known = ~block.gaps[:, at] & (not models.families[at].column.levels)
        count = block.by_patient(known)
        weight = likeness / np.maximum(1 - likeness + count * likeness, 1e-9)
        spread = np.sqrt(np.maximum(likeness * (1 - count * weight), 0))
        common = weight * block.by_patient(residuals * known, axis=1)
        common += spread * self._rng.standard_normal(common.shape)
        return np.asarray(common[:, block.patients[self._open[at]]] + np.sqrt(1 - likeness) * noise)

    def mixed(self, arrays: Floats) -> Floats:
        """Takes each row of [chain, row, ...] from one chain, in turn. A sum of those is near the chains' mean."""
        rows = np.arange(len(self.block))
        return arrays[rows % len(arrays), rows]

    def sums(self, at: int, rows: Mask, weights: Floats, size: int, number: int) -> ModelSums:
        """Sums these rows for a column's model, with the site's intercept profiled out, and pads them to `size`."""
        block, own, family = self.block, self.models.parameters[at], self.models.families[at]
        rng, logits, variance = block.rng("multipliers", at, number), family.logits, own.chain_variance.mean()
        active, intercept = self.models.plan.active[at], self._intercepts[at].mean(axis=0)
        # The active predictors are picked from the products, since picking them from every chain's rows is slow.
        predictors = self._as_predictors(at, self._matrices_for(at))
        means = family.means(predictors @ (own.chain_slopes.mean(axis=0) * active[:, None]) + intercept)
        residuals = (self._truth(at) - means) * rows[:, None]
        multipliers = 1 + rng.standard_normal((len(means), len(block.firsts)))[:, block.patients, None]
        gradients = (predictors.mT @ (residuals * multipliers))[:, active].reshape(len(means), -1) / variance
        weights = weights * rows
        hessian = family.information(self.mixed(predictors)[:, active], self.mixed(means), weights) / variance

        prior = family.prior_precision / own.site_variance.mean()
        noise = rng.standard_normal((len(means), logits)) @ np.linalg.cholesky(prior).T
        covariance = np.linalg.inv(hessian[:logits, :logits] + prior)
        through_site = covariance @ hessian[:logits]
        gradients -= (gradients[:, :logits] - prior @ intercept + noise) @ through_site
        squares, count = (residuals**2).sum(axis=2), block.by_patient(rows)
        together = (block.by_patient(residuals, axis=1) ** 2).sum(axis=2) - block.by_patient(squares, axis=1)
        # The site's intercept has taken up a part of a number's residuals.
        taken = 0 if family.column.levels else covariance[0, 0]
        drawn = self._intercepts[at] * rows.any()
        by_patient = block.by_patient(weights) / np.maximum(count, 1) * self.models.plan.repeated[at]
        return ModelSums(
            gradients=np.pad(gradients, [(0, 0), (0, size - gradients.shape[1])]),
            curvature=triangle(hessian - hessian[:, :logits] @ through_site, size),
            squares=np.array((squares.mean(axis=0) + taken) @ weights),
            weights=np.array(weights.sum()),
            pair_products=np.array(together.mean(axis=0) @ by_patient),
            pairs=np.array(count * (count - 1) @ by_patient),
            patients=block.count(rows),
            sites=np.array(float(rows.any())),
            site_squares=((drawn @ family.prior_precision) * drawn).sum(axis=1),
        )
