"""The step that fits the imputation models, with all chains side by side in each pass.

It asks once for counts, then makes a fixed number of passes, and then counts how the completed sets differ. The draws
of the last pass are the models that complete the sets.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Mask, State, count_distinct, pick, stack
from fedstudy.cores import cached_property
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Rows
from fedstudy.federation.limits import Rules
from fedstudy.federation.site import Site
from fedstudy.preprocess.imputation.completed_sets import Draws
from fedstudy.preprocess.imputation.conditional_model import (
    Family,
    ModelSums,
    Parameters,
    from_triangle,
    triangle,
    without_columns_models,
)
from fedstudy.preprocess.imputation.filling import Filling
from fedstudy.preprocess.imputation.imputation_remarks import model_remarks, set_remarks
from fedstudy.preprocess.imputation.model_choice import MOST_INPUTS, GapCounts, ModelChoice, Omissions
from fedstudy.preprocess.imputation.predictor_layout import ImputationPlan, PredictorLayout, Units
from fedstudy.preprocess.imputation.risk_score import RiskSums
from fedstudy.preprocess.imputation.set_guard import Restraints, SetGuard, is_same
from fedstudy.preprocess.imputation.site_block import Block, Streams, blocks
from fedstudy.preprocess.imputation.site_chains import ChainedModels, Chains
from fedstudy.preprocess.step import PATIENTS_A_PARAMETER, Step, Total, trials_in
from fedstudy.seeds import generator

PASSES = 8
SETS = "completed_sets"  # how many a trial has, in a fitted state
_COUNTING = -1
_PASS, _SIZES = "imputation_pass", "model_sizes"


@dataclass(frozen=True)
class ChainedEquations(Step):
    """Every `state` here is one trial's. The rules hold for a site's own model too, whose results may be passed on."""

    layout: PredictorLayout
    chains: int
    rules: Rules
    streams: Streams | None = None

    sums: ClassVar = (
        "counts of patients by gap and level, and secretly weighted sums of the inputs, the outcome and their "
        "products, for the models that impute gaps"
    )
    of_learnt_rows: ClassVar = True

    @cached_property
    def _choice(self) -> ModelChoice:
        return ModelChoice(self.layout, self.rules)

    @cached_property
    def _guard(self) -> SetGuard:
        return SetGuard(self.layout, self.rules)

    def at(self, site: Site, trial: Trial) -> "ChainedEquations":
        # Arms that hold back different patients must not share their draws, or their sets would differ by those few.
        arm = self.rules.apart and not self.rules.moments_apart, self.layout.crossed, self.chains

        def streams(place: int | None, *purpose: object) -> np.random.Generator:
            return generator(site.seed_of(place), trial.draw, "imputation", place, arm, *purpose)

        return replace(self, streams=streams)

    def admitted(self, state: State, rows: Rows) -> Rows:
        """Fills the gaps that are not imputed as `median` does, so that no sum sets their few patients apart."""
        if _PASS not in state and SETS not in state:
            return rows
        gaps, plan = np.isnan(rows.features), ImputationPlan.find(state)
        plain = ~plan.imputed if plan else np.zeros(gaps.shape[1], dtype=bool)
        if self.rules.moments_apart:
            plain |= [count_distinct(rows.patients[own]) < self.rules.min_count for own in gaps.T]
        return replace(rows, features=np.where(gaps & plain, state["fill"], rows.features))

    def _blocks(self, state: State, rows: Rows) -> Iterator[Block]:
        assert self.streams, "a site binds its secret random numbers with `at`"
        return blocks(self.layout, state, rows, self.streams, self.chains)

    def summarise(self, state: State, rows: Rows) -> State:
        number, total = int(np.clip(state[_PASS], _COUNTING, PASSES)), State()
        for block in self._blocks(state, rows):
            if number == _COUNTING:
                sums = self._choice.counts(block, state["has_gaps"]).arrays()
            else:
                sums = self._of_pass(state, block, number) if number < PASSES else self._of_sets(state, block)
            total = {name: total.get(name, 0) + part for name, part in sums.items()}
        return total

    def _of_pass(self, state: State, block: Block, number: int) -> State:
        models, apart = ChainedModels.of(self.layout, state), self.rules.moments_apart
        chains = Chains.drawn(models, block, self.chains, number)
        weights = partial(block.secret_weights, number) if self.rules.min_count > 1 else lambda _: np.ones(len(block))
        drawn = np.asarray(chains.matrices.any(axis=0)) if apart else None

        def visible(at: int | None, rows: Mask, parameters: int) -> Mask:
            """Returns the rows that may be summed for so many parameters."""
            rows = self._choice.visible_rows(block, at, rows, drawn) if apart else rows
            return rows & bool(not apart or block.count(rows) >= PATIENTS_A_PARAMETER * parameters)

        sums = State()
        for at in np.flatnonzero(state[_SIZES]).tolist():
            size = int(state[_SIZES][at])
            if at in models.families:
                parameters = models.families[at].free_logits * int(models.plan.active[at].sum())
                rows = visible(at, models.fitted_rows(block, at), parameters)
                sums |= chains.sums(at, rows, weights(at), size, number).under(at)
            else:
                sums |= ModelSums.nothing(self.chains, size).under(at)
        scores_risk = not number and block.hazards.shape[1] > 0
        if (scores_risk or number == PASSES - 1) and self.layout.inputs.stop <= MOST_INPUTS:
            rows = visible(None, np.full(len(block), models.plan.sums_products), self.layout.coefficients)
            inputs = chains.mixed(chains.matrices)[:, : self.layout.inputs.stop]
            if scores_risk:
                sums |= RiskSums.over(block, inputs, weights("risk") * rows).arrays()
            else:
                sums["products"] = triangle((inputs.T * weights("filling") * rows) @ inputs, inputs.shape[1])
        return sums | (self._guard.cell_counts(models, block, Restraints.of(state)) if self._guards_totals else {})

    def _of_sets(self, state: State, block: Block) -> State:
        if not self._guards_totals:
            return {}
        models = ChainedModels.of(self.layout, state)
        values = Chains.drawn(models, block, self.chains, PASSES).values
        return self._guard.counts(models, block, Restraints.of(state), values, state[_SIZES] > 0, self.chains)

    @property
    def _guards_totals(self) -> bool:
        """Whether the sets are guarded by counts over all sites. A site that can be seen guards its own."""
        return self.rules.min_count > 1 and not self.rules.moments_apart

    def fit(self, fitted: State, total: Total) -> State:
        trials = trials_in(fitted)
        if not fitted["has_gaps"].any():
            return fitted

        def asked(states: list[State], number: int) -> Iterator[tuple[State, State]]:
            sums = total(stack(states) | {_PASS: np.full(trials, number)})
            return ((state, pick(sums, at)) for at, state in enumerate(states))

        states = [pick(fitted, at) for at in range(trials)]
        states = [own | self._choice.decided(own, GapCounts.of(sums)) for own, sums in asked(states, _COUNTING)]
        if any(own["imputed"].any() for own in states):
            before = states = self._started(states)
            for number in range(PASSES):
                before, states = states, [self._after(own, sums, number) for own, sums in asked(states, number)]
            unchecked = bool(self._guard.groups(states[0][_SIZES] > 0))
            while self._guards_totals and (unchecked or not all(map(_restrained_alike, before, states))):
                before, unchecked = states, False
                states = [self._tightened(own, sums) for own, sums in asked(states, PASSES)]
        return stack([own | {SETS: np.array(self.chains if self._varies(own).any() else 1)} for own in states])

    def unfitted(self, fitted: State) -> State:
        """Returns the state as it was before this step."""
        own = {one.name for kind in (Filling, ImputationPlan, Omissions, Restraints) for one in fields(kind)}
        own = own - {"fill"} | {SETS, _SIZES}
        return {name: array for name, array in without_columns_models(fitted).items() if name not in own}

    def _family(self, state: State, at: int) -> Family:
        return Family(self.layout.columns[at], ImputationPlan.of(state).level_shares[self.layout.own[at]])

    def _started(self, states: list[State]) -> list[State]:
        """Gives every trial a model of each column that any imputes, since all have the same arrays."""
        logits = [self._family(states[0], at).logits for at in range(len(self.layout.columns))]
        sizes = np.max([ImputationPlan.of(own).active.sum(axis=1) for own in states], axis=0) * logits
        started = [own | self._guard.start().arrays() | {_SIZES: sizes} for own in states]
        for own in started:
            for at in np.flatnonzero(sizes).tolist():
                own |= self._family(own, at).start(self.chains, self.layout.width).under(at)
        return started

    def _after(self, state: State, sums: State, number: int) -> State:
        """Returns the state after one pass."""
        plan, found = ImputationPlan.of(state), dict(state)
        rng, summed = generator(int(plan.joint_seed), "imputation", number), np.zeros_like(plan.imputed)
        for at in np.flatnonzero(plan.imputed).tolist():
            summed[at] = (own := ModelSums.at(sums, at)).patients > 0
            if summed[at]:
                found |= self._family(state, at).after(Parameters.at(state, at), plan.active[at], own, rng).under(at)
        if not number:
            # Sites that can be seen may each have too few patients for a model.
            found |= {"imputed": summed, "too_few_values": state["too_few_values"] | (plan.imputed & ~summed)}
        if risks := RiskSums.find(sums):
            for at in np.flatnonzero(state[_SIZES]).tolist():
                drawn = Parameters.at(found, at)
                # The excess hazard has been 0 so far, so its slope is only a draw from the prior.
                slopes = drawn.chain_slopes * (np.arange(self.layout.width) < self.layout.excess.start)[:, None]
                found |= replace(drawn, chain_slopes=slopes, risk_slopes=risks.scores(self.layout, at)).under(at)
        if "products" in sums:
            products = from_triangle(sums["products"], self.layout.inputs.stop)
            found |= Filling.fitted(self.layout, Units.of(state), products).arrays()
        return self._tightened(found, sums) if self._guards_totals else found

    def _tightened(self, state: State, sums: State) -> State:
        models = ChainedModels.of(self.layout, state)
        return state | self._guard.tightened(models, Restraints.of(state), sums).arrays()

    def _varies(self, state: State) -> Mask:
        restraints = Restraints.find(state)
        return self._guard.varies(ChainedModels.of(self.layout, state), restraints) if restraints else state["imputed"]

    def draws(self, state: State, rows: Rows) -> Draws:
        """Returns the values that complete a site's rows, which must be as `summarise` was shown them."""
        models, found = ChainedModels.of(self.layout, state), Draws()
        for block in self._blocks(state, rows) if models.families else ():
            values = Chains.drawn(models, block, self.chains, PASSES).values
            if self.rules.min_count > 1:
                own = Restraints.of(state) if self._guards_totals else self._guard.alone(models, block, values)
                values = self._guard.restrained(models, block, own, values)
            found += [(at, block.places[block.gaps[:, at]], own[:, block.gaps[:, at]]) for at, own in values.items()]
        return found

    def remarks(self, fitted: State) -> Iterator[str]:
        if SETS in fitted:
            yield from model_remarks(self.layout, self.rules, fitted)

    def set_remarks(self, fitted: State) -> Iterator[str]:
        """Yields what a reader must be told of a regression that is fitted on the completed sets."""
        if Restraints.find(fitted):
            varies = np.array([self._varies(pick(fitted, at)) for at in range(trials_in(fitted))])
            yield from set_remarks(self.layout, self.rules, fitted, varies)


def _restrained_alike(first: State, second: State) -> bool:
    return is_same(Restraints.of(first), Restraints.of(second))
