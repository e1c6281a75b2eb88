"""The array types that every layer shares."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator, SerializationInfo, ValidationInfo

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Objects = NDArray[np.object_]

_BLOCK_ROWS = 4_096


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
    return {name: np.array([state[name] for state in states]) for name in states[0]}


def pick(stacked: State, trials: int | slice | NDArray[np.int64]) -> State:
    return {name: array[trials] for name, array in stacked.items()}


def ratio(top: NDArray[Any], bottom: NDArray[Any]) -> Floats:
    """Divides, and gives NaN wherever the bottom is not positive."""
    result = np.empty(np.broadcast(top, bottom).shape)
    result.fill(np.nan)
    np.divide(top, bottom, out=result, where=bottom > 0)
    return result


def row_blocks(rows: int) -> list[slice]:
    """Cuts rows into blocks whose work stays in the processor's cache. Even no rows have one block."""
    return [slice(start, start + _BLOCK_ROWS) for start in range(0, max(rows, 1), _BLOCK_ROWS)]


def by_blocks(work: Callable[[slice], NDArray[Any]], rows: int) -> NDArray[Any]:
    """Joins what the work gives for each block of rows, so that none of its steps is held for all rows at once."""
    first, *others = row_blocks(rows)
    begun = work(first)
    if not others:
        return begun
    joined = np.empty((rows, *begun.shape[1:]), begun.dtype)
    joined[first] = begun
    for block in others:
        joined[block] = work(block)
    return joined


def sum_of_blocks(work: Callable[[slice], State], rows: int) -> State:
    """Adds up the sums that the work gives for each block of rows."""
    first, *others = row_blocks(rows)
    sums = work(first)
    for more in map(work, others):
        sums = {name: part + more[name] for name, part in sums.items()}
    return sums


def distinct_numbers(numbers: Ints) -> list[int]:
    """Returns the different values among numbers from 0, such as sites, in rising order."""
    return np.flatnonzero(np.bincount(numbers)).tolist()


def rows_of_each(numbers: Ints) -> list[tuple[int, Ints]]:
    """Returns each of those values with its rows. A mask for each would cost the sites times all their rows."""
    counts, order = np.bincount(numbers), np.argsort(numbers, kind="stable")
    held = np.flatnonzero(counts)
    return list(zip(held.tolist(), np.split(order, counts[held].cumsum()), strict=False))


def count_distinct(numbers: Ints) -> int:
    """Counts the different values among numbers from 0, such as patients. On many, np.unique is far slower."""
    return int(np.count_nonzero(np.bincount(numbers)))


def first_rows(patients: Ints) -> Ints:
    """Returns where each patient's rows begin. They must lie together."""
    return np.flatnonzero(np.append(patients[:1] >= 0, patients[1:] != patients[:-1]))


def digest_of(arrays: State) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).ravel().data)
    return digest.hexdigest()
