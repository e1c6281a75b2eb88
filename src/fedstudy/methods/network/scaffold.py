"""SCAFFOLD (Karimireddy et al. 2020): fedavg with each site's drift corrected by control variates.

A site adds c - c_k to its gradients, where c_k estimates its own gradient and c everyone's. Afterwards it sets
c_k to c_k - c + (w_before - w_after) / (the sum of its steps' rates), which is the paper's option II.
"""

from collections.abc import Iterator, Mapping
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Mask, State, pick
from fedstudy.federation.site import Site
from fedstudy.federation.task import Sums
from fedstudy.federation.wire import Message
from fedstudy.methods.method import Arm, Run, network_of
from fedstudy.methods.network.fedavg import FedAvg, ReviewRound, SumRound, TrainRound, by_trial
from fedstudy.models.predictor import Predictor
from fedstudy.problems import Problem

_CONTROL, _EVERYONE = "control/", "share of everyone"


class _Control(Message):
    variate: State


class ScaffoldRound(TrainRound):
    """Reads the site's variate of the round before, and writes this round's."""

    leaves: ClassVar = "the change that training on its patients makes to the shared network, and its mean gradient"

    control: State

    def run(self, site: Site) -> Sums:
        arm, before = site.arm(self.arm, Arm), self.shared.weights
        assert isinstance(arm.method, FedAvg)
        idle = network_of(arm).buffers(pick(before, 0)) | network_of(arm).still(pick(before, 0))
        zeros = {name: np.zeros(array.shape) for name, array in before.items() if name not in idle}
        own = site.store.read(f"variate of {self.version(1)}", _Control).variate if self.round > 1 else zeros
        offset = {name: self.control.get(name, 0.0) - own[name] for name in zeros}
        sums, moved, sizes, trained = self.train(site, offset)

        training = arm.training
        epochs = range((self.round - 1) * training.local_epochs, self.round * training.local_epochs)
        each = zip((-(-np.maximum(sizes, 1) // training.batch_size)).tolist(), trained.tolist(), strict=True)
        # A trial in which the site sat out has kept no epoch, and its change is not used.
        rates = np.array([sum(training.rates(one, steps).sum() for one in epochs[: kept or 1]) for steps, kept in each])
        new = {name: -offset[name] - by_trial(moved[name], 1 / rates) for name in zeros}
        changes = {name: by_trial(new[name] - own[name], self.chosen) for name in zeros}
        variate = {name: own[name] + changes[name] for name in own}
        site.store.add(f"variate of {self.version()}", _Control(variate=variate))
        # Last round's stays, since this round may be asked for again.
        site.store.discard(f"variate of {self.version(2)}")
        share = arm.method.share(sizes)
        controls = {_CONTROL + name: by_trial(change, share) for name, change in changes.items()}
        return Sums(arrays=sums | controls | {_EVERYONE: share})


class Scaffold(FedAvg):
    tasks: ClassVar = (ScaffoldRound, ReviewRound, SumRound)

    def describe(self) -> str:
        return "SCAFFOLD"

    def summary(self) -> str:
        return "Federated, as fedavg, with each hospital’s steps corrected for how its patients differ."

    def recipe_problems(self, arm: Arm) -> Iterator[Problem]:
        if arm.training.optimizer != "sgd":
            remedy = 'Give this arm training = { optimizer = "sgd", learning_rate = 0.05 }.'
            yield Problem("training.optimizer", "Scaffold's corrections hold only for plain SGD.", remedy)

    def round_tasks(
        self, run: Run, number: int, shared: Predictor, memory: State, chosen: Mapping[str, Mask]
    ) -> Mapping[str, TrainRound]:
        # A site that sits the round out still carries its variate forward, and counts in c.
        return {
            site: ScaffoldRound(
                arm=run.arm.name, trials=run.trials, round=number, shared=shared, chosen=trials, control=memory
            )
            for site, trials in chosen.items()
        }

    def server_step(self, changes: State, memory: State, sums: State) -> tuple[State, State]:
        return changes, {
            name: memory.get(name, 0.0) + by_trial(sums[_CONTROL + name], 1 / sums[_EVERYONE]) for name in changes
        }
