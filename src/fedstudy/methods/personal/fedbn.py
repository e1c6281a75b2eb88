"""FedBN (Li et al. 2021): everything is averaged but the normalisation layers, which each site keeps.

BatchNorm standardises by a site's own statistics, and then scales and shifts. Other networks get the same in parts:

- One for tables or embeddings has no such layer. A site standardises its numbers by its own means and SDs, and keeps
  the first layer's bias, which is what a shift of the inputs comes to. Without it, no site could have its own level.
- LayerNorm and GroupNorm hold no statistics. A site keeps their scales and shifts, and standardises its pictures by
  its own channel means and SDs.
"""

from collections.abc import Iterator
from typing import ClassVar

from fedstudy.arrays import State, pick
from fedstudy.federation.site import Site
from fedstudy.methods.method import Arm, network_of
from fedstudy.methods.network.fedavg import RoundTask
from fedstudy.methods.personal.own_statistics import channel_statistics, normalisers, own_scaling
from fedstudy.methods.personal.personalised import InParts, key_of
from fedstudy.models.attention.attention_model import Attention
from fedstudy.models.imaging.image_network import ImageNetwork
from fedstudy.models.neural.mlp import Perceptron
from fedstudy.models.predictor import Predictor
from fedstudy.preprocess.pipeline import digest
from fedstudy.preprocess.preprocess_settings import uncovered
from fedstudy.problems import Problem


class FedBn(InParts):
    needs: ClassVar = (Perceptron, Attention, ImageNetwork)
    keeps_dp: ClassVar = False

    def describe(self) -> str:
        return (
            "FedBN, in which each site keeps its own normalisation layers, or in a network without any standardises "
            f"its own inputs and keeps the first layer’s bias{self.elsewhere()}"
        )

    def summary(self) -> str:
        return "Federated, as fedavg, but each hospital normalises by its own statistics."

    def discloses(self) -> str:
        return "This site's own statistics and normalisation layers stay here, and are saved in the kit."

    def first_own(self, site: Site, task: RoundTask) -> State:
        arm, weights = site.arm(task.arm, Arm), task.shared.weights
        network = network_of(arm)
        bias = f"{network.dense_layers()[0]}.bias"
        if not isinstance(network, ImageNetwork):
            return {bias: weights[bias]}
        names, by_batch = normalisers(network, pick(weights, 0))
        own = {name: weights[name] for name in names or [bias]}
        if by_batch or not arm.preprocess.uses_channel_statistics:
            return own
        inputs = arm.pipeline(site.schema).training_inputs(site, task.shared.preprocessing, task.trials, True)
        return own | channel_statistics(inputs, weights)

    def joined(self, site: Site, task: RoundTask, own: State) -> Predictor:
        arm, model = site.arm(task.arm, Arm), super().joined(site, task, own)
        if not (arm.preprocess.shows_columns or arm.preprocess.embedding):
            return model
        fitted = model.preprocessing
        scaling = site.remember(
            "own scaling",
            (*key_of(arm, task.trials), digest(fitted)),
            lambda: own_scaling(arm.pipeline(site.schema), site, fitted, task.trials),
        )
        return model.model_copy(update={"preprocessing": fitted | scaling})

    def recipe_problems(self, arm: Arm) -> Iterator[Problem]:
        if isinstance(arm.model, ImageNetwork) and not arm.model.trains_backbone and not arm.dp:
            cause = "Every stage is frozen, so a site has no normalisation layer to train."
            yield Problem("model.freeze", cause, "Lower it, or use preprocess.embedding with an mlp.")
        elif isinstance(arm.model, ImageNetwork) and arm.model.keeps_statistics and not arm.dp:
            cause = "This network's normalisation stays as it came, so a site could not have its own."
            yield Problem("model.batch_norm", cause, 'Give this arm model = { batch_norm = "batch", adapters = 0 }.')

    def dp_problems(self) -> Iterator[Problem]:
        yield uncovered("type", "FedBN normalises by exact statistics of a site's rows", "Use fedper or ditto.")
