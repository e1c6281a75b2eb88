"""Builds timm's networks without their own heads, and gets their weights."""

import logging
import math
import sys
from bisect import bisect_left
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from fedstudy.arrays import State
from fedstudy.federation.failure import memory_code
from fedstudy.models.imaging.image_module import Backbone
from fedstudy.models.imaging.weights_file import KEY, fitted_to, read_checkpoint
from fedstudy.problems import Problem, StudyError, nearest

# Short names stand for a network with the tag of its weights, since timm's default tags can change.
ALIASES = {
    "vgg16": "vgg16.tv_in1k",
    "vgg19": "vgg19.tv_in1k",
    "inception_v3": "inception_v3.tv_in1k",
    "resnet50": "resnet50.a1_in1k",
    "resnext50": "resnext50_32x4d.tv_in1k",
    "densenet121": "densenet121.tv_in1k",
}
_UNFIT = (RuntimeError, AssertionError, ValueError, ZeroDivisionError, TypeError, IndexError)
_MOST_CLASS_TOKENS = 2
_HEADS = ("head", "fc", "classif", "pre_logits", "conv_head", "norm_head", "attn_pool", "last_linear", "AuxLogits")


def _created(name: str, width: int, pretrained: bool = False) -> Any:
    try:
        config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:
        config = None
    if config is None and ("." in name or not timm.is_model(name)):
        match = nearest(name, [*ALIASES, *timm.list_models(), *timm.list_pretrained()])
        remedy = f'Did you mean "{match}"?' if match else 'Use one such as "resnet50".'
        raise StudyError(Problem("model.name", f'timm has no network "{name}".', remedy))
    sized: dict[str, Any] = {"img_size": width} if config and config.fixed_input_size else {}
    return timm.create_model(name, pretrained=pretrained, num_classes=0, **sized)


def _run(module: Any, pictures: Tensor) -> Tensor:
    last: Tensor = module.forward_features(pictures)
    return last


def map_of(prefix: int, channels_last: bool, output: Tensor) -> Tensor:
    """Returns a stage's output as [row, channel, y, x], or raises ValueError if it is no map.

    A transformer's tokens go back to their places. Not every family declares its layout, but pictures are square, so
    the shape tells it.
    """
    if not isinstance(output, Tensor) or output.dim() not in (3, 4) or not output.numel():
        raise ValueError("no map")
    if output.dim() == 3:
        # A class token may join only at the end, as in CaiT, or be undeclared, as in VOLO.
        patches = [output.shape[1] - extra for extra in (prefix, *range(_MOST_CLASS_TOKENS + 1))]
        side = next((math.isqrt(count) for count in patches if count > 0 and math.isqrt(count) ** 2 == count), 0)
        if not side:
            raise ValueError("no map")
        # The tokens that stand for no patch come first.
        return output[:, -(side**2) :].mT.reshape(len(output), -1, side, side)
    first, middle, last = output.shape[1:]
    if middle not in (first, last):
        raise ValueError("no map")
    return output.permute(0, 3, 1, 2) if first == middle and (channels_last or middle != last) else output


def _rerolled(reroll: Any, output: Tensor) -> Tensor:
    """Returns Hiera's tokens as a map. It orders them for pooling, and not by rows."""
    blocks = {math.prod(size): block for block, (_, size) in reroll.schedule.items()}
    placed: Tensor = reroll(output, blocks[output.shape[1]])
    return placed.permute(0, 3, 1, 2)


def as_first_released(backbone: Backbone) -> Backbone:
    """Spreads an undeclared class token among the patches, as the heads that release 0.1.0 saved expect."""

    def as_map(output: Tensor) -> Tensor:
        if output.shape[1:] != (tokens + 1, backbone.shape[0]):
            return backbone.as_map(output)
        return output.mT.reshape(len(output), -1, *backbone.shape[1:])

    tokens = math.prod(backbone.shape[1:])
    shape = (backbone.shape[0] * (tokens + 1) // tokens, *backbone.shape[1:])
    return replace(backbone, as_map=as_map, shape=shape)


def _tried(name: str, width: int) -> Backbone:
    """Builds the backbone and runs it on one blank picture, which raises one of _UNFIT if it cannot be used."""
    module, used = _created(name, width), set[nn.Module]()
    as_map = partial(map_of, getattr(module, "num_prefix_tokens", 0), getattr(module, "output_fmt", "") == "NHWC")
    as_map = partial(_rerolled, module.reroll) if hasattr(module, "reroll") else as_map
    hooks = [layer.register_forward_pre_hook(lambda layer, _: used.add(layer)) for layer in module.modules()]
    with torch.no_grad():
        shape = as_map(_run(module.eval(), torch.zeros(1, 3, width, width))).shape[1:]
    for hook in hooks:
        hook.remove()
    for child, layer in module.named_children():
        # The network's own head is removed. VGG's alone has 120 million weights.
        if used.isdisjoint(layer.modules()) and child.startswith(_HEADS):
            setattr(module, child, nn.Identity())
    layers, config = dict(module.train().named_modules()), module.pretrained_cfg
    ends = [stage["module"] for stage in getattr(module, "feature_info", []) if stage.get("module") in layers]
    # VGG ends on a pool, which is no stage.
    ends = ends[:-1] if ends and isinstance(layers[ends[-1]], nn.MaxPool2d) else ends
    ends = ends or [child for child, layer in module.named_children() if list(layer.parameters())]
    return Backbone(module, _run, as_map, ends, tuple(shape), tuple(config["mean"]), tuple(config["std"]))


def backbone(name: str, width: int) -> Backbone:
    name = ALIASES.get(name, name)
    try:
        return _tried(name, width)
    except _UNFIT as error:
        if memory_code(error):
            raise
    usual = getattr(timm.get_pretrained_cfg(name), "input_size", (3, 224, 224))[-1]

    def takes(side: int) -> bool:
        try:
            return bool(_tried(name, side))
        except _UNFIT:
            return False

    if not takes(usual):
        raise StudyError(Problem("model.name", f"{name} does not end in one map of features.", "Use another network."))
    least = width + bisect_left(range(width, usual), True, key=takes) if width < usual else usual
    cause = f"{width} pixels is {'too small for' if width < usual else 'not a size that suits'} {name}."
    raise StudyError(Problem("preprocess.size", cause, f"Set it to {least}{' or more' * (least < usual)}."))


@lru_cache(maxsize=2)
def fetched(name: str, width: int) -> State:
    """Returns pretrained weights from the Hugging Face hub, or from its cache on this machine."""
    name = ALIASES.get(name, name)
    # timm would warn of the head that is left out.
    logging.getLogger("timm.models._builder").setLevel(logging.ERROR)
    try:
        module = _created(name, width, pretrained=True)
    except Exception as error:
        cause = f"The pretrained weights of {name} cannot be fetched from huggingface.co ({type(error).__name__})."
        remedy = f'Download model.safetensors from timm/{name} elsewhere and name that file here, or use "random".'
        raise StudyError(Problem(KEY, cause, remedy)) from None
    return fitted_to(backbone(name, width).module, module.state_dict(), name, heads=("",))


def from_file(name: str, width: int, path: Path) -> State:
    module, checkpoint = backbone(name, width).module, read_checkpoint(path)
    # A family's own filter knows older names of its layers, and resizes a transformer's positions.
    if translate := getattr(sys.modules[type(module).__module__], "checkpoint_filter_fn", None):
        try:
            checkpoint = translate(dict(checkpoint), module)
        except (*_UNFIT, KeyError, AttributeError):
            checkpoint = read_checkpoint(path)
    return fitted_to(module, checkpoint, path.name, _HEADS)
