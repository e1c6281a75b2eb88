"""Gets the network that `preprocess.embedding` names, from the Hugging Face Hub or from the user's own files."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from torch import Tensor

from fedstudy.arrays import State
from fedstudy.models.frozen.packed_network import KEY, LAYOUT, Packed
from fedstudy.models.imaging.resnet3d import DEPTHS, Resnet3d
from fedstudy.models.imaging.timm_backbone import ALIASES
from fedstudy.preprocess.images.network_pin import HUB_PREFIX, names_a_path
from fedstudy.problems import Problem, StudyError, listing, nearest

_CONFIG, _PREPROCESSOR, _WEIGHTS = "config.json", "preprocessor_config.json", "model.safetensors"
_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_ELSEWHERE = 'Mend the name, or download its files elsewhere and name their folder here, such as "./network".'
# The depths of 3D ResNets, by the blocks in their stages and whether those are bottlenecks.
_BLOCKS = [(4, False), (8, False), (16, False), (16, True), (33, True), (50, True), (66, True)]

Finder = Callable[[str], Path | None]  # gives a network's file of this name, if it has one


def fetched_network(embedding: str) -> Packed:
    """Raises StudyError if it cannot be had. Nothing in its files is run."""
    if names_a_path(embedding):
        return _from_path(Path(embedding))
    if found := re.fullmatch(r"medicalnet(?:-(\d{1,3}))?", embedding):
        if (depth := int(found[1] or 10)) not in DEPTHS:
            raise _fault("MedicalNet has no such ResNet.", f"Use the depth {listing(DEPTHS, last='or')}.")
        try:
            return _from_path(Resnet3d(depth=depth).medicalnet_file())
        except StudyError as error:
            raise _fault(error.problems[0].cause, "Download its .pth file elsewhere, and name that here.") from None
    if "/" in embedding:
        return _from_files(_on_hub(embedding.removeprefix(HUB_PREFIX)), embedding)
    config = _timms(embedding)
    if not (config and config.hf_hub_id):
        match = nearest(embedding, [*ALIASES, *timm.list_pretrained()])
        remedy = f'Did you mean "{match}"?' if match else 'Give one of its names, "hf-hub:owner/name", or "./folder".'
        raise _fault(f'timm has no pretrained network "{embedding}".', remedy)
    # timm's own copies hold safetensors, also where it would load another's file.
    home = f"timm/{config.architecture}.{config.tag}" if config.hf_hub_filename else config.hf_hub_id
    return Packed(_timm_layout(embedding), _arrays(_tensors(_needed(_on_hub(home), _WEIGHTS, home))))


def _fault(cause: str, remedy: str) -> StudyError:
    return StudyError(Problem(KEY, cause, remedy))


def _timms(name: str) -> Any:
    """Returns what timm knows of the pretrained network of this name, or None."""
    name = ALIASES.get(name, name)
    try:
        config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:
        return None
    return config


def _timm_layout(name: str) -> dict[str, Any]:
    config = _timms(name)
    architecture = ALIASES.get(name, name).partition(".")[0]
    return {"library": "timm", "architecture": architecture, "args": {}, "mean": [*config.mean], "std": [*config.std]}


def _on_hub(home: str) -> Finder:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    def find(name: str) -> Path | None:
        try:
            # What was fetched once is used again, so a study needs no connection and stays the same.
            known = try_to_load_from_cache(home, name)
            return Path(known if isinstance(known, str) else hf_hub_download(home, name))
        except Exception as error:
            if getattr(getattr(error, "response", None), "status_code", None) == 404 and name != _CONFIG:
                return None
            cause = f"{name} of {home} cannot be fetched from huggingface.co ({type(error).__name__})."
            raise _fault(cause, f"If it is gated, run `hf auth login`. {_ELSEWHERE}") from None

    return find


def _needed(find: Finder, name: str, where: str) -> Path:
    if (path := find(name)) is None:
        only = " No other format is fetched, since those can hold code." * (name == _WEIGHTS)
        raise _fault(f"{where} has no {name}.{only}", _ELSEWHERE)
    return path


def _from_path(path: Path) -> Packed:
    folder = path if path.is_dir() else path.parent

    def beside(name: str) -> Path | None:
        # The user chose these files, so PyTorch's format will do too.
        names = [name] if name != _WEIGHTS else [_WEIGHTS, "pytorch_model.bin"] if path.is_dir() else [path.name]
        return next((folder / one for one in names if (folder / one).is_file()), None)

    if not path.exists():
        raise _fault(f"There is no file or folder {path}.", "Mend the path, which is relative to the study file.")
    if path.is_dir():
        return _from_files(beside, path.name)
    weights = _arrays(_tensors(path))
    if LAYOUT in weights:
        return Packed(_json(weights.pop(LAYOUT).tobytes(), path.name), weights)
    if "conv1.weight" in weights and weights["conv1.weight"].ndim == 5:
        return Packed(_resnet3d_layout(weights, path.name), weights)
    if _timms(path.stem):
        return Packed(_timm_layout(path.stem), weights)
    if not beside(_CONFIG):
        remedy = f"Put its {_CONFIG} beside it, or give it timm's name for the network, as in resnet50.a1_in1k.pth."
        raise _fault(f"{path.name} does not say which network its weights are for.", remedy)
    return Packed(_layout(beside, path.name), weights)


def _from_files(find: Finder, where: str) -> Packed:
    return Packed(_layout(find, where), _arrays(_tensors(_needed(find, _WEIGHTS, where))))


def _layout(find: Finder, where: str) -> dict[str, Any]:
    """Reads the layout of a network that timm or transformers has saved."""
    config = _json(_needed(find, _CONFIG, where).read_bytes(), _CONFIG)
    if "architecture" in config:
        inputs = _IMAGENET | config.get("pretrained_cfg", config)
        own = {"architecture": config["architecture"], "args": config.get("model_args") or {}}
        if "global_pool" in config:
            own["args"] = {"global_pool": config["global_pool"]} | own["args"]
        return {"library": "timm", **own, "mean": inputs["mean"], "std": inputs["std"]}
    if "model_type" not in config:
        raise _fault(f"The {_CONFIG} of {where} is neither timm's nor that of transformers.", "Use another network.")
    inputs = _json(_needed(find, _PREPROCESSOR, where).read_bytes(), _PREPROCESSOR)
    inputs |= {} if inputs.get("do_normalize", True) else {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    scale = {name: inputs.get(f"image_{name}", usual) for name, usual in _IMAGENET.items()}
    return {"library": "transformers", "config": config, **scale}


def _resnet3d_layout(weights: State, name: str) -> dict[str, Any]:
    blocks = sum(bool(re.fullmatch(r"layer\d\.\d+\.conv1\.weight", key)) for key in weights)
    if (kind := (blocks, "layer1.0.conv3.weight" in weights)) not in _BLOCKS:
        raise _fault(f"{name} is no 3D ResNet of MONAI's or MedicalNet's.", "Use one, or a 2D network.")
    return {"library": "monai", "depth": DEPTHS[_BLOCKS.index(kind)], "mean": [0.0], "std": [1.0]}


def _json(content: bytes, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError, RecursionError):
        raise _fault(f"{name} is damaged.", "Download or copy it again.") from None


def _tensors(path: Path) -> Mapping[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        tensors: Mapping[str, Tensor] = timm.models.load_state_dict(str(path), weights_only=True)
        return {name: part.detach() for name, part in tensors.items()}
    except MemoryError:
        raise
    except Exception:
        cause = f"{path.name} is damaged, or holds more than tensors."
        raise _fault(cause, "Save the network's state_dict as .safetensors or .pth.") from None


def _arrays(tensors: Mapping[str, Tensor]) -> State:
    """NumPy has no bfloat16."""
    wide = {name: part.float() if part.dtype == torch.bfloat16 else part for name, part in tensors.items()}
    return {name: part.contiguous().numpy() for name, part in wide.items()}
