"""The fewest patients that may stand behind anything that leaves a site."""

from dataclasses import dataclass, replace

import numpy as np

from fedstudy.arrays import Ints
from fedstudy.settings import Settings

MIN_ROWS, MIN_COUNT = 10, 5  # the defaults of a study and of a site's policy


@dataclass(frozen=True)
class Limits:
    """The limits on a site's own figures. A simulated site has none, since its user holds the data anyway."""

    min_rows: int = 1
    min_count: int = 1

    def for_records(self, patients: Ints) -> "Limits":
        """Returns limits for counts of records, high enough that so many records must be of min_count patients."""
        most = int(np.bincount(patients).max(initial=1))
        return replace(self, min_count=(self.min_count - 1) * most + 1)

    def small(self, count: float) -> bool:
        return 0 < count < self.min_count

    def stricter(self, other: "Limits") -> "Limits":
        return Limits(max(self.min_rows, other.min_rows), max(self.min_count, other.min_count))


class Rules(Settings):
    """The disclosure rules for an arm's training. They change its model, so they hold in a simulation too."""

    min_rows: int = 1
    min_count: int = 1
    apart: bool = False  # someone can see one site's part by itself, so each site must keep the rules alone
    moments_apart: bool = False  # someone can see one site's second moments by themselves too
    by_stratum: bool = False  # the model has sums for each class, so a number must vary enough within each
    sampled: bool = False  # a round may draw a few sites, but only if every site keeps the rules alone
    strata_only: bool = False  # no column is counted, since nothing is fitted to any
    sent_back: bool = False  # sites are sent a total of second moments, so all sites but any one must keep the rules

    @property
    def few(self) -> str:
        """Words for a group that is too small to be summed."""
        return f"under {self.min_count} training patients" + " in all, or outside one site," * self.sent_back
