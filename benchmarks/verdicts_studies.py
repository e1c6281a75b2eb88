"""Generated studies whose truth is known, taken from rows to verdicts.

Splits, each site's scores and resamples, intervals, Holm's adjustment and verdicts are fedstudy's. To be quick, a
design is planned once, no message or curve is made, and the regressions are fitted here, all trials at once.
tests/test_verdicts_benchmark.py shows that a whole run on the same rows gives the same results.
"""

from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import pandas as pd
import tomlkit
from scipy.special import expit, ndtr, ndtri

from fedstudy import load_study
from fedstudy.data.records import Part
from fedstudy.evaluation.bootstrap import deviations, resamples
from fedstudy.evaluation.counts import COARSE, Marks
from fedstudy.evaluation.metrics import METRICS, measure
from fedstudy.evaluation.scoring import Scores, added
from fedstudy.experiment.analysis import Analysis
from fedstudy.experiment.outcome import Outcome
from fedstudy.experiment.plan import plan

SITES = {"a": (0.5, 4), "b": (0.3, 9), "c": (0.2, 6)}  # share of the cases, and controls for each case
REFERENCE, TWIN = "reference", "twin"
# How much higher the best AUROC is that an arm's columns allow. The smaller gap lies just past the margin.
GAPS = {REFERENCE: 0, TWIN: 0, "small": 0.025, "large": 0.05}
WITHIN_PATIENT = 0.7  # the correlation of one patient's records
L2 = 1.0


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

    @property
    def arms(self):
        return list(GAPS) if self.gaps else [REFERENCE, TWIN]

    def shift(self, arm):
        """How far a case lies from a control, in SDs of each column."""
        return ndtri(self.auroc + GAPS[arm]) * np.sqrt(2 / self.columns)

    def patients(self):
        each = [
            (site, part, label)
            for site, (share, controls) in SITES.items()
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
            "evaluation": {"repeats": self.repeats or 1, "folds": self.folds, "reference": REFERENCE},
        }
        table.to_csv(folder / "rows.csv", index=False)
        (folder / "study.toml").write_text(tomlkit.dumps(study), encoding="utf-8")
        return folder / "study.toml"


def only_what_verdicts_use():
    """The other metrics would take most of the time."""
    return patch.dict(METRICS, {name: METRICS[name] for name in ("auroc", "loss")}, clear=True)


def regressions(inputs, labels, trained):
    """[trial, intercept then columns], by Newton's method. `trained` is [trial, row]."""
    rows = np.column_stack([np.ones(len(inputs)), inputs])
    width = rows.shape[1]
    squares, penalty = (rows[:, :, None] * rows[:, None]).reshape(len(rows), -1), L2 * (np.arange(width) > 0)
    weights = np.zeros((len(trained), width))
    for _ in range(50):
        risks = expit(weights @ rows.T)
        gradient = (trained * (labels - risks)) @ rows - penalty * weights
        hessian = ((trained * risks * (1 - risks)) @ squares).reshape(-1, width, width) + np.diag(penalty)
        step = np.linalg.solve(hessian, gradient[..., None])[..., 0]
        weights += step
        if np.abs(step).max() < 1e-4:
            return weights
    raise ArithmeticError("The regression did not converge.")


class Studies:
    """One design's sites and splits. Each study fills them with new patients."""

    def __init__(self, design, folder):
        self.design, self.table = design, design.patients()
        self.labels = self.table["label"].to_numpy()
        # The one column is the row's number, by which fedstudy's splits tell where each row went.
        methods = {arm: {"type": design.method} for arm in design.arms}
        planned = plan(load_study(design.study(folder, self.table.reset_index(), ["index"], methods)))
        self.survey = planned.surveys[0]
        federation, _ = planned.simulations[0].open(self.survey.variant, folder / "sites")
        trials, self.trained, self.tested, self.resamples = self.survey.variant.evaluation.trials(), {}, {}, {}
        for name, handle in federation._send.items():
            site = handle.__self__
            train, self.tested[name] = (
                [site.rows(trial, part).features[:, 0].astype(int) for trial in trials]
                for part in (Part.TRAIN, Part.TEST)
            )
            self.trained[name] = np.array([np.bincount(rows, minlength=len(self.table)) for rows in train])
            if name in self.survey.fixed:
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

    def fits(self, inputs):
        """By site."""
        if self.design.method == "local":
            own = {site: trained.any(axis=0) for site, trained in self.trained.items()}
            return {
                site: regressions(inputs[at], self.labels[at], self.trained[site][:, at]) for site, at in own.items()
            }
        return dict.fromkeys(SITES, regressions(inputs, self.labels, sum(self.trained.values())))

    def truths(self, arm, fits):
        """The fits' AUROC on endless new patients, at each site and as their mean. A linear score is normal."""
        true = {}
        for site, weights in fits.items():
            slopes = weights[:, 1:]
            true[site] = ndtr(self.design.shift(arm) * slopes.sum(axis=1) / np.sqrt(2 * (slopes**2).sum(axis=1))).mean()
        return true | {"mean": np.average(list(true.values()), weights=[len(self.tested[site][0]) for site in true])}

    def outcome(self, inputs, fits):
        scores = {site: self._scores(site, inputs, weights) for site, weights in fits.items()}
        return Outcome.none().model_copy(update={"scores": scores})

    def analysis(self, outcomes, arm):
        """As a study of two arms, where Holm's adjustment guards `mean` least."""
        return Analysis(self.survey, {name: outcomes[name] for name in (REFERENCE, arm)})

    def _scores(self, site, inputs, weights):
        scored = [
            (np.outer(inputs[rows] @ own[1:] + own[0], [0, 1]), self.labels[rows], np.zeros(2))
            for rows, own in zip(self.tested[site], weights, strict=True)
        ]
        counts = [Marks.of(*rows).count() for rows in scored]
        confusion = np.zeros((len(counts), len(Part), 2, 2))
        confusion[:, Part.TEST] = [trial.confusion for trial in counts]
        coarse = [Marks.of(*rows, COARSE) for rows in scored if site in self.resamples]
        summed = added(deviations(marks.recount(self.resamples[site]), marks.count()) for marks in coarse)
        return Scores.of(np.array([measure(trial) for trial in counts]), confusion, np.full(len(counts), 0.5), summed)
