"""Decides from counts of patients what may be summed: rare levels are merged, and rare inputs and classes left out.

The counts are asked for before anything else, and only the decisions are kept.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fedstudy.arrays import Floats, Mask, State, count_distinct
from fedstudy.data.cohort.column_blocks import cell_counts, variety_of
from fedstudy.data.records import Rows
from fedstudy.data.schema import Schema
from fedstudy.federation.limits import Rules
from fedstudy.federation.state import TypedState
from fedstudy.outcomes.outcome import Outcome
from fedstudy.preprocess.fitted import MergedLevels, ScreenedColumns, ScreenedStrata
from fedstudy.preprocess.other_sites import is_exposed, reached
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.preprocess.rare import differing, groups_of, homes, merged, patients_by
from fedstudy.problems import listing


@dataclass(frozen=True)
class PatientCounts(TypedState):
    """One trial's counts of training patients, added over sites. A group is a stratum, or all patients."""

    patients: Floats
    strata: Floats
    differing: Floats  # the patients whose number or count differs from their site's commonest
    sites: Floats  # [stratum]: the sites that hold it
    levels: Floats  # [level], in one list of all columns' levels
    gaps: Floats  # [column]
    away: Floats  # [group, column]: the patients whose number differs from their site's commonest value
    thin: Floats  # [group, column]: the sites where under min_count patients have that value
    validation_patients: Floats
    validation_strata: Floats
    validation_differing: Floats
    # Where totals are sent back: how many sites reach each small number in `levels` and in `away`.
    levels_reached: Floats | None = None
    away_reached: Floats | None = None


@dataclass(frozen=True)
class Screening:
    """Every state here is that of one trial."""

    schema: Schema
    settings: Preprocess
    rules: Rules

    @property
    def _has_columns(self) -> bool:
        return bool(self.schema.predictors) and not self.rules.strata_only

    def strata(self, rows: Rows) -> State:
        by_stratum = patients_by(rows.labels, len(self.schema.outcome.strata), rows.patients)
        patients, others = count_distinct(rows.patients), differing(rows, self.schema.outcome)
        return {"patients": np.array(patients), "strata": by_stratum, "differing": np.array(others)}

    def counts(self, rows: Rows) -> State:
        """Returns one site's part of the `PatientCounts` of training rows."""
        schema, least = self.schema, self.rules.min_count
        starts, levels = schema.level_starts, np.zeros(schema.level_starts[-1], dtype=np.int64)
        groups = groups_of(rows, len(schema.outcome.strata), self.rules.by_stratum)
        away, thin = np.zeros((2, len(groups), len(schema.columns)), dtype=np.int64)
        gaps = np.zeros(len(schema.columns), dtype=np.int64)
        if self._has_columns:
            numbers, categories, sizes = schema.numbers, schema.categories, np.diff(starts)
            patients = cell_counts(rows.features[:, categories], sizes[categories], rows.patients)[1]
            lasts = np.cumsum(sizes[categories] + 1) - 1
            levels, gaps[categories] = np.delete(patients, lasts), patients[lasts]
            for place, group in enumerate(groups):
                # No more patients differ from this site's commonest value than from that of all sites.
                found = variety_of(
                    rows.features, numbers, rows.patients, None if group.all() else np.flatnonzero(group)
                )
                away[place, numbers], thin[place, numbers] = found.away, (found.having > 0) & (found.having < least)
                gaps[numbers] += found.lacking
        own = self.strata(rows)
        if self.rules.sent_back:
            own |= {"levels_reached": reached(levels, least), "away_reached": reached(away, least)}
        return own | {"sites": np.minimum(own["strata"], 1), "levels": levels, "away": away, "gaps": gaps, "thin": thin}

    def decided(self, counts: PatientCounts) -> State:
        """Returns the decisions that follow from all sites' counts."""
        least, held = self.rules.min_count, np.append(counts.validation_strata, counts.validation_differing)
        # A site that keeps the rules alone has already checked its own strata.
        learnt = (counts.strata >= least) | (counts.strata == 0) | self.rules.apart | ~self.schema.outcome.guarded
        validates = counts.validation_patients >= self.rules.min_rows and not ((held > 0) & (held < least)).any()
        decisions = ScreenedStrata(learnt, np.asarray(validates)).arrays()
        return decisions | self._of_columns(counts) if self._has_columns else decisions

    def _of_columns(self, counts: PatientCounts) -> State:
        least, starts = self.rules.min_count, self.schema.level_starts
        if counts.levels_reached is not None and counts.away_reached is not None:
            levels = np.where(is_exposed(counts.levels_reached), 1, counts.levels)
            counts = replace(counts, levels=levels, away=np.where(is_exposed(counts.away_reached), 1, counts.away))
        # A number that only differs from site to site is no patient's own, unless a site has few.
        safe = (counts.away >= least) | ((counts.away == 0) & (counts.thin == 0))
        seen = counts.strata >= least if self.rules.by_stratum else slice(None)
        used: Mask = safe[seen].all(axis=0)
        filed = np.zeros(starts[-1], dtype=np.int64)
        for at, column in enumerate(self.schema.columns.values()):
            if column.levels:
                patients = counts.levels[starts[at] : starts[at + 1]]
                own, used[at] = homes(patients, least, column.has_neighbours), (patients >= least).sum() > 1
                # A regression's reference is the first level, so the group that holds it goes by its name.
                first = own[0] if self.settings.encode == "onehot" else 0
                filed[starts[at] : starts[at + 1]] = np.where(own == first, 0, own) if used[at] else range(len(own))
        few_gaps = (counts.gaps > 0) & (counts.gaps < least)
        return MergedLevels(filed).arrays() | ScreenedColumns(used, counts.levels < least, few_gaps).arrays()

    def rows(self, state: State, rows: Rows) -> Rows:
        """Returns the rows as the steps may see them: with rare levels merged, and no rare strata or unused columns."""
        rows = without_rare_strata(self.schema.outcome, state, rows)
        if not (columns := ScreenedColumns.find(state)):
            return rows
        features = merged(self.schema, state, rows.features)
        return replace(rows, features=features if columns.used.all() else np.where(columns.used, features, np.nan))

    def homes(self, state: State) -> Iterator[tuple[str, str, str]]:
        """Yields each column and rare level, with the level that it was merged into."""
        if not (columns := ScreenedColumns.find(state)):
            return
        starts, levels = self.schema.level_starts, MergedLevels.of(state).merged
        for at, (name, column) in enumerate(self.schema.columns.items()):
            if not column.levels:
                continue
            filed, rare = (array[starts[at] : starts[at + 1]] for array in (levels, columns.rare))
            for level in np.flatnonzero(rare & columns.used[at]):
                yield name, column.levels[level], column.levels[np.flatnonzero((filed == filed[level]) & ~rare)[0]]

    def remarks(self, states: list[State]) -> Iterator[str]:
        """Yields notices about several trials' decisions. They give no count, and do not tell few from none."""
        least, trials = self.rules.min_count, " in some or all trials" * (len(states) > 1)
        merges = {(name, level): home for state in states for name, level, home in self.homes(state)}
        if merges:
            each = [f'"{level}" of {name} into "{home}"' for (name, level), home in merges.items()]
            yield f"Levels with {self.rules.few} are merged{trials}: {listing(each, most=30)}."
        names = list(self.schema.columns)
        unused = {names[at] for one in map(ScreenedColumns.find, states) if one for at in np.flatnonzero(~one.used)}
        if unused:
            within = " of their class" * self.rules.by_stratum
            left = listing([name for name in names if name in unused], most=30)
            varying = f"{self.rules.few} differ from the rest{within}"
            yield f"Columns in which {varying} are left out{trials}: {left}."
        if strata := sorted({int(at) for one in map(ScreenedStrata.of, states) for at in np.flatnonzero(~one.learnt)}):
            outcome, learnt = self.schema.outcome, np.all([ScreenedStrata.of(one).learnt for one in states], axis=0)
            names, others = [f'"{name}"' for name in outcome.strata], outcome.stand_ins(learnt)
            left = listing(
                [names[at] + f" (trained on as {names[others[at]]})" * bool(others[at] >= 0) for at in strata]
            )
            yield f"Classes with under {least} training patients are not learnt, nor predicted{trials}: {left}."


def without_rare_strata(outcome: Outcome, state: State, rows: Rows) -> Rows:
    """Gives the rows of a stratum with too few patients to the one that stands in for it, or else drops them."""
    strata = ScreenedStrata.find(state)
    if not strata or strata.learnt.all():
        return rows
    labels = outcome.stand_ins(strata.learnt)[rows.labels]
    return replace(rows, labels=labels).take(labels >= 0)
