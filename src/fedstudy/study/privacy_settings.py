"""The settings of [privacy], and the checks for what differential privacy cannot cover."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from fedstudy.data.schema import Schema
from fedstudy.federation.limits import MIN_COUNT, MIN_ROWS, Limits
from fedstudy.methods.method import Arm
from fedstudy.preprocess.preprocess_settings import DECLARED, uncovered
from fedstudy.preprocess.steps.scale import unbounded
from fedstudy.privacy.budget import DifferentialPrivacy
from fedstudy.problems import Problem, listing
from fedstudy.settings import Settings
from fedstudy.study.catalogue import USUAL_MODELS


class Privacy(Settings):
    secure_sum: bool = True
    min_rows: Annotated[int, Field(ge=1)] = MIN_ROWS
    min_count: Annotated[int, Field(ge=1)] = MIN_COUNT
    dp: DifferentialPrivacy | None = None

    @property
    def limits(self) -> Limits:
        return Limits(self.min_rows, self.min_count)


def dp_problems(arm: Arm, schema: Schema | None) -> Iterator[Problem]:
    """Yields each way in which a record would reach the arm's model without noise. Keys are relative to the arm."""
    if not arm.model.trains_in_rounds and not arm.method.fixed_model:
        networks = [
            name for name, kind in USUAL_MODELS.items() if kind.trains_in_rounds and kind.takes == arm.model.takes
        ]
        remedy = f"Use {listing(networks, last='or')}. An mlp with hidden = [] is a logistic regression."
        yield uncovered("model.type", f"The model {arm.model.type} is fitted from exact sums", remedy)
        return
    yield from arm.preprocess.dp_problems()
    if not arm.model.trains_in_rounds:
        return
    yield from _training_problems(arm)
    yield from arm.method.dp_problems()
    yield from arm.model.dp_problems(arm.pipeline(schema) if schema else None)


def _training_problems(arm: Arm) -> Iterator[Problem]:
    training = arm.training
    fixed_weight = 'Remove it. With two classes, loss = "focal" and focal_alpha give the cases a fixed weight.'
    if training.class_weights:
        yield uncovered("training.class_weights", "These come from exact class counts", fixed_weight)
    if training.balance:
        yield uncovered("training.balance", "This picks and repeats rows by the other rows' values", fixed_weight)
    for key in ("keep_best", "patience", "keep_best_local"):
        if getattr(training, key):
            what = "This chooses the model by exact figures of the validation rows"
            yield uncovered(f"training.{key}", what, "Remove it, and set training.rounds beforehand.")
    if arm.threshold == "youden":
        remedy = "Give a risk, such as 0.2."
        yield uncovered("evaluation.threshold", "The saved model would hold a cut between patients' scores", remedy)


def declared_problems(arm: Arm, schema: Schema | None) -> Iterator[Problem]:
    """Yields what keeps an arm from "declared" preprocessing, with or without differential privacy."""
    used = [key for key, value in DECLARED.items() if getattr(arm.preprocess, key) == value]
    if used and not arm.model.trains_in_rounds and not arm.method.fixed_model:
        yield Problem(f"preprocess.{used[0]}", '"declared" is only for networks.', "Remove it.")
    elif used and schema and arm.preprocess.shows_columns:
        for name in (list(schema.columns)[at] for at in unbounded(schema)):
            cause = 'This number has no range, which privacy.dp and "declared" preprocessing scale and fill it by.'
            remedy = "Add range = [lowest, highest], from what is plausible and not from the data."
            yield Problem(f"data.columns.{name}.range", cause, remedy)
