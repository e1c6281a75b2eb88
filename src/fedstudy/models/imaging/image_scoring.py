"""A trained image network's outputs, always in float32. A backbone that never trains sees each image once."""

import math
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedstudy.arrays import Floats, Ints, State, digest_of
from fedstudy.data.imaging.cache import by_set
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.federation.computing import Work
from fedstudy.models.imaging.device import device_for
from fedstudy.models.imaging.feed import blank, blank_columns, fed
from fedstudy.models.imaging.image_module import Buildable, ImageModule
from fedstudy.models.imaging.mean_pooling import of_every_image, through_backbone
from fedstudy.models.losses.periods import RISES
from fedstudy.preprocess.images.pixels import Pixels

_CELLS_AT_ONCE, _MOST_AT_ONCE = 500_000, 32
_MOST_REMEMBERED = 32
_MOST_ADDED = 1_024  # cached embeddings at once


def rows_at_once(pixels: Pixels) -> int:
    return min(math.ceil(_CELLS_AT_ONCE / pixels.cells), _MOST_AT_ONCE)


def scoring_module(network: Buildable, weights: State, work: Work = "scoring") -> ImageModule:
    """Returns the module on the first device that can do this work with it."""

    def on(where: torch.device) -> ImageModule:
        module = network.module(weights).eval()
        module.place(where, mixed=False)
        return module

    def rehearsal(where: torch.device) -> float:
        module = on(where)
        with torch.set_grad_enabled(work == "explaining"):
            images = blank(module).requires_grad_(work == "explaining")
            total = module(images, blank_columns(module)).sum()
            return float(torch.autograd.grad(total, images)[0].sum() if work == "explaining" else total)

    return on(device_for(work, (network.model_dump_json(), int(weights["width"])), rehearsal))


def outputs_of(network: Buildable, weights: State, pixels: Pixels, columns: NDArray[np.float32]) -> Floats:
    """Returns logits [row, output]. They are remembered, since metrics, curves and bootstraps each ask for them."""
    key = digest_of(weights | {"": columns}) + network.model_dump_json()
    if key not in pixels.scored:
        if len(pixels.scored) >= _MOST_REMEMBERED:
            del pixels.scored[next(iter(pixels.scored))]
        module = scoring_module(network, weights)
        shown = embeddings(module, pixels) if module.backbone_fixed else None
        if pixels.are_bags and not shown:
            shown = of_every_image(pixels, through_backbone(module, pixels), rows_at_once(pixels))
        outputs = []
        with torch.no_grad():
            for rows in np.array_split(np.arange(len(pixels)), math.ceil(len(pixels) / rows_at_once(pixels))):
                stop_if_cancelled()
                images = shown(rows) if shown else fed(module, pixels.batch(rows), pixels.settings)
                outputs.append(module(images, torch.from_numpy(columns[rows])))
        pixels.scored[key] = torch.cat(outputs).cpu().double().numpy()
    return pixels.scored[key]


def embedded(network: Buildable, weights: State, pixels: Pixels) -> NDArray[np.float32]:
    """Returns what the head is shown of each row's images, as [row, feature]."""
    module = scoring_module(network, weights, "embedding")
    # Nothing trains here, so another trial or arm with this backbone can use what is computed.
    module.backbone_fixed = True
    return embeddings(module, pixels)(np.arange(len(pixels))).cpu().numpy()


class _Embeddings:
    """One backbone's embeddings of a set of images. They are on disk, as they can be as large as the images."""

    def __init__(self, key: object, folder: Path, count: int, width: int) -> None:
        self.key, self.known, self._shape = key, np.zeros(count, dtype=bool), (count, width)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.truncate(4 * count * width)

    def mapped(self) -> NDArray[np.float32]:
        return np.memmap(self._file, np.float32, "r+", shape=self._shape)


def embeddings(module: ImageModule, pixels: Pixels) -> Callable[[Ints], Tensor]:
    """Returns a function from rows to their embeddings. Only those that nothing has asked for before are computed."""
    assert module.backbone_fixed and not module.mixed
    if pixels.are_bags:
        return of_every_image(pixels, embeddings(module, pixels.unpacked[0]), _MOST_ADDED)
    arrays = module.state_dict().items()
    state = {name: part.cpu().numpy() for name, part in arrays if not name.startswith(("head.", "columns.", RISES))}
    width = next(module.head.parameters()).shape[1]
    key, at_once = (digest_of(state), width, pixels.settings, pixels.box), rows_at_once(pixels)
    stores: list[tuple[_Embeddings, Ints, Ints]] = []
    # Simulated scanners differ by site, and so by variant.
    curves = np.array([repr(image.curve) for image in pixels.images])
    for curve in np.unique(curves).tolist():
        bent = np.flatnonzero(curves == curve)
        for among, places, slots in by_set(pixels.images[bent]):
            store = among.remembered.get(f"embeddings {curve}")
            if store is None or store.key != key:
                store = _Embeddings(key, among.cache, len(among.files), width)
                among.remembered[f"embeddings {curve}"] = store
            stores.append((store, bent[places], np.array(slots)))
    store_of, slot_of = np.zeros((2, len(pixels)), dtype=np.int64)
    for at, (store, own, own_slots) in enumerate(stores):
        store_of[own], slot_of[own] = at, own_slots
        lacking = own[~store.known[own_slots]]
        for rows in (lacking[first : first + at_once] for first in range(0, len(lacking), at_once)):
            stop_if_cancelled()
            # Batches of one size round alike, whoever else is in them.
            batch = fed(module, pixels.batch(np.resize(rows, at_once)), pixels.settings)
            with torch.no_grad():
                store.mapped()[slot_of[rows]] = module.embed(batch)[: len(rows)].cpu().numpy()
            store.known[slot_of[rows]] = True

    def of(rows: Ints) -> Tensor:
        found = np.empty((len(rows), width), dtype=np.float32)
        for at in np.unique(store_of[rows]).tolist():
            found[store_of[rows] == at] = stores[at][0].mapped()[slot_of[rows][store_of[rows] == at]]
        return torch.from_numpy(found).to(module.mean.device)

    return of
