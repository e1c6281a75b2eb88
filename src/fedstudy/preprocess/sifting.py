"""Which of a split's training rows are learnt from. Each site sifts its own, so the pool holds the same rows."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fedstudy.data.outliers import Detector, outlying
from fedstudy.data.records import Ints, Mask, Part, Rows
from fedstudy.data.splits import Trial
from fedstudy.federation.site import Site
from fedstudy.preprocess.balance import Balance, balanced
from fedstudy.preprocess.rare import Recodings, is_crowd, recodings
from fedstudy.seeds import generator


@dataclass(frozen=True)
class Sifting:
    site: Site
    outliers: list[Detector]
    balance: Balance | None
    # Where this site's part can be seen by itself, values that are rare here are recoded.
    min_count: int = 1
    # With this many patients at least, and min_count of each class, it takes part. Without, it has no rows.
    min_rows: int | None = None

    def curated(self, trials: Sequence[Trial]) -> Iterator[Rows]:
        """Without outliers. Preprocessing is fitted on these."""
        each = zip(trials, self._typical(trials), self._taking_part(trials), strict=True)
        return (self._guarded(rows, trial, "curated", takes_part) for trial, rows, takes_part in each)

    def balanced(self, trials: Sequence[Trial]) -> list[tuple[Rows, Ints]]:
        """With the curated row that each comes from."""
        each = zip(trials, self._balanced(trials), self._taking_part(trials), strict=True)
        return [
            (self._guarded(rows, trial, "balanced", takes_part), origins if takes_part else origins[:0])
            for trial, (rows, origins), takes_part in each
        ]

    def crowds(self, trials: Sequence[Trial], min_rows: int) -> list[bool]:
        """Whether each trial's rows are of enough patients to be seen by themselves, before and after balancing."""
        known: dict[Trial, bool] = self.site.remember("crowds", (*self._key, min_rows), dict)
        if any(trial not in known for trial in trials):
            crowd = partial(
                is_crowd, classes=len(self.site.schema.classes), min_rows=min_rows, min_count=self.min_count
            )
            known.update(zip(trials, map(crowd, self._typical(trials)), strict=True))
            for trial, (rows, _) in zip(trials, self._balanced(trials), strict=True) if self.balance else ():
                known[trial] &= not len(rows) or crowd(rows)
        return [known[trial] for trial in trials]

    def recoded(self, trials: Sequence[Trial]) -> set[int]:
        """The columns that have a rare value in some trial's rows."""
        stage = "balanced" if self.balance else "curated"
        each = (rows for rows, _ in self._balanced(trials)) if self.balance else self._typical(trials)
        return {at for trial, rows in zip(trials, each, strict=True) for at in self._recodings(rows, trial, stage)}

    def _recodings(self, rows: Rows, trial: Trial, stage: str) -> Recodings:
        if self.min_count == 1 or rows.images is not None:
            return {}
        known: dict[tuple[Trial, str], Recodings] = self.site.remember("recodings", self._key, dict)
        if (trial, stage) not in known:
            known[trial, stage] = recodings(self.site.schema, rows, self.min_count)
        return known[trial, stage]

    @property
    def _key(self) -> tuple[Hashable, ...]:
        return tuple(self.outliers), self.balance and self.balance.digest(), self.min_count

    def _taking_part(self, trials: Sequence[Trial]) -> list[bool]:
        return [True] * len(trials) if self.min_rows is None else self.crowds(trials, self.min_rows)

    def _guarded(self, rows: Rows, trial: Trial, stage: str, takes_part: bool) -> Rows:
        if not takes_part:
            return rows.take(rows.labels[:0])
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
        known: dict[Trial, Mask] = self.site.remember("outliers", tuple(self.outliers), dict)
        split = trial._replace(seed=0)
        if split not in known:
            known[split] = np.zeros(len(rows), dtype=bool)
            for _, own in _by_site(rows):
                flagged = outlying(self.site.schema, rows.features[own], self.outliers)
                # Where every row is unusual in some column, none is.
                known[split][own] = flagged & ~flagged.all()
        return known[split]

    def _balanced(self, trials: Sequence[Trial]) -> list[tuple[Rows, Ints]]:
        # Every pass of a fit asks again. Only the latest batch of trials is kept.
        known: dict[Trial, tuple[Rows, Ints]] = self.site.remember(
            "balanced", (tuple(self.outliers), self.balance), dict
        )
        if any(trial not in known for trial in trials):
            known.clear()
            known.update((trial, self._balance(trial)) for trial in trials)
        return [known[trial] for trial in trials]

    def _balance(self, trial: Trial) -> tuple[Rows, Ints]:
        assert self.balance
        (rows,), pieces, origins = self._typical([trial]), [], []
        for place, own in _by_site(rows):
            rng = generator(self.site.seed_of(place), trial.draw, "balance", place)
            piece, origin = balanced(rows.take(own), self.balance, self.site.schema, rng)
            pieces.append(piece.features)
            origins.append(np.flatnonzero(own)[origin])
        origin = np.concatenate(origins)
        drawn = replace(rows.take(origin), features=np.concatenate(pieces))
        return drawn, origin


def _by_site(rows: Rows) -> Iterator[tuple[int, Mask]]:
    return ((place, rows.sites == place) for place in np.unique(rows.sites).tolist())
