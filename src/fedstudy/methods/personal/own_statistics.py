"""What a site normalises by under FedBN. All of it comes from its training rows."""

from collections.abc import Sequence

import numpy as np

from fedstudy.arrays import State, pick, stack
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Rows
from fedstudy.federation.site import Site
from fedstudy.models.imaging.image_network import ImageNetwork
from fedstudy.preprocess.fitted import Scaling
from fedstudy.preprocess.images.embedded_pipeline import EmbeddedPipeline
from fedstudy.preprocess.inputs import Inputs
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.rare import commonest

_PICTURES_AT_ONCE = 16


def own_scaling(pipeline: Pipeline, site: Site, fitted: State, trials: Sequence[Trial]) -> State:
    """Returns a `Scaling` for each trial that standardises the numbers and any images' features at this site."""
    each = enumerate(pipeline.training_rows(site, fitted, trials))
    return stack([_scaling(pipeline, pick(fitted, at), rows).arrays() for at, rows in each])


def _scaling(pipeline: Pipeline, state: State, rows: Rows) -> Scaling:
    shared, columns = Scaling.of(state), pipeline.schema.numbers if pipeline.settings.shows_columns else []
    fill, centre, factor, typical = (own.copy() for own in (shared.fill, shared.centre, shared.factor, shared.typical))
    numbers = pipeline.owners.searchsorted(columns)
    values = pipeline.apply(state | {"centre": 0 * centre, "factor": np.ones_like(factor)}, rows.features, rows.groups)
    # A gap has been filled with a value that suits all sites together.
    values[:, numbers] = rows.features[:, columns]
    spreads = np.ones(len(centre))
    if isinstance(pipeline, EmbeddedPipeline):
        numbers = np.append(numbers, np.arange(pipeline.width - pipeline.features, pipeline.width))
        spreads[-pipeline.features :] = pipeline.weight
    for at in numbers.tolist():
        _, (_, away, _) = commonest(values[:, at], rows.patients)
        # As under BatchNorm, what is constant here says nothing. The mean of what nearly is would show a patient.
        if factor[at] and away >= pipeline.rules.min_count:
            centre[at], factor[at] = np.nanmean(values[:, at]), spreads[at] / np.nanstd(values[:, at])
        else:
            centre[at] = factor[at] = 0
        typical[at] = 0
    fill[columns] = centre[numbers[: len(columns)]]
    return Scaling(fill, centre, factor, typical)


def normalisers(network: ImageNetwork, weights: State) -> tuple[list[str], bool]:
    """Returns the arrays of the normalisation layers that train, and whether any of them is a running statistic."""
    from torch import nn

    kinds = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.InstanceNorm2d, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm
    backbone, still = network.template(int(weights["width"])).module, network.still(weights)
    layers = {f"backbone.{name}" for name, layer in backbone.named_modules() if isinstance(layer, kinds)}
    names = [name for name in weights if name.rpartition(".")[0] in layers and name not in still]
    return names, any(name.endswith(".running_mean") for name in names)


def channel_statistics(inputs: Inputs, weights: State) -> State:
    """Returns the `mean` and `std` [trial, colour] of the training pictures. A trial with none keeps the network's."""
    assert inputs.pixels is not None
    mean, std = weights["mean"].copy(), weights["std"].copy()
    for at, pixels in enumerate(one.unpacked[0] for one in inputs.pixels):
        if len(pixels):
            sums = np.zeros((2, 3))
            for first in range(0, len(pixels), _PICTURES_AT_ONCE):
                values = pixels.batch(slice(first, first + _PICTURES_AT_ONCE)).reshape(-1, 3) / 255
                sums += values.sum(axis=0), np.square(values).sum(axis=0)
            mean[at], square = own = sums / (len(pixels) * pixels.cells)
            std[at] = np.sqrt(np.maximum(square - own[0] ** 2, 255.0**-2))
    return {"mean": mean, "std": std}
