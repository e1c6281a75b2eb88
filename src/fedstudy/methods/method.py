"""What a method is given, and what it gives back."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field, SerializeAsAny

from fedstudy.arrays import State, stack
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.schema import Schema
from fedstudy.federation.store import Checkpoints
from fedstudy.federation.task import Federation, Task
from fedstudy.federation.wire import Message
from fedstudy.models.model import Model, Predictor, Recipe
from fedstudy.models.neural.network import Network
from fedstudy.models.training import Training
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.problems import Problem
from fedstudy.seeds import generator
from fedstudy.settings import Settings

# The site name for figures over every site.
ALL = "all"
POOL = "pooled"

ModelKind = type
TaskKinds = tuple[type[Task[Any]], ...]


class Tally(Message):
    """How an ensemble's copies fared. Arrays are [trial, copy], by the site that judged or for ALL."""

    copies: list[str] = []  # the sites that tuned them
    scores: State = {}
    votes: State = {}


class Earlier(NamedTuple):
    """A saved ensemble that more sites join."""

    base: Predictor
    copies: Mapping[str, State]  # by site


class Fitted(Message):
    """One arm's predictors for a batch of trials: a shared one, or one in each site's store."""

    shared: Predictor | None = None
    own: dict[str, str] = {}
    history: dict[str, State] = {}  # by site, then "PART/METRIC": [round, trial], NaN where not run
    kept: State = {}  # by site or ALL: [trial], the epochs behind the kept weights
    remarks: list[str] = []  # what the report must say of this arm
    tally: Tally | None = None
    base: Predictor | None = None  # that an ensemble's copies were tuned from


class Method(Settings):
    type: str

    needs: ClassVar[ModelKind] = Network
    tasks: ClassVar[TaskKinds] = ()  # joins the sites' allow-list
    is_baseline: ClassVar[bool] = False  # other arms are compared with it, unless the study says otherwise
    is_solitary: ClassVar[bool] = False  # a site's model owes nothing to which other sites take part
    takes_totals: ClassVar[bool] = True  # its model rests on sums over the sites
    is_pooled: ClassVar[bool] = False  # it needs all rows in one place, so only simulated sites have it
    passes_models: ClassVar[bool] = False  # a site's own weights go to other sites
    fixed_model: ClassVar[Model | None] = None  # used whatever [model] says

    @abstractmethod
    def fit(self, run: "Run") -> Fitted: ...

    def problems(self, model: Model, training_sites: list[str] | None) -> Iterator[Problem]:
        """What is wrong with its settings, by its own keys. The sites are None until they are known."""
        yield from ()

    def may_release(self, site: str, continued: bool) -> bool:
        """Whether a real site hands over a model that it has continued, or one that it has trained alone."""
        return self.passes_models and continued

    def epochs_alone(self, arm: "Arm") -> int:
        """The most for which a site trains a model of its own."""
        return arm.training.epochs

    def fewest_sites(self, sites: int) -> int:
        """The fewest whose rows are in one of its totals, when so many train."""
        return sites

    def training_problems(self, training: Training) -> Iterator[Problem]:
        yield from ()


class Arm(Recipe):
    name: str
    method: SerializeAsAny[Method]
    base: "Arm | None" = None  # of an ensemble
    screened: Annotated[bool | None, Field(exclude=True)] = None  # as a task says, if not as the method does

    def with_screening(self, screened: bool) -> "Arm":
        return self.model_copy(update={"screened": screened})

    def pipeline(self, schema: Schema) -> Pipeline:
        pipeline, moments = super().pipeline(schema), 0
        if self.method.takes_totals and schema.kind == "table":
            moments = max(self.model.second_moments(pipeline), pipeline.width if self.preprocess.drop_correlated else 0)
        screened = not self.method.is_solitary if self.screened is None else self.screened
        return replace(pipeline, moments=moments, screened=screened)

    @property
    def takes_totals(self) -> bool:
        """A pooled model's threshold is chosen at the sites, as any shared model's is. So is a candidate judged."""
        return self.method.takes_totals or bool(self.stage) or (self.method.is_pooled and self.threshold == "youden")


class _Preprocessing(Message):
    fitted: State


@dataclass(frozen=True)
class Run:
    """The coordinator's view of one arm and one batch of trials. It holds no site and no row."""

    arm: Arm
    schema: Schema
    seed: int
    trials: list[Trial]
    federation: Federation
    strata: Mapping[str, list[int]]  # the training sites' records, by class
    pool: Federation | None  # one site, POOL, with all their training rows. Real sites have none
    checkpoints: Checkpoints  # this batch's, shared by the arms
    advance: Callable[[float], None] = lambda done: None  # told what share of the training is done
    epochs: Mapping[str, int] = field(default_factory=dict)  # for the final fit: by site or ALL, when to stop
    left_out: str | None = None  # the training site that these trials only test on
    ratings: State = field(default_factory=dict)  # for the final fit: an ensemble's scores, by site
    earlier: Earlier | None = None

    @cached_property
    def sites(self) -> dict[str, int]:
        """The sites that train, with their numbers of records."""
        return {site: sum(counts) for site, counts in self.strata.items() if site != self.left_out}

    @property
    def places(self) -> int:
        """How many training sites there are, counting one that is left out."""
        return len(self.strata)

    @property
    def pipeline(self) -> Pipeline:
        return self.arm.pipeline(self.schema)

    def shared_preprocessing(self) -> State:
        """Fitted on all training sites' training rows."""
        name = f"preprocessing {self.arm.preparation()}"
        found = self.checkpoints.find(name, _Preprocessing)
        if found is None:
            fitted = self.pipeline.fit_across(self.federation, self.sites, self.arm.name, self.trials)
            found = _Preprocessing(fitted=fitted)
            self.checkpoints.save(name, found)
        return found.fitted


def network_of(recipe: Recipe) -> Network:
    assert isinstance(recipe.model, Network), "the study check refuses any other model"
    return recipe.model


def first_weights(recipe: Recipe, schema: Schema, seed: int, trials: list[Trial]) -> State:
    """The same for every method and site."""
    width = recipe.pipeline(schema).width
    return stack(
        [
            network_of(recipe).start(width, schema.outcome.outputs, generator(seed, trial.draw, "weights"))
            for trial in trials
        ]
    )
