"""A linear support vector machine: the hinge loss, minimised by gradient steps."""

from fedstudy.models.neural.mlp import Perceptron
from fedstudy.models.training import Training


class Svm(Perceptron):
    type: str = "svm"

    def describe(self) -> str:
        return "a linear support vector machine"

    def trained_by(self, training: Training) -> Training:
        return training.model_copy(update={"loss": "hinge"})
