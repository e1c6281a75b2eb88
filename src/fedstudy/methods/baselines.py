"""What federation is measured against: no model, each site alone, and all rows in one place."""

from dataclasses import replace
from typing import ClassVar

from fedstudy.methods.alone import ALONE_TASKS, release, train_alone
from fedstudy.methods.method import ALL, POOL, Fitted, Method, Run
from fedstudy.models.model import ClassShares, Model, Predictor


class Majority(Method):
    needs: ClassVar = Model
    fixed_model: ClassVar = ClassShares()

    def fit(self, run: Run) -> Fitted:
        preprocessing = run.shared_preprocessing()
        weights = ClassShares().fit(preprocessing["strata"], run.arm.rules.min_count)
        return Fitted(shared=Predictor(preprocessing=preprocessing, weights=weights))


class Local(Method):
    needs: ClassVar = Model
    tasks: ClassVar = ALONE_TASKS
    is_baseline: ClassVar = True
    is_solitary: ClassVar = True
    takes_totals: ClassVar = False

    def fit(self, run: Run) -> Fitted:
        return train_alone(run, run.sites, screened=False)


class Pooled(Method):
    needs: ClassVar = Model
    tasks: ClassVar = ALONE_TASKS
    is_baseline: ClassVar = True
    is_pooled: ClassVar = True
    takes_totals: ClassVar = False

    def fit(self, run: Run) -> Fitted:
        assert run.pool, "real sites report this method as unavailable"
        run = replace(run, federation=run.pool, epochs={POOL: run.epochs[ALL]} if run.epochs else {})
        fitted = train_alone(run, [POOL])
        return Fitted(
            shared=release(run, fitted)[POOL],
            history={ALL: fitted.history[POOL]} if fitted.history else {},
            kept={ALL: fitted.kept[POOL]} if fitted.kept else {},
        )
