"""Decides from counts of patients which columns are imputed, and from which predictors.

A model's sums are over the rows that record its column. Among those, a level that few patients have would show their
records, whatever their weights. So it is merged into the commonest level, in that model alone.
"""

from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import Array, Floats, Mask, State
from fedstudy.federation.limits import MIN_COUNT, Rules
from fedstudy.federation.state import TypedState
from fedstudy.preprocess.imputation.predictor_layout import ImputationPlan, PredictorLayout, Units
from fedstudy.preprocess.imputation.site_block import Block
from fedstudy.preprocess.step import PATIENTS_A_PARAMETER
from fedstudy.preprocess.steps.bisection import ROUNDING, roundest

MOST_PARAMETERS = 600  # of one column's model, whose Hessian is sent in every pass
MOST_INPUTS = 1_000  # for sums of the products of all inputs
# Sums over all rows, less those over the recorded ones, are of the patients with a gap. If a level has few of those, it
# needs so many times min_count other patients, whose secret weights then drown them.
_COVER = 4


@dataclass(frozen=True)
class GapCounts(TypedState):
    """Counts of patients. The first predictor is the intercept, so its count is that of all."""

    recording: Floats  # [column, predictor]: those who have the column, and the predictor's level or an unusual number
    lacking: Floats  # [column, predictor]: likewise for those with a gap in the column
    repeated: Floats  # [column]: those who have it in several rows
    changing: Floats  # [column]: those of them whose rows differ
    powers: Floats  # [3, predictor]: the sums of the powers 0 to 2 of the numbers, over their recorded rows
    patients: Array
    seed: Array


@dataclass(frozen=True)
class Omissions(TypedState):
    """What the plan could not do. Each is [column]."""

    too_few_gaps: Mask
    too_few_values: Mask
    short_model: Mask  # whether its model lacks whole columns or the outcome


@dataclass(frozen=True)
class ModelChoice:
    layout: PredictorLayout
    rules: Rules

    def counts(self, block: Block, wanted: Mask) -> GapCounts:
        """Returns a block's counts for the `wanted` columns."""
        layout, least = self.layout, self.rules.min_count
        recording, lacking = np.zeros((2, len(layout.columns), layout.width))
        repeated, changing = np.zeros((2, len(layout.columns)))
        for at in np.flatnonzero(wanted).tolist():
            gaps = block.gaps[:, at]
            rows = self.visible_rows(block, at, ~gaps) if self.rules.moments_apart else ~gaps
            recording[at], lacking[at] = self._cells(block, rows)[1], self._cells(block, gaps)[1]
            repeated[at] = (block.by_patient(~gaps) > 1).sum()
            changing[at] = block.count(~gaps & (block.features[:, at] != block.known_of_patient(at)))
        if self.rules.moments_apart:
            # The site has kept the rules by itself, and must not show its small counts by subtraction.
            recording, lacking, repeated = (own // least * least for own in (recording, lacking, repeated))
            changing = np.minimum(changing, 1)
        recorded = np.ones(block.matrix.shape, dtype=bool)
        recorded[:, [own.start for own in layout.own]] = ~block.gaps
        powers = np.stack([(block.matrix**power * recorded).sum(axis=0) * layout.is_number for power in range(3)])
        seed = block.rng("joint seed").integers(1 << 32) * (len(block) > 0)
        return GapCounts(recording, lacking, repeated, changing, powers, np.array(len(block.firsts)), np.array(seed))

    def visible_rows(self, block: Block, at: int | None, rows: Mask, drawn: Mask | None = None) -> Mask:
        """Returns those of the rows that a site may sum if its part can be seen: all but those of its rare cells.

        `at` is the column whose model they are for. `drawn` [row, predictor] marks what any chain has imputed.
        """
        layout, least = self.layout, self.rules.min_count
        used, needed = np.arange(layout.width) < layout.outcome.stop, np.full(layout.width, least)
        if at is not None:
            needed = self._needed(self._cells(block, block.gaps[:, at])[1])
            for partner in layout.partners(at):
                used[layout.products[partner]] = True
        while True:
            cells, counts = self._cells(block, rows)
            cells = cells if drawn is None else cells | (drawn & ~layout.is_number)
            if not (rare := rows & cells[:, used & (counts < needed)].any(axis=1)).any():
                return rows
            rows = rows & ~rare

    def _cells(self, block: Block, rows: Mask) -> tuple[Mask, Floats]:
        cells = np.zeros(block.matrix.shape, dtype=bool)
        cells[rows] = self.layout.cells(block.matrix[rows])
        return cells, block.count(cells)

    def _needed(self, lacking: Floats) -> Floats:
        """Returns the patients [predictor] that each cell needs among the rows that record a column."""
        least, layout = self.rules.min_count, self.layout
        exposed = np.zeros(layout.width, dtype=bool)
        exposed[layout.inputs] = ((lacking > 0) & (lacking < least))[layout.inputs]
        return np.where(exposed, _COVER * float(least), least)

    def decided(self, state: State, counts: GapCounts) -> State:
        """Returns one trial's `Units`, `ImputationPlan` and `Omissions`."""
        layout, (rows, sums, squares) = self.layout, counts.powers
        means, squares = sums / np.maximum(rows, 1), squares / np.maximum(rows, 1)
        units = np.sqrt(np.where(squares - means**2 > ROUNDING * squares, squares - means**2, 0))
        units = np.where(units > 0, roundest(units, units / 100), 0)
        number_units = units[[own.start for own in layout.own]]
        imputed, short = np.zeros((2, len(layout.columns)), dtype=bool)
        active, shares = np.zeros(counts.recording.shape, dtype=bool), np.zeros(layout.width)
        enough = state["has_gaps"] & (counts.lacking[:, 0] >= self.rules.min_count)
        for at in np.flatnonzero(enough).tolist():
            own, levels = counts.recording[at], layout.columns[at].levels
            held = own[layout.own[at]] * (own[layout.own[at]] >= self.rules.min_count)
            # The chains only start from the shares, and exact ones would be counts of patients.
            rough = np.exp2(np.rint(np.log2(np.maximum(held, 1) / max(held.max(), 1)))) * (held > 0)
            shares[layout.own[at]] = rough / max(rough.sum(), 1)
            if (np.count_nonzero(held) > 1 if levels else number_units[at] > 0) and len(levels) <= MOST_PARAMETERS:
                most = own[0] / PATIENTS_A_PARAMETER / max(np.count_nonzero(held) - 1, 1)
                most = min(most, MOST_PARAMETERS / max(len(levels) - 1, 1))
                active[at], short[at] = self._predictors(at, own, counts.lacking[at], most)
                imputed[at] = active[at].any()
        repeated, amounts = counts.repeated >= max(MIN_COUNT, self.rules.min_count), layout.amounts
        per_patient, amount_means = repeated & (counts.changing == 0), roundest(means, units / 100)[amounts]
        products = imputed.any() & (PATIENTS_A_PARAMETER * layout.coefficients <= counts.patients)
        plan = ImputationPlan(
            imputed=imputed,
            repeated=repeated,
            per_patient=per_patient,
            active=active,
            level_shares=shares,
            sums_products=np.array(products),
            amount_means=amount_means,
            amount_units=units[amounts],
            joint_seed=counts.seed,
        )
        omissions = Omissions(state["has_gaps"] & ~enough, enough & ~imputed, short & imputed)
        return Units(state["fill"], number_units).arrays() | plan.arrays() | omissions.arrays()

    def _predictors(self, at: int, recording: Floats, lacking: Floats, most: float) -> tuple[Mask, bool]:
        """Chooses up to `most` predictors, the outcome's first, and says whether any had to be left out."""
        layout, common = self.layout, recording >= self._needed(lacking)
        chosen = common.copy()
        for own in [layout.strata, *(layout.own[column] for column in layout.schema.categories)]:
            if own.stop > own.start:
                # Whoever has no indicator is in one group with the commonest level, which must not be small either.
                chosen[own.start + recording[own].argmax()] = False
                chosen[own] &= common[own.start + recording[own].argmax()]
        for partner in layout.partners(at):
            own, cells = layout.own[partner], layout.products[partner]
            held = np.outer(recording[own] > 0, recording[layout.outcome] > 0).ravel()
            chosen[cells] = np.outer(chosen[own], chosen[layout.outcome]).ravel() & common[cells][held].all()
        active = np.zeros(layout.width, dtype=bool)
        active[0], active[layout.outcome] = True, chosen[layout.outcome]
        if active.sum() > most:
            return np.zeros_like(active), True
        short = not active[layout.outcome].any()
        others = [own for column, own in enumerate(layout.own) if column != at]
        for own in others + [layout.products[partner] for partner in layout.partners(at)]:
            fits = bool(active.sum() + chosen[own].sum() <= most)
            active[own], short = chosen[own] & fits, short or not fits
        room = active.sum() + layout.excess.stop - layout.excess.start <= most
        active[layout.excess] = room and layout.inputs.stop <= MOST_INPUTS and active[layout.amounts].any()
        return active, short
