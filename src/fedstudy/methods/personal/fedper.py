"""FedPer (Arivazhagan et al. 2019): the body of the network is averaged, and each site keeps the last layers."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

from pydantic import Field

from fedstudy.arrays import State
from fedstudy.federation.site import Site
from fedstudy.methods.method import Arm, network_of
from fedstudy.methods.network.fedavg import RoundTask
from fedstudy.methods.personal.personalised import InParts
from fedstudy.models.attention.attention_model import Attention
from fedstudy.models.imaging.image_network import ImageNetwork
from fedstudy.models.neural.mlp import Perceptron
from fedstudy.models.neural.network import Network
from fedstudy.problems import Problem, counted


def _above_a_body(network: Network) -> list[str]:
    """Returns the dense layers that have something below them to share."""
    return network.dense_layers()[not network.trains_backbone :]


class FedPer(InParts):
    layers: Annotated[int, Field(ge=1)] = 1

    needs: ClassVar = (Perceptron, Attention, ImageNetwork)

    def describe(self) -> str:
        head = "its own last layer" if self.layers == 1 else f"its own last {self.layers} layers"
        return f"FedPer, in which each site keeps {head}, or its intercept if only one layer trains{self.elsewhere()}"

    def summary(self) -> str:
        return "Federated: hospitals share the body of a network, and each keeps a head of its own."

    def discloses(self) -> str:
        return "The head that this site trains stays here, and is saved in the kit."

    def first_own(self, site: Site, task: RoundTask) -> State:
        network = network_of(site.arm(task.arm, Arm))
        names = [f"{layer}.{part}" for layer in _above_a_body(network)[-self.layers :] for part in ("weight", "bias")]
        return {name: task.shared.weights[name] for name in names or [f"{network.dense_layers()[-1]}.bias"]}

    def recipe_problems(self, arm: Arm) -> Iterator[Problem]:
        if self.layers > (most := max(len(_above_a_body(network_of(arm))), 1)):
            cause = f"Of this model, a site can keep {counted(most, 'dense layer')} and still share a body."
            yield Problem("layers", cause, "Lower it, or give the model more dense layers.")
