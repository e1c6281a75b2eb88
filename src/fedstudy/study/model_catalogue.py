"""Every model that a study file can name."""

from fedstudy.models.imaging.cnn import Cnn
from fedstudy.models.imaging.resnet3d import Resnet3d
from fedstudy.models.model import Model
from fedstudy.models.naive_bayes import NaiveBayes
from fedstudy.models.neural.mlp import Mlp
from fedstudy.models.neural.svm import Svm
from fedstudy.models.regression.logistic import Logistic
from fedstudy.models.trees.boosting import Boosting

MODELS: dict[str, type[Model]] = {
    "mlp": Mlp,
    "svm": Svm,
    "logistic": Logistic,
    "naive_bayes": NaiveBayes,
    "boosting": Boosting,
    "cnn": Cnn,
    "resnet3d": Resnet3d,
}
