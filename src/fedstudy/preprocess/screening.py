"""Decides from counts of patients what may be summed: rare levels are merged, and rare inputs and classes left out.

The counts are asked for before anything else, and only the decisions are kept.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fedstudy.arrays import Floats, Mask, State
from fedstudy.data.records import Rows
from fedstudy.data.schema import Schema
from fedstudy.federation.limits import Rules
from fedstudy.preprocess.rare import commonest, groups_of, homes, level_patients, merged, patients_by
from fedstudy.preprocess.step import Preprocess
from fedstudy.problems import listing


@dataclass(frozen=True)
class Screening:
    """All states are one trial's."""

    schema: Schema
    settings: Preprocess
    rules: Rules

    @property
    def _has_columns(self) -> bool:
        return self.schema.kind == "table" and not self.rules.strata_only

    def strata(self, rows: Rows) -> State:
        by_stratum = patients_by(rows.labels, len(self.schema.outcome.strata), rows.patients)
        return {"patients": np.array(len(np.unique(rows.patients))), "strata": by_stratum}

    def counts(self, rows: Rows) -> State:
        """A site's part."""
        schema, least = self.schema, self.rules.min_count
        starts, levels = schema.level_starts, np.zeros(schema.level_starts[-1], dtype=np.int64)
        groups = groups_of(rows, len(schema.outcome.strata), self.rules.by_stratum)
        away, thin = np.zeros((2, len(groups), len(schema.columns)), dtype=np.int64)
        gaps = np.zeros(len(schema.columns), dtype=np.int64)
        for at, column in enumerate(schema.columns.values() if self._has_columns else ()):
            if column.levels:
                counts = level_patients(rows.features[:, at], len(column.levels), rows.patients)
                levels[starts[at] : starts[at + 1]], gaps[at] = counts[:-1], counts[-1]
                continue
            for place, group in enumerate(groups):
                # Those away from this site's commonest value are at most those away from everyone's.
                having, away[place, at], lacking = commonest(rows.features[group, at], rows.patients[group])[1]
                thin[place, at], gaps[at] = 0 < having < least, gaps[at] + lacking
        own = self.strata(rows)
        return own | {
            "sites": np.minimum(own["strata"], 1),
            "levels": levels,
            "away": away,
            "gaps": gaps,
            "thin": thin,
        }

    def decided(self, counts: State) -> State:
        least, strata = self.rules.min_count, counts["strata"]
        # A site that keeps the rules alone has seen to its own classes.
        state: State = {"learnt": (strata >= least) | (strata == 0) | self.rules.apart}
        held = counts["validation strata"]
        state["validates"] = np.asarray(
            counts["validation patients"] >= self.rules.min_rows and not ((held > 0) & (held < least)).any()
        )
        return state | self._inputs(counts) if self._has_columns else state

    def _inputs(self, counts: State) -> State:
        least, starts = self.rules.min_count, self.schema.level_starts
        # A number that only differs from site to site is no patient's own, unless a site has few.
        safe = (counts["away"] >= least) | ((counts["away"] == 0) & (counts["thin"] == 0))
        seen = counts["strata"] >= least if self.rules.by_stratum else slice(None)
        used: Mask = safe[seen].all(axis=0)
        filed = np.zeros(starts[-1], dtype=np.int64)
        for at, column in enumerate(self.schema.columns.values()):
            if column.levels:
                patients = counts["levels"][starts[at] : starts[at + 1]]
                own, used[at] = homes(patients, least, column.has_neighbours), (patients >= least).sum() > 1
                # A regression's reference is the first level, so the group that holds it goes by its name.
                first = own[0] if self.settings.encode == "onehot" else 0
                filed[starts[at] : starts[at + 1]] = np.where(own == first, 0, own) if used[at] else range(len(own))
        gaps = counts["gaps"]
        return {
            "merged": filed,
            "rare": counts["levels"] < least,
            "used": used,
            "few_gaps": (gaps > 0) & (gaps < least),
        }

    def rows(self, state: State, rows: Rows) -> Rows:
        """As the steps that follow may see them."""
        rows = learnt(state, rows)
        if "used" not in state:
            return rows
        features: Floats = merged(self.schema, state, rows.features)
        return replace(rows, features=features if state["used"].all() else np.where(state["used"], features, np.nan))

    def homes(self, state: State) -> Iterator[tuple[str, str, str]]:
        """Each column and rare level, with the level that it was merged into."""
        starts = self.schema.level_starts
        for at, (name, column) in enumerate(self.schema.columns.items() if "used" in state else ()):
            filed, rare = (state[key][starts[at] : starts[at + 1]] for key in ("merged", "rare"))
            for level in np.flatnonzero(rare & state["used"][at]):
                yield name, column.levels[level], column.levels[np.flatnonzero((filed == filed[level]) & ~rare)[0]]

    def remarks(self, states: list[State]) -> Iterator[str]:
        """About several trials. They give no count, and do not tell few patients from none."""
        least, trials = self.rules.min_count, " in some or all trials" * (len(states) > 1)
        merges = {(name, level): home for state in states for name, level, home in self.homes(state)}
        if merges:
            each = [f'"{level}" of {name} into "{home}"' for (name, level), home in merges.items()]
            yield f"Levels with under {least} training patients are merged{trials}: {listing(each, most=30)}."
        names = list(self.schema.columns)
        unused = {names[at] for state in states if "used" in state for at in np.flatnonzero(~state["used"])}
        if unused:
            within = " of their class" * self.rules.by_stratum
            left = listing([name for name in names if name in unused], most=30)
            varying = f"under {least} training patients differ from the rest{within}"
            yield f"Columns in which {varying} are left out{trials}: {left}."
        if strata := sorted({int(at) for state in states for at in np.flatnonzero(~state["learnt"])}):
            left = listing([f'"{self.schema.outcome.strata[at]}"' for at in strata])
            yield f"Classes with under {least} training patients are not learnt, nor predicted{trials}: {left}."


def learnt(state: State, rows: Rows) -> Rows:
    """Without the classes that have too few patients."""
    return rows if "learnt" not in state or state["learnt"].all() else rows.take(state["learnt"][rows.labels])
