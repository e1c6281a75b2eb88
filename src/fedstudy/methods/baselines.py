"""What federation is measured against: no model, each site alone, and all rows in one place."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from fedstudy.methods.alone import Alone, release, train_alone
from fedstudy.methods.method import ALL, POOL, Fitted, Method, Run
from fedstudy.models.class_shares import ClassShares
from fedstudy.models.losses.loss import loss_kind
from fedstudy.models.model import Model
from fedstudy.models.predictor import Predictor
from fedstudy.preprocess.fitted import StrataCounts


class Majority(Method):
    role: ClassVar = "majority"
    needs: ClassVar = Model
    fixed_model: ClassVar = ClassShares()

    def describe(self) -> str:
        return "a baseline that predicts the same for every patient"

    def summary(self) -> str:
        return "No model: it gives every patient the overall result of the training rows."

    def fit(self, run: Run) -> Fitted:
        preprocessing, outcome = run.shared_preprocessing(), run.schema.outcome
        weights = {"logits": np.zeros((len(run.trials), outcome.outputs))}
        if loss_kind(outcome).of_classes:
            weights = ClassShares().fit(StrataCounts.of(preprocessing).strata, run.arm.rules.min_count)
        return Fitted(shared=Predictor(preprocessing=preprocessing, weights=weights))


class Local(Alone):
    role: ClassVar = "local"
    takes_totals: ClassVar = False
    keeps_dp: ClassVar = True

    def describe(self) -> str:
        return "training at each site alone"

    def summary(self) -> str:
        return "Each hospital trains a model on its own rows."

    def fit(self, run: Run) -> Fitted:
        return train_alone(run, run.sites, screened=False)


class Pooled(Alone):
    role: ClassVar = "pooled"
    takes_totals: ClassVar = False
    keeps_dp: ClassVar = True

    def describe(self) -> str:
        return "training on all records in one place"

    def summary(self) -> str:
        return "One model is trained on all rows in one place, which only a simulation can do."

    def fit(self, run: Run) -> Fitted:
        assert run.pool, "real sites report this method as unavailable"
        run = replace(run, federation=run.pool, epochs={POOL: run.epochs[ALL]} if run.epochs else {})
        fitted = train_alone(run, [POOL])
        return Fitted(
            shared=release(run, fitted)[POOL],
            history={ALL: fitted.history[POOL]} if fitted.history else {},
            kept={ALL: fitted.kept[POOL]} if fitted.kept else {},
        )
