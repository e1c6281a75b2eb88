"""What a method is given, and what it gives back."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

from pydantic import Field, SerializeAsAny

from fedstudy.arrays import State, stack
from fedstudy.cores import cached_property
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.schema import Schema
from fedstudy.federation.failure import SiteError
from fedstudy.federation.limits import Rules
from fedstudy.federation.store import Checkpoints
from fedstudy.federation.task import Federation, Task
from fedstudy.federation.trips.strands import one_at_a_time
from fedstudy.federation.wire import Message
from fedstudy.methods.network.frozen_weights import frozen_once
from fedstudy.models.described import Described
from fedstudy.models.losses.loss import loss_of
from fedstudy.models.model import Continuing, Model
from fedstudy.models.neural.network import Network
from fedstudy.models.predictor import Predictor, Recipe
from fedstudy.models.training import Training
from fedstudy.outcomes.outcome import Outcome
from fedstudy.preprocess.fit_pipeline import fit_across
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.preprocess_settings import uncovered
from fedstudy.preprocess.steps.encode import widths
from fedstudy.problems import Problem, RunError, listing
from fedstudy.seeds import generator

# The site name for figures over every site.
ALL = "all"
POOL = "pooled"
_WORK_A_TRIP = 10**9  # weights times the rows that pass through them
_SITES_TO_A_ROUND, _MOST_UNSAVED = 10, 10
_Held = TypeVar("_Held")

# A method's part in the comparisons. Of two arms, the one whose role comes first here is judged against the other.
Role = Literal["federated", "transfer", "pooled", "local", "updated", "given", "majority"]
TaskKinds = tuple[type[Task[Any]], ...]


class Tally(Message):
    """The scores and votes of an ensemble's copies. Arrays are [trial, copy], by the site that judged or for ALL."""

    copies: list[str] = []  # the sites that tuned them
    scores: State = {}
    votes: State = {}


class Earlier(NamedTuple):
    """A saved ensemble that more sites join."""

    base: Predictor
    copies: Mapping[str, State]  # by site


class Fitted(Message):
    """One arm's predictors for a batch of trials: a shared one, one in each site's store, or both."""

    shared: Predictor | None = None
    own: dict[str, str] = {}  # by site: the predictor's name in its store
    history: dict[str, State] = {}  # by site, then "PART/METRIC": [round, trial], NaN where not run
    kept: State = {}  # by site or ALL: [trial], the epochs behind the kept weights
    remarks: list[str] = []  # what the report must say of this arm
    tally: Tally | None = None
    base: Predictor | None = None  # the model that an ensemble's copies were tuned from

    def held_at(self, site: str, run: "Run") -> Predictor | str:
        """Returns the name of the site's own predictor if it has one, and else what it needs of the shared one."""
        return self.shared.for_scoring(run.arm, run.schema) if self.shared and site not in self.own else self.own[site]


class Method(Described):
    """The settings of one way to train, with the coordinator's loop in `fit`. The sites' half is in its `tasks`."""

    role: ClassVar[Role] = "federated"
    needs: ClassVar[type | tuple[type, ...]] = Network  # the class of the models that it can train
    tasks: ClassVar[TaskKinds] = ()  # sites refuse any other; one with a `needs` of its own is only for such models
    takes_totals: ClassVar[bool] = True  # its model rests on sums over the sites
    passes_models: ClassVar[bool] = False  # a site's own weights go to other sites
    visits: ClassVar[bool] = False  # one model goes from site to site, behind the shared preprocessing
    averages_rounds: ClassVar[bool] = False  # it is fedavg or built on it, so it can be an ensemble's base
    personalises: ClassVar[bool] = False  # beside the shared model, each training site gets one that stays there
    passes: ClassVar[int] = 1  # how often an epoch shows a site's rows to models that build on each other
    has_votes: ClassVar[bool] = False  # its model is copies that vote, weighted by their validation scores
    keeps_dp: ClassVar[bool] = False  # under privacy.dp, records reach its model only through DP-SGD
    fixed_model: ClassVar[Model | None] = None  # is used whatever [model] says
    is_given: ClassVar[bool] = False  # its model was made elsewhere, and is tested as it is or updated

    @abstractmethod
    def fit(self, run: "Run") -> Fitted:
        """Trains one batch of trials, by sending tasks to `run.federation`."""

    def options(self) -> list[str]:
        """Returns a phrase for each setting that is worth adding to `describe`, such as "2 cycles"."""
        return []

    def summary(self) -> str:
        """Returns one plain sentence for the report's table of arms."""
        return f"It uses {self.describe()}."

    @property
    def is_baseline(self) -> bool:
        """Whether other arms are compared with it, unless the study says otherwise."""
        return self.role in ("local", "pooled", "transfer", "given")

    @property
    def trains(self) -> bool:
        """Whether anything is fitted to the training rows."""
        return self.role != "given"

    @property
    def is_solitary(self) -> bool:
        """Whether a site's model owes nothing to which other sites take part."""
        return self.role == "local"

    @property
    def is_pooled(self) -> bool:
        """Whether it needs all rows in one place, which only a simulation has."""
        return self.role == "pooled"

    @property
    def samples_sites(self) -> bool:
        """Whether it draws only a share of the sites for each round."""
        return False

    @property
    def votes_by_site(self) -> bool:
        """Whether each training site weighs the copies' votes by its own scores."""
        return False

    @property
    def base_name(self) -> str | None:
        """The arm or method that trains the model which this one starts from."""
        return None

    @property
    def earlier_folder(self) -> Path | None:
        """The saved model that this method adds sites to."""
        return None

    @property
    def saved_folder(self) -> Path | None:
        """The saved model that this method tests."""
        return None

    def second_moments(self, model: Model, pipeline: Pipeline) -> int:
        """Returns the number of parameters behind any sums of products that it asks for."""
        return model.second_moments(pipeline)

    @property
    def named_source(self) -> str | None:
        """The site whose own model the others start from, if the study names one."""
        return None

    def may_be_source(self, site: str) -> bool:
        """Whether the model that this real site trains alone may leave, for the others to start from."""
        return False

    def epochs_alone(self, arm: "Arm") -> int:
        """Returns the most epochs for which a site trains a model of its own."""
        return arm.training.epochs

    def fewest_sites(self, sites: int) -> int:
        """Returns the fewest sites whose rows are in one of its totals, when so many train."""
        return sites

    # Each problem's key is relative to the arm's table, and is empty for the arm as a whole.

    def problems(self, model: Model, training_sites: list[str] | None) -> Iterator[Problem]:
        """Yields what is wrong with its settings. The sites are None until they are known."""
        yield from ()

    def recipe_problems(self, arm: "Arm") -> Iterator[Problem]:
        """Yields the settings of [training] and [preprocess] that it cannot work with."""
        yield from ()

    def data_problems(
        self, strata: Mapping[str, list[int]], leaves_one_out: bool, outcome: Outcome
    ) -> Iterator[Problem]:
        """Yields why it cannot train on sites with these numbers of records in each stratum."""
        yield from ()

    def dp_problems(self) -> Iterator[Problem]:
        """Yields each way in which a record would reach its model without noise."""
        if not self.keeps_dp:
            yield uncovered("type", f"The method {self.type} may use exact figures of the rows", "Use fedavg.")

    def notices(self, hiding: list[str]) -> Iterator[str]:
        """Yields what the user should know before training, when these real sites hide their counts of cases."""
        yield from ()


class Arm(Recipe):
    """One entry of [methods]: a method, with the model, training and preprocessing that it is given."""

    name: str
    method: SerializeAsAny[Method]
    base: "Arm | None" = None  # the arm whose model an ensemble starts from, or a site with none of its own gets
    screened: Annotated[bool | None, Field(exclude=True)] = None  # a task may overrule what the method implies
    head_rules: Annotated[Rules, Field(exclude=True)] = Rules()  # those of the exact fit that a head starts from

    is_tested: ClassVar[bool] = True  # False if its model only starts another arm's

    @property
    def is_given(self) -> bool:
        return self.method.is_given

    @property
    def gives_coefficients(self) -> bool:
        """Whether its fit has terms to show. The features of an image are none."""
        return self.model.gives_coefficients and self.preprocess.shows_columns and not self.is_given

    def budgeted(self, training: Training) -> Training:
        return training.model_copy(update={"rounds": training.rounds * self.method.passes})

    @property
    def refits_without_sites(self) -> bool:
        """Whether it is trained again for each site that is left out. If only its base is tested there, that is."""
        return not (self.method.is_solitary or (self.method.personalises and self.base))

    @property
    def moves_along_rows(self) -> bool:
        """Whether each change to its first layer is a sum of the records' rows. Adam's scaling and noise undo that."""
        on_rows = self.model.trains_in_rounds and not self.model.draws_heat_maps
        return on_rows and self.training.optimizer == "sgd" and self.method.trains and not self.dp

    @property
    def weighs_columns(self) -> bool:
        """Whether its columns can be given an importance, which takes a model whose inputs are one row of numbers."""
        return self.preprocess.shows_columns and not (self.model.draws_heat_maps or self.model.takes_bags)

    def describe_method(self) -> str:
        """Returns a noun phrase for a paper's methods, such as "federated averaging, with sites weighted equally"."""
        options = listing(self.method.options())
        return self.method.describe() + (f", with {options}" if options else "")

    def describe_model(self) -> str:
        """Returns a noun phrase that can follow "The model was"."""
        model = self.model
        return model.describe_visiting() if self.method.visits and isinstance(model, Continuing) else model.describe()

    def disclosures(self, site: str) -> Iterator[str]:
        """Yields sentences for a training site's approval, beyond what each of `tasks` says that it releases."""
        if self.method.may_be_source(site):
            yield f"Under {self.name} the hub may take this site as the source. What leaves is then its local model."
        if self.method.takes_totals and self.model.sums_by_site and not self.is_given:
            yield f"Under {self.name} the totals have a row for each site, so no mask hides this site's part of those."
        shares = (self.method.takes_totals or self.method.passes_models) and not self.is_given
        for text in filter(None, (self.method.discloses(), shares and self.model.discloses())):
            yield f"About {self.name}: {text}"

    def risk_cautions(self) -> list[str]:
        """Returns each cause for which its predicted risks may be distorted, as the subject of a sentence."""
        training, model = self.training, self.model
        other_loss = model.trains_in_rounds and training.loss != "cross_entropy"
        causes = {
            "The focal or hinge loss, or class weights": other_loss
            or (model.uses_class_weights and training.class_weights),
            "Balancing without the prior correction": training.balance and not training.balance.prior_correction,
            model.risk_caution: model.risk_caution,
        }
        return [cause for cause, applies in causes.items() if applies]

    @property
    def tasks(self) -> TaskKinds:
        """The method's tasks that this model leads to."""
        return tuple(task for task in self.method.tasks if isinstance(self.model, getattr(task, "needs", Model)))

    def data_problems(
        self, strata: Mapping[str, list[int]], signed: list[str], leaves_one_out: bool, outcome: Outcome
    ) -> Iterator[Problem]:
        """Yields, by full key, why it cannot be trained on these sites. `signed` columns hold negative numbers."""
        method, model = self.method, self.model
        found = list(method.problems(model, list(strata)))
        found += [] if self.is_given else model.problems(self.preprocess, signed)
        found += method.data_problems(strata, leaves_one_out, outcome)
        if model.sums_by_site and self.training.balance and not method.is_solitary:
            cause = "Balancing gives every site the same share of cases, so the sites' intercepts would be wrong."
            remedy = "Give this arm training = { balance = false }, or model = { site_intercepts = false }."
            found.append(Problem("model.site_intercepts", cause, remedy))
        return (replace(one, where=".".join(filter(None, ["methods", self.name, one.where]))) for one in found)

    def with_screening(self, screened: bool) -> "Arm":
        return self.model_copy(update={"screened": screened})

    def pipeline(self, schema: Schema) -> Pipeline:
        return _pipeline_of(_Itself(self), _Itself(schema))

    def new_pipeline(self, schema: Schema) -> Pipeline:
        pipeline, moments, least = super().pipeline(schema), 0, 0
        if self.method.takes_totals:
            least = 0 if self.is_given else self.model.least_for_gradients(pipeline)
            correlated = sum(widths(pipeline.schema, self.preprocess)) * bool(self.preprocess.drop_correlated)
            moments = max(self.method.second_moments(self.model, pipeline), correlated)
        # A site's own update of a given model is saved as it was tested, so it keeps the rules.
        screened = (self.is_given or not self.method.is_solitary) if self.screened is None else self.screened
        return replace(pipeline, moments=moments, least_for_gradients=least, screened=screened)

    @property
    def takes_totals(self) -> bool:
        """Whether sites add to totals for it: to train, to judge a candidate, or for a pooled model's threshold."""
        return self.method.takes_totals or bool(self.stage) or (self.method.is_pooled and self.threshold == "youden")


class _Itself(Generic[_Held]):
    """Makes settings a key by their identity. They never change, and comparing them is slow."""

    def __init__(self, held: _Held) -> None:
        self.held = held

    def __hash__(self) -> int:
        return id(self.held)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other.held is self.held


@lru_cache(maxsize=32)
def _pipeline_of(arm: _Itself[Arm], schema: _Itself[Schema]) -> Pipeline:
    """Every site needs it for every task, and at a small site it would take as long to make as the task does."""
    return arm.held.new_pipeline(schema.held)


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
    checkpoints: Checkpoints  # belong to this batch, and are shared by the arms
    advance: Callable[[float], None] = lambda done: None  # is told what share of the training is done
    epochs: Mapping[str, int] = field(default_factory=dict)  # for the final fit: by site or ALL, when to stop
    left_out: str | None = None  # the training site that these trials only test on
    ratings: State = field(default_factory=dict)  # for the final fit: an ensemble's scores, by site
    earlier: Earlier | None = None
    saved: Predictor | None = None  # the model in the method's `saved_folder`
    threshold: float | None = None  # the risk that suits a rare outcome, for an arm that sets no threshold

    def __post_init__(self) -> None:
        object.__setattr__(self, "federation", frozen_once(self.federation, self.arm.name, self.arm.model))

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
        """Fits the preprocessing on all sites' training rows, or finds what an arm that prepares alike has fitted."""
        name = f"preprocessing {self.arm.preparation()}"
        with self.sole_fit(name):
            found = self.checkpoints.find(name, _Preprocessing)
            if found is None:
                fitted = fit_across(self.pipeline, self.federation, self.sites, self.arm.name, self.trials)
                found = _Preprocessing(fitted=fitted)
                self.checkpoints.save(name, found)
        return found.fitted

    def sole_fit(self, name: str) -> AbstractContextManager[None]:
        """Waits while another arm works on the checkpoint of this name, so that what they share is fitted once."""
        return one_at_a_time(self.checkpoints.folder, name)

    @property
    def rounds_a_trip(self) -> int:
        """How many of a network's rounds are a few seconds' work. Only then do round trips take much of the time."""
        return 1 if self.federation.simulated else self._quick_rounds

    @property
    def rounds_to_a_save(self) -> int:
        """How many rounds a site trains alone in one task. Many simulated sites would do little but save each one."""
        if not self.federation.simulated:
            return self.rounds_a_trip
        return min(self._quick_rounds, -(-self.places // _SITES_TO_A_ROUND), _MOST_UNSAVED)

    @property
    def _quick_rounds(self) -> int:
        arm = self.arm
        if arm.model.draws_heat_maps or arm.model.takes_bags:
            return 1
        weights = arm.model.size(self.pipeline.width, self.schema.outcome.outputs)[0] * len(self.trials)
        return max(_WORK_A_TRIP // max(weights * max(self.sites.values()) * arm.training.local_epochs, 1), 1)


@contextmanager
def during(arm: str, round_number: int) -> Iterator[None]:
    """Names the arm and the round in the error of a site that fails."""
    try:
        yield
    except SiteError as error:
        if error.code == "lost":  # the run mends this by itself
            raise
        raise RunError(f"Arm {arm}, round {round_number}: {error} The model from before that round is kept.") from error


def network_of(recipe: Recipe) -> Network:
    assert isinstance(recipe.model, Network), "the study check refuses any other model"
    return recipe.model


def first_weights(recipe: Recipe, schema: Schema, seed: int, trials: list[Trial]) -> State:
    """Draws a network's starting weights, which are the same for every method and site."""
    network, pipeline, outputs = network_of(recipe), recipe.pipeline(schema), schema.outcome.outputs
    each = (network.start(pipeline.width, outputs, generator(seed, trial.draw, "weights")) for trial in trials)
    return stack([layers | network.beside_layers(pipeline) | loss_of(pipeline).first_weights() for layers in each])
