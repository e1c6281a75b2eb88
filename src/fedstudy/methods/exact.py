"""Exact federated fitting: sites send only sums, and the result equals training on the pooled rows."""

from collections.abc import Iterator
from typing import ClassVar, Protocol

from fedstudy.arrays import Mask, State
from fedstudy.data.cohort.splits import Trial
from fedstudy.federation.site import Site
from fedstudy.methods import passes, trees
from fedstudy.methods.gradients.gradient_tasks import GRADIENT_TASKS, CountForProducts
from fedstudy.methods.method import Arm, Fitted, Method, Run
from fedstudy.models.model import Model
from fedstudy.models.predictor import Predictor
from fedstudy.models.summed import Summable, SummedModel
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.problems import Problem


class Fitter(Protocol):
    """The loops that fit one family of `Summable` models. The modules `passes` and `trees` are each one."""

    def unfitted(self, arm: Arm, pipeline: Pipeline, preprocessing: State, sites: int) -> Predictor:
        """Returns a model that has learnt nothing yet, for so many training sites."""

    def fit_across(self, run: Run, preprocessing: State) -> Predictor:
        """Fits it at the coordinator, from totals over the sites."""

    def fit_at(self, site: Site, arm: Arm, trials: list[Trial], preprocessing: State, sites: int) -> Predictor:
        """Fits it on one site's rows. Nothing leaves the site."""

    def continued(
        self, site: Site, arm: Arm, trials: list[Trial], start: Predictor, steps: int, learns: Mask, cross_fit: bool
    ) -> Predictor:
        """Adds so many steps on one site's rows, in the trials that `learns` marks."""


def fitter_of(model: Model) -> Fitter:
    assert isinstance(model, Summable), "the study check refuses any other model"
    return passes if isinstance(model, SummedModel) else trees


class Exact(Method):
    needs: ClassVar = Summable
    tasks: ClassVar = (
        passes.SumRows,
        CountForProducts,
        *GRADIENT_TASKS,
        trees.KeepBins,
        trees.CountInBins,
        trees.SumGradients,
    )

    def describe(self) -> str:
        return "exact federated fitting from sums"

    def summary(self) -> str:
        return "Federated: hospitals send only sums, which give the same model as pooling their rows."

    def fit(self, run: Run) -> Fitted:
        return Fitted(shared=fitter_of(run.arm.model).fit_across(run, run.shared_preprocessing()))

    def problems(self, model: Model, training_sites: list[str] | None) -> Iterator[Problem]:
        if isinstance(model, Summable):
            yield from model.exact_problems()
