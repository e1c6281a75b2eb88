"""A torch module on a table, trained by autograd and torch.optim. It shares no step with the compiled trainer."""

import numpy as np
import torch

from fedstudy.arrays import pick, stack
from fedstudy.models.imaging.image_trainer import row_losses

OPTIMISERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}


def built(network, weights, freeze=0):
    """The network's own `module` if it has one, and else a perceptron, with one trial's weights."""
    if hasattr(network, "module"):
        module = network.module(weights)
    else:
        linear = [torch.nn.Linear(*array.shape[::-1]) for array in weights.values() if array.ndim == 2]
        module = torch.nn.Sequential(*[part for layer in linear for part in (layer, torch.nn.ReLU())][:-1])
    module.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    for stage in network.stages()[:freeze]:
        module.get_submodule(stage).requires_grad_(False)
    return module


def trained(module):
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def optimiser_of(module, training):
    kind = OPTIMISERS[training.optimizer]
    return kind(trained(module).values(), lr=training.learning_rate, weight_decay=training.decay)


class Autograd:
    """Its optimiser starts afresh with each trainer."""

    def __init__(self, network, start):
        trials = range(len(next(iter(start.weights.values()))))
        self.start, self.modules = start, [built(network, pick(start.weights, at), start.freeze) for at in trials]
        self.optimisers = [optimiser_of(module, start.training) for module in self.modules]

    def epoch(self, inputs, class_weights, epoch, rngs, active):
        start, losses = self.start, np.where(active, 0, np.nan)
        for trial in np.flatnonzero(active):
            module, optimiser, size = self.modules[trial], self.optimisers[trial], inputs.sizes[trial]
            optimiser.param_groups[0]["lr"] = start.training.learning_rate * start.training.lr_decay**epoch
            for rows in torch.tensor(rngs[trial].permutation(size)).split(start.training.batch_size):
                features, labels = torch.tensor(inputs.features[trial])[rows], torch.tensor(inputs.labels[trial])[rows]
                weights = torch.tensor(class_weights[trial]).float()[labels]
                loss = (row_losses(module(features), labels, start.training) * weights).mean()
                losses[trial] += loss.item() * len(rows) / size
                for name, parameter in trained(module).items():
                    loss = loss + start.pull / 2 * (parameter - torch.tensor(start.weights[name][trial])).square().sum()
                    if start.offset:
                        loss = loss + (parameter * torch.tensor(start.offset[name][trial])).sum()
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
        return losses

    def weights(self):
        return stack([{name: part.numpy() for name, part in one.state_dict().items()} for one in self.modules])

    def optimiser(self):
        return {}
