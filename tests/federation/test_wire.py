import hashlib
import json
import tracemalloc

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


def test_a_large_message_of_another_kind_is_refused_without_a_copy():
    inner = as_array(message := Sums(arrays={"a": np.arange(1_000_000.0)}))
    tracemalloc.start()
    with pytest.raises(WireError, match="not of an accepted kind"):
        decode(inner, [Failure])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 and decode(inner, [Sums]).arrays["a"][-1] == 999_999
    assert hashed(message, before=b"a") == hashlib.sha256(b"a" + inner.tobytes()).hexdigest()
    for damaged in (inner[:-1], inner[1:], np.zeros_like(inner), np.full_like(inner, 255)):
        with pytest.raises(WireError):
            decode(damaged, [Sums])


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
