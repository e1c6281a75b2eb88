import hashlib
import json

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fedstudy.federation.failure import Failure
from fedstudy.federation.store import Store
from fedstudy.federation.task import Sums
from fedstudy.federation.wire import WireError, as_array, decode, encode, hashed
from fedstudy.version import VERSION

DTYPES = st.sampled_from(["float32", "float64", "int64", "uint64", "int8", "bool"])
STATES = st.dictionaries(st.text(), arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0)), max_size=4)


@given(STATES)
def test_arrays_arrive_bit_for_bit_however_they_lie_in_memory(state):
    state = {name: array.T for name, array in state.items()}
    arrived = decode(encode(Sums(arrays=state)), [Sums]).arrays
    assert list(arrived) == list(state)
    for name, array in state.items():
        assert (arrived[name].dtype, arrived[name].shape) == (array.dtype, array.shape)
        assert arrived[name].tobytes() == array.tobytes()
        assert arrived[name].flags.writeable and arrived[name].flags.aligned


def test_a_message_is_the_very_file_that_the_safetensors_library_writes():
    kinds = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ">f8"]
    state = {f"{kind} {shape}": np.full(shape, 3, kind) for kind in kinds for shape in [(), (0, 2), (3, 1)]}
    content = encode(message := Sums(arrays=state))
    assert content == safetensors.numpy.save(safetensors.numpy.load(content), metadata={"fedstudy": VERSION})
    assert as_array(message).tobytes() == content
    assert hashed(message, before=b"a") == hashlib.sha256(b"a" + content).hexdigest()


@pytest.mark.parametrize(
    ("shape", "offsets"),
    [([2], [0, 8]), ([-1], [0, 16]), ([1], [0, 16]), ([1], [8, 16]), ([3], [0, 24]), ([0], [16, 0])],
)
def test_an_array_must_fill_its_own_bytes_and_no_others(shape, offsets):
    def with_first(shape, offsets):
        content = encode(Sums(arrays={"a": np.zeros(2)}))
        end = 8 + int.from_bytes(content[:8], "little")
        first = {"dtype": "F64", "shape": shape, "data_offsets": offsets}
        header = json.dumps(json.loads(content[8:end]) | {"0": first}).encode()
        return len(header).to_bytes(8, "little") + header + content[end:]

    assert decode(with_first([2], [0, 16]), [Sums]).arrays["a"].tolist() == [0, 0]
    with pytest.raises(WireError):
        decode(with_first(shape, offsets), [Sums])


@given(st.integers(0, 150))
def test_a_cut_message_is_refused(length):
    with pytest.raises(WireError):
        decode(encode(Sums(arrays={"a": np.arange(9.0)}))[:length], [Sums])


@pytest.mark.parametrize(
    "envelope",
    [
        {"format": 2, "kind": "Failure", "body": {"code": "error"}},
        {"format": 1, "kind": "Failure", "body": {"code": "error", "text": "more"}},
        {"format": 1, "kind": "Failure", "body": {"code": "any text"}},
        {"format": 1, "kind": "Sums", "body": {"arrays": {"a": "no such array"}}},
        [],
    ],
)
def test_fields_are_validated(envelope):
    content = safetensors.numpy.save({"json": np.frombuffer(json.dumps(envelope).encode(), np.uint8)})
    with pytest.raises(WireError):
        decode(content, [Failure, Sums])


def test_a_stored_version_never_changes_and_its_name_is_no_path(tmp_path):
    store = Store(tmp_path / "store")
    store.add("../outside", Failure(code="error"))
    store.add("../outside", Failure(code="not-finite"))
    assert store.read("../outside", Failure).code == "error"
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
