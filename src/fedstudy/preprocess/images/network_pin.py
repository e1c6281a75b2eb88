"""How a study names a frozen network, and pins it so that every site embeds with the same weights."""

import re
from pathlib import PureWindowsPath
from typing import Annotated, Literal

from pydantic import Field

from fedstudy.settings import Settings

MAX_FEATURES = 8_192
HUB_PREFIX = "hf-hub:"
_PATH = re.compile(r"[.~/].*|[A-Za-z]:.*|.*\\.*|.*/.*/.*|.*/|.*\.(safetensors|pth|pt|bin|ckpt)", re.DOTALL)


class NetworkPin(Settings):
    """What a site knows of a network before it is sent the weights."""

    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]  # of its layout and weights
    features: Annotated[int, Field(ge=1, le=MAX_FEATURES)]
    library: Literal["timm", "transformers", "monai"]

    @property
    def sees_volumes(self) -> bool:
        return self.library == "monai"


def names_a_path(embedding: str) -> bool:
    """Whether a value of `preprocess.embedding` is written as a file or a folder, and not as a network's name."""
    return bool(_PATH.fullmatch(embedding))


def network_name(embedding: str) -> str:
    """Returns the name under which a study pins it. Only the coordinator has a file, so its folder is left out."""
    return PureWindowsPath(embedding).name if names_a_path(embedding) else embedding
