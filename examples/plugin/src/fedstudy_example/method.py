"""A method with a task of its own: the task is the sites' half, and `fit` is the coordinator's."""

from typing import ClassVar

import numpy as np

from fedstudy.extend import Arm, Fitted, Method, Predictor, Run, Site, State, Sums, Task, Trial, pick, stack
from fedstudy_example.model import Centroids, class_sums


class FitOnce(Task[Sums]):
    release: ClassVar = "sum"  # the reply is masked, and the hub sees only the total
    leaves: ClassVar = "the slopes and intercepts that its patients give, times its number of training records"

    arm: str
    trials: list[Trial]
    preprocessing: State

    def run(self, site: Site) -> Sums:
        arm = site.arm(self.arm, Arm)
        model, pipeline, parts = arm.model, arm.pipeline(site.schema), []
        assert isinstance(model, Centroids)
        # `training_rows` applies the disclosure rules. Never read `site.rows` for what will leave.
        for at, rows in enumerate(pipeline.training_rows(site, self.preprocessing, self.trials)):
            fitted = pick(self.preprocessing, at)
            features = pipeline.apply(fitted, rows.features, rows.groups)
            strata = len(site.schema.outcome.strata)
            own = model.discriminant(class_sums(features, rows.labels, strata))
            # A site that lacks a class cannot tell the classes apart, so it adds nothing.
            weight = len(rows) * (len(set(rows.labels)) == strata)
            parts.append({name: weight * array for name, array in own.items()} | {"weight": np.array(weight)})
        return Sums(arrays=stack(parts))


class OneShot(Method):
    """Each site fits the model by itself, and the fits are averaged."""

    needs: ClassVar = Centroids
    tasks: ClassVar = (FitOnce,)

    def describe(self) -> str:
        return "one-shot averaging of the sites’ own fits, weighted by their records"

    def summary(self) -> str:
        return "Federated: each hospital fits the model once, and the fits are averaged."

    def discloses(self) -> str:
        return "A site that lacks a class adds only zeros."

    def fit(self, run: Run) -> Fitted:
        preprocessing = run.shared_preprocessing()
        task = FitOnce(arm=run.arm.name, trials=run.trials, preprocessing=preprocessing)
        total = run.federation.total(dict.fromkeys(run.sites, task))
        weight = np.maximum(total.pop("weight"), 1)
        averaged = {name: (summed.T / weight).T for name, summed in total.items()}
        return Fitted(shared=Predictor(preprocessing=preprocessing, weights=averaged))
