"""A model in one site's store: what it continues from, what it is called, and when it may leave."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from fedstudy.arrays import Mask, State
from fedstudy.data.cohort.splits import Trial
from fedstudy.federation.site import Site
from fedstudy.federation.task import Task
from fedstudy.federation.wire import Message
from fedstudy.methods.method import Arm, Method
from fedstudy.methods.standing import rare_columns, stands_alone
from fedstudy.models.model import Model, Predictor
from fedstudy.models.summed import Summable
from fedstudy.models.trees.boosting import Boosting
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.problems import Problem, counted


class Cycling(Method):
    """A method that may come to a site several times."""

    cycles: Annotated[int, Field(ge=1, le=1_000)] = 1

    def budget(self, arm: Arm) -> int:
        """The epochs or trees that a site adds. Counts are added once, or cycles would recount every row."""
        if isinstance(arm.model, Boosting):
            return arm.model.trees
        return 1 if isinstance(arm.model, Summable) else arm.training.epochs

    def share(self, budget: int, cycle: int) -> range:
        """The cycles share the epochs or trees that a site gets under any other method."""
        return range(budget)[budget * cycle // self.cycles : budget * (cycle + 1) // self.cycles]


class Borrowed(Message):
    """Another site's predictor to continue from."""

    predictor: Predictor
    freeze: int = 0
    visiting: bool = False  # its preprocessing is all sites', and it passes by training rows of one class
    first_epoch: int = 0  # where the rate schedule and the order of rows go on from
    cycle: int = 0
    everyones: bool = False  # its preprocessing is all sites'

    @property
    def fitted_here(self) -> bool:
        return self.visiting or self.everyones

    def learns(self, site: Site, pipeline: Pipeline, trials: list[Trial]) -> Mask:
        # Under dp the labels must not decide whether the model moves.
        strata = 2 if self.visiting and not pipeline.private else 1
        return np.array([len(set(rows.labels)) >= strata for rows in pipeline.sifting(site).curated(trials)])

    def preprocessing(self, site: Site, arm: Arm, trials: list[Trial]) -> State:
        fitted = self.predictor.preprocessing
        return fitted if self.fitted_here else arm.pipeline(site.schema).with_own_shares(site, arm.name, trials, fitted)


def freeze_problems(model: Model, freeze: int) -> Iterator[Problem]:
    stages = len(model.stages())
    if freeze > stages:
        yield Problem("freeze", f"The model has {counted(stages, 'stage')} to freeze.", "Lower it.")


def own_name(arm: Arm, trials: list[Trial], borrowed: Borrowed | None, screened: bool) -> str:
    """Arms that would train the same model at a site find it there already."""
    origin = (
        f"continued by {arm.name} from epoch {borrowed.first_epoch}"
        if borrowed
        else "alone" + " and screened" * screened
    )
    return f"recipe {arm.recipe_digest()}, {origin}, trials {trials[0]} to {trials[-1]}"


class AloneTask(Message):
    arm: str
    trials: list[Trial]
    borrowed: Borrowed | None
    screened: bool  # whether it keeps the disclosure rules, as one that continues another's always does

    def as_asked(self, site: Site) -> Site:
        return site.with_arm(self.arm, site.arm(self.arm, Arm).with_screening(self.screened))

    def name_at(self, site: Site) -> str:
        """The site names the predictor itself, so that a name says what is behind it."""
        return own_name(site.arm(self.arm, Arm), self.trials, self.borrowed, self.screened)

    def within(self, site: Site) -> bool:
        arm, borrowed = site.arm(self.arm, Arm), self.borrowed
        if borrowed and not self.screened:
            return False
        if not isinstance(arm.method, Cycling):
            return not borrowed or (arm.method.passes_models and not borrowed.visiting and not borrowed.first_epoch)
        budget = arm.method.budget(arm)
        return (
            borrowed is not None
            and 0 <= borrowed.cycle < arm.method.cycles
            and borrowed.first_epoch == arm.method.share(budget, borrowed.cycle).start
        )


class ReleasePredictor(Task[Predictor]):
    release: ClassVar = "model"
    leaves: ClassVar = "a model as training on its patients left it, with the scaling of its inputs"

    arm: str
    trials: list[Trial]
    name: str

    def within(self, site: Site) -> bool:
        return self.name.startswith(f"recipe {site.arm(self.arm, Arm).recipe_digest()}, ")

    def is_needed(self, site: Site) -> bool:
        """By the arm's method. A simulation also takes local models, to save them and to test them elsewhere."""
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
        if isinstance(arm.method, Cycling) or not arm.method.passes_models:
            return predictor
        # Class weights need no more, and the site may be hiding its counts for a smaller one's sake.
        step = 2 * arm.rules.min_count - 1
        counts = {name: own for name, own in predictor.preprocessing.items() if name in ("strata", "trained")}
        rounded = {name: np.maximum(np.rint(own / step), own > 0) * step for name, own in counts.items()}
        return predictor.model_copy(update={"preprocessing": predictor.preprocessing | rounded})
