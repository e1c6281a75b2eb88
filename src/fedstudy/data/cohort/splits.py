"""Which of a site's patients are trained on, validated on and tested on, in each trial."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedstudy.arrays import Ints, Mask
from fedstudy.codes import code
from fedstudy.cores import cached_property
from fedstudy.data.cohort.admission import Cohort
from fedstudy.data.records import Part, Records, Rows
from fedstudy.seeds import generator, salted
from fedstudy.settings import Settings

CROSS_FIT_GROUPS = 5
STEADY = 5  # patients: the default min_count, but fixed, so that no site's policy changes a split

Share = Annotated[float, Field(ge=0, lt=1)]


class Trial(NamedTuple):
    """One split and one initialisation."""

    repeat: int
    fold: int
    seed: int
    without: int = -1  # the place of the training site that is left out, and tested on

    @property
    def draw(self) -> tuple[int, int, int]:
        """The part of the trial that seeds random draws, so that they are the same whichever site is left out."""
        return self.repeat, self.fold, self.seed


FINAL_FIT = Trial(-1, -1, -1)


def bootstrap_trial(number: int) -> Trial:
    """Returns the trial that trains on a resample of all patients, and then scores them all."""
    return Trial(-2 - number, -1, -1)


class Splitting(Settings):
    """The part of [evaluation] that decides the splits."""

    test: Annotated[float, Field(ge=0, le=1)] = 0.2  # it is 1 where nothing is trained
    validation: Share = 0.0
    repeats: Annotated[int, Field(ge=1, le=10_000)] = 1
    folds: Annotated[int, Field(ge=1, le=100)] = 1
    seeds: Annotated[int, Field(ge=1, le=1_000)] = 1
    leave_one_site_out: bool = False

    @property
    def tested(self) -> float:
        """The share of a site's patients that is tested on while the site trains."""
        return 0.0 if self.leave_one_site_out else self.test

    @property
    def cuts(self) -> tuple[float, ...]:
        """A value that is equal for settings that give the same trials."""
        return self.tested, self.validation, self.repeats, self.folds, self.seeds

    def trials(self) -> list[Trial]:
        return [Trial(*at) for at in product(range(self.repeats), range(self.folds), range(self.seeds))]


def shuffled_by_stratum(strata: Ints, rng: np.random.Generator) -> Ints:
    """Returns the positions in random order, with those of each stratum together."""
    order = rng.permutation(len(strata))
    return order[np.argsort(strata.astype(np.int16)[order], kind="stable")]  # numpy sorts short numbers in one pass


def draw(strata: Ints, count: int, rng: np.random.Generator) -> Mask:
    """Draws exactly `count` patients, all equally likely. Each stratum gets its share to within one."""
    chosen = np.zeros(len(strata), dtype=bool)
    if count:
        order = shuffled_by_stratum(strata, rng)
        chosen[order[(np.arange(count) * len(order) + rng.integers(len(order))) // count]] = True
    return chosen


def with_counts(chosen: Mask, strata: Ints, wanted: Ints, rng: np.random.Generator) -> Mask:
    """Swaps as few patients of a draw as possible, at random, to give it the `wanted` number of each stratum."""
    swapped = chosen.copy()
    for label, excess in enumerate(np.bincount(strata[chosen], minlength=len(wanted)) - wanted):
        if excess:
            candidates = np.flatnonzero((strata == label) & (chosen == (excess > 0)))
            swapped[rng.choice(candidates, abs(excess), replace=False)] = excess < 0
    return swapped


def rotate(strata: Ints, groups: int, rng: np.random.Generator) -> Ints:
    """Deals the patients into groups like cards, so that the groups' sizes and strata are even."""
    dealt = np.empty(len(strata), dtype=np.int64)
    dealt[shuffled_by_stratum(strata, rng)] = np.arange(len(strata)) % groups
    return dealt


def share_of(patients: int, share: float) -> int:
    return int(patients * share + 0.5)


def has_rare_class(cohort: Cohort) -> bool:
    """Says whether a class has under STEADY patients. At a tiny site that is expected, so it does not count."""
    held = np.bincount(cohort.records.patient_strata())
    return bool(held.sum() >= 2 * STEADY and (held[held > 0] < STEADY).any())


class _Latest:
    """Keeps each part of the trial that was last asked for, since every pass of a fit asks again."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Trial, Part], Rows] = {}

    def rows(self, trial: Trial, part: Part, take: Callable[[Trial, Part], Rows]) -> Rows:
        if (rows := self._kept.get((trial, part))) is None:
            self._kept = {key: kept for key, kept in self._kept.items() if key[0] == trial}
            rows = take(trial, part)
            for array in vars(rows).values():
                if array is not None:
                    array.flags.writeable = False
            self._kept = self._kept | {(trial, part): rows}
        return rows


class Splits:
    """One site's cohort, cut for any trial."""

    def __init__(
        self, site: str, cohort: Cohort, splitting: Splitting, seed: int, place: int | None, steady: bool = False
    ) -> None:
        """`place` is the site's position among the training sites, in name order, or None if it is only tested on.

        With `steady`, each repeat tests as many of a rare class as the first.
        """
        self.cohort, self.splitting, self.place = cohort, splitting, place
        self._site, self._steady_if_rare = code(site), steady
        self._seed = salted(seed, cohort.salt)
        self._first, self._patient_of_row = cohort.records.by_patient()
        self._strata = cohort.records.patient_strata()
        self._cuts: dict[tuple[int, int], NDArray[np.int8]] = {}
        self._latest = _Latest()

    def rows(self, trial: Trial, part: Part) -> Rows:
        return self._latest.rows(trial, part, self.taken)

    def taken(self, trial: Trial, part: Part) -> Rows:
        """Returns a copy of the rows, which is not kept."""
        if trial.repeat < FINAL_FIT.repeat:
            return self._resampled(trial, part)
        split = (trial.repeat, trial.fold)
        if split not in self._cuts:
            self._cuts[split] = self._cut(trial)
        parts, groups = self._cuts[split]
        if trial.without == self.place:
            parts = np.full_like(parts, Part.TEST)
        at, records = np.flatnonzero(parts == part), self.cohort.records
        return Rows(
            records.features.take(at, axis=0),
            records.labels[at],
            self._patient_of_row[at],
            groups[at].astype(np.int64),
            np.full(len(at), self.place or 0),
            None if records.images is None else records.images[at],
            None if records.values is None else records.values[at],
        )

    def _resampled(self, trial: Trial, part: Part) -> Rows:
        everyone = self.taken(FINAL_FIT, Part.TRAIN)
        if part != Part.TRAIN:
            return everyone.take(np.arange(len(everyone) * (part == Part.TEST)))
        patients = len(self._strata)
        drawn = generator(self._seed, "bootstrap", trial.repeat, self._site).integers(max(patients, 1), size=patients)
        return everyone.take(
            np.repeat(np.arange(len(everyone)), np.bincount(drawn, minlength=patients)[everyone.patients])
        )

    def seed_of(self, place: int | None) -> int:
        return self._seed

    def _cut(self, trial: Trial) -> NDArray[np.int8]:
        parts = self._parts(trial)
        training = np.flatnonzero(parts == Part.TRAIN)
        rng = generator(self._seed, "cross-fit", trial.repeat, trial.fold, self._site)
        groups = np.zeros_like(parts)
        # Tiny sites would otherwise all fill the first group.
        groups[training] = rng.permutation(CROSS_FIT_GROUPS)[rotate(self._strata[training], CROSS_FIT_GROUPS, rng)]
        return np.array([parts, groups], dtype=np.int8).take(self._patient_of_row, axis=1)

    def _tested(self, repeat: int) -> Mask:
        """Marks the patients who are tested on in a repeat.

        A class's test count is its share rounded up or down, so its mean over repeats would reveal the cohort's count.
        """
        strata, rng = self._strata, generator(self._seed, "test", repeat, self._site)
        tested = draw(strata, min(share_of(len(strata), self.splitting.tested), len(strata) - 1), rng)
        return tested if not repeat or self._steady is None else with_counts(tested, strata, self._steady, rng)

    @cached_property
    def _steady(self) -> Ints | None:
        """The first repeat's test patients by class, if every repeat keeps to them.

        They do where each class has STEADY test patients, so that one more or less hardly matters. With fewer,
        keeping to one rounding can leave a class untested in every repeat, so it is done only where it must be.
        """
        held = np.bincount(self._strata)
        counts = np.bincount(self._strata[self._tested(0)], minlength=len(held))
        steady = (counts[held > 0] >= STEADY).all() or (self._steady_if_rare and has_rare_class(self.cohort))
        return counts if steady else None

    def _parts(self, trial: Trial) -> Ints:
        """Returns each patient's part. A draw always leaves one patient to train on."""
        strata, splitting, fixed = self._strata, self.splitting, self.cohort.records.parts
        if self.place is None or trial == FINAL_FIT:
            return np.full(len(strata), Part.TEST if self.place is None else Part.TRAIN)
        parts = np.where(self._tested(trial.repeat), Part.TEST, Part.TRAIN) if fixed is None else fixed[self._first]

        rest = np.flatnonzero(parts != Part.TEST)
        rng = generator(self._seed, "validation", trial.repeat, self._site)
        if splitting.folds > 1:
            held = (rotate(strata[rest], splitting.folds, rng) == trial.fold) & (len(rest) > 1)
        elif len(rest) and not (parts == Part.VALIDATION).any():
            held = draw(strata[rest], min(share_of(len(strata), splitting.validation), len(rest) - 1), rng)
        else:
            return parts
        parts[rest] = np.where(held, Part.VALIDATION, Part.TRAIN)
        return parts


class Pool:
    """The training sites' rows in one place, each in the part that it has at its own site."""

    place = None

    def __init__(self, sites: Sequence[Splits], splitting: Splitting, seed: int) -> None:
        self._sites, self.splitting, self._seed = sites, splitting, seed
        self._latest = _Latest()

    def seed_of(self, place: int | None) -> int:
        return self._seed if place is None else self._sites[place].seed_of(place)

    @property
    def cohort(self) -> Cohort:
        return Cohort(Records.join([site.cohort.records for site in self._sites]), {})

    def rows(self, trial: Trial, part: Part) -> Rows:
        return self._latest.rows(trial, part, self._joined)

    def _joined(self, trial: Trial, part: Part) -> Rows:
        return Rows.join([site.taken(trial, part) for site in self._sites])
