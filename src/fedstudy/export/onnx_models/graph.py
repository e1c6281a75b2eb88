"""Builds an ONNX graph from arithmetic, so that each step reads like the NumPy code that it mirrors."""

from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, compose, helper, numpy_helper

# Runtimes have had these since 2023, and ONNX's own operator for trees is deprecated in later ones.
OPSET, ML_OPSET, IR_VERSION = 18, 3, 8
ML = "ai.onnx.ml"
DOUBLE, FLOAT, INT64, STRING = TensorProto.DOUBLE, TensorProto.FLOAT, TensorProto.INT64, TensorProto.STRING
ROWS = "rows"


def _operator(kind: str, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda one, other: one.graph.op(kind, *((other, one) if reflected else (one, other)))


PIXELS = "pixels"  # names the input for images


class Value:
    """A tensor in a graph. ONNX converts no types, so a double is combined with 1.0 and never with 1."""

    __array_ufunc__ = None  # an array on the left then leaves the arithmetic to this class

    def __init__(self, graph: "Graph", name: str) -> None:
        self.graph, self.name = graph, name

    __add__, __sub__, __mul__, __truediv__ = _operator("Add"), _operator("Sub"), _operator("Mul"), _operator("Div")
    __rsub__, __matmul__ = _operator("Sub", reflected=True), _operator("MatMul")
    __lt__, __gt__, __ge__ = _operator("Less"), _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__, equals = _operator("And"), _operator("Or"), _operator("Equal")
    at_least, at_most = _operator("Max"), _operator("Min")

    def op(self, kind: str, *others: Any, **attributes: Any) -> "Value":
        return self.graph.op(kind, self, *others, **attributes)

    def __invert__(self) -> "Value":
        return self.op("Not")

    def __neg__(self) -> "Value":
        return self.op("Neg")

    def exp(self) -> "Value":
        return self.op("Exp")

    def is_nan(self) -> "Value":
        return self.op("IsNaN")

    def cast(self, kind: int = DOUBLE) -> "Value":
        return self.op("Cast", to=kind)

    def rounded_to_float(self) -> "Value":
        return self.cast(FLOAT).cast()

    def where(self, then: Any, otherwise: Any) -> "Value":
        return self.op("Where", then, otherwise)

    def take(self, places: Any, axis: int = -1) -> "Value":
        return self.op("Gather", np.asarray(places, dtype=np.int64), axis=axis)

    def expanded(self, axis: int = -1) -> "Value":
        return self.op("Unsqueeze", [axis])

    def total(self) -> "Value":
        """Sums the last axis, which stays with a length of 1."""
        return self.op("ReduceSum", [-1])

    def any(self) -> "Value":
        return self.cast().total() > 0.0


class Graph:
    def __init__(self, taken: Iterable[str]) -> None:
        """No inner value gets a name that is `taken` by a column."""
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.inputs: dict[str, ValueInfoProto] = {}
        self.outputs: dict[str, ValueInfoProto] = {}
        self._prefix = "_" * (1 + max((len(name) - len(name.lstrip("_")) for name in taken), default=0))
        self._numbers = count()

    def _fresh(self) -> Value:
        return Value(self, f"{self._prefix}{next(self._numbers)}")

    def input(self, name: str, kind: int, shape: Iterable[int] = ()) -> Value:
        self.inputs[name] = helper.make_tensor_value_info(name, kind, [ROWS, *shape])
        return Value(self, name)

    def output(self, name: str, value: Value, kind: int) -> None:
        """An input and an output cannot share a name, so such an output's gets an underscore."""
        while name in self.inputs or name in self.outputs:
            name += "_"
        self.nodes.append(helper.make_node("Identity", [value.name], [name]))
        self.outputs[name] = helper.make_tensor_value_info(name, kind, [ROWS])

    def constant(self, array: Any) -> Value:
        value = self._fresh()
        self.constants.append(numpy_helper.from_array(np.asarray(array), value.name))
        return value

    def op(self, kind: str, *inputs: Any, results: int = 1, **attributes: Any) -> Value:
        """Adds a node, and returns the last of its results. An input that is not a `Value` becomes a constant."""
        names = [(one if isinstance(one, Value) else self.constant(one)).name for one in inputs]
        values = [self._fresh() for _ in range(results)]
        self.nodes.append(helper.make_node(kind, names, [value.name for value in values], **attributes))
        return values[-1]

    def joined(self, values: Iterable[Value]) -> Value:
        return self.op("Concat", *values, axis=-1)

    def loop(self, times: Value, start: Value, step: Callable[[Value, Value], Value]) -> Value:
        """Applies `step` to its own result so many times. It is also given the number of the turn, from 0."""
        outer, self.nodes = self.nodes, []
        turn, going, state = self._fresh(), self._fresh(), self._fresh()
        still_going, result = going.op("Identity"), step(turn, state)
        inputs, outputs = (
            [helper.make_tensor_value_info(value.name, kind, None if kind == DOUBLE else []) for value, kind in each]
            for each in (
                [(turn, INT64), (going, TensorProto.BOOL), (state, DOUBLE)],
                [(still_going, TensorProto.BOOL), (result, DOUBLE)],
            )
        )
        body, self.nodes = helper.make_graph(self.nodes, "step", inputs, outputs), outer
        return self.op("Loop", times, True, start, body=body)

    def for_each_row(self, body: GraphProto, *values: Value) -> Value:
        """Runs another graph, which takes a batch of one row, on each row of these values."""
        body = compose.add_prefix_graph(body, f"{self._fresh().name}/")
        rows = (value.expanded(1) for value in values)
        return self.op("Scan", *rows, body=body, num_scan_inputs=len(values)).take(0, axis=1)

    def finished(self, name: str) -> GraphProto:
        return helper.make_graph(self.nodes, name, [*self.inputs.values()], [*self.outputs.values()], self.constants)
