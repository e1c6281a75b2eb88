"""Every name that a study file or a task can use. Nothing else is ever run."""

from typing import Any

from fedstudy.evaluation.describe import Describe
from fedstudy.evaluation.scoring import CountScores, Score
from fedstudy.federation.task import Task
from fedstudy.methods.baselines import Local, Majority, Pooled
from fedstudy.methods.exact import Exact
from fedstudy.methods.fedavg import FedAvg
from fedstudy.methods.fedopt import FedOpt
from fedstudy.methods.fedprox import FedProx
from fedstudy.methods.incremental import Incremental
from fedstudy.methods.method import Method
from fedstudy.methods.scaffold import Scaffold
from fedstudy.methods.transfer import Transfer
from fedstudy.models.logistic import Logistic
from fedstudy.models.mlp import Mlp
from fedstudy.models.model import Model
from fedstudy.models.naive_bayes import NaiveBayes
from fedstudy.models.svm import Svm
from fedstudy.preprocess.pipeline import Summarise

MODELS: dict[str, type[Model]] = {
    "mlp": Mlp,
    "svm": Svm,
    "logistic": Logistic,
    "naive_bayes": NaiveBayes,
}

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
    "exact": Exact,
}

TASKS: set[type[Task[Any]]] = {
    Describe,
    Summarise,
    Score,
    CountScores,
    *(task for method in METHODS.values() for task in method.tasks),
}
