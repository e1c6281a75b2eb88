"""Every kind of message comes back as it was sent, and bytes that are no message give WireError."""

import enum
import importlib
import inspect
import json
import re
import struct
from datetime import date
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np
import pytest
import safetensors.numpy
from pydantic import BaseModel

import fedstudy
from fedstudy.evaluation.evaluation_settings import Subgroup
from fedstudy.federation.task import Sums
from fedstudy.federation.wire import Message, WireError, decode, encode
from fedstudy.settings import Settings

DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
SHAPES = [(), (0,), (1,), (5,), (3, 0), (4, 3), (2, 3, 4)]
LAYOUTS = {
    "plain": lambda array: array,
    "transposed": lambda array: array.T,
    "reversed": lambda array: np.asarray(np.flip(array)),
    "strided": lambda array: np.stack([array, array], axis=-1)[..., 0],
    "broadcast": lambda array: np.broadcast_to(array, (2, *array.shape)),
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
}
FLOATS = [0.0, -0.0, 0.1, 1 / 3, -1e300, 5e-324, np.nan, np.inf, -np.inf]
TEXTS = ["", "0", "json", "Süd 北 😀", 'a"\\\n\0']
JUNK = [None, True, -1, 10**30, 0.5, float("nan"), "", "0", "json", [], [[]], {}, {"0": None}]


def kinds():
    root = Path(fedstudy.__file__).parent
    for path in sorted(root.rglob("*.py")):
        if re.search(r"^class .*\(.*(Message|Task)", path.read_text(encoding="utf-8"), re.MULTILINE):
            importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
    importlib.import_module("fedstudy.study.catalogue")
    found = [Message]
    for kind in found:
        found += kind.__subclasses__()
    own = {kind for kind in found if kind.__module__.startswith("fedstudy.") and not inspect.isabstract(kind)}
    return {f"{kind.__module__}.{kind.__name__}": kind for kind in own}


KINDS = dict(sorted(kinds().items()))


def one_of(choices, rng):
    return choices[rng.integers(len(choices))]


def array_of(dtype, shape, rng):
    """Any bits at all, and among floats the odd ones."""
    size = int(np.prod(shape))
    array = rng.integers(2, size=size) > 0 if dtype == "?" else np.frombuffer(rng.bytes(8 * size), dtype)[:size].copy()
    if array.dtype.kind == "f":
        array[:4] = [np.nan, np.inf, -np.inf, -0.0][:size]
    return array.reshape(shape)


def value_of(kind, rng):
    origin, inner = get_origin(kind), get_args(kind)
    if origin is Annotated and "0-9a-f ]" in repr(inner[1:]):
        return " ".join([rng.bytes(2).hex()] * 8)
    if origin is Annotated and "cuda" in repr(inner[1:]):
        return one_of(["cpu", "mps", "cuda:1"], rng)
    if origin is Annotated and inner[0] is str and "min_length=1" in repr(inner[1:]):
        return one_of([text for text in TEXTS if text], rng)
    if pattern := re.search(r"pattern='.*?\{(\d+)\}", repr(inner[1:]) if origin is Annotated else ""):
        return rng.bytes(int(pattern[1]) // 2).hex()
    if origin is Annotated:
        return value_of(inner[0], rng)
    if origin in (Union, UnionType):
        return value_of(one_of(inner, rng), rng)
    if origin is Literal:
        return one_of(inner, rng)
    if origin is np.ndarray:
        return one_of(list(LAYOUTS.values()), rng)(array_of(one_of(DTYPES, rng), one_of(SHAPES, rng), rng))
    if origin is dict:
        return {value_of(inner[0], rng): value_of(inner[1], rng) for _ in range(rng.integers(3))}
    if origin is list or (origin is tuple and inner[-1] is ...):
        return origin(value_of(inner[0], rng) for _ in range(rng.integers(3)))
    if origin is tuple:
        return tuple(value_of(each, rng) for each in inner)
    plain = {NoneType: [None], bool: [False, True], int: [1, 2, 7], float: FLOATS, str: TEXTS, date: [date.max]}
    if kind in plain or issubclass(kind, enum.Enum):
        return one_of(plain.get(kind) or list(kind), rng)
    if kind is Subgroup:
        return kind(column=one_of(TEXTS, rng), cuts=[-1.5, 2.0][: rng.integers(3)])
    if issubclass(kind, Settings):
        return kind()
    if issubclass(kind, BaseModel):
        kind.model_rebuild()
        return kind(**{name: value_of(field.rebuild_annotation(), rng) for name, field in kind.model_fields.items()})
    return kind(**{name: value_of(hint, rng) for name, hint in get_type_hints(kind, include_extras=True).items()})


def spelt_out(value):
    """In a form under which NaN equals itself, and order and types count."""
    if isinstance(value, np.ndarray | np.generic):
        native = value.astype(value.dtype.newbyteorder("="))
        return native.dtype.str, native.shape, native.tobytes()
    if isinstance(value, BaseModel) or hasattr(value, "__dataclass_fields__"):
        return type(value), spelt_out(vars(value))
    if isinstance(value, dict):
        return [(key, spelt_out(inner)) for key, inner in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [spelt_out(inner) for inner in value]
    return repr(value)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_dtype_and_shape_arrives_bit_for_bit(layout):
    rng = np.random.default_rng(0)
    arrays = {f"{dtype} {shape}": LAYOUTS[layout](array_of(dtype, shape, rng)) for dtype in DTYPES for shape in SHAPES}
    sent = Sums(arrays=arrays)
    before = spelt_out(sent)
    assert spelt_out(decode(encode(sent), [Sums])) == before == spelt_out(sent)


def test_the_search_finds_every_task_and_reply():
    from fedstudy.study.catalogue import TASKS

    assert TASKS | {task.reply_kind() for task in TASKS} <= set(KINDS.values())


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_every_kind_of_message_arrives_as_sent(kind):
    rng = np.random.default_rng(0)
    for _ in range(15):
        sent = value_of(kind, rng)
        content = encode(sent)
        arrived = decode(content, [kind])
        assert spelt_out(arrived) == spelt_out(sent)
        assert encode(arrived) == content


def with_junk(value, rng):
    """With one value somewhere in it replaced."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.15:
        return one_of(JUNK, rng)
    at = one_of(list(value) if isinstance(value, dict) else range(len(value)), rng)
    value[at] = with_junk(value[at], rng)
    return value


def altered(content, rng):
    flipped = bytearray(content)
    flipped[rng.integers(len(content))] ^= 1 << int(rng.integers(8))
    yield bytes(flipped)
    arrays = safetensors.numpy.load(content)
    envelope = json.dumps(with_junk(json.loads(arrays["json"].tobytes()), rng))
    yield safetensors.numpy.save(arrays | {"json": np.frombuffer(envelope.encode(), np.uint8)})
    end = 8 + struct.unpack("<Q", content[:8])[0]
    header = json.dumps(with_junk(json.loads(content[8:end]), rng)).encode()
    yield struct.pack("<Q", len(header)) + header + content[end:]


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_cut_bytes_are_refused_and_altered_ones_raise_nothing_else(kind):
    """The format has no checksum, so a changed number can still be a message."""
    rng, refused = np.random.default_rng(0), 0
    for _ in range(15):
        content = encode(value_of(kind, rng))
        for damaged in (content[: rng.integers(len(content))], content[:-1], content[1:], content + b"\0"):
            with pytest.raises(WireError):
                decode(damaged, [kind])
        for damaged in altered(content, rng):
            try:
                assert type(decode(damaged, [kind])) is kind
            except WireError:
                refused += 1
    assert refused


@pytest.mark.parametrize(
    ("tensor", "envelope"),
    [
        ({"dtype": "U8", "shape": [2]}, b"[" * 100_000),
        ({"dtype": "U8", "shape": [2]}, b"9" * 5_000),
        ({"dtype": "BF16", "shape": [1]}, b"{}"),
        ({"dtype": "F8_E4M3", "shape": [2]}, b"{}"),
        ({"dtype": "U8", "shape": [2] + [1] * 100}, b"{}"),
    ],
    ids=["deep", "long number", "bfloat16", "float8", "many axes"],
)
def test_what_python_or_numpy_cannot_hold_is_refused(tensor, envelope):
    text = {"dtype": "U8", "shape": [len(envelope)], "data_offsets": [2, 2 + len(envelope)]}
    header = json.dumps({"0": tensor | {"data_offsets": [0, 2]}, "json": text}).encode()
    with pytest.raises(WireError):
        decode(struct.pack("<Q", len(header)) + header + bytes(2) + envelope, [Sums])
