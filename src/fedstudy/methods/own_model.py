"""A model in one site's store: what it is called, and when it may leave."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from fedstudy.data.cohort.splits import Trial
from fedstudy.federation.site import Site
from fedstudy.federation.task import Task
from fedstudy.federation.wire import Message
from fedstudy.methods.method import Arm, Borrowed
from fedstudy.methods.standing import rare_columns, stands_alone
from fedstudy.models.model import Model, Predictor
from fedstudy.preprocess.fitted import StrataCounts
from fedstudy.problems import Problem, counted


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


class AloneTask(Message):
    """The fields and checks of the tasks in which a site trains a model of its own."""

    arm: str
    trials: list[Trial]
    borrowed: Borrowed | None
    screened: bool  # whether it keeps the disclosure rules, as one that continues another's always does

    def as_asked(self, site: Site) -> Site:
        return site.with_arm(self.arm, site.arm(self.arm, Arm).with_screening(self.screened))

    def name_at(self, site: Site) -> str:
        """Returns the predictor's name. The site works it out itself, so that a name can be trusted."""
        return own_name(site.arm(self.arm, Arm), self.trials, self.borrowed, self.screened)

    def within(self, site: Site) -> bool:
        arm = site.arm(self.arm, Arm)
        return (self.screened or not self.borrowed) and arm.method.allows(arm, self.borrowed)


class ReleasePredictor(Task[Predictor]):
    release: ClassVar = "model"
    leaves: ClassVar = "a model as training on its patients left it, with the scaling of its inputs"

    arm: str
    trials: list[Trial]
    name: str

    def within(self, site: Site) -> bool:
        return self.name.startswith(f"recipe {site.arm(self.arm, Arm).recipe_digest()}, ")

    def is_needed(self, site: Site) -> bool:
        """Whether the arm's method needs this model to leave a real site.

        A simulation also takes local models, to save them and to test them elsewhere.
        """
        arm = site.arm(self.arm, Arm)
        continued = self.name.startswith(f"recipe {arm.recipe_digest()}, continued by {arm.name} from epoch ")
        if not arm.method.may_release(site.name, continued):
            return False
        # A model that it continues has learnt nothing from too few patients. One that it trains alone may have.
        screened = self.name.startswith(own_name(arm, self.trials, None, True))
        plain = self.name.startswith(own_name(arm, self.trials, None, False))
        safe = screened or (plain and not rare_columns(site, arm, self.trials))
        return continued or (safe and stands_alone(site, arm, self.trials))

    def run(self, site: Site) -> Predictor:
        predictor, arm = site.store.read(self.name, Predictor), site.arm(self.arm, Arm)
        if arm.method.visits or not arm.method.passes_models:
            return predictor
        # Class weights need no more, and the site may be hiding its counts for a smaller one's sake.
        step = 2 * arm.rules.min_count - 1
        counts = StrataCounts.of(predictor.preprocessing).arrays()
        rounded = {name: np.maximum(np.rint(own / step), own > 0) * step for name, own in counts.items()}
        return predictor.model_copy(update={"preprocessing": predictor.preprocessing | rounded})
