"""A study's simulated sites, opened so that a test can run one method and watch the wire."""

from dataclasses import replace

import numpy as np

from fedstudy.data.records import Part
from fedstudy.federation.store import Checkpoints
from fedstudy.federation.wire import encode
from fedstudy.methods.alone import release
from fedstudy.methods.method import Run
from fedstudy.runner.planning.plan import plan
from fedstudy.study.loading.load import load_study


class Consortium:
    def __init__(self, study, model=None, work="work", **changes):
        """`model` replaces every arm's, for networks that a study file cannot name."""
        loaded = load_study(study, {key.replace("__", "."): value for key, value in changes.items()})
        if model:
            arms = {name: arm.model_copy(update={"model": model}) for name, arm in loaded.variants[0].arms.items()}
            loaded = replace(loaded, variants=[replace(loaded.variants[0], arms=arms)])
        planned = plan(loaded)
        self.survey, self.variant, self.work = planned.summaries[0], planned.summaries[0].variant, study.parent / work
        self.federation, self.pool = planned.simulations[0].open(self.variant, self.work / "sites")
        self.wires = self.federation._send
        self.sites = {name: handle.__self__ for name, handle in self.wires.items()}
        self.trials = self.variant.evaluation.trials()

    def run(self, arm, **fields):
        return Run(
            arm=self.variant.arms[arm],
            schema=self.variant.schema,
            seed=self.variant.origin.seed,
            trials=self.trials,
            federation=self.federation,
            strata=self.survey.strata,
            pool=self.pool,
            checkpoints=Checkpoints(self.work / "coordinator"),
            **fields,
        )

    def fit(self, arm, **fields):
        return self.variant.arms[arm].method.fit(self.run(arm, **fields))

    def predictors(self, arm):
        """By site, or under "shared"."""
        fitted = self.fit(arm)
        return {"shared": fitted.shared} if fitted.shared else release(self.run(arm), fitted)

    def weights(self, arm, site="shared"):
        return self.predictors(arm)[site].weights

    def fitted_bytes(self):
        return {
            (arm, site): encode(predictor)
            for arm in self.variant.arms
            for site, predictor in self.predictors(arm).items()
        }

    def training_rows(self, site, trial=0):
        return self.sites[site].rows(self.trials[trial], Part.TRAIN)

    def tap(self, listen):
        """Calls listen(site, request, reply) for every message."""
        for name, handle in list(self.wires.items()):

            def tapped(request, name=name, handle=handle):
                reply = handle(request)
                listen(name, request, reply)
                return reply

            self.wires[name] = tapped


def flat(weights):
    """[trial, number]"""
    return np.hstack([weights[name].reshape(len(weights[name]), -1) for name in sorted(weights)])


def in_fives(scores):
    """Each score as the mean of a group of at least five neighbours, as a site releases them."""
    scores, groups = np.asarray(scores), [[]]
    for score in sorted(scores):
        if len(groups[-1]) >= 5 and not np.isclose(score, groups[-1][-1], rtol=0, atol=1e-9):
            groups.append([])
        groups[-1].append(score)
    if len(groups[-1]) < 5:
        groups[-2:] = [groups[-2] + groups[-1]]
    means = {score: np.mean(group) for group in groups for score in group}
    return np.array([means[score] for score in scores])
