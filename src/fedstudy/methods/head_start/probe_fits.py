"""Fits a network's probe, across sites or at one, and makes it the network's head."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from fedstudy.arrays import Array, Floats, Objects, State, pick, ratio, stack
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part
from fedstudy.data.schema import Schema
from fedstudy.federation.remote import Done
from fedstudy.federation.site import Site
from fedstudy.federation.task import Task
from fedstudy.federation.wire import Message
from fedstudy.methods import passes
from fedstudy.methods.head_start.probe import Probe, probe_of
from fedstudy.methods.method import Arm, Run, during, first_weights
from fedstudy.models.imaging.image_network import COLUMNS
from fedstudy.models.losses.loss import loss_kind
from fedstudy.models.predictor import Predictor
from fedstudy.preprocess.fit_pipeline import fit_at
from fedstudy.preprocess.fitted import Scaling, prior_shift, stretch_of
from fedstudy.preprocess.images.image_pipeline import ImagePipeline


class _Embedded(Message):
    features: Array  # [training row, feature]


def _name(probe: Probe, trial: Trial) -> str:
    return f"embeddings for the {probe.name} in {trial}"


def _images(site: Site, trial: Trial) -> Objects:
    images = site.rows(trial, Part.TRAIN).images
    assert images is not None
    return images


def _embedded(site: Site, arm: Arm, probe: Probe, trial: Trial, start: Predictor) -> _Embedded:
    pipeline = arm.pipeline(site.schema)
    assert isinstance(pipeline, ImagePipeline)
    pixels = pipeline.pixels(pick(start.preprocessing, 0), _images(site, trial))
    return _Embedded(features=probe.network.embedded(pick(start.weights, 0), pixels))


def _looked_up(site: Site, trial: Trial, embedded: _Embedded, images: Objects) -> Floats:
    """Returns the embeddings of any of the trial's training rows, such as those that balancing has left."""
    places = {id(image): at for at, image in enumerate(_images(site, trial).tolist())}
    return np.asarray(embedded.features[[places[id(image)] for image in images.tolist()]], np.float64)


class EmbedForHead(Task[Done]):
    """Passes one trial's training images through the backbone that training will start from."""

    release: ClassVar = "summary"
    leaves: ClassVar = (
        "word that it has embedded its training images for the head's first fit. The embeddings stay here"
    )

    arm: str
    trials: list[Trial]
    start: Predictor

    def within(self, site: Site) -> bool:
        return len(self.trials) == 1

    def run(self, site: Site) -> Done:
        arm, (trial,) = site.arm(self.arm, Arm), self.trials
        probe = probe_of(arm, site.schema)
        assert probe, "it is the duty of no other arm"
        if not site.store.has(_name(probe, trial)):
            site.store.add(_name(probe, trial), _embedded(site, arm, probe, trial, self.start))
        return Done()


def with_embeddings(site: Site, task: Task[Any]) -> Site:
    """Returns the site as a probe's task sees it. They are read only when asked for, which a check never does."""
    if not (name := getattr(task, "arm", "")) or not isinstance(probe := site.arm(name, Arm), Probe):
        return site

    def embed(images: Objects) -> Floats:
        (trial,) = vars(task)["trials"]
        return _looked_up(site, trial, site.store.read(_name(probe, trial), _Embedded), images)

    return site.with_arm(name, probe.model_copy(update={"embed": embed}))


def shared_start(run: Run, preprocessing: State) -> State:
    """Returns the weights that a federated network starts from."""
    weights, heads = first_weights(run.arm, run.schema, run.seed, run.trials), []
    if (probe := probe_of(run.arm, run.schema)) is None:
        return weights
    for at, trial in enumerate(run.trials):
        start = Predictor(preprocessing=preprocessing, weights=weights).of_trials(slice(at, at + 1))
        # Arms that start alike find the first one's fit.
        name = f"head from {probe.preparation()} after {run.arm.preparation()} in {trial}"
        with run.sole_fit(name):
            if (fit := run.checkpoints.find(name, Predictor)) is None:
                with during(run.arm.name, 1):
                    run.federation.ask(
                        dict.fromkeys(run.sites, EmbedForHead(arm=run.arm.name, trials=[trial], start=start))
                    )
                checkpoints = run.checkpoints.within(f"{name} for {probe.name}")
                own = replace(
                    run, arm=probe, trials=[trial], checkpoints=checkpoints, advance=lambda done: run.advance(0)
                )
                fit = passes.fit_across(own, own.shared_preprocessing())
                run.checkpoints.save(name, fit)
        heads.append(_as_head(probe, run.schema, fit, pick(preprocessing, at)))
    return weights | stack(heads)


def own_start(site: Site, arm: Arm, trials: list[Trial], drawn: Predictor) -> State:
    """Returns the weights that a site's own network starts from. Nothing leaves the site."""
    if (probe := probe_of(arm, site.schema)) is None:
        return drawn.weights
    heads = []
    for at, trial in enumerate(trials):
        embedded = _embedded(site, arm, probe, trial, drawn.of_trials(slice(at, at + 1)))
        own = probe.model_copy(update={"embed": partial(_looked_up, site, trial, embedded)})
        seen, places = site.with_arm(own.name, own), site.rows(trial, Part.TRAIN).sites.max(initial=0) + 1
        fitted = fit_at(own.pipeline(site.schema), seen, own.name, [trial])
        fit = passes.fit_at(seen, own, [trial], fitted, int(places))
        heads.append(_as_head(probe, site.schema, fit, pick(drawn.preprocessing, at)))
    return drawn.weights | stack(heads)


def _as_head(probe: Probe, schema: Schema, fit: Predictor, preprocessing: State) -> State:
    """Returns the arrays with which a network gives the fit's logits, behind one trial's own preprocessing."""
    model, scaling, outcome = probe.model, Scaling.of(pick(fit.preprocessing, 0)), schema.outcome
    # The fit is linear, so a row of zeros gives its intercepts, and a row with a single 1 adds that input's slopes.
    units = np.eye(len(scaling.factor) + 1, len(scaling.factor), -1, dtype=np.float32)
    outputs = model.outputs(model.at_site(fit.weights, None), units[None])[0]
    logits = fit.shift[0] + outputs * stretch_of(fit.preprocessing)[0]
    wanted = (logits - prior_shift(preprocessing)) / stretch_of(preprocessing)
    if loss_kind(outcome).of_classes:
        wanted = np.diff(wanted) if outcome.outputs == 1 else wanted - wanted.mean(axis=1, keepdims=True)
    slopes = (wanted[1:] - wanted[0]).T * scaling.factor
    # The network takes embeddings as they are, and any columns on its own scale.
    own = Scaling.find(preprocessing) or Scaling(*np.zeros((4, 0)))
    of_columns, of_image = np.hsplit(slopes, [len(own.factor)])
    origin = np.where(own.factor > 0, own.centre, scaling.centre[: len(own.factor)])
    bias = wanted[0] + of_columns @ origin - slopes @ scaling.centre
    head = {"head.out.weight": of_image, "head.out.bias": bias}
    head |= (
        {COLUMNS: np.nan_to_num(ratio(of_columns, own.factor * of_image.shape[1] ** 0.5))} if len(own.factor) else {}
    )
    return {name: array.astype(np.float32) for name, array in head.items()}
