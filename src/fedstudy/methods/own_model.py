"""A model in one site's store: where it starts from, what it is called, and when it may leave."""

from collections.abc import Iterator
from dataclasses import fields
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Mask, digest_of
from fedstudy.data.cohort.splits import Trial
from fedstudy.federation.site import Site
from fedstudy.federation.task import Task
from fedstudy.federation.wire import Message
from fedstudy.methods.gradients.concealment import spans_few_rows
from fedstudy.methods.method import Arm, network_of
from fedstudy.methods.network.frozen_weights import frozen_part
from fedstudy.methods.standing import rare_columns, stands_alone
from fedstudy.models.losses.loss import loss_of
from fedstudy.models.model import Model
from fedstudy.models.predictor import Predictor
from fedstudy.models.trees.outcome_bands import Bands
from fedstudy.preprocess.fit_pipeline import with_own_shares
from fedstudy.preprocess.fitted import StrataCounts
from fedstudy.preprocess.follow_up.baseline_hazard import Baseline
from fedstudy.preprocess.follow_up.time_grid import TimeGrid
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.problems import Problem, counted

# A site that continues another's model finds these from its own rows, so they need not leave.
_FITTED_ANEW = {field.name for kind in (TimeGrid, Bands) for field in fields(kind)}


class Borrowed(Message):
    """Another site's predictor, for a site to continue from."""

    predictor: Predictor
    freeze: int = 0  # the stages, from the input on, that stay as they are
    visiting: bool = False  # the model goes from site to site, and skips rows that are of one class or have no event
    first_epoch: int = 0  # where the rate schedule and the order of rows go on from
    cycle: int = 0
    everyones: bool = False  # its preprocessing was fitted on all sites' rows, as a visiting model's always is

    @property
    def fitted_here(self) -> bool:
        """Whether this site's rows are among those that the preprocessing was fitted on."""
        return self.visiting or self.everyones

    def learns(self, site: Site, pipeline: Pipeline, trials: list[Trial]) -> Mask:
        """Marks the trials in which this site has rows to learn from."""
        # Under dp the labels must not decide whether the model moves.
        enough = loss_of(pipeline).can_learn if self.visiting and not pipeline.private else np.any
        return np.array([enough(np.bincount(rows.labels)) for rows in pipeline.row_filter(site).curated(trials)])

    def at(self, site: Site, arm: Arm, trials: list[Trial]) -> Predictor:
        """Returns the predictor with the prior correction that this site's rows need."""
        fitted = self.predictor.preprocessing
        if not self.fitted_here:
            fitted = with_own_shares(arm.pipeline(site.schema), site, arm.name, trials, fitted)
        return Predictor(preprocessing=fitted, weights=self.predictor.weights)


def freeze_problems(model: Model, freeze: int) -> Iterator[Problem]:
    stages = len(model.stages())
    if freeze > stages:
        yield Problem("freeze", f"The model has {counted(stages, 'stage')} to freeze.", "Lower it.")


def own_name(arm: Arm, trials: list[Trial], borrowed: Borrowed | None, screened: bool) -> str:
    """Names a site's own model, so that arms which would train the same one find it there already."""
    origin = "alone" + " and screened" * screened
    if borrowed:
        origin = f"continued by {arm.name} from epoch {borrowed.first_epoch}"
    return f"recipe {arm.recipe_digest()}, {origin}, trials {trials[0]} to {trials[-1]}"


class ReleasePredictor(Task[Predictor]):
    release: ClassVar = "model"
    leaves: ClassVar = "a model as training on its patients left it, with the scaling of its inputs and outcome"

    arm: str
    trials: list[Trial]
    name: str
    frozen: str = ""  # the digest of frozen weights that the coordinator has, and that need not come back

    def within(self, site: Site) -> bool:
        return self.name.startswith(f"recipe {site.arm(self.arm, Arm).recipe_digest()}, ")

    def shows_records(self, site: Site) -> bool:
        return spans_few_rows(site, site.arm(self.arm, Arm), self.trials)

    def is_needed(self, site: Site) -> bool:
        """Whether the arm's method needs this model to leave a real site.

        A simulation also takes local models, to save them and to test them elsewhere.
        """
        arm = site.arm(self.arm, Arm)
        # A model that it continues has learnt nothing from too few patients. One that it trains alone may have.
        if self.name.startswith(f"recipe {arm.recipe_digest()}, continued by {arm.name} from epoch "):
            return arm.method.passes_models
        if not arm.method.may_be_source(site.name):
            return False
        screened = self.name.startswith(own_name(arm, self.trials, None, True))
        plain = self.name.startswith(own_name(arm, self.trials, None, False))
        safe = screened or (plain and not rare_columns(site, arm, self.trials))
        return safe and stands_alone(site, arm, self.trials)

    def run(self, site: Site) -> Predictor:
        predictor, arm = site.store.read(self.name, Predictor), site.arm(self.arm, Arm)
        if self.frozen and digest_of(frozen := frozen_part(network_of(arm), predictor.weights)) == self.frozen:
            predictor = predictor.with_weights(
                {name: own for name, own in predictor.weights.items() if name not in frozen}
            )
        if arm.method.visits or not arm.method.passes_models:
            return predictor
        # Class weights need no more, and the site may be hiding its counts for a smaller one's sake.
        step = 2 * arm.rules.min_count - 1
        counts = StrataCounts.of(predictor.preprocessing).arrays()
        rounded = {name: np.maximum(np.rint(own / step), own > 0) * step for name, own in counts.items()}
        fitted = {name: own for name, own in predictor.preprocessing.items() if name not in _FITTED_ANEW}
        # The null model's hazard could be solved for counts of events too. A site that sits out needs the model's own.
        baseline = None if arm.dp else Baseline.find(predictor.chosen)
        fitted |= baseline.arrays() if baseline else {}
        return predictor.model_copy(update={"preprocessing": fitted | rounded})
