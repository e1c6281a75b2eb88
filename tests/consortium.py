"""A study's simulated sites, opened so that a test can run one method and watch the wire."""

from dataclasses import replace

import numpy as np

from fedstudy.data.records import Part
from fedstudy.study.loading.load import load_study
from fedstudy.testing.simulated_sites import SimulatedSites


class Consortium(SimulatedSites):
    def __init__(self, study, model=None, work="work", **changes):
        """`model` replaces every arm's, for networks that a study file cannot name."""
        loaded = load_study(study, {key.replace("__", "."): value for key, value in changes.items()})
        if model:
            arms = {name: arm.model_copy(update={"model": model}) for name, arm in loaded.variants[0].arms.items()}
            loaded = replace(loaded, variants=[replace(loaded.variants[0], arms=arms)])
        super().__init__(loaded, study.parent / work)
        self.survey = self.summary

    def weights(self, arm, site="shared"):
        return self.predictors(arm)[site].weights

    def training_rows(self, site, trial=0):
        return self.sites[site].rows(self.trials[trial], Part.TRAIN)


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
