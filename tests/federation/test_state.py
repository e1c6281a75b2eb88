from dataclasses import dataclass

import numpy as np
import pytest

from fedstudy.arrays import Floats, Ints, State
from fedstudy.federation.state import TypedState
from fedstudy.federation.wire import Message, WireError, decode, encode


@dataclass(frozen=True)
class Line(TypedState):
    slopes: Floats
    passes: Ints | None = None


def carrying(kind: type) -> type[Message]:
    class Carrier(Message):
        held: kind

    return Carrier


def test_absent_arrays_are_left_out_and_unknown_ones_ignored():
    line = Line.of({"slopes": np.array([1.0, 2.0]), "other": np.zeros(1)})
    assert line.passes is None
    assert list(line.arrays()) == ["slopes"]
    assert Line.find({"passes": np.array(1)}) is None
    with pytest.raises(KeyError, match="slopes"):
        Line.of({"passes": np.array(1)})


def test_trials_are_stacked_and_picked():
    batch = Line.stack([Line(np.array([1.0, 2.0]), np.array(3)), Line(np.array([4.0, 5.0]), np.array(6))])
    assert batch.slopes.tolist() == [[1, 2], [4, 5]]
    assert batch.pick(np.array([1])).passes.tolist() == [6]
    assert [(line.slopes.tolist(), int(line.passes)) for line in batch.trials()] == [([1, 2], 3), ([4, 5], 6)]


def test_it_travels_as_its_dictionary_does():
    typed, plain, slopes = carrying(Line), carrying(State), np.array([1.0, 2.0])
    sent = encode(typed(held=Line(slopes)))
    assert sent == encode(plain(held={"slopes": slopes}))
    assert decode(sent, [typed]).held.slopes.tolist() == [1, 2]
    with pytest.raises(WireError):
        decode(encode(plain(held={"passes": np.array(1)})), [typed])
