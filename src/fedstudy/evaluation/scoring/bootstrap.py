"""Resamples a site's test patients. Every arm and trial gets the same resamples, so they are paired."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedstudy.arrays import Floats, Ints, State
from fedstudy.codes import code
from fedstudy.federation.site import Site
from fedstudy.outcomes.counts import Counts
from fedstudy.outcomes.marks import Marks
from fedstudy.outcomes.outcome import Outcome
from fedstudy.seeds import generator

REPLICATES = 1_000
_BLOCK = 5_000_000  # numbers held at once


def resamples(site: Site, patients: Ints, cells: int, *purpose: str) -> Iterator[tuple[slice, Floats]]:
    """Yields blocks of [replicate, row], which say how often each row's patient was drawn.

    Counts that leave have a `purpose` of their own, or they would show the draws behind the site's own metrics.
    """
    distinct, patient_of_row = np.unique(patients, return_inverse=True)
    count, rng = len(distinct), generator(site.seed_of(site.place), "bootstrap", code(site.name), *purpose)
    block = max(_BLOCK // (len(patients) + cells), 1)
    for first in range(0, REPLICATES, block):
        last = min(first + block, REPLICATES)
        drawn = rng.integers(count, size=(last - first, count))
        drawn += count * np.arange(last - first)[:, None]
        times = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape)
        yield slice(first, last), times.T[patient_of_row].astype(np.float64).T


def deviations(outcome: Outcome, replicates: Counts, original: Counts) -> State:
    """Returns how far each replicate's metrics lie from the original's. Sums of these average over trials."""
    away = outcome.measure(replicates) - outcome.measure(original)
    return {"deviations": np.nan_to_num(away), "deviations_defined": (~np.isnan(away)).astype(np.float64)}


def site_deviations(site: Site, scored: Sequence[Marks], patients: Ints) -> State:
    """Returns the bootstrap's deviations [replicate, metric], summed over several scorings of the same rows."""
    outcome = site.schema.outcome
    sums = {name: np.zeros((REPLICATES, len(outcome.metrics))) for name in ("deviations", "deviations_defined")}
    for block, repeats in resamples(site, patients, scored[0].cells):
        for marks in scored:
            for name, part in deviations(outcome, marks.recount(repeats), marks.count()).items():
                sums[name][block] += part
    return {name: in_secret_order(site, part) for name, part in sums.items()}


def in_secret_order(site: Site, replicates: Floats) -> Floats:
    """Shuffles each metric's replicates into an order of its own, which is the same for every arm.

    Side by side, two metrics could be regressed on each other for the risk of a patient who moves them both.
    """
    rng = generator(site.seed_of(site.place), "bootstrap", code(site.name), "order")
    return np.take_along_axis(replicates, rng.permuted(np.indices(replicates.shape)[0], axis=0), axis=0)
