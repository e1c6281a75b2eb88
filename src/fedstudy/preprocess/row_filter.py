"""Chooses the training rows that are learnt from. Each site filters its own, so the pooled arm has the same rows."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedstudy.arrays import Ints, Mask, count_distinct, rows_of_each
from fedstudy.data.cohort.outliers import Detector, outlying
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part, Rows
from fedstudy.federation.site import Site
from fedstudy.preprocess.balance import Balance, balanced
from fedstudy.preprocess.rare import Recodings, are_enough, recodings
from fedstudy.seeds import generator


@dataclass(frozen=True)
class RowFilter:
    """Removes outliers, balances the classes, and recodes rare values where a site's part can be seen by itself."""

    site: Site
    outliers: list[Detector]
    balance: Balance | None
    # The difference of sums with and without outliers shows them, so either none or this many patients are left out.
    fewest_outliers: int = 1
    # Where its part can be seen by itself, the site recodes the values that under min_count of its patients have.
    min_count: int = 1
    min_rows: int = 0
    by_stratum: bool = False
    # Whether a site with too few patients gives no rows. If not, its rows stay hidden in a total over all sites.
    sits_out: bool = True

    def curated(self, trials: Sequence[Trial]) -> Iterator[Rows]:
        """Yields each trial's training rows without outliers. The preprocessing is fitted on these."""
        each = zip(trials, self._typical(trials), self.large_enough(trials), strict=True)
        return (self._guarded(rows, trial, "curated", enough) for trial, rows, enough in each)

    def balanced(self, trials: Sequence[Trial]) -> list[tuple[Rows, Ints]]:
        """Returns each trial's balanced rows, with the curated row that each comes from."""
        each = zip(trials, self._balanced(trials), self.large_enough(trials), strict=True)
        guarded = ((self._guarded(rows, trial, "balanced", enough), origins) for trial, (rows, origins), enough in each)
        return [(rows, origins[: len(rows)]) for rows, origins in guarded]

    def large_enough(self, trials: Sequence[Trial]) -> list[bool]:
        """Whether each trial's rows are of enough patients to be seen by themselves, before and after balancing."""
        if self.min_count == 1 and self.min_rows <= 1:
            return [True] * len(trials)
        known: dict[Trial, bool] = self.site.remember("large enough", (*self._key, self.min_rows), dict)
        if any(trial not in known for trial in trials):
            found, outcome = dict.fromkeys(trials, True), self.site.schema.outcome
            for trial, stage, rows in self._stages(trials):
                if len(rows) or stage == "curated":
                    found[trial] &= are_enough(rows, outcome, self.min_rows, self.min_count)
            people = len(self.site.cohort.records.by_patient()[0])
            for trial in trials:
                # Sums over the other patients can be worked out too, from the whole cohort's.
                rest = people - count_distinct(self.site.rows(trial, Part.TRAIN).patients)
                known[trial] = found[trial] and not 0 < rest < self.min_count
        return [known[trial] for trial in trials]

    def rare(self, trials: Sequence[Trial]) -> set[int]:
        """Returns the columns that have a rare value, other than a gap, in some trial's rows."""
        return {
            column
            for trial, stage, rows in self._stages(trials)
            for column, (changed, _) in self._recodings(rows, trial, stage).items()
            if not np.isnan(rows.features[changed, column]).all()
        }

    def _stages(self, trials: Sequence[Trial]) -> Iterator[tuple[Trial, str, Rows]]:
        yield from ((trial, "curated", rows) for trial, rows in zip(trials, self._typical(trials), strict=True))
        if self.balance:
            each = zip(trials, self._balanced(trials), strict=True)
            yield from ((trial, "balanced", rows) for trial, (rows, _) in each)

    def _recodings(self, rows: Rows, trial: Trial, stage: str) -> Recodings:
        if self.min_count == 1 or not self.site.schema.predictors:
            return {}
        known: dict[tuple[Trial, str], Recodings] = self.site.remember("recodings", self._key, dict)
        if (trial, stage) not in known:
            known[trial, stage] = recodings(self.site.schema, rows, self.min_count, self.by_stratum)
        return known[trial, stage]

    @property
    def _outlying(self) -> tuple[Hashable, ...]:
        return (*self.outliers, self.fewest_outliers) if self.outliers else ()

    @property
    def _key(self) -> tuple[Hashable, ...]:
        return self._outlying, self.balance and self.balance.digest(), self.min_count, self.by_stratum

    def _guarded(self, rows: Rows, trial: Trial, stage: str, enough: bool) -> Rows:
        if not enough:
            return rows.take(rows.labels[:0]) if self.sits_out else rows
        found = self._recodings(rows, trial, stage)
        features = rows.features.copy() if found else rows.features
        for column, (changed, values) in found.items():
            features[changed, column] = values
        return replace(rows, features=features)

    def _typical(self, trials: Sequence[Trial]) -> Iterator[Rows]:
        each = (self.site.rows(trial, Part.TRAIN) for trial in trials)
        if not self.outliers:
            return each
        return (rows.take(~self._left_out(rows, trial)) for rows, trial in zip(each, trials, strict=True))

    def _left_out(self, rows: Rows, trial: Trial) -> Mask:
        known: dict[Trial, Mask] = self.site.remember("outliers", self._outlying, dict)
        split = trial._replace(seed=0)
        if split not in known:
            known[split] = np.zeros(len(rows), dtype=bool)
            for place, own in rows_of_each(rows.sites):
                flagged, patients = outlying(self.site.schema, rows.features[own], self.outliers), rows.patients[own]
                if 0 < (found := count_distinct(patients[flagged])) < self.fewest_outliers:
                    rng = generator(self.site.seed_of(place), split.draw, "with outliers", place)
                    others = rng.permutation(np.setdiff1d(patients, patients[flagged]))
                    flagged |= np.isin(patients, others[: self.fewest_outliers - found])
                # If every row is an outlier in some column, all stay.
                known[split][own] = flagged & ~flagged.all()
        return known[split]

    def _balanced(self, trials: Sequence[Trial]) -> list[tuple[Rows, Ints]]:
        # Every pass of a fit asks again. Only the latest batch of trials is kept.
        known: dict[Trial, tuple[Rows, Ints]] = self.site.remember("balanced", (self._outlying, self.balance), dict)
        if any(trial not in known for trial in trials):
            known.clear()
            known.update((trial, self._balance(trial)) for trial in trials)
        return [known[trial] for trial in trials]

    def _balance(self, trial: Trial) -> tuple[Rows, Ints]:
        assert self.balance
        (rows,), pieces, origins = self._typical([trial]), [], []
        for place, own in rows_of_each(rows.sites):
            rng = generator(self.site.seed_of(place), trial.draw, "balance", place)
            piece, origin = balanced(rows.take(own), self.balance, self.site.schema, rng)
            pieces.append(piece.features)
            origins.append(own[origin])
        origin = np.concatenate(origins)
        return replace(rows.take(origin), features=np.concatenate(pieces)), origin
