"""One of timm's networks, up to its last map, for pictures."""

from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field, field_validator

from fedstudy.arrays import State
from fedstudy.models.imaging.image_network import MEDICALNET, ImageNetwork

if TYPE_CHECKING:
    from fedstudy.models.imaging.image_module import Backbone


class Cnn(ImageNetwork):
    type: str = "cnn"
    name: Annotated[str, Field(min_length=1, max_length=200)] = "resnet18.a1_in1k"

    takes: ClassVar = "image"
    flattens: ClassVar = True
    libraries: ClassVar = ("timm", "torch", "opacus")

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

    def describe(self) -> str:
        return self._described(f"the network {self.name} of the timm library")

    def backbone(self, width: int) -> "Backbone":
        from fedstudy.models.imaging.timm_backbone import backbone

        return backbone(self.name, width)

    def _saved_backbone(self, weights: State) -> "Backbone":
        from fedstudy.models.imaging.timm_backbone import as_first_released

        backbone, first = super()._saved_backbone(weights), weights[f"head.{'dense0' if self.head else 'out'}.weight"]
        return backbone if first.shape[1] == self._head_inputs(backbone) else as_first_released(backbone)

    def trained_backbone(self, width: int) -> State:
        from fedstudy.models.imaging.timm_backbone import fetched, from_file

        return from_file(self.name, width, self.weights_file) if self.weights_file else fetched(self.name, width)
