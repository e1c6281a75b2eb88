"""The regression that a head starts from. It is one more arm, so it has the rules, duties and words of any other."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from fedstudy.arrays import Floats, Objects, State
from fedstudy.data.schema import Schema
from fedstudy.methods.exact import Exact
from fedstudy.methods.method import Arm
from fedstudy.models.imaging.image_network import ImageNetwork
from fedstudy.models.losses.loss import CountLoss, HazardLoss, Loss, SquaredError, loss_kind
from fedstudy.models.predictor import Recipe
from fedstudy.models.regression.families.linear import Linear
from fedstudy.models.regression.families.logistic import Logistic
from fedstudy.models.regression.families.poisson import Poisson
from fedstudy.models.survival.cox import Cox
from fedstudy.models.training import Training
from fedstudy.preprocess.images.embedded_pipeline import EmbeddedPipeline
from fedstudy.preprocess.images.feature_steps import SPREAD
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.problems import Problem

# Each has the likelihood that the network goes on to train on.
_REGRESSIONS = {
    Loss: Logistic(l2="auto"),
    SquaredError: Linear(l2="auto"),
    CountLoss: Poisson(l2="auto"),
    HazardLoss: Cox(l2="auto"),
}


@dataclass(frozen=True)
class _ProbePipeline(EmbeddedPipeline):
    network: ImageNetwork = field(kw_only=True)

    @property
    def features(self) -> int:
        return self.network.template(self.settings.rendering().size).shape[0]

    def finished(self, state: State) -> State:
        """Scales all features alike. Else one that hardly varies gets a huge weight, and training makes it vary."""
        spread = state[SPREAD]
        common = np.sqrt((spread**2).sum() / max(np.count_nonzero(spread), 1))
        return super().finished(state | {SPREAD: common * (spread > 0)})


def _unbound(images: Objects) -> Floats:
    raise TypeError("Only a site has its images' embeddings")


class _OnEmbeddings(Recipe):
    network: Annotated[ImageNetwork, Field(exclude=True)]
    embed: Annotated[Callable[[Objects], Floats], Field(exclude=True)] = _unbound

    def pipeline(self, schema: Schema) -> Pipeline:
        plain = super().pipeline(schema)
        own = {one.name: getattr(plain, one.name) for one in fields(Pipeline)}
        return _ProbePipeline(**own, embed=self.embed, network=self.network)

    def preparation(self) -> str:
        return f"{super().preparation()} behind {self.network.digest()}"


class Probe(Arm, _OnEmbeddings):
    is_tested: ClassVar = False


def probe_of(arm: Arm, schema: Schema) -> Probe | None:
    """Returns the arm that fits this one's head, if one does. An ensemble's copies start from its base instead."""
    network, method = arm.model, arm.method
    if not (isinstance(network, ImageNetwork) and network.head_start == "exact") or method.has_votes or arm.is_given:
        return None
    return Probe(
        name=f"head of {arm.name}",
        method=Exact(type="exact") if method.role == "federated" else method,
        model=_REGRESSIONS[loss_kind(schema.outcome)],
        training=Training(balance=arm.training.balance),
        preprocess=arm.preprocess.model_copy(update={"scale": "standard"}),
        threshold=None,
        rules=arm.head_rules,
        stage=arm.stage,
        columns=arm.columns,
        screened=arm.screened,
        network=network,
    )


def probe_problems(arm: Arm, schema: Schema, names: list[str]) -> Iterator[Problem]:
    """Yields, by keys that are relative to the arm, why its head cannot start so. `names` are the study's arms."""
    if (probe := probe_of(arm, schema)) is None:
        return
    method, settings, otherwise = arm.method, arm.preprocess, 'or set model.head_start = "random".'
    if method.role == "federated" and not (method.averages_rounds or method.visits):
        yield Problem("model.head_start", f"The method {method.type} draws its own start.", f"Use fedavg, {otherwise}")
    if probe.name in names:
        yield Problem("model.head_start", f'The head\'s fit needs the name "{probe.name}".', "Rename that arm.")
    for key, is_set in (("impute", settings.imputes_by_models), ("drop_correlated", settings.drop_correlated)):
        if is_set:
            cause = "This needs sums of products, and a head has too many inputs for those."
            yield Problem(f"preprocess.{key}", cause, f"Remove it, {otherwise}")


def as_problem_of_the_start(problem: Problem) -> Problem:
    """Returns a probe's problem under the key that asks for it, since no study file has that arm."""
    cause = f"The head starts from a regression. {problem.cause}"
    return Problem("model.head_start", cause, f'{problem.remedy} Or set this to "random".')
