"""Generated studies whose truth is known, taken from rows to verdicts.

Splits, each site's scores, resamples and influences, intervals, Holm's adjustment and verdicts are fedstudy's. To be
quick, a design is planned once, no message or curve is made, and the models are fitted here.
tests/test_verdicts_benchmark.py shows that a whole run on the same rows gives the same results.
"""

from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import pandas as pd
import tomlkit
from scipy.special import expit, ndtr, ndtri
from sklearn.metrics import roc_auc_score
from verdicts_learners import L2, LEARNERS, Regressions

from fedstudy import load_study
from fedstudy.data.records import Part
from fedstudy.evaluation.scoring.bootstrap import deviations, resamples
from fedstudy.evaluation.scoring.influence import Scale, ScoredPatients, as_deviations, influence, together
from fedstudy.evaluation.scoring.scores import Scores, added
from fedstudy.methods.method import ALL
from fedstudy.outcomes.classes.class_metrics import TWO_CLASS_METRICS as METRICS
from fedstudy.outcomes.classes.class_outcome import ClassOutcome
from fedstudy.outcomes.counts import COARSE, FINE, Counts, Scored
from fedstudy.outcomes.marks import Marks
from fedstudy.results.analysis import Analysis
from fedstudy.results.arm_result import ArmResult
from fedstudy.runner.planning.plan import plan

# Each site's share of the cases, and its controls for each case.
THREE_SITES = {"a": (0.5, 4), "b": (0.3, 9), "c": (0.2, 6)}
SMALL_SITES = {f"s{at:02}": ((1 + at % 4) / 100, 15) for at in range(40)}
OUTCOME = ClassOutcome("y", ["0", "1"], METRICS)
REFERENCE, TWIN = "reference", "twin"
# How much higher the best AUROC is that an arm's columns allow. The smaller gap lies just past the margin.
GAPS = {REFERENCE: 0, TWIN: 0, "small": 0.025, "large": 0.05}
WITHIN_PATIENT = 0.7  # the correlation of one patient's records
NEW_PATIENTS = 2_000  # of each class, on whom a model is tried where no formula gives its truth


@dataclass(frozen=True)
class Design:
    cases: int  # patients, among those who can be tested
    repeats: int = 0  # none is a fixed test set, beside as many patients to train on
    folds: int = 1
    records: int = 1  # of each patient
    method: str = "exact"
    columns: int = 5  # of each arm
    auroc: float = 0.75  # the best that the reference's columns allow
    alike: float = 0.8  # the correlation of two arms' columns
    gaps: bool = True
    learner: str = "logistic"
    metric: str = "auroc"
    small_sites: bool = False
    singly: bool = False  # whether a site scores one trial at a time, as it does for images

    @property
    def sites(self):
        return SMALL_SITES if self.small_sites else THREE_SITES

    @property
    def arms(self):
        return list(GAPS) if self.gaps else [REFERENCE, TWIN]

    def shift(self, arm):
        """How far a case lies from a control, in SDs of each column."""
        return ndtri(self.auroc + GAPS[arm]) * np.sqrt(2 / self.columns)

    def patients(self):
        each = [
            (site, part, label)
            for site, (share, controls) in self.sites.items()
            for part in (["train"] if self.repeats else ["train", "test"])
            for label in np.repeat([1, 0], np.array([1, controls]) * round(share * self.cases))
        ]
        table = pd.DataFrame(each, columns=["site", "part", "label"]).rename_axis("patient")
        return table.loc[table.index.repeat(self.records)].reset_index()

    def study(self, folder, table, columns, methods):
        """Writes the rows and their study file."""
        data = {"label": "label", "classes": [0, 1], "patient": "patient"} | ({} if self.repeats else {"split": "part"})
        study = {
            "name": "Generated patients",
            "data": data | {"columns": {name: {"type": "number"} for name in columns}},
            "source": {"path": "rows.csv"},
            "simulate": {"by": "site"},
            "preprocess": {"scale": "none"},
            "model": {"type": "logistic", "l2": L2},
            "methods": methods,
            "evaluation": {"repeats": self.repeats or 1, "folds": self.folds, "reference": REFERENCE}
            | {"metric": self.metric},
        }
        table.to_csv(folder / "rows.csv", index=False)
        (folder / "study.toml").write_text(tomlkit.dumps(study), encoding="utf-8")
        return folder / "study.toml"


def only_what_verdicts_use():
    """The other metrics would take most of the time."""
    return patch.dict(METRICS, {name: METRICS[name] for name in ("auroc", "brier", "loss")}, clear=True)


class Studies:
    """One design's sites and splits. Each study fills them with new patients."""

    def __init__(self, design, folder):
        self.design, self.table = design, design.patients()
        self.labels = self.table["label"].to_numpy()
        # The one column is the row's number, by which fedstudy's splits tell where each row went.
        methods = {arm: {"type": design.method} for arm in design.arms}
        planned = plan(load_study(design.study(folder, self.table.reset_index(), ["index"], methods)))
        self.summary = planned.summaries[0]
        federation, _ = planned.simulations[0].open(self.summary.variant, folder / "sites")
        self.sites = {name: handle.__self__ for name, handle in federation.wires.items()}
        self.trials = trials = self.summary.variant.evaluation.trials()
        self.trained, self.tested, self.patients, self.resamples = {}, {}, {}, {}
        for name, site in self.sites.items():
            self.patients[name] = [site.rows(trial, Part.TEST).patients for trial in trials]
            train, self.tested[name] = (
                [site.rows(trial, part).features[:, 0].astype(int) for trial in trials]
                for part in (Part.TRAIN, Part.TEST)
            )
            self.trained[name] = np.array([np.bincount(rows, minlength=len(self.table)) for rows in train])
            if name in self.summary.fixed:
                blocks = resamples(site, site.rows(trials[0], Part.TEST).patients, 2 * COARSE)
                self.resamples[name] = np.asfortranarray(np.concatenate([block for _, block in blocks]))

    def inputs(self, rng):
        """Each arm's [row, column]. Arms measure the same things, with errors of their own."""
        design, patient = self.design, self.table["patient"].to_numpy()

        def noise():
            lasting, passing = rng.normal(size=(2, len(patient), design.columns))
            return np.sqrt(WITHIN_PATIENT) * lasting[patient] + np.sqrt(1 - WITHIN_PATIENT) * passing

        common = noise()
        own = {arm: np.sqrt(design.alike) * common + np.sqrt(1 - design.alike) * noise() for arm in design.arms}
        if not design.repeats:
            # A fixed test set judges the trained models. Twins are exactly as good only if they get the same weights.
            training = (self.table["part"] == "train").to_numpy()[:, None]
            own = {arm: np.where(training, common, errors) for arm, errors in own.items()}
        return {arm: errors + design.shift(arm) * self.labels[:, None] for arm, errors in own.items()}

    def fits(self, inputs, rng):
        """By site."""
        learn = LEARNERS[self.design.learner]
        if self.design.method == "local":
            own = {site: trained.any(axis=0) for site, trained in self.trained.items()}
            return {
                site: learn(inputs[at], self.labels[at], self.trained[site][:, at], rng) for site, at in own.items()
            }
        return dict.fromkeys(self.sites, learn(inputs, self.labels, sum(self.trained.values()), rng))

    def truths(self, arm, fits, rng):
        """The fits' result on new patients, at each site and as their mean."""
        design, labels = self.design, np.repeat([0, 1], NEW_PATIENTS)
        new, true = rng.normal(size=(len(labels), design.columns)) + design.shift(arm) * labels[:, None], {}
        for site, fit in fits.items():
            if design.metric == "brier":
                share = np.mean([self.labels[rows].mean() for rows in self.tested[site]])
                errors = (expit(fit(new, slice(1))[0]) - labels) ** 2
                true[site] = np.average(errors, weights=np.where(labels, share, 1 - share))
            elif isinstance(fit, Regressions):
                # A linear score is normal.
                slopes = fit.weights[:, 1:]
                true[site] = ndtr(design.shift(arm) * slopes.sum(axis=1) / np.sqrt(2 * (slopes**2).sum(axis=1))).mean()
            else:
                true[site] = roc_auc_score(labels, fit(new, slice(1))[0])
        # A site counts towards the mean in the trials that test a case there.
        sizes = [sum(len(rows) * self.labels[rows].any() for rows in self.tested[site]) for site in true]
        return true | {"mean": np.average(list(true.values()), weights=sizes)}

    def result(self, inputs, fits):
        logits = {id(fit): fit(inputs)[..., None] * [0, 1] for fit in {id(fit): fit for fit in fits.values()}.values()}
        logits = {site: logits[id(fit)] for site, fit in fits.items()}
        tested = {site: self._scored_patients(site, own) for site, own in logits.items()}
        scores = {site: self._scores(site, own, logits[site]) for site, own in tested.items()}
        if self.design.metric == "brier":
            scores[ALL] = self._of_all_records(tested)
        return ArmResult(scores=scores)

    def analysis(self, results, arm):
        """As a study of two arms, where Holm's adjustment guards `mean` least."""
        return Analysis(self.summary, {name: results[name] for name in (REFERENCE, arm)})

    def _scored_patients(self, site, logits):
        each = zip(self.trials, self.patients[site], self.tested[site], logits, strict=True)
        return [
            ScoredPatients(trial.repeat, patients, Scored(own[rows], self.labels[rows], np.zeros(2)))
            for trial, patients, rows, own in each
        ]

    def _scores(self, site, tested, logits):
        if site in self.resamples:
            coarse = [Marks.of(OUTCOME, one.scored, COARSE) for one in tested]
            summed = added(deviations(OUTCOME, marks.recount(self.resamples[site]), marks.count()) for marks in coarse)
        else:
            own = logits[:, self.table["site"] == site]
            batches = [slice(at, at + 1) for at in range(len(tested))] if self.design.singly else [slice(None)]
            summed = added(
                as_deviations(influence(self.sites[site], tested[at], _scale(own[at]), "own"), len(own[at]))
                for at in batches
            )
        return _as_scores([Marks.of(OUTCOME, one.scored).count() for one in tested], summed)

    def _of_all_records(self, tested):
        cells = sum(
            np.array([Marks.of(OUTCOME, one.scored, FINE, True).count().cells for one in own])
            for own in tested.values()
        )
        counts = Counts(cells, OUTCOME, OUTCOME.shared_grid(FINE))
        scale = Scale.of_counts(counts)
        among = together(counts, scale)
        draws = sum(influence(self.sites[site], own, scale, "of all sites", among) for site, own in tested.items())
        return _as_scores([Counts(own, OUTCOME, counts.grid) for own in cells], as_deviations(draws, len(cells)))


def _scale(logits):
    return Scale.of_rows(OUTCOME, (Scored(own, None, None) for own in logits))


def _as_scores(counts, summed):
    confusion = np.zeros((len(counts), len(Part), 2, 2))
    confusion[:, Part.TEST] = [trial.confusion for trial in counts]
    return Scores.of(
        np.array([OUTCOME.measure(trial) for trial in counts]), confusion, np.full(len(counts), 0.5), summed
    )
