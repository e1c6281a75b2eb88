"""Resamples a site's test patients. Every arm and trial gets the same resamples, so they are paired."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fedstudy.arrays import Floats, Ints, State, count_distinct
from fedstudy.codes import code
from fedstudy.federation.site import Site
from fedstudy.outcomes.counts import Counts
from fedstudy.outcomes.marks import Marks
from fedstudy.outcomes.metric import gradient
from fedstudy.outcomes.outcome import Outcome
from fedstudy.seeds import generator

REPLICATES = 1_000
_BLOCK = 2_000_000  # numbers held at once
# More test patients than this are resampled in bundles. That moves a standard error by 1%, half as much as REPLICATES.
MOST_PATIENTS, BUNDLES = 100_000, 5_000
_SUMS = "deviations", "deviations_defined"
# Where a site is scored with more models than this, only so many scorings are resampled in full.
MOST_IN_FULL, SAMPLED = 20, 10

Blocks = Iterator[tuple[slice, Floats]]


def bundled(site: Site, scored: Sequence[Marks], patients: Ints, *purpose: str) -> tuple[Sequence[Marks], Ints]:
    """Returns the marks and the patients to resample. Very many are dealt at random into bundles that stand for them.

    The bundles are as independent as the patients are, so their totals vary as much from one resample to the next.
    """
    if len(patients) <= MOST_PATIENTS or (count := count_distinct(patients)) <= MOST_PATIENTS:
        return scored, patients
    rng = generator(site.seed_of(site.place), "bundles", code(site.name), *purpose)
    bundles = (rng.permutation(count) % BUNDLES)[np.unique(patients, return_inverse=True)[1]]
    return [replace(marks, bundles=bundles) for marks in scored], np.arange(BUNDLES)


def resamples(site: Site, patients: Ints, cells: int, *purpose: str) -> Blocks:
    """Yields blocks of [replicate, row], which say how often each row's patient was drawn.

    Counts that leave have a `purpose` of their own, or they would show the draws behind the site's own metrics.
    """
    distinct, patient_of_row = np.unique(patients, return_inverse=True)
    count, rng = len(distinct), generator(site.seed_of(site.place), "bootstrap", code(site.name), *purpose)
    is_plain = np.array_equal(distinct, patients)
    block = max(_BLOCK // (len(patients) + cells), 1)
    for first in range(0, REPLICATES, block):
        last = min(first + block, REPLICATES)
        drawn = rng.integers(count, size=(last - first, count))
        drawn += count * np.arange(last - first)[:, None]
        times = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape)
        # Each row's replicates lie together, as a product with a sparse matrix needs them.
        by_row = times.T if is_plain else times.T[patient_of_row]
        yield slice(first, last), by_row.astype(np.float64, order="C").T


def deviations(outcome: Outcome, replicates: Counts, original: Counts) -> State:
    """Returns how far each replicate's metrics lie from the original's. Sums of these average over trials."""
    return dict(zip(_SUMS, _with_defined(outcome.measure(replicates) - outcome.measure(original)), strict=True))


def site_deviations(site: Site, scored: Sequence[Marks], patients: Ints, models: int = 1) -> State:
    """Returns the bootstrap's deviations [replicate, metric], summed over some `models`' scorings of the same rows."""
    outcome, counts = site.schema.outcome, [marks.count() for marks in scored]
    scored, patients = bundled(site, scored, patients)
    summing = _in_full if models <= MOST_IN_FULL else _by_a_sample
    summed = summing(outcome, scored, counts, resamples(site, patients, scored[0].cells))
    return dict(zip(_SUMS, in_secret_order(site, summed), strict=True))


def _in_full(outcome: Outcome, scored: Sequence[Marks], counts: Sequence[Counts], blocks: Blocks) -> Floats:
    """Returns the sums of the deviations and how many are defined, as [2, replicate, metric]."""
    summed, originals = np.zeros((2, REPLICATES, len(outcome.metrics))), outcome.measure_each(counts)
    for block, repeats in blocks:
        for marks, original in zip(scored, originals, strict=True):
            summed[:, block] += _with_defined(outcome.measure(marks.recount(repeats)) - original)
    return summed


def _by_a_sample(outcome: Outcome, scored: Sequence[Marks], counts: Sequence[Counts], blocks: Blocks) -> Floats:
    """Returns nearly the same, at the cost of a few scorings.

    To first order a deviation is a sum of the rows' influences, and those add up over all scorings. What is left is
    small, so a sample of the scorings stands for all in that, and in how often a resample has a value. It is not small
    for a rate among few patients, so every confusion matrix is recounted.
    """
    originals, metrics = outcome.measure_each(counts), list(outcome.metrics.values())
    rates = [at for at, metric in enumerate(metrics) if metric.needs_threshold]
    confusions = [marks.of_confusion() for marks in scored]
    sample: dict[int, Floats] = {}
    chosen, of_all = set(np.random.default_rng(0).permutation(len(scored))[:SAMPLED].tolist()), np.zeros(())
    for at, influences in enumerate(_influences(outcome, scored, counts)):
        of_all = of_all + np.where(np.isnan(originals[at]), 0, influences)
        sample |= {at: influences} if at in chosen else {}
    first_order, (summed, in_full) = np.zeros((REPLICATES, len(metrics))), np.zeros((2, 2, REPLICATES, len(metrics)))
    for block, repeats in blocks:
        more = repeats - 1
        first_order[block] = more @ of_all
        for at, influences in sample.items():
            away = outcome.measure(scored[at].recount(repeats)) - originals[at]
            summed[:, block] += _with_defined(away - more @ influences)
        for marks, original in zip(confusions, originals[:, rates], strict=True):
            again = marks.recount(repeats)
            away = np.transpose([metrics[at].compute(again) for at in rates]) - original
            in_full[:, block, rates] += _with_defined(away)
    everyone, few = ((~np.isnan(own)).sum(axis=0) for own in (originals, originals[list(sample)]))
    rest, share = summed / np.maximum(few, 1)
    share[:, few == 0] = 1
    found = np.array([first_order * share + rest * everyone, share * everyone])
    found[..., rates] = in_full[..., rates]
    return found


def _with_defined(away: Floats) -> Floats:
    return np.array([np.nan_to_num(away), ~np.isnan(away)])


def _influences(outcome: Outcome, scored: Sequence[Marks], counts: Sequence[Counts]) -> Iterator[Floats]:
    """Yields for each scoring what one more copy of each row would add, as [row, metric]."""
    step = max(_BLOCK // (scored[0].cells * len(outcome.metrics) * 4), 1)
    for first in range(0, len(scored), step):
        slopes = gradient(outcome.metrics.values(), Counts.stack(counts[first : first + step]))
        yield from (marks.matrix() @ own for marks, own in zip(scored[first:], slopes, strict=False))


def in_secret_order(site: Site, replicates: Floats) -> Floats:
    """Shuffles each metric of [..., replicate, metric] into an order of its own, which is the same for every arm.

    Side by side, two metrics could be regressed on each other for the risk of a patient who moves them both.
    """
    rng = generator(site.seed_of(site.place), "bootstrap", code(site.name), "order")
    count, metrics = replicates.shape[-2:]
    order = rng.permuted(np.broadcast_to(np.arange(count)[:, None], (count, metrics)), axis=0)
    return replicates[..., order, np.arange(metrics)]
