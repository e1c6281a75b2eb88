"""One of timm's networks, up to its last map, for pictures."""

import copy
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field, field_validator

from fedstudy.arrays import State
from fedstudy.models.imaging.image_network import MEDICALNET, ImageNetwork

if TYPE_CHECKING:
    from fedstudy.models.imaging.image_module import Backbone, ImageModule

# With the tags of their weights, since timm's defaults can change.
ALIASES = {
    "vgg16": "vgg16.tv_in1k",
    "vgg19": "vgg19.tv_in1k",
    "inception_v3": "inception_v3.tv_in1k",
    "resnet50": "resnet50.a1_in1k",
    "resnext50": "resnext50_32x4d.tv_in1k",
    "densenet121": "densenet121.tv_in1k",
}


class Cnn(ImageNetwork):
    type: str = "cnn"
    name: Annotated[str, Field(min_length=1, max_length=200)] = "resnet18.a1_in1k"

    takes: ClassVar = "image"
    flattens: ClassVar = True

    @field_validator("name")
    @classmethod
    def _only_timms_own(cls, name: str) -> str:
        # timm would follow hf-hub: and local-dir:, and a study must not make a hospital fetch or open anything.
        if ":" in name or "/" in name:
            raise ValueError("This is not the name of a network. Give one of timm's, and a file under `weights`.")
        return name

    @field_validator("weights")
    @classmethod
    def _not_for_scans(cls, weights: str) -> str:
        if weights == MEDICALNET:
            raise ValueError('MedicalNet is for scans. Use "pretrained".')
        return weights

    @property
    def timm_name(self) -> str:
        return ALIASES.get(self.name, self.name)

    def describe(self) -> str:
        return self._described(f"the network {self.name} of the timm library")

    def backbone(self, width: int) -> "Backbone":
        from fedstudy.models.imaging.timm_backbone import backbone

        return backbone(self.timm_name, width)

    def module(self, weights: State) -> "ImageModule":
        from fedstudy.models.imaging.image_module import assembled, template
        from fedstudy.models.imaging.timm_backbone import as_first_released

        module, width = super().module(weights), int(weights["width"])
        name, first = next(module.head.named_parameters())
        if weights[f"head.{name}"].shape == first.shape:
            return module
        former = as_first_released(copy.deepcopy(template(self, width)))
        return assembled(self, width, max(len(weights["head.out.bias"]), 2), former)

    def trained_backbone(self, width: int) -> State:
        from fedstudy.models.imaging.timm_backbone import fetched, from_file

        return (
            from_file(self.timm_name, width, self.weights_file) if self.weights_file else fetched(self.timm_name, width)
        )
