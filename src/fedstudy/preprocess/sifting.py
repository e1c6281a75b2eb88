"""Which of a split's training rows are learnt from. Each site sifts its own, so the pool holds the same rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from fedstudy.data.records import Ints, Mask, Part, Rows
from fedstudy.data.splits import Trial
from fedstudy.federation.site import Site
from fedstudy.preprocess.balance import Balance, balanced
from fedstudy.seeds import generator

T = TypeVar("T")


@dataclass(frozen=True)
class Sifting:
    site: Site
    balance: Balance | None

    def curated(self, trials: Sequence[Trial]) -> Iterator[Rows]:
        """What preprocessing is fitted on."""
        return (self.site.rows(trial, Part.TRAIN) for trial in trials)

    def balanced(self, trials: Sequence[Trial]) -> list[tuple[Rows, Ints]]:
        """With the curated row that each comes from."""
        return self._kept("balanced rows", trials, self._balance)

    def _balance(self, trial: Trial) -> tuple[Rows, Ints]:
        assert self.balance
        (rows,), pieces, origins = self.curated([trial]), [], []
        for place, own in _by_site(rows):
            rng = generator(self.site.seed, trial.draw, "balance", place)
            piece, origin = balanced(rows.take(own), self.balance, self.site.schema, rng)
            pieces.append(piece.features)
            origins.append(np.flatnonzero(own)[origin])
        origin = np.concatenate(origins)
        return replace(rows.take(origin), features=np.concatenate(pieces)), origin

    def _kept(self, slot: str, trials: Sequence[Trial], build: Callable[[Trial], T]) -> list[T]:
        """Every pass of a fit asks again. Only the latest batch of trials is kept."""
        held: dict[Trial, T] = self.site.remember(slot, self.balance, dict)
        if any(trial not in held for trial in trials):
            held.clear()
            held.update((trial, build(trial)) for trial in trials)
        return [held[trial] for trial in trials]


def _by_site(rows: Rows) -> Iterator[tuple[int, Mask]]:
    return ((place, rows.sites == place) for place in np.unique(rows.sites).tolist())
