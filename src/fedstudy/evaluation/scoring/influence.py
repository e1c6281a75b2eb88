"""How a mean over redrawn test sets would differ in another cohort, from each patient's influence on it.

A patient moves the result in two ways. They are scored, in the repeats that test them. And in the other repeats they
train the models that score everyone else. That second part shows in how much a patient's score depends on who was
trained on. docs/explanation/intervals.md derives its weight.

What leaves is the sum of the patients' influences times secret normal numbers, many times over. The numbers are the
same for every arm, so the sums give the variance of a result or of a difference, and show nothing else.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Mask, State, ratio
from fedstudy.codes import code
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part
from fedstudy.evaluation.scoring.bootstrap import in_secret_order
from fedstudy.federation.site import Site
from fedstudy.outcomes.counts import Counts, Marks, Scored, shared_bins
from fedstudy.outcomes.metric import gradient
from fedstudy.outcomes.outcome import Outcome
from fedstudy.seeds import generator

DRAWS = 400
_BINS = 1_024
_BUCKETS = 2_048  # more influences than this are first added up with random signs, which keeps their variance


class Scale(NamedTuple):
    """Each model's scores are put on one scale, since a shift or stretch of them all changes no patient's rank."""

    mean: Floats  # [model, curve]
    sd: Floats

    @classmethod
    def of_logits(cls, outcome: Outcome, logits: Sequence[Floats]) -> Self:
        odds = list(map(outcome.curve_scores, logits))
        return cls(np.array([own.mean(axis=1) for own in odds]), np.array([own.std(axis=1) for own in odds]))

    @classmethod
    def of_counts(cls, counts: Counts) -> Self:
        rows = np.add(*counts.histograms)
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

    def only(self, rows: Mask) -> Self:
        logits, labels, bars = self.scored
        return self._replace(patients=self.patients[rows], scored=Scored(logits[rows], labels[rows], bars))


def with_patients(site: Site, trials: Sequence[Trial], scored: Sequence[Sequence[Scored]]) -> list[ScoredPatients]:
    """Pairs the `scored` rows [predictor, trial] with their repeats and patients."""
    patients = [site.rows(trial, Part.TEST).patients for trial in trials]
    return [
        ScoredPatients(trial.repeat, own, rows)
        for each in scored
        for trial, own, rows in zip(trials, patients, each, strict=True)
    ]


def influence(
    site: Site, tested: Sequence[ScoredPatients], scale: Scale, purpose: str, among: Floats | None = None
) -> Floats:
    """Draws how far the metrics of these rows together might lie from their values, as [draw, metric].

    With the cells of a larger group that the rows are `among`, it is their part of how far that group's might.
    """
    from scipy.sparse import csr_array

    outcome = site.schema.outcome
    logits = np.concatenate([one.scored.logits for one in tested])
    labels = np.concatenate([one.scored.labels for one in tested])
    bars = np.concatenate([np.broadcast_to(one.scored.bars, one.scored.logits.shape) for one in tested])
    standard = np.hstack([scale.standard(at, outcome.curve_scores(one.scored.logits)) for at, one in enumerate(tested)])
    marks = Marks.of(outcome, Scored(logits, labels, bars), _BINS, shared=True, odds=standard)
    marks = replace(marks, grid=scale.grid(outcome))
    counts = marks.count() if among is None else Counts(among, outcome, marks.grid)

    patients, count = np.concatenate([one.patients for one in tested]), int(site.cohort.records.by_patient()[0].size)
    repeats = np.concatenate([np.full(len(one.patients), one.repeat) for one in tested])
    contrasts = _contrasts(site, repeats, patients, count)
    rng = generator(site.seed_of(site.place), "influence", code(site.name), purpose)
    evened = evening(patients, labels) if among is None else np.ones(len(patients))
    terms, buckets = np.append(patients, count + patients), min(2 * count, _BUCKETS)
    weights = rng.choice([-1.0, 1.0], 2 * count)[terms] * np.append(evened, contrasts)
    summing = csr_array((weights, (terms % buckets, np.tile(np.arange(len(patients)), 2))), (buckets, len(patients)))
    moved = summing @ marks.matrix() @ gradient(outcome.metrics.values(), counts)
    return in_secret_order(site, rng.standard_normal((DRAWS, buckets)) @ moved)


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


def _contrasts(site: Site, repeats: Ints, patients: Ints, count: int) -> Floats:
    """Gives each row a random weight, such that a patient's add up to 0 over the repeats that test them.

    So they pick out how the patient's influence varies with who was trained on, in any batch of trials.
    """
    if site.place is None:
        # No model learnt from these patients.
        return np.zeros(len(patients))
    splitting = site.splitting

    def drawn() -> tuple[NDArray[np.int8], Ints, Ints]:
        rng = generator(site.seed_of(site.place), "contrasts", code(site.name))
        signs = np.zeros((splitting.repeats, count), dtype=np.int8)
        for repeat, own in enumerate(signs):
            rows = site.rows(Trial(repeat, 0, 0), Part.TEST).patients
            own[rows] = 2 * rng.integers(2, size=len(rows)) - 1
        return signs, np.count_nonzero(signs, axis=0), signs.sum(axis=0, dtype=np.int64)

    signs, times, total = site.remember("contrasts", None, drawn)
    # Folds take turns to be validated on, so between them they train on everyone who is not tested.
    trained = max(1 - splitting.test - splitting.validation * (splitting.folds == 1), 0)
    centred = signs[repeats, patients] - total[patients] / times[patients]
    return np.asarray(centred * np.sqrt(times[patients] * trained / (1 - trained)))
