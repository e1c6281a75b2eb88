"""Resamples a site's test patients. Every arm and trial gets the same resamples, so they are paired."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, State, count_distinct, ratio
from fedstudy.codes import code
from fedstudy.federation.site import Site
from fedstudy.outcomes.counts import Counts
from fedstudy.outcomes.marks import Marks
from fedstudy.outcomes.metric import gradient
from fedstudy.outcomes.outcome import Outcome
from fedstudy.seeds import generator

REPLICATES = 1_000
_BLOCK = 2_000_000  # numbers held at once
_IN_CACHE, _FEW = 100_000, 100  # the cells of a block that is quick to measure, and the least replicates for that
# More test patients than this are resampled in bundles. That moves a standard error by 1%, half as much as REPLICATES.
MOST_PATIENTS, BUNDLES = 100_000, 5_000
_SUMS = "deviations", "deviations_defined"
# Where a site is scored with more models than this, only so many scorings are resampled in full.
WIDEST, SAMPLED = 10, 10
MOST_IN_FULL = WIDEST + SAMPLED
_STEEPEST = 5  # a sample whose first-order parts are all but 0 could give any slope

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
    block = max(min(_BLOCK // (len(patients) + cells), max(_IN_CACHE // max(cells, 1), _FEW)), 1)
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

    The scorings that vary most, such as tiny sites' calibration slopes, are resampled in full. So is every confusion
    matrix, which is quick. For the other scorings, the rows' influences give each deviation to first order, and add up.
    A sample of them shows how the true deviations depend on those, and how often a resample has a value.
    """
    originals, metrics = outcome.measure_each(counts), list(outcome.metrics.values())
    rates = [at for at, metric in enumerate(metrics) if metric.needs_threshold]
    confusions, valued = [marks.of_confusion() for marks in scored], ~np.isnan(originals)
    of_all, spreads = np.zeros(()), []
    for influences in _influences(outcome, scored, counts, valued):
        of_all = of_all + influences
        spreads.append(np.linalg.norm(influences, axis=0))
    shares = np.delete(np.nan_to_num(ratio(np.array(spreads), np.sum(spreads, axis=0))), rates, axis=1).max(axis=1)
    widest, others = np.split(np.argsort(-shares.round(9), kind="stable"), [WIDEST])
    sample = np.random.default_rng(0).permutation(np.sort(others))[:SAMPLED]
    chosen = [*widest, *sample]
    marks_chosen, counts_chosen = [scored[at] for at in chosen], [counts[at] for at in chosen]
    own = np.array(list(_influences(outcome, marks_chosen, counts_chosen, valued[chosen])))
    of_others, found = of_all - own[:WIDEST].sum(axis=0), np.zeros((2, REPLICATES, len(metrics)))
    for block, repeats in blocks:
        more = repeats - 1
        away = np.array([_with_defined(outcome.measure(scored[at].recount(repeats)) - originals[at]) for at in chosen])
        sampled = away[WIDEST:], more @ own[WIDEST:], valued[sample].sum(axis=0)
        found[:, block] = away[:WIDEST].sum(axis=0) + _scaled_up(*sampled, more @ of_others, valued[others].sum(axis=0))
        found[:, block, rates] = 0
        for marks, original in zip(confusions, originals[:, rates], strict=True):
            again = marks.recount(repeats)
            moved = np.transpose([metrics[at].compute(again) for at in rates]) - original
            found[:, block, rates] += _with_defined(moved)
    return found


def _scaled_up(away: Floats, first_order: Floats, few: Ints, first_order_of_all: Floats, everyone: Ints) -> Floats:
    """Estimates all scorings' sums from a sample's [scoring, 2, replicate, metric], by a regression estimator.

    `few` and `everyone` count, by metric, the scorings that have a value before resampling.
    """
    deviations, defined = away[:, 0], away[:, 1]
    first_order = first_order * defined
    slope = ratio((deviations * first_order).sum(axis=0), (first_order**2).sum(axis=0))
    slope = np.nan_to_num(slope, nan=1).clip(0, _STEEPEST)
    rest = (deviations - slope * first_order).sum(axis=0) / np.maximum(few, 1)
    share = np.where(few > 0, defined.sum(axis=0) / np.maximum(few, 1), 1)
    return np.array([slope * first_order_of_all * share + rest * everyone, share * everyone])


def _with_defined(away: Floats) -> Floats:
    return np.array([np.nan_to_num(away), ~np.isnan(away)])


def _influences(outcome: Outcome, scored: Sequence[Marks], counts: Sequence[Counts], valued: Mask) -> Iterator[Floats]:
    """Yields for each scoring what one more copy of each row would add to its `valued` metrics, as [row, metric]."""
    step = max(_BLOCK // (scored[0].cells * len(outcome.metrics) * 4), 1)
    for first in range(0, len(scored), step):
        slopes = gradient(outcome.metrics.values(), Counts.stack(counts[first : first + step]))
        slopes *= valued[first : first + step, None]
        yield from (marks.matrix() @ own for marks, own in zip(scored[first:], slopes, strict=False))


def in_secret_order(site: Site, replicates: Floats) -> Floats:
    """Shuffles each metric of [..., replicate, metric] into an order of its own, which is the same for every arm.

    Side by side, two metrics could be regressed on each other for the risk of a patient who moves them both.
    """
    rng = generator(site.seed_of(site.place), "bootstrap", code(site.name), "order")
    count, metrics = replicates.shape[-2:]
    order = rng.permuted(np.broadcast_to(np.arange(count)[:, None], (count, metrics)), axis=0)
    return replicates[..., order, np.arange(metrics)]
