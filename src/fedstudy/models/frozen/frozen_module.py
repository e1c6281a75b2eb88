"""Builds a packed network as a torch module that gives its own pooled output. Only installed classes are built."""

import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from fedstudy.models.frozen.packed_network import KEY, Packed
from fedstudy.models.imaging.device import seeded
from fedstudy.models.imaging.resnet3d import Resnet3d
from fedstudy.preprocess.images.network_pin import MAX_FEATURES
from fedstudy.problems import Problem, StudyError, listing

NO_TRANSFORMERS = Problem(
    KEY, "This network needs the library transformers.", 'In the checkout, run: pip install ".[transformers]"'
)
# The families of transformers that are built, each with its class.
_FAMILIES = {
    "beit": "BeitModel",
    "clip": "CLIPVisionModel",
    "convnext": "ConvNextModel",
    "convnextv2": "ConvNextV2Model",
    "deit": "DeiTModel",
    "dinov2": "Dinov2Model",
    "dinov2_with_registers": "Dinov2WithRegistersModel",
    "dinov3_vit": "DINOv3ViTModel",
    "resnet": "ResNetModel",
    "siglip": "SiglipVisionModel",
    "swin": "SwinModel",
    "vit": "ViTModel",
}
_BY_CLASS_TOKEN = ("deit", "vit")  # their pooler is a layer that most checkpoints never trained
_OTHER_ARGS = re.compile("pretrained|checkpoint|cache_dir|features_only")  # they would have timm open or fetch files
_HEADS = ("head", "fc", "classif", "last_linear", "AuxLogits", "conv_seg")

Pooling = Callable[[Any, Tensor], Tensor]


class Frozen(nn.Module):
    """Turns normalised images [row, channel, ...space] into features [row, feature]."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: nn.Module, pooled: Pooling, packed: Packed) -> None:
        super().__init__()
        self.backbone, self._pooled, self.features = backbone, pooled, 0
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(packed.layout[name], dtype=torch.float32).flatten())
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        # A network for radiographs may have one channel, and a slice has one.
        if images.shape[1] != len(self.mean):
            images = torch.cat([images.mean(dim=1, keepdim=True)] * len(self.mean), dim=1)
        return self._pooled(self.backbone, images).flatten(1)


def built(packed: Packed, side: int) -> Frozen:
    """Returns the module, for pictures of this side if it is 2D. Raises StudyError unless it runs on them."""
    library = packed.layout.get("library")
    if library == "transformers" and not find_spec("transformers"):
        raise StudyError(NO_TRANSFORMERS)
    try:
        weights = {name: torch.from_numpy(array) for name, array in packed.weights.items()}
        with seeded(0):
            module = Frozen(*_BUILDERS[str(library)](packed.layout, weights, side), packed)
    except (StudyError, MemoryError):
        raise
    except Exception as error:
        cause = f"{library} cannot build this network for images of {side} pixels ({type(error).__name__})."
        raise StudyError(Problem(KEY, cause, "Try the size that it was trained on, or another network.")) from None
    try:
        with torch.no_grad():
            space = (16, 16, 16) if library == "monai" else (side, side)
            module.features = module(torch.zeros(1, len(module.mean), *space)).shape[1]
    except (RuntimeError, AssertionError, ValueError):
        remedy = "Give the size that it was trained on, which is most often 224."
        raise StudyError(Problem("preprocess.size", f"The network cannot take {side} pixels.", remedy)) from None
    if module.features > MAX_FEATURES:
        cause = f"This network gives {module.features:,} features, and the limit is {MAX_FEATURES:,}."
        raise StudyError(Problem(KEY, cause, "Use one that pools its last map."))
    return module


def _load(module: nn.Module, weights: dict[str, Tensor], heads: tuple[str, ...]) -> None:
    """Every layer must be there, or some would silently stay random."""
    own = module.state_dict()
    fitting = {name: part for name, part in weights.items() if name in own and part.shape == own[name].shape}
    lacking = [name for name in own if name not in fitting and not name.endswith("num_batches_tracked")]
    _refuse(lacking, [name for name in weights if name not in own and not name.startswith(heads)])
    module.load_state_dict(fitting, strict=False)


def _refuse(lacking: list[str], others: list[str]) -> None:
    for what, names in (("nothing that fits", lacking), ("more layers, such as", others)):
        if names:
            cause = f"These weights are of another network: they have {what} {listing(names, most=3)}."
            raise StudyError(Problem(KEY, cause, "Name the network that they were saved from."))


def _timm(layout: dict[str, Any], weights: dict[str, Tensor], side: int) -> tuple[nn.Module, Pooling]:
    import timm

    name, args = layout["architecture"], layout["args"]
    if name not in timm.list_models() or any(map(_OTHER_ARGS.search, args)):
        raise StudyError(Problem(KEY, f"timm {timm.__version__} cannot build this network.", "Use another network."))
    config = timm.get_pretrained_cfg(name)
    sized = {"img_size": side} if "img_size" in args or (config and config.fixed_input_size) else {}
    module: Any = timm.create_model(name, pretrained=False, **args | sized | {"num_classes": 0})
    # A family's own filter knows older names of its layers, and resizes a transformer's positions.
    if translate := getattr(sys.modules[type(module).__module__], "checkpoint_filter_fn", None):
        with suppress(RuntimeError, ValueError, LookupError, AssertionError):
            weights = translate(dict(weights), module)
    heads = module.pretrained_cfg.get("classifier") or ()
    _load(module, weights, (*_HEADS, "mask_token", *([heads] if isinstance(heads, str) else heads)))
    return module, _called


def _called(module: Any, images: Tensor) -> Tensor:
    features: Tensor = module(images)
    return features


def _transformers(layout: dict[str, Any], weights: dict[str, Tensor], side: int) -> tuple[nn.Module, Pooling]:
    import transformers

    family = layout["config"]["model_type"].removesuffix("_vision_model")
    if family not in _FAMILIES:
        cause = f"Of the networks for transformers, only these families are built: {listing(list(_FAMILIES), most=20)}."
        raise StudyError(Problem(KEY, cause, "Use one of them, or one of timm's. A network's own code is never run."))
    kind, given = getattr(transformers, _FAMILIES[family]), layout["config"].get("vision_config", layout["config"])
    # Other keys can name code to fetch, such as a kernel for attention.
    known = kind.config_class().to_dict().keys() - transformers.PretrainedConfig().to_dict().keys()
    config = kind.config_class(**{key: value for key, value in given.items() if key in known})
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options = {"add_pooling_layer": False} if family in _BY_CLASS_TOKEN else {}
    module, found = kind.from_pretrained(
        None,
        config=config,
        state_dict=weights,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **options,
    )
    lacking = [*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])]
    _refuse(sorted(name for name in lacking if not name.endswith(("mask_token", "num_batches_tracked"))), [])
    resizes = "interpolate_pos_encoding" in inspect.signature(module.forward).parameters
    return module, partial(_transformers_pooled, {"interpolate_pos_encoding": True} if resizes else {}, bool(options))


def _transformers_pooled(options: dict[str, bool], by_class_token: bool, module: Any, images: Tensor) -> Tensor:
    output = module(pixel_values=images, **options)
    features: Tensor = output.last_hidden_state[:, 0] if by_class_token else output.pooler_output
    return features


def _monai(layout: dict[str, Any], weights: dict[str, Tensor], side: int) -> tuple[nn.Module, Pooling]:
    backbone = Resnet3d(depth=layout["depth"], dilated=True).backbone(0)
    _load(backbone.module, weights, _HEADS)
    return backbone.module, lambda module, scans: backbone.run(module, scans).flatten(2).mean(2)


_BUILDERS = {"timm": _timm, "transformers": _transformers, "monai": _monai}
