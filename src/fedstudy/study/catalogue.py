"""Every name that a study file or a task can use. Nothing else is ever run."""

from typing import Any

from fedstudy.evaluation.describe import Describe
from fedstudy.evaluation.scoring import CountScores, Score
from fedstudy.federation.task import Task
from fedstudy.methods.baselines import Local, Majority, Pooled
from fedstudy.methods.fedavg import FedAvg
from fedstudy.methods.fedprox import FedProx
from fedstudy.methods.method import Method
from fedstudy.methods.transfer import Transfer
from fedstudy.models.mlp import Mlp
from fedstudy.models.model import Model
from fedstudy.preprocess.pipeline import Summarise

MODELS: dict[str, type[Model]] = {
    "mlp": Mlp,
}

METHODS: dict[str, type[Method]] = {
    "majority": Majority,
    "local": Local,
    "pooled": Pooled,
    "transfer": Transfer,
    "fedavg": FedAvg,
    "fedprox": FedProx,
}

TASKS: set[type[Task[Any]]] = {
    Describe,
    Summarise,
    Score,
    CountScores,
    *(task for method in METHODS.values() for task in method.tasks),
}
