"""Histograms of scores over several sites, in which no bin shows a single patient.

Where the total is masked among three sites or more, the sites count their rows in shared cells of enough patients.
Elsewhere a site's part can be seen, so each first merges its own scores into groups of enough patients.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from fedstudy.arrays import Array, Floats, Ints, Mask, State
from fedstudy.cores import cached_property
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part
from fedstudy.evaluation.cohort.withholding import MaskedTotal, Withheld, withheld_at
from fedstudy.evaluation.scoring.bootstrap import bundled, deviations, resamples
from fedstudy.evaluation.scoring.influence import Scale, as_deviations, influence, together, with_patients
from fedstudy.evaluation.scoring.score_cells import Cells, cells_of, find_ranges
from fedstudy.evaluation.scoring.scores import Held, added, crowd_of, opened, scored_rows, shown_values
from fedstudy.federation.limits import Limits, Rules
from fedstudy.federation.site import Site
from fedstudy.federation.task import Federation, Release, Sums
from fedstudy.federation.trips import strands
from fedstudy.federation.wire import Message, encode
from fedstudy.models.predictor import Predictor, Recipe
from fedstudy.outcomes.counts import COARSE, FINE, Counts, Scored
from fedstudy.outcomes.marks import Marks, bins_of
from fedstudy.outcomes.outcome import Outcome
from fedstudy.privacy.small_counts import any_small, patients_by_group

_Kind = TypeVar("_Kind", bound="OfScores")
_BOOTSTRAPS_A_TRIP = 10  # trials, whose replicates take a few MB each


class OfScores(MaskedTotal):
    """A sum over a site's scored rows. With several predictors, it is the mean of their sums."""

    exact: ClassVar = True

    arm: str
    trials: list[Trial]
    predictors: list[Held]
    part: Part
    origin: tuple[float, float] = (0, 1)  # of the shared bins, for scores that are in the outcome's units
    for_optimism: bool = False  # training rows are then scored as test rows are, since the two are subtracted

    @property
    def is_result(self) -> bool:
        """Whether it is reported. Otherwise it chooses a model or a threshold."""
        return self.part == Part.TEST or self.for_optimism

    @property
    def unmasked(self) -> Release:
        return "summary" if self.is_result else "sum"

    def scored(self, site: Site) -> list[list[Scored]]:
        """Returns the scored rows, as [predictor, trial]."""
        return [self.scored_by(site, self.trials, opened(site, held)) for held in self.predictors]

    def scored_by(self, site: Site, trials: Sequence[Trial], predictor: Predictor) -> list[Scored]:
        each, records = scored_rows(site, site.arm(self.arm, Recipe), trials, predictor, self.part), site.cohort.records
        if self.for_optimism and self.part != Part.TEST:
            each = [one._replace(values=shown_values(site, one.values)) for one in each]
        # A choice of model may not rest on the test rows' follow-up, and a fixed split need not be a random one.
        if self.part != Part.TEST or records.parts is not None or records.values is None:
            return each
        return [one._replace(cohort=(records.labels, records.values)) for one in each]

    def asked_like(self, kind: type[_Kind], **fields: Any) -> _Kind:
        """Returns another task about the same rows and predictors."""
        return kind(**{name: getattr(self, name) for name in OfScores.model_fields} | fields)


class _Binned(Message):
    bins: list[Array]  # by trial: [predictor, row, curve]; -1 where a row is not counted


class CountRanges(OfScores):
    """Counts the `patients` in each `wanted` range of bins. Only the first question brings the predictors."""

    leaves: ClassVar = "counts of its patients in wide bands of predicted risk, without their classes"

    name: str  # under which the site keeps the scores for the later questions
    wanted: Array  # [trial, curve, range]

    def run(self, site: Site) -> Sums:
        name, ranges = f"scores {self.name}", self.wanted.shape[-1]
        binned = self._binned(site) if self.predictors else site.store.read(name, _Binned)
        if ranges < FINE:
            site.store.add(name, binned)
        patients = np.zeros(self.wanted.shape)
        for at, bins in enumerate(binned.bins):
            shares = np.tile(site.rows(self.trials[at], self.part).shares / len(bins), len(bins))
            places = np.concatenate(bins).T // (FINE // ranges)
            patients[at] = [np.bincount(curve + 1, shares, minlength=ranges + 1)[1:] for curve in places]
        return Sums(arrays={"patients": patients[self.wanted]})

    def _binned(self, site: Site) -> _Binned:
        outcome, trials = site.schema.outcome.about(self.origin), zip(*self.scored(site), strict=True)
        bins = [[self.bins(outcome, rows).T for rows in trial] for trial in trials]
        return _Binned(bins=[np.array(trial, np.int16) for trial in bins])

    def bins(self, outcome: Outcome, scored: Scored) -> Ints:
        """Returns each row's bins, as [curve, row]."""
        return bins_of(outcome, outcome.curve_scores(scored), FINE)


class CountScores(OfScores):
    """Gives the `cells` [trial, cell] of `Counts`. With `bootstrap`, it adds one trial's `replicates`."""

    leaves: ClassVar = (
        "counts of its patients by class and by predicted risk, in bands of {min_count} patients or more, and how "
        "those counts vary by chance"
    )

    bins: int
    edges: Array | None = None  # [trial, curve, cell]: the first bins of shared cells. Else the site merges its own
    bootstrap: int | None = None  # the trial's place in `trials`

    def within(self, site: Site) -> bool:
        if self.bootstrap is not None and not site.schema.outcome.bootstraps:
            return False
        return self.bins in (0, COARSE, FINE) if self.edges is None else self.bins in (0, FINE)

    def safe_in_clear(self, site: Site) -> bool:
        if self.for_optimism:
            return False
        return self.edges is None and (self.part != Part.TEST or withheld_at(site, self.trials) != Withheld.RESULTS)

    def run(self, site: Site) -> Sums:
        outcome, rules = site.schema.outcome.about(self.origin), site.arm(self.arm, Recipe).rules
        at = slice(None) if self.bootstrap is None else slice(self.bootstrap, self.bootstrap + 1)
        trials, cohort = self.trials[at], site.cohort.records.values
        # A choice of model or threshold must be the same in a simulation, so there the arm's rules hold too.
        least = max(site.limits.min_count, 1 if self.is_result else rules.min_count)
        merging = self.edges is None and least > 1
        patients = [site.rows(trial, self.part).patients for trial in trials] if merging else []
        crowds = [crowd_of(outcome, patients[place], least) if merging else None for place in range(len(trials))]

        def marked(held: Held) -> list[Marks]:
            predictor = opened(site, held)
            scored = self.scored_by(site, trials, predictor if self.bootstrap is None else predictor.of_trials(at))
            marks = [Marks.of(outcome, rows, self.bins, True, own) for rows, own in zip(scored, crowds, strict=True)]
            if self.edges is None:
                return marks
            return [one.in_cells(edges) for one, edges in zip(marks, self.edges, strict=True)]

        def cells(counts: Counts) -> Floats:
            """Exact sums of errors could be solved for a patient who is alone in a class, so they are not sent."""
            counts = outcome.blurred(counts, cohort, least) if least > 1 else counts
            return (counts.with_errors_of_bins() if merging else counts).cells

        sums, resampled = {"cells": np.zeros(())}, []
        for marks in map(marked, self.predictors):
            sums["cells"] = sums["cells"] + np.array([cells(trial.count()) for trial in marks])
            resampled += marks * (self.bootstrap is not None)
        if merging:
            sums["cells"] *= _may_be_seen(site, patients, least)[:, None]
        if resampled:
            # Counts add up, so one recount serves all the predictors.
            tested = site.rows(trials[0], self.part).patients
            (summed,), tested = bundled(site, [Marks.added(resampled)], tested, "of all sites")
            blocks = resamples(site, tested, summed.cells, "of all sites")
            sums["replicates"] = np.concatenate([cells(summed.recount(repeats)) for _, repeats in blocks])
            sums["replicates"] *= sums["cells"].any()
        return Sums(arrays={name: part / len(self.predictors) for name, part in sums.items()})


class AddInfluence(OfScores):
    """Gives `draws` [draw, metric] of its patients' influence on the metrics of all sites' records."""

    exact: ClassVar = False
    leaves: ClassVar = "its part of how the results of all sites together vary by chance"

    among: Array  # [cell]: all sites' counts, added up over the trials
    mean: Array  # [trial, curve] of their scores
    sd: Array
    merging: bool  # whether the sites merged their own scores for those counts
    fixed: bool = False  # whether the test rows are the same in every trial

    def safe_in_clear(self, site: Site) -> bool:
        return self.merging and withheld_at(site, self.trials) != Withheld.RESULTS

    def run(self, site: Site) -> Sums:
        tested, times = with_patients(site, self.trials, self.scored(site)), len(self.predictors)
        if self.merging and site.limits.min_count > 1:
            seen = _may_be_seen(site, [one.patients for one in tested], site.limits.min_count)
            tested = [one.only(np.full(len(one.patients), shown)) for one, shown in zip(tested, seen, strict=True)]
        scale = Scale(np.tile(self.mean, (times, 1)), np.tile(self.sd, (times, 1)))
        return Sums(arrays={"draws": influence(site, tested, scale, "of all sites", self.among, self.fixed) / times})


def _may_be_seen(site: Site, patients: Sequence[Array], least: int) -> Mask:
    """Says which trials a site may send unmasked: those that fill one group, unless it hides a class's count."""
    records = site.cohort.records
    by_stratum = patients_by_group(records.labels, len(site.schema.outcome.strata), records.patients)
    enough = np.array([len(np.unique(own)) >= least for own in patients])
    return np.zeros_like(enough) if any_small(by_stratum, Limits(min_count=least)) else enough


@dataclass(frozen=True)
class Histograms:
    """The coordinator's half: the sum of some sites' counts for one part of a batch of trials."""

    federation: Federation
    tasks: Mapping[str, CountScores]  # by site, for the FINE bins or for none
    outcome: Outcome
    least: int  # patients to a shared cell; 1 leaves it to each site to merge its own scores

    def centred(self) -> Self:
        """Lays the shared bins out where the scores lie, if they are in the outcome's units."""
        if not self.outcome.in_units:
            return self
        edges = np.zeros((len(self.first.trials), len(self.outcome.curves), 1), dtype=np.int64)
        cells = (self._total(bins=0) if self.least == 1 else self._total(edges=edges))["cells"]
        origin = self.outcome.origin_of(Counts(cells[:, : self.outcome.sums], self.outcome, np.zeros((0, 0))))
        tasks = {site: task.model_copy(update={"origin": origin}) for site, task in self.tasks.items()}
        return replace(self, tasks=tasks, outcome=self.outcome.about(origin))

    @property
    def first(self) -> CountScores:
        return next(iter(self.tasks.values()))

    def counts(self) -> Counts:
        """Returns each trial's counts over all the sites, on the shared grid."""
        bins = self.first.bins
        if self.least == 1:
            return Counts(self._total()["cells"], self.outcome, self.outcome.shared_grid(bins))
        cells = cells_of(self._ranges, self.least, self.outcome.most_cells)
        merged = self._total(bins=FINE, edges=cells.edges)["cells"]
        sides = Counts(merged, self.outcome, np.zeros(cells.edges.shape[1:])).histograms
        spread = np.zeros((len(merged), 2, cells.edges.shape[1], FINE))
        for (trial, curve), (side, counts) in product(np.ndindex(cells.edges.shape[:2]), enumerate(sides)):
            spread[trial, side, curve] = np.bincount(cells.centres[trial, curve], counts[trial, curve], FINE)
        whole = np.hstack([merged[:, : self.outcome.sums], spread.reshape(len(merged), -1)])
        return Counts(whole, self.outcome, self.outcome.shared_grid(FINE)).with_errors_of_bins()

    def deviations(self) -> State:
        """Returns how far the bootstrap's replicates lie from the metrics, summed over trials."""
        trials = range(len(self.first.trials))
        cells = cells_of(self._ranges, self.least, COARSE) if self.least > 1 else None
        each = (partial(self._deviations, trial, cells) for trial in trials)
        return added(strands.together(self.federation, each, at_once=_BOOTSTRAPS_A_TRIP))

    def influence(self, counts: Counts, fixed: bool = False) -> State:
        """Takes the place of `deviations` where each repeat draws a new test set, or the outcome has no bootstrap."""
        scale = Scale.of_counts(counts)
        among = together(counts, scale)
        tasks = {
            site: task.asked_like(
                AddInfluence, among=among, mean=scale.mean, sd=scale.sd, merging=self.least == 1, fixed=fixed
            )
            for site, task in self.tasks.items()
        }
        return as_deviations(self.federation.total(tasks)["draws"], len(counts.cells))

    def _deviations(self, trial: int, cells: Cells | None) -> State:
        if cells is None:
            total, grid = self._total(bins=COARSE, bootstrap=trial), self.outcome.shared_grid(COARSE)
        else:
            total = self._total(edges=cells.edges[trial : trial + 1], bootstrap=trial)
            grid = self.outcome.shared_grid(FINE)[0, cells.centres[trial]]
        both = (Counts(found, self.outcome, grid) for found in (total["replicates"], total["cells"][0]))
        return deviations(self.outcome, *(one if cells is None else one.with_errors_of_bins() for one in both))

    def _total(self, **fields: object) -> State:
        return self.federation.total({site: task.model_copy(update=fields) for site, task in self.tasks.items()})

    @cached_property
    def _ranges(self) -> Floats:
        return self.ranges(CountRanges, len(self.outcome.curves))

    def ranges(self, kind: type[CountRanges], curves: int) -> Floats:
        """Finds how many patients lie in ranges of the bins that this kind of task counts."""
        shape = len(self.first.trials), curves
        names = {site: kind.__name__ + hashlib.sha256(encode(task)).hexdigest() for site, task in self.tasks.items()}
        later: dict[str, Any] = {}

        def ask(wanted: Mask) -> Floats:
            tasks = {
                site: task.asked_like(kind, name=names[site], wanted=wanted, **later)
                for site, task in self.tasks.items()
            }
            later["predictors"] = []
            return self.federation.total(tasks)["patients"]

        if not self.federation.simulated:
            return find_ranges(ask, *shape, self.least)
        # One question gives a simulation the answers to all.
        fine = ask(np.ones((*shape, FINE), dtype=bool))
        return find_ranges(lambda wanted: fine.reshape(*wanted.shape, -1).sum(axis=-1)[wanted], *shape, self.least)


def counts_for_choice(
    federation: Federation, tasks: Mapping[str, CountScores], outcome: Outcome, rules: Rules
) -> Counts:
    """Returns the counts by which a model or threshold is chosen. They follow the arm's rules, in a simulation too."""
    return Histograms(federation, tasks, outcome, 1 if rules.apart else rules.min_count).counts()
