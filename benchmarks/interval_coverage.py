"""How often the intervals for survival, numbers, counts and ordered classes cover the truth, on generated patients.

Two arms are equally good, so any verdict of better or worse is false. Splits, scores, influences, intervals and
verdicts are fedstudy's. To be quick, the models are fitted here, and no message or curve is made.
It also shows how far the C-index that real sites give for all records lies from the exact one.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from coverage_patients import Design
from verdicts import rate

from fedstudy.data.cohort.admission import Cohort
from fedstudy.data.cohort.splits import Splits, Splitting
from fedstudy.data.records import Part, Records
from fedstudy.evaluation.cohort.describe import Tested, tested_at
from fedstudy.evaluation.comparison.compare import Contrast, judge
from fedstudy.evaluation.comparison.intervals import Evidence, estimates, metric_interval
from fedstudy.evaluation.scoring.influence import Scale, as_deviations, influence, together, with_patients
from fedstudy.evaluation.scoring.pair_table import Placed, from_table, searched_bins
from fedstudy.evaluation.scoring.pairs_across import Ranks, of_ranks, table_cells
from fedstudy.evaluation.scoring.score_cells import find_ranges
from fedstudy.evaluation.scoring.scores import Scores, Scoring
from fedstudy.federation.limits import MIN_COUNT
from fedstudy.federation.site import Site, StudyCopy
from fedstudy.outcomes.concordance import C_INDEX
from fedstudy.outcomes.counts import FINE, Counts
from fedstudy.outcomes.marks import Marks
from fedstudy.seeds import generator

THREE = 250, 150, 100
DESIGNS = {
    "survival, fixed, 130 events": Design("survival", THREE),
    "survival, fixed, 40 events": Design("survival", (70, 50, 30)),
    "survival, fixed, late entry": Design("survival", THREE, late=True),
    "survival, redrawn, 130 events": Design("survival", THREE, repeats=5),
    "survival, redrawn, 12 sites of 10 events": Design("survival", (40,) * 12, repeats=5),
    "ordinal, fixed": Design("ordinal", (70, 50, 30)),
    "number, fixed": Design("number", THREE),
    "number, redrawn": Design("number", THREE, repeats=5),
    "count, fixed": Design("count", THREE),
    "count, redrawn": Design("count", THREE, repeats=5),
}
NEW_PATIENTS, FITS = 400_000, 100  # behind the truth, and the cohorts that they are shared among if tests are redrawn


def known_truth(design, rng):
    """Returns the fixed model, and its results. Where tests are redrawn, they are the mean over cohorts' models."""
    fits = [
        design.fit(design.patients(round(0.8 * sum(design.sizes)), rng), 0)
        for _ in range(FITS if design.repeats else 1)
    ]
    return fits[0], pd.DataFrame([design.truths(one, NEW_PATIENTS // len(fits), rng) for one in fits]).mean()


class Study:
    def __init__(self, design, seed, rng):
        self.design, self.fixed, self.patients = design, not design.repeats, design.patients(sum(design.sizes), rng)
        splitting, self.sites = Splitting(repeats=design.repeats or 1), []
        self.trials, terms = splitting.trials(), StudyCopy(design.schema, seed, {}, Path())
        self.outcome = terms.schema.outcome
        for place, rows in enumerate(np.split(np.arange(sum(design.sizes)), np.cumsum(design.sizes)[:-1])):
            # The one column is the row's number, by which the splits tell where each row went.
            own = self.patients.take(rows)
            records = Records(
                1.0 * rows[:, None], np.zeros((len(rows), 1)), own.labels, rows - rows[0], None, None, own.values
            )
            splits = Splits(str(place), Cohort(records, {}), splitting, seed, None if self.fixed else place)
            self.sites.append(Site(str(place), splits, terms, None))

    def rows(self, sites, trial, part):
        return self.patients.take(np.concatenate([site.rows(trial, part).features[:, 0] for site in sites]).astype(int))

    def scorings(self, arm, weights):
        trained = (self.rows(self.sites, trial, Part.TRAIN) for trial in self.trials)
        fits = [weights] if self.fixed else [self.design.fit(rows, arm) for rows in trained]
        for site in self.sites:
            scoring, each = Scoring(site, "", self.trials, [""]), list(zip(self.trials, fits, strict=True))
            vars(scoring)["parts"] = [
                [[self.design.scored(self.rows([site], trial, part), arm, fit) for trial, fit in each]] for part in Part
            ]
            yield scoring

    def scores(self, scorings):
        """Returns each site's scores, and then those of all records."""
        found = [self._as_scores(one.counts[0], one.values, one.deviations(self.fixed)) for one in scorings]
        outcome, scored = self.outcome, []
        for one in scorings:
            records = one.site.cohort.records
            cohort = None if records.values is None else (records.labels, records.values)
            scored.append([[rows._replace(cohort=cohort) for rows in one.parts[Part.TEST][0]]])
        tested = [with_patients(site, self.trials, own) for site, own in zip(self.sites, scored, strict=True)]
        tested = [[one._replace(entries=outcome.entries(one.scored)) for one in own] for own in tested]
        cells = sum(
            np.array([Marks.of(outcome, one.scored, FINE, True, entries=one.entries).count().cells for one in own])
            for own in tested
        )
        total = Counts(cells, outcome, outcome.shared_grid(FINE))
        scale, counts = Scale.of_counts(total), [replace(total, cells=own) for own in cells]
        among = together(total, scale)
        draws = sum(
            influence(*each, scale, "of all sites", among, self.fixed) for each in zip(self.sites, tested, strict=True)
        )
        values, summed = np.array(list(map(outcome.measure, counts))), as_deviations(draws, len(counts))
        if outcome.has_pairs:
            ranks = [Ranks.of(site, self.trials, own, self.fixed) for site, own in zip(self.sites, scored, strict=True)]
            values[:, 0], summed["deviations"][:, 0] = of_ranks(ranks)
        return [*found, self._as_scores(counts, values, summed)]

    def _as_scores(self, counts, values, summed):
        confusion = np.repeat([[one.confusion] for one in counts], len(Part), axis=1)
        return Scores.of(values, confusion, values[:, 0], summed, np.array(list(map(self.outcome.known, counts))))

    def groups(self):
        """Returns the tested patients and the sizes of the splits, for each site and then for all."""
        tested = [tested_at(site, self.trials) for site in self.sites]
        tested.append(Tested(sum(one.patients for one in tested), np.sum([one.by_stratum for one in tested], axis=0)))
        sizes = [*self.design.sizes, sum(self.design.sizes)]
        return [
            (one, None if self.fixed else (0.2 * size, 0.8 * size)) for one, size in zip(tested, sizes, strict=True)
        ]

    def tabled(self, scorings):
        """Returns the first trial's C-index of all records, as real sites would give it."""
        ranked = [self.outcome.ranked(one.parts[Part.TEST][0][0]) for one in scorings]
        bins = np.hstack(list(map(searched_bins, ranked)))
        fine = np.array([[np.bincount(own[own >= 0], minlength=FINE) for own in bins]])
        ranges = find_ranges(lambda wanted: fine.reshape(*wanted.shape, -1).sum(axis=-1)[wanted], 1, 2, MIN_COUNT)
        edges, centres = table_cells(ranges, MIN_COUNT)
        placed = [Placed.of(rows, edges[0], centres[0]) for rows in ranked]
        return from_table(sum(one.table() for one in placed), sum(one.within_bands() for one in placed))[0]


def findings(study, weights, truths):
    """Yields what was measured, and whether it happened or how large it was."""
    scorings = [list(study.scorings(arm, weights)) for arm in (0, 1)]
    arms, groups, repeats = list(map(study.scores, scorings)), study.groups(), np.arange(len(study.trials))
    for name, truth in truths.items():
        metric, sites = study.outcome.metrics[name], list(range(len(study.sites)))
        each = [
            [Evidence.of(own, study.outcome, [name], *group) for own, group in zip(arm, groups, strict=True)]
            for arm in arms
        ]
        places = (
            [("each site", [site]) for site in sites]
            + [("all", [-1])]
            + [("mean", sites)] * (metric.overall == "sites")
        )
        contrasts = []
        for where, members in places:
            own = [each[0][at] for at in members]
            low, high = metric_interval(found := estimates(own, repeats)[0], metric)
            if not np.isnan(low):
                yield f"{name} covered: {where}", low <= truth <= high
            difference = estimates([each[1][at].minus(each[0][at]) for at in members], repeats)[0]
            contrasts.append(Contrast(where, "", "", difference, False, scale=found.mean if metric.relative else 1))
        if metric.direction:
            at_sites = judge(contrasts[: len(sites)], study.outcome, name, 0)
            overall = [judge([one], study.outcome, name, 0)[0] for one in contrasts[len(sites) :]]
            for one in at_sites + overall:
                if not np.isnan(one.low):
                    yield f"{name} difference covered: {one.site}", one.low <= 0 <= one.high
            yield f"{name} false verdict: any site", any(one.verdict in ("better", "worse") for one in at_sites)
            yield f"{name} false verdict: overall", overall[-1].verdict in ("better", "worse")
    if C_INDEX in truths:
        yield "real sites' C-index less the exact one", study.tabled(scorings[0]) - arms[0][-1].values[0, 0]


def simulated(name, design, studies):
    """Returns each thing that was measured, with its values over the studies."""
    rng, found = generator(0, name), {}
    weights, truths = known_truth(design, rng)
    for seed in range(studies):
        for measured, value in findings(Study(design, seed, rng), weights, truths):
            found.setdefault(measured, []).append(value)
    return {measured: np.array(values) for measured, values in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=500, help="of each design")
    parser.add_argument("--only", default="", metavar="TEXT", help="the designs whose name holds this")
    given = parser.parse_args()
    names = [name for name in DESIGNS if given.only in name]
    if not names or given.studies < 1:
        parser.error(f"Ask for at least one study, of some of these designs: {'; '.join(DESIGNS)}.")
    print("Percent, with its 95% interval. The margin is 0, so that equivalence hides no false verdict.")
    for name in names:
        began = time.process_time()
        found = simulated(name, DESIGNS[name], given.studies)
        print(f"\n{name} ({time.process_time() - began:.1f} CPU s)")
        for measured, values in found.items():
            shown = (
                rate(values) if values.dtype == bool else f"mean {np.nanmean(values):.4f}, SD {np.nanstd(values):.4f}"
            )
            print(f"  {measured:<48}{shown}", flush=True)


if __name__ == "__main__":
    main()
