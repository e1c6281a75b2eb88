"""Every name that a study file or a task can use. Nothing else is ever run."""

from fedstudy.evaluation.cohort.covering import CountCohort, FindHidden, SumNumbers
from fedstudy.evaluation.cohort.describe import Describe
from fedstudy.evaluation.cohort.filtered_rows import DescribeSifting
from fedstudy.evaluation.scoring.score_histograms import AddInfluence, CountRanges, CountScores
from fedstudy.evaluation.scoring.scores import Score
from fedstudy.evaluation.scoring.small_sites import AddResults, CountTested
from fedstudy.evaluation.scoring.subgroup_scores import ScoreSubgroups
from fedstudy.evaluation.scoring.threshold import ChooseThreshold
from fedstudy.explain.importance import CountSplits, WeighColumns
from fedstudy.explain.pictures.examples import DrawExamples
from fedstudy.explain.pictures.samples import DrawSamples
from fedstudy.methods.baselines import Local, Majority, Pooled
from fedstudy.methods.exact import Exact
from fedstudy.methods.incremental import Incremental
from fedstudy.methods.method import Method, TaskKinds
from fedstudy.methods.network.ensemble import Ensemble
from fedstudy.methods.network.fedavg import FedAvg
from fedstudy.methods.network.fedopt import FedOpt
from fedstudy.methods.network.fedprox import FedProx
from fedstudy.methods.network.scaffold import Scaffold
from fedstudy.methods.standing import AskStanding
from fedstudy.methods.transfer import Transfer
from fedstudy.preprocess.pipeline import CountClasses, CountPatients, Summarise
from fedstudy.study.model_catalogue import MODELS

__all__ = ["EXPLAINING_TASKS", "METHODS", "MODELS", "STUDY_TASKS", "TASKS", "TESTING_TASKS", "TRAINING_TASKS"]

METHODS: dict[str, type[Method]] = {
    "majority": Majority,
    "local": Local,
    "pooled": Pooled,
    "transfer": Transfer,
    "fedavg": FedAvg,
    "fedprox": FedProx,
    "scaffold": Scaffold,
    "fedopt": FedOpt,
    "incremental": Incremental,
    "ensemble": Ensemble,
    "exact": Exact,
}

EXPLAINING_TASKS = (WeighColumns, CountSplits)
# Beside a method's own: those about the cohort, and those that any arm can lead to where it trains and is tested.
STUDY_TASKS: TaskKinds = (Describe, FindHidden, CountCohort, SumNumbers, CountTested)
TRAINING_TASKS: TaskKinds = (AskStanding, CountPatients, Summarise, CountClasses, DescribeSifting, ChooseThreshold)
TESTING_TASKS: TaskKinds = (
    Score,
    ScoreSubgroups,
    AddResults,
    CountRanges,
    CountScores,
    AddInfluence,
    DrawSamples,
    DrawExamples,
    *EXPLAINING_TASKS,
)
TASKS = {*STUDY_TASKS, *TRAINING_TASKS, *TESTING_TASKS, *(task for method in METHODS.values() for task in method.tasks)}
