"""Reads and edits the trees inside a booster's UBJSON bytes. Going through JSON would take longer than the training."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import State

LEAF = -1  # in place of a child
NO_PARENT = 2**31 - 1
# A tree has one array [node] of each name. A leaf's value stands in `split_conditions`.
FIELDS = {
    "base_weights": ">f4",
    "default_left": "u1",
    "left_children": ">i4",
    "loss_changes": ">f4",
    "parents": ">i4",
    "right_children": ">i4",
    "split_conditions": ">f4",
    "split_indices": ">i4",
    "split_type": "u1",
    "sum_hessian": ">f4",
}
_MARKERS = {">f4": "d", ">i4": "l", "u1": "U"}


def arrays(content: bytearray, name: str) -> list[NDArray[Any]]:
    """Returns each tree's array of that name. Writing to one changes `content`."""
    return [np.frombuffer(content, FIELDS[name], int.from_bytes(at[1]), at.end()) for at in _found(content, name)]


def of_all_trees(content: bytearray, name: str) -> NDArray[Any]:
    """Returns a copy of those arrays, end to end."""
    return np.concatenate([np.zeros(0, FIELDS[name]), *arrays(content, name)])


def overwrite(content: bytearray, name: str, values: NDArray[Any]) -> None:
    """Undoes `of_all_trees`."""
    start = 0
    for array in arrays(content, name):
        array[:] = values[start : start + len(array)]
        start += len(array)


def cut_at(content: bytearray, number: int) -> tuple[bytearray, bytearray]:
    """Returns what comes before a tree's first array, and the rest, which can be read and edited by itself."""
    start = [*(at.start() for at in _found(content, min(FIELDS))), len(content)][number]
    return content[:start], content[start:]


def with_trees(content: bytearray, trees: Mapping[int, State]) -> bytearray:
    """Replaces some trees by others, which may have fewer nodes."""
    edits = []
    for name, kind in FIELDS.items() if trees else ():
        found = _found(content, name)
        for number, tree in trees.items():
            at = found[number]
            stop = at.end() + int.from_bytes(at[1]) * np.dtype(kind).itemsize
            edits.append((at.start(1), stop, len(tree[name]).to_bytes(8) + tree[name].astype(kind).tobytes()))
    sizes = list(re.finditer(b"num_nodesSL(.{8})", content, re.DOTALL))
    for number, tree in trees.items():
        at, size = sizes[number], str(len(tree["parents"])).encode()
        edits.append((at.start(1), at.end() + int.from_bytes(at[1]), len(size).to_bytes(8) + size))
    edited, done = bytearray(), 0
    for start, stop, new in sorted(edits):
        edited += content[done:start] + new
        done = stop
    return edited + content[done:]


def _found(content: bytearray, name: str) -> list[re.Match[bytes]]:
    """Finds each array's opening: its name, its type, "#L" and its length. Its big-endian values follow."""
    opening = f"{name}[${_MARKERS[FIELDS[name]]}#L".encode()
    found = list(re.finditer(re.escape(opening) + b"(.{8})", content, re.DOTALL))
    if len(found) != content.count(b"tree_param{"):
        raise ValueError("This XGBoost writes trees in another layout")
    return found
