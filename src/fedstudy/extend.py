"""What a plug-in imports. These names stay from release to release, which those in other modules may not.

| To add    | Subclass or make           | Entry-point group  |
| --------- | -------------------------- | ------------------ |
| a model   | `SummedModel` or `Network` | `fedstudy.models`  |
| a method  | `Method`, with its `Task`s | `fedstudy.methods` |
| a metric  | `Metric(...)`              | `fedstudy.metrics` |
| a reader  | `TableReader`              | `fedstudy.readers` |

The entry point's name is the name that a study file uses. `fedstudy.testing` has the suites to test a plug-in with.
"""

from fedstudy.arrays import Array, Floats, Ints, State, pick, ratio, stack
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.readers.reader import TableReader
from fedstudy.federation.site import Site
from fedstudy.federation.state import TypedState
from fedstudy.federation.task import Sums, Task
from fedstudy.federation.wire import Message
from fedstudy.methods.method import Arm, Fitted, Method, Run
from fedstudy.methods.network.fedavg import FedAvg
from fedstudy.models.model import Continuing, Model
from fedstudy.models.neural.mlp import Perceptron
from fedstudy.models.neural.network import Network, Start, Trainer
from fedstudy.models.predictor import Predictor
from fedstudy.models.summed import SummedModel, TrainingRows
from fedstudy.outcomes.counts import Counts
from fedstudy.outcomes.metric import Metric
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.problems import Problem

__all__ = [  # noqa: RUF022
    "Model", "SummedModel", "TrainingRows", "Continuing", "Network", "Perceptron", "Start", "Trainer", "Pipeline",
    "Method", "FedAvg", "Arm", "Run", "Fitted", "Predictor", "Task", "Message", "Sums", "Site", "Trial",
    "Metric", "Counts", "TableReader", "Problem",
    "State", "TypedState", "Array", "Floats", "Ints", "pick", "ratio", "stack",
]  # fmt: skip
