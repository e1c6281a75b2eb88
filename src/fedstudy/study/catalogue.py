"""Every model, method and task that a study can name. Nothing else is ever run.

The tables hold what is built in. The functions look there first, and then import the plug-in of that name.
"""

from collections.abc import Iterable
from typing import Any

from fedstudy import plugins
from fedstudy.data.schema import Schema
from fedstudy.effect.weighting import Weighting
from fedstudy.evaluation.cohort.by_outcome import ShowByOutcome, SumByOutcome
from fedstudy.evaluation.cohort.covering import CountCohort, FindHidden, SumNumbers
from fedstudy.evaluation.cohort.describe import Describe
from fedstudy.evaluation.cohort.filtered_rows import DescribeFiltering
from fedstudy.evaluation.cohort.rough_size import CountRoughly
from fedstudy.evaluation.curves.curve_tasks import CountFollowUp, CountLevels, TabulateFollowUp
from fedstudy.evaluation.scoring.pairs_across import AddPairInfluence, CountPairRanges, CountPairs, ListRanks
from fedstudy.evaluation.scoring.score_histograms import AddInfluence, CountRanges, CountScores
from fedstudy.evaluation.scoring.scores import Score
from fedstudy.evaluation.scoring.small_sites import AddResults, CountTested
from fedstudy.evaluation.scoring.subgroup_scores import ScoreSubgroups
from fedstudy.evaluation.scoring.threshold import ChooseThreshold
from fedstudy.evaluation.site_signal.telling_apart import SIGNAL_TASKS
from fedstudy.explain.importance import CountSplits, WeighColumns
from fedstudy.explain.pictures.examples import DrawExamples
from fedstudy.explain.pictures.samples import DrawSamples
from fedstudy.federation.computing import TellDevices
from fedstudy.federation.remote import Begin, End, Keep
from fedstudy.federation.secure_sum import Greet, Mask
from fedstudy.methods.baselines import Local, Majority, Pooled
from fedstudy.methods.exact import Exact
from fedstudy.methods.given.given_model import Given
from fedstudy.methods.head_start.probe_fits import EmbedForHead
from fedstudy.methods.incremental import Incremental
from fedstudy.methods.meta.meta_analysis import Meta
from fedstudy.methods.method import Method, TaskKinds
from fedstudy.methods.network.ensemble import Ensemble
from fedstudy.methods.network.fedavg import FedAvg
from fedstudy.methods.network.fedopt import FedOpt
from fedstudy.methods.network.fedprox import FedProx
from fedstudy.methods.network.frozen_weights import KeepFrozen
from fedstudy.methods.network.scaffold import Scaffold
from fedstudy.methods.personal.ditto import Ditto
from fedstudy.methods.personal.fedbn import FedBn
from fedstudy.methods.personal.fedper import FedPer
from fedstudy.methods.refit_baseline import FitOwnBaseline, SumHazards
from fedstudy.methods.shown_intercepts import ShowIntercept
from fedstudy.methods.standing import AskStanding
from fedstudy.methods.transfer import Transfer
from fedstudy.models.attention.attention_model import Attention
from fedstudy.models.formula.printed_formula import Formula
from fedstudy.models.frozen.embedding_tasks import EmbedImages, KeepNetwork
from fedstudy.models.imaging.cnn import Cnn
from fedstudy.models.imaging.resnet3d import Resnet3d
from fedstudy.models.model import Model
from fedstudy.models.naive_bayes import NaiveBayes
from fedstudy.models.neural.mlp import Mlp
from fedstudy.models.neural.svm import Svm
from fedstudy.models.regression.families.linear import Linear
from fedstudy.models.regression.families.logistic import Logistic
from fedstudy.models.regression.families.negative_binomial import NegativeBinomial
from fedstudy.models.regression.families.ordinal import Ordinal
from fedstudy.models.regression.families.poisson import Poisson
from fedstudy.models.survival.cox import Cox
from fedstudy.models.trees.boosting import Boosting
from fedstudy.outcomes.metric import Metric
from fedstudy.preprocess.fit_pipeline import CountClasses, CountPatients, Summarise

MODELS: dict[str, type[Model]] = {
    "mlp": Mlp,
    "svm": Svm,
    "logistic": Logistic,
    "cox": Cox,
    "linear": Linear,
    "poisson": Poisson,
    "negative_binomial": NegativeBinomial,
    "ordinal": Ordinal,
    "naive_bayes": NaiveBayes,
    "boosting": Boosting,
    "attention": Attention,
    "cnn": Cnn,
    "resnet3d": Resnet3d,
}

# Those that a message may suggest without knowing whether records hold several images.
USUAL_MODELS = {name: kind for name, kind in MODELS.items() if not kind.takes_bags}

METHODS: dict[str, type[Method]] = {
    "majority": Majority,
    "local": Local,
    "pooled": Pooled,
    "transfer": Transfer,
    "fedavg": FedAvg,
    "fedprox": FedProx,
    "scaffold": Scaffold,
    "fedopt": FedOpt,
    "fedbn": FedBn,
    "fedper": FedPer,
    "ditto": Ditto,
    "incremental": Incremental,
    "ensemble": Ensemble,
    "exact": Exact,
    "meta": Meta,
    "given": Given,
}

EXPLAINING_TASKS = (WeighColumns, CountSplits)
OUTCOME_TASKS = (SumByOutcome, ShowByOutcome)
CURVE_TASKS = (TabulateFollowUp, CountLevels, CountFollowUp)
# Beside a method's own: those about the cohort, and those that any arm can lead to where it trains and is tested.
STUDY_TASKS: TaskKinds = (
    Describe,
    CountRoughly,
    FindHidden,
    CountCohort,
    SumNumbers,
    CountTested,
    TellDevices,
    *OUTCOME_TASKS,
    *CURVE_TASKS,
)
TRAINING_TASKS: TaskKinds = (
    AskStanding,
    CountPatients,
    Summarise,
    CountClasses,
    DescribeFiltering,
    ChooseThreshold,
    SumHazards,
    FitOwnBaseline,
    ShowIntercept,
    EmbedForHead,
)
TESTING_TASKS: TaskKinds = (
    Score,
    ScoreSubgroups,
    AddResults,
    CountRanges,
    CountScores,
    AddInfluence,
    ListRanks,
    CountPairRanges,
    CountPairs,
    AddPairInfluence,
    EmbedImages,
    KeepNetwork,
    KeepFrozen,
    DrawSamples,
    DrawExamples,
    *EXPLAINING_TASKS,
    *SIGNAL_TASKS,
)
TASKS = {*STUDY_TASKS, *TRAINING_TASKS, *TESTING_TASKS, *(task for method in METHODS.values() for task in method.tasks)}
TASKS |= set(Weighting.tasks)

_FIXED_MODELS = {kind.fixed_model.type: type(kind.fixed_model) for kind in METHODS.values() if kind.fixed_model}
_FIXED_MODELS["formula"] = Formula


def model_kind(name: str) -> type[Model]:
    """Returns the class of the model with this `type`. Raises StudyError if it needs a plug-in that is unusable."""
    kind: type[Model] = (MODELS | _FIXED_MODELS).get(name) or plugins.load("model", name, Model)
    return kind


def saved_model(settings: dict[str, Any]) -> Model:
    """Returns the model that a model.json describes. Release 0.1.0 did not dilate, and so did not say."""
    unsaid = {"dilated": False} if settings["type"] == "resnet3d" else {}
    return model_kind(settings["type"]).model_validate(unsaid | settings)


def method_kind(name: str) -> type[Method]:
    """Returns the class of the method with this `type`. Raises StudyError if it needs a plug-in that is unusable."""
    if name in METHODS:
        return METHODS[name]
    kind: type[Method] = plugins.load("method", name, Method)
    plugin = plugins.find("method", name)
    if kind.fixed_model and type(kind.fixed_model) not in _FIXED_MODELS.values():
        raise plugin.error("has a fixed_model, which no saved model could name")
    # A message names its kind, so a second task of one name would be run in place of the first.
    taken = {task.__name__ for task in TASKS} | {message.__name__ for message in (Begin, End, Keep, Greet, Mask)}
    for task in (task for task in kind.tasks if task not in TASKS):
        if task.__name__ in taken:
            raise plugin.error(f"has a task called {task.__name__}, as fedstudy has")
        if not task.leaves or not hasattr(task, "release"):
            raise plugin.error(f"does not say, with `release` and `leaves`, what its task {task.__name__} gives out")
        if not {"arm", "trials"} <= task.model_fields.keys():
            raise plugin.error(f"has a task {task.__name__} without the fields `arm` and `trials`")
    return kind


def plugin_of(part: Model | Method) -> plugins.Plugin | None:
    """Returns the plug-in that a model or method comes from, or None if it is built in."""
    if isinstance(part, Method):
        return None if part.type in METHODS else plugins.find("method", part.type)
    return None if part.type in MODELS | _FIXED_MODELS else plugins.find("model", part.type)


def with_plugin_metrics(schema: Schema, names: Iterable[str]) -> Schema:
    """Returns the schema with these plug-ins' metrics after the built-in ones, in the order of their names."""
    added = {name: plugins.load("metric", name, Metric) for name in sorted(set(names) - set(schema.outcome.metrics))}
    for name, metric in added.items():
        if fault := metric.fault(schema.outcome):
            raise plugins.find("metric", name).error(fault)
    return schema.with_metrics(added) if added else schema
