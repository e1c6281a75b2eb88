"""The processor's vector instructions, for compiled code. Numba finds them by itself only in long and simple loops.

Lanes are 64 bytes of neighbouring numbers, which LLVM maps to whatever registers the processor has. Nothing here
checks a bound.
"""

from collections.abc import Callable
from typing import Any, NewType, cast

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

Lanes = NewType("Lanes", object)
Pointer = Any  # is indexed like a flat array that starts at one cell of another

LANES = 16  # of single precision, and half as many of double
TILE = 8  # the side of the square that `transpose_tile` moves

_intrinsic = cast(Callable[[Callable[..., Any]], Callable[..., Any]], extending.intrinsic)
_INDEX = ir.IntType(32)


class _LanesType(types.Type):  # type: ignore[misc]
    def __init__(self, number: Any) -> None:
        super().__init__(f"lanes of {number}")
        self.vector = ir.VectorType(ir.FloatType(), LANES)
        if number == types.float64:
            self.vector = ir.VectorType(ir.DoubleType(), LANES // 2)


extending.register_model(_LanesType)(lambda models, lanes: extending.models.PrimitiveModel(models, lanes, lanes.vector))


def _address(builder: Any, pointer: Any, at: Any, vector: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [at]), vector.as_pointer())


def _picked(builder: Any, one: Any, other: Any, lanes: list[int]) -> Any:
    """Returns these lanes, where the second vector's are counted on from the first's."""
    return builder.shuffle_vector(one, other, ir.Constant(ir.VectorType(_INDEX, len(lanes)), lanes))


def _spread(builder: Any, number: Any, vector: Any) -> Any:
    first = builder.insert_element(vector(None), number, _INDEX(0))
    return _picked(builder, first, first, [0] * vector.count)


@_intrinsic
def cell(_: Any, array: Any, index: Any) -> Any:
    """Points at the cell that a tuple of indices names."""

    def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        whole, indices = context.make_array(array)(context, builder, given[0]), cgutils.unpack_tuple(builder, given[1])
        return cgutils.get_item_pointer(context, builder, array, whole, indices)

    return types.CPointer(array.dtype)(array, types.UniTuple(types.intp, array.ndim)), build


@_intrinsic
def lane_count(_: Any, pointer: Any) -> Any:
    return types.intp(pointer), lambda context, *_: context.get_constant(
        types.intp, _LanesType(pointer.dtype).vector.count
    )


@_intrinsic
def zeros(_: Any, pointer: Any) -> Any:
    """Returns lanes of 0, of the type that is pointed at."""
    lanes = _LanesType(pointer.dtype)
    return lanes(pointer), lambda *_: lanes.vector(None)


@_intrinsic
def load(_: Any, pointer: Any, at: Any) -> Any:
    lanes = _LanesType(pointer.dtype)

    def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.load(_address(builder, given[0], given[1], lanes.vector), align=4)

    return lanes(pointer, types.intp), build


@_intrinsic
def store(_: Any, pointer: Any, at: Any, lanes: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, given: Any) -> None:
        builder.store(given[2], _address(builder, given[0], given[1], lanes.vector), align=4)

    return types.void(pointer, types.intp, lanes), build


@_intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Starts to bring a cell into the cache."""

    def build(context: Any, builder: Any, signature: Any, given: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INDEX, _INDEX, _INDEX])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        builder.call(function, [builder.bitcast(given[0], cgutils.voidptr_t), _INDEX(0), _INDEX(3), _INDEX(1)])

    return types.void(pointer), build


@_intrinsic
def multiply_add(_: Any, number: Any, lanes: Any, total: Any) -> Any:
    """Returns number x lanes + total."""

    def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        product = builder.fmul(_spread(builder, given[0], lanes.vector), given[1], flags=["contract"])
        return builder.fadd(product, given[2], flags=["contract"])

    return lanes(number, lanes, lanes), build


@_intrinsic
def add(_: Any, number: Any, lanes: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.fadd(_spread(builder, given[0], lanes.vector), given[1])

    return lanes(number, lanes), build


@_intrinsic
def where_positive(_: Any, tested: Any, lanes: Any) -> Any:
    """Returns `lanes`, with 0 wherever `tested` is 0 or less. So NaN spreads."""

    def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<=", given[0], lanes.vector(None)), lanes.vector(None), given[1])

    return lanes(tested, lanes), build


@_intrinsic
def transpose_tile(_: Any, target: Any, target_stride: Any, source: Any, source_stride: Any) -> Any:
    """Copies a square of single precision, with rows and columns exchanged. A stride is the way to the next row."""

    def build(context: Any, builder: Any, signature: Any, given: Any) -> None:
        def rows_of(pointer: Any, stride: Any) -> list[Any]:
            vector = ir.VectorType(ir.FloatType(), TILE)
            return [_address(builder, pointer, builder.mul(stride, stride.type(at)), vector) for at in range(TILE)]

        rows = [builder.load(row, align=4) for row in rows_of(*given[2:])]
        # Each pass exchanges one bit between the number of a cell's row and that of its column.
        for bit in (4, 2, 1):
            low = [TILE + lane - bit if lane & bit else lane for lane in range(TILE)]
            pairs = [(rows[at & ~bit], rows[at | bit], [lane + (at & bit) for lane in low]) for at in range(TILE)]
            rows = [_picked(builder, *pair) for pair in pairs]
        for row, address in zip(rows, rows_of(*given[:2]), strict=True):
            builder.store(row, address, align=4)

    return types.void(target, types.intp, source, types.intp), build
