"""A site's half of any network's training: its rows behind one preprocessing, and the loop over them."""

import hashlib
import hmac
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, State, ratio
from fedstudy.cores import cached_property
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part
from fedstudy.evaluation.scoring.scores import by_trial, logits_of, scored_rows
from fedstudy.federation.failure import RefusedError
from fedstudy.federation.site import Site
from fedstudy.federation.task import NotFiniteError
from fedstudy.federation.wire import Message
from fedstudy.methods.method import network_of
from fedstudy.models.losses.loss import Loss, fitted_anew, loss_of
from fedstudy.models.losses.periods import RISES, learnt_baseline
from fedstudy.models.neural.network import Start, Trainer
from fedstudy.models.neural.private_trainer import PrivateTrainer
from fedstudy.models.predictor import Predictor, Recipe
from fedstudy.preprocess.fitted import StrataCounts, stretch_of
from fedstudy.preprocess.inputs import Inputs, Targets
from fedstudy.preprocess.pipeline import digest
from fedstudy.settings import Settings

AnyTrainer = Trainer | PrivateTrainer


class _Update(Message):
    changes: State


@dataclass(frozen=True)
class SiteTraining:
    site: Site
    recipe: Recipe
    trials: list[Trial]
    preprocessing: State
    cross_fit: bool = True  # False if the preprocessing was fitted on another site's rows
    _made: list[Inputs] = field(default_factory=list, init=False, compare=False, repr=False)

    @cached_property
    def loss(self) -> Loss:
        return loss_of(self.recipe.pipeline(self.site.schema))

    @property
    def inputs(self) -> Inputs:
        # In Python 3.11 a cached property has one lock for all objects, so sites would wait for each other's rows.
        if not self._made:
            inputs = self.loss.pipeline.training_inputs(self.site, self.preprocessing, self.trials, self.cross_fit)
            self._made.append(self._with_targets(inputs, Part.TRAIN))
        return self._made[0]

    def _with_targets(self, inputs: Inputs, part: Part) -> Inputs:
        if self.loss.of_classes:
            return inputs
        name = f"targets of {part.name}"
        return replace(
            inputs, targets=self.site.remember(name, self._key, lambda: self.loss.of_batch(self._own, inputs))
        )

    @cached_property
    def _key(self) -> tuple[Hashable, ...]:
        pipeline = self.loss.pipeline
        settings = pipeline.settings, pipeline.rules, pipeline.screened, pipeline.private
        return *settings, digest(self.preprocessing), tuple(self.trials), self.cross_fit

    @cached_property
    def _own(self) -> State:
        """The preprocessing that targets are made from. Where it is another site's, a part is fitted anew."""
        if self.cross_fit or not (steps := self.loss.own_steps()):
            return self.preprocessing
        rows = partial(self.loss.pipeline.training_rows, self.site, self.preprocessing, self.trials)
        return self.site.remember("own steps", self._key, lambda: fitted_anew(steps, self.preprocessing, [*rows()]))

    @cached_property
    def sizes(self) -> Ints:
        """The rows [trial], or under dp the patients, that an epoch is cut from and that the site is weighed by."""
        if self.recipe.dp is None:
            return self.inputs.sizes
        return np.array([len(records) for records in self.inputs.records])

    def trainer(self, start: Start, method: Settings | None = None) -> AnyTrainer:
        """Returns the trainer. Give the `method` unless the site trains alone, which is alike under every method."""
        network, dp = network_of(self.recipe), self.recipe.dp
        # Compiled code checks no index.
        if any(start.weights[name].shape[1:] != first.shape for name, first in self.loss.first_weights().items()):
            raise ValueError("The baseline hazard has another shape")
        if dp is None:
            return network.trainer(start)
        settings = self.recipe.recipe_digest(), method and method.digest(), start.freeze
        # With the rows and the start in the keys, other data never get the same batches. If they did, equal models
        # would show that the patient who differs had not been drawn.
        rows = self.inputs.digests
        starts = _digests([start.weights, start.optimiser or {}, start.offset or {}, self.preprocessing], len(rows))
        each = zip(self.trials, rows, starts, strict=True)
        keys = [partial(_derived_key, self.site.noise_key(*settings, *own)) for own in each]
        return PrivateTrainer(network.trainer(start), self.recipe.budgeted(start.training), dp, keys)

    def epoch(self, trainer: AnyTrainer, epoch: int, active: Mask) -> Floats:
        """Trains for one epoch, counted from 0 across rounds, and returns the loss [trial].

        Without dp, every method shows a site's rows in the same order.
        """
        if self.recipe.dp:
            assert isinstance(trainer, PrivateTrainer), "under dp, nothing else may train"
            loss = trainer.epoch(self.inputs, self._class_weights, epoch, active)
        else:
            rngs = [self.site.rng(trial, "order", epoch) for trial in self.trials]
            assert not isinstance(trainer, PrivateTrainer)
            loss = trainer.epoch(self.inputs, self._class_weights, epoch, rngs, active)
        if not all(np.isfinite(array).all() for array in trainer.weights().values()):
            raise NotFiniteError
        return loss

    def first_update(self, version: str, changes: State) -> State:
        """Under dp, a round that is repeated gives the update that it gave before.

        After a change of device or library it would have new noise, and a second update would spend the budget again.
        """
        if self.recipe.dp is None:
            return changes
        if self.site.is_real and self.site.store.is_damaged(f"update of {version}"):
            raise RefusedError("damaged-record")
        self.site.store.add(f"update of {version}", _Update(changes=changes))
        return self.site.store.read(f"update of {version}", _Update).changes

    def validate(self, weights: State, watched: str | None) -> State:
        """Returns the loss that is trained on and the watched metric, which are NaN without validation rows."""
        predictor = Predictor(preprocessing=self.preprocessing, weights=weights)
        logits, inputs = logits_of(self.site, self.recipe, self.trials, predictor, Part.VALIDATION)
        outputs = (logits - predictor.shift[:, None]) / stretch_of(self.preprocessing)[:, None]
        targets, outcome = self._with_targets(inputs, Part.VALIDATION).targets, self.site.schema.outcome
        loss = _target_loss(outputs, targets, inputs.sizes, weights) if targets else self._class_loss(outputs, inputs)
        figures, shown = {"validation/loss": loss}, set(network_of(self.recipe).curve_metrics) & set(outcome.metrics)
        for metric in sorted({watched or "loss", *shown} - {"loss"}):
            scored = by_trial(logits, inputs, predictor.bars(self.recipe.threshold))
            if RISES in weights:
                judged = predictor.with_baseline(learnt_baseline(self._own, weights))
                scored = scored_rows(self.site, self.recipe, self.trials, judged, Part.VALIDATION)
            figures[f"validation/{metric}"] = np.array([outcome.score(metric, rows) for rows in scored])
        return figures

    def _class_loss(self, logits: Floats, inputs: Inputs) -> Floats:
        """Returns each trial's mean of the loss that is trained on, or NaN where it has no rows."""
        from fedstudy.models.neural.kernels.row_losses import class_losses

        # Of two classes, the network's own output is the second logit.
        outputs = logits[..., 1:] - logits[..., :1] if logits.shape[-1] == 2 else logits
        flat, training = outputs.reshape(-1, outputs.shape[-1]).T.astype(np.float32, order="C"), self.recipe.training
        labels, alike, losses = inputs.labels.flatten(), np.ones(max(len(flat), 2)), np.empty(inputs.labels.size)
        hinge, gamma = training.loss == "hinge", float(training.gamma)
        class_losses(flat, labels, alike, np.arange(len(labels)), hinge, gamma, 1.0, losses)
        weights = np.take_along_axis(self._class_weights * self._thinning, inputs.labels, axis=1) * inputs.present
        return ratio((losses.reshape(weights.shape) * weights).sum(axis=1), inputs.sizes)

    @cached_property
    def _class_weights(self) -> Floats:
        return self.recipe.training.weights_of_classes(StrataCounts.of(self.preprocessing).seen.astype(np.float64))

    @property
    def _thinning(self) -> Floats:
        """Weights [trial, class] that give validation rows, which are never balanced, the training rows' shares."""
        counts = StrataCounts.of(self.preprocessing)
        trained, true = (rows / rows.sum(axis=1, keepdims=True) for rows in (counts.seen, counts.strata))
        return np.asarray(np.divide(trained, true, out=np.ones_like(true), where=true > 0))


def _derived_key(key: bytes, *purpose: object) -> bytes:
    return hmac.digest(key, repr(purpose).encode(), "sha256")


def _digests(states: list[State], trials: int) -> list[str]:
    """Returns a digest of each trial's part of these states."""
    arrays = {f"{place} {name}": array for place, state in enumerate(states) for name, array in sorted(state.items())}
    layout = repr([(name, array.dtype.str, array.shape[1:]) for name, array in arrays.items()]).encode()
    each = ([layout, *(array[trial : trial + 1].tobytes() for array in arrays.values())] for trial in range(trials))
    return [hashlib.sha256(b"".join(parts)).hexdigest() for parts in each]


def _target_loss(outputs: Floats, targets: Targets, sizes: Ints, weights: State) -> Floats:
    """Returns each trial's mean of the loss that is trained on, or NaN where it has no rows."""
    from fedstudy.models.neural.kernels.row_losses import target_losses

    totals = np.zeros(len(sizes))
    for at in np.flatnonzero(sizes).tolist():
        own = outputs[at, : sizes[at]].T.astype(np.float32, order="C")
        rises = weights[RISES][at].flatten() if targets.expected.shape[-1] > 1 else np.zeros(0, np.float32)
        of_rises, losses = np.empty((len(rises), sizes[at]), np.float32), np.empty(sizes[at])
        target_losses(own, targets.pick(at), np.arange(sizes[at]), rises, of_rises, 1.0, losses)
        totals[at] = losses.sum()
    return ratio(totals, sizes)
