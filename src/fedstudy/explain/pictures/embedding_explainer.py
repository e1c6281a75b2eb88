"""Heat maps through a frozen network, for any model for tables.

Trees have no gradient, so the model's slope in each feature is found by moving that feature one SD either way. For a
regression that is its coefficient. The slopes then stand in for the network's head.

The last map's evidence is made to add up to how far the image moves the prediction from that of the typical image.
"""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedstudy.arrays import Floats, pick
from fedstudy.explain.pictures.explainer import BaseExplainer, Explainer
from fedstudy.explain.pictures.heat_maps import HeatMaps, contrast, heat_maps, weighed
from fedstudy.models.frozen.embedder import Embedder
from fedstudy.models.frozen.frozen_module import Frozen
from fedstudy.models.frozen.packed_network import kept_at
from fedstudy.models.frozen.slicing import as_slices
from fedstudy.models.imaging.feed import fed
from fedstudy.models.imaging.timm_backbone import map_of
from fedstudy.models.model import Model
from fedstudy.models.predictor import Predictor
from fedstudy.preprocess.images.embedded_pipeline import EmbeddedPipeline
from fedstudy.preprocess.images.pixels import Pixels
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.problems import Problem, StudyError

_STAGE = re.compile(r"layer\d|.*stages\.\d+")  # as MONAI and transformers name them
_FEATURES_AT_ONCE = 256


def explainer_of(
    model: Model,
    predictor: Predictor,
    pipeline: Pipeline,
    pixels: Pixels,
    columns: Floats,
    place: int | None,
    network: Path | None = None,
) -> BaseExplainer:
    """Returns what explains these images, whose rows have these `columns`. `network` is as for `embeddings_of`."""
    state = pick(predictor.preprocessing, 0)
    if not (isinstance(pipeline, EmbeddedPipeline) and (pin := pipeline.settings.network)):
        inputs = pipeline.apply(state, columns) if pipeline.schema.predictors else None
        return Explainer(model, predictor, pixels, place, inputs)

    def logits(row: int, features: Floats | None) -> Floats:
        if features is None:
            inputs = pipeline.of_columns(state, columns[[row]])
        else:
            inputs = pipeline.apply(state, np.hstack([columns[[row] * len(features)], features]))
        return np.asarray(predictor.logits(model, pipeline.as_lone_images(state, inputs), place)[0])

    embedder = Embedder(pipeline.settings, network or kept_at(pixels.images[0].among.cache, pin.sha256), "explaining")
    return _EmbeddingExplainer(embedder, pixels, logits, partial(pipeline.spreads, state))


class _EmbeddingExplainer(BaseExplainer):
    def __init__(
        self,
        embedder: Embedder,
        pixels: Pixels,
        logits: Callable[[int, Floats | None], Floats],  # of a row with these images' features, or the typical ones
        spreads: Callable[[Floats], tuple[Floats, Floats]],
    ) -> None:
        self._embedder, self._pixels, self._logits, self._spreads = embedder, pixels, logits, spreads

    def _outputs(self, row: int, pictures: NDArray[np.uint8]) -> Floats:
        module = self._embedder.module
        with torch.no_grad():
            return self._logits(row, module(fed(module, pictures, self._pixels.settings)).cpu().double().numpy())

    def _slopes(self, row: int, features: Floats) -> Floats:
        """Returns how each logit changes with each feature, as [feature, logit]."""
        (typical, steps), rises = self._spreads(features), []
        for first in range(0, len(steps), _FEATURES_AT_ONCE):
            moves = np.eye(min(_FEATURES_AT_ONCE, len(steps) - first), len(steps), first) * steps
            # Trees are flat about an image that they are sure of, so the typical one is asked too.
            rises.append(
                sum(self._logits(row, at + moves) - self._logits(row, at - moves) for at in (features, typical))
            )
        return np.asarray(np.vstack(rises) / (4 * steps[:, None]))

    def _heat_maps(self, row: int, image: NDArray[Any], label: int | None) -> HeatMaps:
        views, slopes = self._embedder.views(image), self._slopes(row, self._embedder.features(image).astype(float))
        tapped = _Tapped(self._embedder.module, views.inputs[:1], torch.tensor(slopes).to(views.inputs))
        with torch.no_grad():
            features = torch.cat([self._embedder.module(view[None]) for view in views.inputs]).cpu().double().numpy()
        totals = contrast(torch.tensor(self._logits(row, features) - self._logits(row, None)), label).tolist()
        each = [
            heat_maps(tapped, view[None], label, weigh=partial(tapped.evidence, total))
            for view, total in zip(views.inputs, totals, strict=True)
        ]
        whole = each[0]._replace(signed=not tapped.attends)
        if views.places is None:
            return whole
        # Every slice takes the map of the nearest one that the network was shown.
        nearest = np.abs(np.arange(image.shape[2])[:, None] - views.places).argmin(axis=1)
        pictures = {name: torch.tensor(np.array([own.maps[name] for own in each]))[:, None] for name in each[0].maps}
        slices = {name: as_slices(own, image.shape, self._pixels.rendering.spacing) for name, own in pictures.items()}
        return whole._replace(maps={name: own.numpy()[..., nearest] * ~np.isnan(image) for name, own in slices.items()})


class _Tapped:
    """A frozen network with a linear head, opened at the last feature map that its output depends on.

    A transformer that gives its class token ignores the patches' tokens after its last attention. Its last map is
    therefore what that attention reads.
    """

    def __init__(self, module: Frozen, image: Tensor, slopes: Tensor) -> None:
        own: Any = module.backbone
        self._module, self._slopes, self.backbone = module, slopes, module.backbone
        registers = getattr(getattr(own, "config", None), "num_register_tokens", 0)
        prefix, layout = getattr(own, "num_prefix_tokens", 1 + registers), getattr(own, "output_fmt", "")
        self.as_map: Callable[[Tensor], Tensor] = partial(map_of, prefix, layout == "NHWC")
        if image.dim() == 5:
            self.as_map = lambda output: output
        self._tap, is_tokens, self.attends = self._last_map(image)
        layers = dict(own.named_modules())
        stages = [stage.get("module") for stage in getattr(own, "feature_info", [])] or filter(_STAGE.fullmatch, layers)
        self.ends = [] if is_tokens else [name for name in stages if name in layers]

    def _last_map(self, image: Tensor) -> tuple[nn.Module, bool, bool]:
        """Returns the layer that gives it, whether it is of tokens, and whether attention pools them.

        Only blocks and normalisations are tried.
        """
        outputs: list[tuple[nn.Module, Any]] = []
        layers = (one for one in self.backbone.modules() if any(one.children()) or "Norm" in type(one).__name__)
        hooks = [one.register_forward_hook(lambda layer, _, output: outputs.append((layer, output))) for one in layers]
        try:
            with torch.enable_grad():
                # A plain sum has no gradient behind a last normalisation.
                features = self._module(image.detach().requires_grad_())
                score = (features * torch.arange(features.shape[1]).to(features).cos()).sum()
        finally:
            for hook in hooks:
                hook.remove()
        for layer, output in reversed(outputs):
            if isinstance(output, Tensor) and output.requires_grad and self._cells(output) > 1:
                (gradient,) = torch.autograd.grad(score, output, retain_graph=True, allow_unused=True)
                if gradient is not None and (cells := self.as_map(gradient).flatten(2)).any():
                    is_mean = bool(cells.std(dim=2).max() < 1e-3 * cells.abs().max())
                    return layer, output.dim() == 3, output.dim() == 3 and not is_mean
        raise StudyError(Problem("explain.methods", "This network has no feature map to draw.", 'Use "lime".'))

    def _cells(self, output: Tensor) -> int:
        try:
            return self.as_map(output)[0, 0].numel() * (len(output) == 1)
        except (ValueError, IndexError):
            return 0

    def evidence(self, total: float, activation: Tensor, gradient: Tensor) -> dict[str, Tensor]:
        """Returns each method's evidence, which adds up to this total.

        Through attention, a gradient finds the patches that matter, but its sign is left to chance. They share the
        total by its size alone.
        """
        own = weighed(activation - activation.flatten(1).mean(1).view(-1, *[1] * (activation.dim() - 1)), gradient)
        if self.attends:
            return {name: total * cells.abs() / cells.abs().sum().clamp_min(1e-30) for name, cells in own.items()}
        return {name: cells - cells.mean() + total / cells.numel() for name, cells in own.items()}

    def last_output(self, images: Tensor) -> Tensor:
        outputs: list[Tensor] = []
        with self._tap.register_forward_hook(lambda layer, _, output: outputs.append(output)):
            self._features = self._module(images)
        return outputs[-1]

    def embedding(self, last_output: Tensor) -> Tensor:
        features: Tensor = self._features
        return features

    def logits(self, embedding: Tensor, columns: Tensor | None = None) -> Tensor:
        return embedding @ self._slopes
