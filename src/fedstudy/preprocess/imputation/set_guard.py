"""Keeps the completed sets from differing by a few patients. A regression sends exact sums over each of them.

Two sets' sums differ by the patients whose imputed values differ. Those need to outnumber the regression's coefficients
by min_count, or the differences would span their records, and each level needs min_count of them or none. A patient
who would stand out keeps the first set's draw in every set, which biases no estimate.

The patients who have an imputed level in one set and not in another are a group too. So are those who have it in a set
but not under median filling, since another arm or run may use that. If one is small, the level is held as the first set
has it. If it is still small, the level's patients get the commonest level.
"""

from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import Floats, Mask, State
from fedstudy.federation.limits import Rules
from fedstudy.federation.state import TypedState
from fedstudy.preprocess.imputation.predictor_layout import PredictorLayout, outer
from fedstudy.preprocess.imputation.site_block import Block
from fedstudy.preprocess.imputation.site_chains import ChainedModels

Values = dict[int, Floats]  # by column: [set, row]
_WHOLE = 2.0**20


@dataclass(frozen=True)
class Restraints(TypedState):
    """One trial's decisions. They only ever tighten."""

    rare_cells: Mask  # [column, cell]: the patients of these cells keep one draw of the column
    held_levels: Mask  # [predictor]
    closed_levels: Mask  # [predictor]


@dataclass(frozen=True)
class SetGuard:
    layout: PredictorLayout
    rules: Rules

    @property
    def _crossed_categories(self) -> list[tuple[int, int]]:
        return [pair for pair in self.layout.crossed if all(self.layout.columns[at].levels for at in pair)]

    def cells(self, block: Block) -> Mask:
        """Marks [row, cell]: all rows, each recorded level, numbers away from their median, and crossed levels."""
        layout = self.layout
        cells = block.matrix[:, : layout.outcome.stop] != 0
        cells[:, layout.amounts] = layout.cells(block.matrix)[:, layout.amounts]
        crossed = [outer(*(block.matrix[:, layout.own[at]] for at in pair)) != 0 for pair in layout.crossed]
        return np.hstack([cells, *crossed])

    def start(self) -> Restraints:
        layout = self.layout
        sizes = [own.stop - own.start for own in layout.own]
        cells = layout.outcome.stop + sum(sizes[first] * sizes[second] for first, second in layout.crossed)
        no_level = np.zeros(layout.width, dtype=bool)
        return Restraints(np.zeros((len(sizes), cells), bool), no_level, no_level)

    def _varying(self, models: ChainedModels, block: Block, cells: Mask, rare: Mask, at: int) -> Mask:
        """Marks the rows whose value of a column may differ between the sets."""
        held = block.by_patient(cells[:, rare]).sum(axis=1)[block.patients] > 0
        rows = models.open_gaps(block, at) & ~held
        # Totals with a row for each site make the site a cell.
        return np.asarray(rows & (not self.rules.apart or block.count(rows) >= self.rules.min_count))

    def cell_counts(self, models: ChainedModels, block: Block, restraints: Restraints) -> State:
        """Counts the patients [column, cell] whose values may differ between the sets."""
        cells, counts = self.cells(block), np.zeros(restraints.rare_cells.shape)
        for at in models.families:
            rows = self._varying(models, block, cells, restraints.rare_cells[at], at)
            counts[at] = block.count(cells & rows[:, None])
        return {"varying": counts}

    def restrained(self, models: ChainedModels, block: Block, restraints: Restraints, values: Values) -> Values:
        """Returns the chains' values as the completed sets have them."""
        cells, found = self.cells(block), {}
        for at, own in values.items():
            own = np.where(self._varying(models, block, cells, restraints.rare_cells[at], at), own, own[0])
            if self.layout.columns[at].levels:
                levels, gaps = self.layout.own[at], block.gaps[:, at]
                own = np.where(gaps & restraints.closed_levels[levels][own.astype(int)], models.units.fill[at], own)
                held = restraints.held_levels[levels][own.astype(int)]
                own = np.where(held | held[0], own[0], own)
            found[at] = own
        return found

    def groups(self, imputed: Mask) -> list[tuple[int, ...]]:
        """Returns the categories, and the crossed pairs of them, whose cells change with the imputed values."""
        singles: list[tuple[int, ...]] = [(at,) for at in self.layout.schema.categories]
        return [group for group in (*singles, *self._crossed_categories) if imputed[list(group)].any()]

    def differences(
        self, models: ChainedModels, block: Block, values: Values, group: tuple[int, ...], sets: int
    ) -> Floats:
        """Counts the patients [cell, set, set] in a cell in only one of two sets. The last is median filling."""
        rows = np.asarray(block.gaps[:, list(group)].any(axis=1))
        cells = np.ones((sets + 1, rows.sum(), 1))
        for at in group:
            plain = np.where(block.gaps[rows, at], models.units.fill[at], block.features[rows, at])
            each = np.vstack([values[at][:, rows] if at in values else np.tile(plain, (sets, 1)), plain])
            cells = outer(cells, models.units.coded(self.layout.columns[at], at, each))
        # A row counts as its share of its patient, rounded so that the sums are exact.
        shares = np.ceil(_WHOLE / block.by_patient(rows)[block.patients[rows]]) / _WHOLE
        cells = np.moveaxis(cells, -1, 0)
        only_first = (cells * shares) @ (1 - cells).mT
        return np.asarray(only_first + only_first.mT)

    def tightened(self, models: ChainedModels, restraints: Restraints, sums: State) -> Restraints:
        """Returns the decisions after a total of `cell_counts`, and of any `differences` under their group's name."""
        layout, least, varying = self.layout, self.rules.min_count, sums["varying"]
        rare = (varying > 0) & (varying < least)
        rare[:, 0] = models.plan.imputed & (varying[:, 0] < layout.coefficients + least)
        held, closed = restraints.held_levels.copy(), restraints.closed_levels.copy()
        for group in (group for group in self.groups(models.plan.imputed) if str(group) in sums):
            few = (sums[str(group)] > 0) & (sums[str(group)] < least)
            shape = [len(layout.columns[at].levels) for at in group]
            for marks, failed in ((held, few.any(axis=(1, 2))), (closed, few[:, 0, -1])):
                for at, levels in zip(group, np.nonzero(failed.reshape(shape)), strict=True):
                    marks[layout.own[at].start + levels] |= models.plan.imputed[at]
        for at in layout.schema.categories:
            closed[layout.own[at].start + int(models.units.fill[at])] = False
        return Restraints(restraints.rare_cells | rare, held, closed)

    def counts(
        self, models: ChainedModels, block: Block, restraints: Restraints, values: Values, imputed: Mask, sets: int
    ) -> State:
        """Returns all that `tightened` reads. `imputed` marks the columns that any trial of the batch imputes."""
        values = self.restrained(models, block, restraints, values)
        each = {str(group): self.differences(models, block, values, group, sets) for group in self.groups(imputed)}
        return each | self.cell_counts(models, block, restraints)

    def alone(self, models: ChainedModels, block: Block, values: Values) -> Restraints:
        """Returns the decisions of a site whose part can be seen, which rest on its own counts."""
        before, sets = self.start(), len(next(iter(values.values())))
        while True:
            counts = self.counts(models, block, before, values, models.plan.imputed, sets)
            after = self.tightened(models, before, counts)
            if is_same(before, after):
                return after
            before = after

    def varies(self, models: ChainedModels, restraints: Restraints) -> Mask:
        """Marks the columns whose values can differ between the sets."""
        varies = models.plan.imputed & ~restraints.rare_cells[:, 0]
        free = (models.plan.level_shares > 0) & ~restraints.held_levels & ~restraints.closed_levels
        for at in self.layout.schema.categories:
            varies[at] &= free[self.layout.own[at]].sum() > 1
        return np.asarray(varies)


def is_same(first: Restraints, second: Restraints) -> bool:
    return all(np.array_equal(array, second.arrays()[name]) for name, array in first.arrays().items())
