"""Ditto (Li et al. 2021): beside fedavg's model w, each site trains its own model v on loss + (mu / 2) |v - w|^2.

The paper calls mu lambda. In each round, w is the shared model that the round began with.
"""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from fedstudy.arrays import State, pick
from fedstudy.federation.site import Site
from fedstudy.methods.method import Arm, network_of
from fedstudy.methods.network.fedavg import RoundTask, TrainRound
from fedstudy.methods.network.site_training import SiteTraining
from fedstudy.methods.personal.personalised import Personalised, key_of, moved_by, seen_apart
from fedstudy.methods.standing import rare_columns, stands_alone
from fedstudy.models.neural.network import Start


class Ditto(Personalised):
    mu: Annotated[float, Field(gt=0)] = 0.1

    passes: ClassVar = 2

    def describe(self) -> str:
        return (
            f"Ditto, in which each site trains a model of its own, held near that of federated averaging by a penalty "
            f"of {self.mu:g}; a site that did not train was given the averaged model"
        )

    def summary(self) -> str:
        return "Federated, as fedavg, and each hospital also trains a model of its own, held near the shared one."

    def discloses(self) -> str:
        return "The model that this site trains for itself stays here, and is saved in the kit."

    def first_own(self, site: Site, task: RoundTask) -> State:
        still = network_of(site.arm(task.arm, Arm)).still(pick(task.shared.weights, 0))
        return {name: array for name, array in task.shared.weights.items() if name not in still}

    def train_at(self, site: Site, task: TrainRound, own: State) -> tuple[State, State]:
        sums, arm, shared = task.train(site).sums, site.arm(task.arm, Arm), task.shared.weights
        apart = seen_apart(arm)
        # Less the shared model, its own would show a patient with a rare value to whoever is given both.
        able, rare = site.remember(
            "standing for an own model",
            key_of(arm, task.trials),
            lambda: (stands_alone(site, apart, task.trials), rare_columns(site, apart, task.trials)),
        )
        if not able:
            return sums, {name: shared[name] for name in own}
        rows = SiteTraining(site, apart if rare else arm, task.trials, task.shared.preprocessing)
        # The trainer pulls towards where it starts, and the offset moves that pull to the shared weights.
        offset = {name: self.mu * (array.astype(np.float64) - shared[name]) for name, array in own.items()}
        trainer = rows.trainer(Start(shared | own, arm.training, pull=self.mu, offset=offset), self)
        epochs = arm.training.local_epochs
        for epoch in range((task.round - 1) * epochs, task.round * epochs):
            rows.epoch(trainer, epoch, np.ones(len(task.trials), dtype=bool))
        trained = trainer.weights()
        moved = {name: trained[name].astype(np.float64) - array for name, array in own.items()}
        return sums, moved_by(own, rows.first_update(f"own model, {task.version()}", moved))
