"""The safetensors format, with no copy of the arrays. Its own library makes several, which large messages pay for.

A file is the header's length in 8 bytes, the header as JSON, and the arrays' bytes with no gap between them. What is
written here is byte for byte what the library writes.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Content = bytes | NDArray[Any]

_METADATA = "__metadata__"
# Arrays lie in this order, the widest first, so each is aligned.
_CODES = {"U64": "<u8", "I64": "<i8", "F64": "<f8", "C64": "<c8", "F32": "<f4", "U32": "<u4", "I32": "<i4"}
_CODES |= {"F16": "<f2", "U16": "<u2", "I16": "<i2", "I8": "i1", "U8": "u1", "BOOL": "?"}
_TYPES = {code: np.dtype(spelling) for code, spelling in _CODES.items()}
_KNOWN = {
    kind.newbyteorder(order): (rank, code) for rank, (code, kind) in enumerate(_TYPES.items()) for order in ("<", ">")
}
_compact = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def pieces_of(arrays: Mapping[str, NDArray[Any]], metadata: Mapping[str, str]) -> list[Any]:
    """Returns buffers that make a file when they are put together."""
    header: dict[str, object] = {_METADATA: metadata}
    buffers, end = [], 0
    for (_, code), name in sorted((_KNOWN[array.dtype], name) for name, array in arrays.items()):
        array = np.asarray(arrays[name], _TYPES[code], order="C")
        header[name] = {"dtype": code, "shape": array.shape, "data_offsets": (end, end := end + array.nbytes)}
        buffers.append(array)
    text = _compact(header).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little") + text, *buffers]


def header_of(content: Content) -> tuple[Any, NDArray[np.uint8]]:
    """Returns a file's header, unchecked, and the bytes after it."""
    whole = np.frombuffer(content, np.uint8)
    start = 8 + int.from_bytes(whole[:8].tobytes(), "little")
    if start > len(whole):
        raise ValueError("The header is cut short")
    return json.loads(whole[8:start].tobytes().decode()), whole[start:]


def tensors_in(content: Content) -> dict[str, NDArray[Any]]:
    """Returns views of a file's arrays. A damaged header can raise an AttributeError, KeyError or TypeError too."""
    header, body = header_of(content)
    header.pop(_METADATA, None)
    arrays, end = {}, 0
    for (start, stop), name in sorted((entry["data_offsets"], name) for name, entry in header.items()):
        kind, shape = _TYPES[header[name]["dtype"]], header[name]["shape"]
        if start != end or not start <= stop <= len(body):
            raise ValueError("The arrays overlap, or leave a gap")
        arrays[name], end = np.ndarray(tuple(shape), kind, body[start:stop]), stop
        if stop - start != kind.itemsize * math.prod(shape):
            raise ValueError("An array's shape does not fit its bytes")
    if end != len(body):
        raise ValueError("There are bytes after the arrays")
    return arrays
