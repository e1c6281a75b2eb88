"""Any torch module, trained by autograd and torch.optim."""

import numpy as np
import torch

from fedstudy.models.neural.loss import row_losses
from fedstudy.models.neural.module_trainer import Learners


class Autograd(Learners):
    def epoch(self, inputs, class_weights, epoch, rngs, active):
        losses = np.full(len(active), np.nan)
        for trial in np.flatnonzero(active):
            learner, size, losses[trial] = self._learners[trial], inputs.sizes[trial], 0
            training = learner._start.training
            for rows in torch.tensor(rngs[trial].permutation(size)).split(training.batch_size):
                features, labels = torch.tensor(inputs.features[trial])[rows], torch.tensor(inputs.labels[trial])[rows]
                weights = torch.tensor(class_weights[trial]).float()[labels]
                logits = learner.step(features, labels, weights / len(rows), training.rate(epoch))
                losses[trial] += float((row_losses(logits, labels, training) * weights).sum()) / size
        return losses
