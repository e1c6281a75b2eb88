"""Reads a backbone's weights from a checkpoint. Every layer must be there, or some would silently stay random."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn

from fedstudy.arrays import State
from fedstudy.federation.failure import memory_code
from fedstudy.problems import Problem, StudyError, listing

KEY = "model.weights"
Checkpoint = Mapping[str, Tensor]


def read_checkpoint(path: Path) -> Checkpoint:
    """Only tensors are read from a .pth file, and nothing in it is run."""
    from timm.models import load_state_dict

    if not path.is_file():
        remedy = 'Mend the path, which is relative to the study file, or use "pretrained" or "random".'
        raise StudyError(Problem(KEY, f"There is no file {path}.", remedy))
    try:
        return load_state_dict(str(path), weights_only=True)
    except Exception as error:
        if memory_code(error):
            raise
        cause = f"{path.name} is damaged, or holds more than tensors."
        raise StudyError(Problem(KEY, cause, "Save the network's state_dict as .safetensors or .pth.")) from None


def fitted_to(backbone: nn.Module, checkpoint: Checkpoint, name: str, heads: tuple[str, ...]) -> State:
    """Returns the backbone's arrays from a checkpoint. Any others in it must have names that begin as `heads` do."""
    known = backbone.state_dict()
    own = {key: part for key, part in known.items() if not key.endswith("num_batches_tracked")}
    faults = {
        "lacks": [key for key in own if key not in checkpoint],
        "has another shape for": [key for key in own if key in checkpoint and checkpoint[key].shape != own[key].shape],
        "also has": [key for key in checkpoint if key not in known and not key.startswith(heads)],
    }
    for what, keys in faults.items():
        if keys:
            cause = f"{name} is of another network: it {what} {listing(keys, most=3)}."
            raise StudyError(Problem(KEY, cause, "Name the network that it was saved from."))
    return {key: checkpoint[key].detach().to(part.dtype).contiguous().numpy() for key, part in own.items()}
