"""Which of a split's training rows are learnt from. Each site sifts its own, so the pool holds the same rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedstudy.data.outliers import Detector, outlying
from fedstudy.data.records import Ints, Mask, Part, Rows
from fedstudy.data.splits import Trial
from fedstudy.federation.site import Site
from fedstudy.preprocess.balance import Balance, balanced
from fedstudy.seeds import generator


@dataclass(frozen=True)
class Sifting:
    site: Site
    outliers: list[Detector]
    balance: Balance | None

    def curated(self, trials: Sequence[Trial]) -> Iterator[Rows]:
        """Without outliers. Preprocessing is fitted on these."""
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

    def balanced(self, trials: Sequence[Trial]) -> list[tuple[Rows, Ints]]:
        """With the curated row that each comes from."""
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
        (rows,), pieces, origins = self.curated([trial]), [], []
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
