"""Says which other sites' own models a site is scored with, where it has none."""

import math
from collections.abc import Collection, Iterable

from fedstudy.codes import code
from fedstudy.seeds import generator

# Every model at every site would cost the square of the sites. So a site gets this many, or as many more as let each
# model visit so many sites.
LEAST_MODELS, VISITS = 100, 10


def models_a_site(models: int, borrowers: int) -> int:
    return min(max(LEAST_MODELS, math.ceil(VISITS * models / max(borrowers, 1))), models)


class Lending:
    """Deals the models round in a random order, so that all are used about equally often."""

    def __init__(self, owners: Iterable[str], borrowers: Iterable[str], seed: int) -> None:
        names = sorted(owners, key=code)
        self._ring = [names[at] for at in generator(seed, "borrowed models").permutation(len(names))]
        self._turns = {site: turn for turn, site in enumerate(sorted(borrowers, key=code))}

    def lenders(self, borrower: str, able: Collection[str]) -> list[str]:
        """Returns those of the `able` sites whose models the borrower gets, in their order."""
        if len(able) <= LEAST_MODELS:
            return list(able)
        ring, count = [site for site in self._ring if site in able], models_a_site(len(able), len(self._turns))
        first = self._turns.get(borrower, 0) * count
        chosen = {ring[at % len(ring)] for at in range(first, first + count)}
        return [site for site in able if site in chosen]
