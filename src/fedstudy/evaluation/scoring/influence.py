"""How a mean over test sets would differ in another cohort, from each patient's influence on it.

A patient moves the result in two ways. They are scored, in the repeats that test them. And in the other repeats they
train the models that score everyone else. That second part shows in how much a patient's score depends on who was
trained on. docs/explanation/intervals.md derives its weight.

What leaves is the sum of the patients' influences times secret normal numbers, many times over. The numbers are the
same for every arm, so the sums give the variance of a result or of a difference, and show nothing else.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Mask, State, ratio
from fedstudy.codes import code
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part
from fedstudy.evaluation.scoring.bootstrap import in_secret_order
from fedstudy.federation.site import Site
from fedstudy.outcomes.concordance import C_INDEX, Ranked, pair_totals
from fedstudy.outcomes.counts import Counts, Entries, Scored, shared_bins
from fedstudy.outcomes.marks import Marks
from fedstudy.outcomes.metric import moved_by
from fedstudy.outcomes.outcome import Outcome
from fedstudy.seeds import generator

if TYPE_CHECKING:
    from scipy.sparse import csc_array

DRAWS = 400
_ROWS_AT_ONCE = 200_000
_LARGEST = 1e24  # so that the draws of a model that has diverged can still be masked and sent
_BINS = 1_024
_BUCKETS = 2_048  # more influences than this are first added up with random signs, which keeps their variance


class Scale(NamedTuple):
    """Each model's scores are put on one scale, since a shift or stretch of them all changes no patient's rank."""

    mean: Floats  # [model, curve]
    sd: Floats
    ranking: "Scale | None" = None  # that of the score that the C-index ranks by

    @classmethod
    def of_rows(cls, outcome: Outcome, by_model: Iterable[Scored]) -> Self:
        odds, ranked = [], []
        for scored in by_model:
            odds.append(outcome.curve_scores(scored))
            ranked += [outcome.ranked(scored).scores[None]] if outcome.has_pairs else []
        return cls._of_scores(odds)._replace(ranking=cls._of_scores(ranked) if ranked else None)

    @classmethod
    def _of_scores(cls, each: Sequence[Floats]) -> Self:
        return cls(np.array([own.mean(axis=1) for own in each]), np.array([own.std(axis=1) for own in each]))

    @classmethod
    def of_counts(cls, counts: Counts) -> Self:
        rows = counts.layout.sizes(counts)
        shares = np.nan_to_num(ratio(rows, rows.sum(axis=-1, keepdims=True)))
        mean = (shares * counts.grid).sum(axis=-1)
        return cls(mean, np.sqrt((shares * (counts.grid - mean[..., None]) ** 2).sum(axis=-1)))

    def standard(self, model: int, odds: Floats) -> Floats:
        """Standardises log odds [curve, row]. A constant score stays 0, though rounding gives it some spread."""
        sd = self.sd[model, :, None]
        return (odds - self.mean[model, :, None]) / np.where(sd > 1e-9, sd, np.inf)

    def grid(self, outcome: Outcome) -> Floats:
        """Returns the logit that each bin of standard scores has in the average model."""
        return np.asarray(self.mean.mean(axis=0)[:, None] + self.sd.mean(axis=0)[:, None] * outcome.shared_grid(_BINS))


def together(counts: Counts, scale: Scale) -> Floats:
    """Adds several trials' counts up as one test set, with their scores on one scale."""
    histograms = np.zeros((2, len(counts.grid), _BINS))
    for trial, sides in enumerate(np.stack(counts.histograms, axis=1)):
        bins = shared_bins(scale.standard(trial, counts.grid), _BINS)
        for side, curve in np.ndindex(sides.shape[:2]):
            histograms[side, curve] += np.bincount(bins[curve], sides[side, curve], _BINS)
    return np.append(counts.cells[:, : counts.layout.sums].sum(axis=0), histograms)


class ScoredPatients(NamedTuple):
    """One model's test rows."""

    repeat: int
    patients: Ints
    scored: Scored
    entries: Entries | None = None  # if they have been found already

    def only(self, rows: Mask) -> Self:
        return self._replace(patients=self.patients[rows], scored=self.scored.take(rows), entries=None)


def with_patients(site: Site, trials: Sequence[Trial], scored: Sequence[Sequence[Scored]]) -> list[ScoredPatients]:
    """Pairs the `scored` rows [predictor, trial] with their repeats and patients."""
    patients = [site.rows(trial, Part.TEST).patients for trial in trials]
    return [
        ScoredPatients(trial.repeat, own, rows)
        for each in scored
        for trial, own, rows in zip(trials, patients, each, strict=True)
    ]


def influence(
    site: Site,
    tested: Sequence[ScoredPatients],
    scale: Scale,
    purpose: str,
    among: Floats | None = None,
    fixed: bool = False,
) -> Floats:
    """Draws how far the metrics of these rows together might lie from their values, as [draw, metric].

    With the cells of a larger group that the rows are `among`, it is their part of how far that group's might.
    A `fixed` test set judges the models as they were trained, so there a patient counts only by being scored.
    """
    outcome, rng = site.schema.outcome, multipliers(site, purpose)
    patients, labels = (
        np.concatenate(part) for part in zip(*((one.patients, one.scored.labels) for one in tested), strict=True)
    )
    evened = evening(patients, labels) if among is None else np.ones(len(patients))
    contrasts = contrasts_of(site, tested, fixed)
    summing = bucketing(rng, patients, cohort_size(site), evened, contrasts)
    start, moves, cells = 0, [], []
    for marks in _marked(outcome, tested, scale):
        moves.append(summing[:, start : (start := start + len(marks.places))].tocsr() @ marks.matrix())
        cells.append(marks.count().cells)
    counts = Counts(np.sum(cells, axis=0) if among is None else among, outcome, scale.grid(outcome))
    moved = moved_by(outcome.metrics.values(), counts, sum(moves[1:], moves[0]))
    # With more rows than this, who else is tested hardly matters.
    if scale.ranking and contrasts.any() and len(patients) <= _ROWS_AT_ONCE:
        contrasting = bucketing(multipliers(site, purpose), patients, cohort_size(site), 0 * evened, contrasts)
        moved[:, outcome.place_of(C_INDEX)] -= np.asarray(
            contrasting @ _luck_of_partners(outcome, tested, scale.ranking)
        )
    return in_secret_order(site, drawn(rng, moved))


def _marked(outcome: Outcome, tested: Sequence[ScoredPatients], scale: Scale) -> Iterator[Marks]:
    """Marks the rows by their standard scores, a few models at a time."""
    step = max(_ROWS_AT_ONCE // max(1, *(len(one.patients) for one in tested)), 1)
    for first in range(0, len(tested), step):
        some, entries = tested[first : first + step], None
        standard = np.hstack(
            [scale.standard(at, outcome.curve_scores(one.scored)) for at, one in enumerate(some, first)]
        )
        if outcome.relates_rows:
            entries = Entries.join([one.entries or outcome.entries(one.scored) for one in some])
        yield Marks.of(outcome, Scored.join([one.scored for one in some]), _BINS, True, odds=standard, entries=entries)


def _luck_of_partners(outcome: Outcome, tested: Sequence[ScoredPatients], scale: Scale) -> Floats:
    """Returns each row's influence on the C-index within its repeat, less that against the rows of every repeat.

    The difference varies with who else is tested, and must not pass for the luck of training.
    """
    each = [outcome.ranked(one.scored) for one in tested]
    within = np.hstack(list(map(pair_totals, each)))
    each = [one._replace(scores=scale.standard(at, one.scores[None])[0]) for at, one in enumerate(each)]
    across = np.array(pair_totals(Ranked(*map(np.concatenate, zip(*each, strict=True)))))
    own, common = (
        ratio(concordant - ratio(concordant.sum(), comparable.sum()) * comparable, comparable.sum())
        for concordant, comparable in (within, across)
    )
    return np.asarray(np.nan_to_num(own - common))


def multipliers(site: Site, purpose: str) -> np.random.Generator:
    """Returns the site's secret random numbers, which are the same for every arm and batch."""
    return generator(site.seed_of(site.place), "influence", code(site.name), purpose)


def cohort_size(site: Site) -> int:
    return int(site.cohort.records.by_patient()[0].size)


def bucketing(
    rng: np.random.Generator, patients: Ints, count: int, weights: Floats, contrasts: Floats
) -> "csc_array[np.float64]":
    """Returns the matrix [bucket, row] that adds up the influence of each of `count` patients, and their contrast."""
    from scipy.sparse import csc_array

    terms, buckets = np.column_stack([patients, count + patients]).ravel(), min(2 * count, _BUCKETS)
    signed = rng.choice([-1.0, 1.0], 2 * count)[terms] * np.column_stack([weights, contrasts]).ravel()
    return csc_array((signed, terms % buckets, 2 * np.arange(len(patients) + 1)), (buckets, len(patients)))


def drawn(rng: np.random.Generator, moved: Floats) -> Floats:
    """Adds up the buckets' influences times normal numbers, DRAWS times over."""
    return np.clip(rng.standard_normal((DRAWS, len(moved))) @ moved, -_LARGEST, _LARGEST)


def evening(patients: Ints, labels: Ints) -> Floats:
    """Returns a factor for each row. A patient who is tested more often than others pulls their class's mean closer.

    Their influence then looks too small. These factors leave each the share (k - 1) / k of their variance that k
    patients who weigh the same would show.
    """
    factors = np.ones(len(patients))
    for label in np.unique(labels):
        _, patient, rows = np.unique(patients[labels == label], return_inverse=True, return_counts=True)
        if len(rows) > 1:
            shares = rows / rows.sum()
            factors[labels == label] = np.sqrt((1 - 1 / len(rows)) / (1 - 2 * shares + shares @ shares))[patient]
    return factors


def as_deviations(draws: Floats, trials: int) -> State:
    """Puts draws in the form of the bootstrap's deviations, which are summed over trials."""
    defined = np.full((1, draws.shape[1]), trials)
    return {"deviations": (draws * trials).astype(np.float32), "deviations_defined": defined}


def contrasts_of(site: Site, tested: Sequence[ScoredPatients], fixed: bool = False) -> Floats:
    """Gives each row a random weight, such that a patient's add up to 0 over the repeats that test them.

    So they pick out how the patient's influence varies with who was trained on, in any batch of trials.
    """
    patients = np.concatenate([one.patients for one in tested])
    # No model learnt from the patients of a site that has no place.
    if fixed or site.place is None:
        return np.zeros(len(patients))
    splitting, count = site.splitting, cohort_size(site)
    repeats = np.concatenate([np.full(len(one.patients), one.repeat) for one in tested])

    def signed() -> tuple[NDArray[np.int8], Ints, Ints]:
        rng = generator(site.seed_of(site.place), "contrasts", code(site.name))
        signs = np.zeros((splitting.repeats, count), dtype=np.int8)
        for repeat, own in enumerate(signs):
            rows = site.rows(Trial(repeat, 0, 0), Part.TEST).patients
            own[rows] = 2 * rng.integers(2, size=len(rows)) - 1
        return signs, np.count_nonzero(signs, axis=0), signs.sum(axis=0, dtype=np.int64)

    signs, times, total = site.remember("contrasts", None, signed)
    # Folds take turns to be validated on, so between them they train on everyone who is not tested.
    trained = max(1 - splitting.test - splitting.validation * (splitting.folds == 1), 0)
    centred = signs[repeats, patients] - total[patients] / times[patients]
    return np.asarray(centred * np.sqrt(times[patients] * trained / (1 - trained)))
