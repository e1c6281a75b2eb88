"""A ResNet for scans: MONAI's, or dilated as MedicalNet's is (Chen et al. 2019)."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import field_validator, model_validator

from fedstudy.arrays import State
from fedstudy.models.imaging.image_network import RANDOM, ImageNetwork
from fedstudy.problems import Problem, StudyError, listing

if TYPE_CHECKING:
    from torch import Tensor, nn

    from fedstudy.models.imaging.image_module import Backbone

DEPTHS = (10, 18, 34, 50, 101, 152, 200)
_STAGES = ["layer1", "layer2", "layer3", "layer4"]
_DILATIONS = {"layer3": 2, "layer4": 4}


class Resnet3d(ImageNetwork):
    type: str = "resnet3d"
    depth: int = 10
    weights: str = RANDOM
    dilated: bool = False

    takes: ClassVar = "volume"
    libraries: ClassVar = ("monai", "torch", "opacus")

    @model_validator(mode="wrap")
    @classmethod
    def _laid_out_as_trained(cls, given: Any, validated: Callable[[Any], Self]) -> Self:
        """Both layouts have the same weights, so no checkpoint tells which it was trained in."""
        if not isinstance(given, dict) or "dilated" in given:
            return validated(given)
        network = validated(given | {"dilated": given.get("weights", RANDOM) != RANDOM})
        # An arm with other weights must not take this over as if it had been written.
        network.model_fields_set.discard("dilated")
        return network

    @field_validator("depth")
    @classmethod
    def _exists(cls, depth: int) -> int:
        if depth not in DEPTHS:
            raise ValueError(f"There is no such ResNet. Use {listing(DEPTHS, last='or')}.")
        return depth

    def describe(self) -> str:
        layout = ["with its last two stages dilated as in MedicalNet"] if self.dilated else []
        return self._described(f"a 3D ResNet-{self.depth}", *layout)

    def backbone(self, width: int) -> "Backbone":
        from monai.networks.nets import resnet

        from fedstudy.models.imaging.image_module import Backbone

        bias, shortcut = resnet.get_medicalnet_pretrained_resnet_args(self.depth)
        # MedicalNet's first layer has a stride of 2, and MONAI's default of 1 is eight times the work.
        module = getattr(resnet, f"resnet{self.depth}")(
            n_input_channels=1, conv1_t_stride=2, feed_forward=False, shortcut_type=shortcut, bias_downsample=bias
        )
        for stage, dilation in _DILATIONS.items() if self.dilated else ():
            _dilate(getattr(module, stage), dilation)
        for block in module.modules():
            if isinstance(narrow := getattr(block, "downsample", None), partial):
                block.downsample = partial(_padded_shortcut, narrow.keywords["planes"], narrow.keywords["stride"])
        return Backbone(module, _run, lambda output: output, _STAGES, (module.in_planes,))

    def trained_backbone(self, width: int) -> State:
        from fedstudy.models.imaging.weights_file import fitted_to, read_checkpoint

        path = self.weights_file or self.medicalnet_file()
        # A checkpoint may hold a head too. MedicalNet's own was trained to segment, hence its name.
        return fitted_to(self.template(width).module, read_checkpoint(path), path.name, heads=("conv_seg", "fc"))

    def medicalnet_file(self) -> Path:
        from huggingface_hub import hf_hub_download

        home = f"TencentMedicalNet/MedicalNet-Resnet{self.depth}"
        # Only the smaller ones were also trained on all 23 data sets.
        file = f"resnet_{self.depth}{'_23dataset' * (self.depth <= 50)}.pth"
        try:
            return Path(hf_hub_download(home, file))
        except Exception as error:
            cause = f"MedicalNet's weights cannot be fetched from huggingface.co ({type(error).__name__})."
            remedy = f'Download {file} from {home} elsewhere and name that file here, or use "random".'
            raise StudyError(Problem("model.weights", cause, remedy)) from None


def _dilate(stage: "nn.Module", dilation: int) -> None:
    """The stage keeps its map's size, and its kernels reach further instead."""
    from torch import nn

    for layer in stage.modules():
        if isinstance(layer, nn.Conv3d):
            layer.stride = (1, 1, 1)
            if layer.kernel_size == (3, 3, 3):
                layer.dilation = layer.padding = (dilation,) * 3
        elif isinstance(narrow := getattr(layer, "downsample", None), partial):
            narrow.keywords["stride"] = 1


def _padded_shortcut(channels: int, stride: int, scans: "Tensor") -> "Tensor":
    """MONAI's own cuts the gradient, which would make heat maps wrong at depths 18 and 34."""
    from torch.nn.functional import pad

    return pad(scans[..., ::stride, ::stride, ::stride], (0,) * 7 + (channels - scans.shape[1],))


def _run(module: Any, scans: "Tensor") -> "Tensor":
    for name in ("conv1", "bn1", "act", "maxpool", *_STAGES):
        scans = getattr(module, name)(scans)
    return scans
