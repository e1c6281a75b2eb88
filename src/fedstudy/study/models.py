"""Every model that a study file can name."""

from fedstudy.models.boosting import Boosting
from fedstudy.models.cnn import Cnn
from fedstudy.models.logistic import Logistic
from fedstudy.models.mlp import Mlp
from fedstudy.models.model import Model
from fedstudy.models.naive_bayes import NaiveBayes
from fedstudy.models.resnet3d import Resnet3d
from fedstudy.models.svm import Svm

MODELS: dict[str, type[Model]] = {
    "mlp": Mlp,
    "svm": Svm,
    "logistic": Logistic,
    "naive_bayes": NaiveBayes,
    "boosting": Boosting,
    "cnn": Cnn,
    "resnet3d": Resnet3d,
}
