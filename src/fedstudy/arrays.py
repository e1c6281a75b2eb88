"""The array types that every layer shares."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator, SerializationInfo, ValidationInfo

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Objects = NDArray[np.object_]


def _put_array(array: NDArray[Any], info: SerializationInfo) -> str:
    arrays = info.context
    assert isinstance(arrays, dict)
    name = str(len(arrays))
    # safetensors writes the buffer as it lies in memory.
    arrays[name] = np.asarray(array, order="C")
    return name


def _get_array(value: Any, info: ValidationInfo) -> NDArray[Any]:
    array = info.context.get(value) if info.context and isinstance(value, str) else value
    if not isinstance(array, np.ndarray):
        raise ValueError("not an array")
    return array


Array = Annotated[NDArray[Any], PlainValidator(_get_array), PlainSerializer(_put_array)]

# Weights, counts or statistics by name. In a message, the first axis is the trial.
State = dict[str, Array]


def stack(states: Sequence[State]) -> State:
    return {name: np.stack([state[name] for state in states]) for name in states[0]}


def pick(stacked: State, trials: int | slice | NDArray[np.int64]) -> State:
    return {name: array[trials] for name, array in stacked.items()}


def ratio(top: NDArray[Any], bottom: NDArray[Any]) -> Floats:
    """Divides, and gives NaN wherever the bottom is not positive."""
    shape = np.broadcast_shapes(np.shape(top), np.shape(bottom))
    result: Floats = np.divide(top, bottom, out=np.full(shape, np.nan), where=bottom > 0)
    return result


def columns_of(table: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yields the columns of [row, column], each side by side in memory. In a wide table they lie far apart."""
    for start in range(0, table.shape[1], 16):
        yield from np.ascontiguousarray(table[:, start : start + 16].T)


def count_distinct(numbers: Ints) -> int:
    """Counts the different values among numbers from 0, such as patients. On many, np.unique is far slower."""
    return int(np.count_nonzero(np.bincount(numbers)))


def first_rows(patients: Ints) -> Ints:
    """Returns where each patient's rows begin. They must lie together."""
    return np.flatnonzero(np.diff(patients, prepend=-1))


def digest_of(arrays: State) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).ravel().data)
    return digest.hexdigest()
