"""Shorthand that adds nodes to the current graph, for rules, decompositions and the DSL.

Elementwise functions and the operators of `Value` broadcast as NumPy does and take Python
numbers and sizes, but never promote a dtype. A step that would change nothing adds no node.
Axes may be negative.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from hostler.errors import ShapeError
from hostler.ir import dims, dtypes, ops
from hostler.ir.builder import describe_origins, emit
from hostler.ir.dims import Dim, Shape, Size
from hostler.ir.dtypes import DType
from hostler.ir.graph import Value
from hostler.ir.types import TensorType

Operand = Value | complex | Dim


def _axes(axes: int | Iterable[int], rank: int) -> tuple[int, ...]:
    listed = [axes] if isinstance(axes, int) else axes
    return tuple([axis + rank if axis < 0 else axis for axis in listed])


def replaced(items: Sequence[Any], index: int, item: Any) -> tuple[Any, ...]:
    """`items` with one of them changed."""
    changed = list(items)
    changed[index] = item
    return tuple(changed)


# Constants


@functools.lru_cache(maxsize=1024, typed=True)
def _scalar_literal(value: complex, dtype: DType, spelling: str) -> ops.Literal:
    """`spelling` is in the key because 0.0 and -0.0 are equal."""
    return _array_literal(value, dtype)


def _array_literal(value: Any, dtype: DType) -> ops.Literal:
    with np.errstate(over="ignore"):
        return ops.Literal.of(np.asarray(value, dtype))


def constant(value: Any, dtype: DType) -> Value:
    """A number, a size, or a small NumPy array."""
    if isinstance(value, Dim):
        return convert(emit(ops.SizeValue(value)), dtype)
    if isinstance(value, int | float):
        return emit(_scalar_literal(value, dtype, repr(value)))
    return emit(_array_literal(value, dtype))


def full(shape: Iterable[Size], fill: Operand, dtype: DType) -> Value:
    return broadcast(fill if isinstance(fill, Value) else constant(fill, dtype), shape, ())


def full_like(x: Value, fill: Operand) -> Value:
    return full(x.shape, fill, x.dtype)


def zeros(type: TensorType) -> Value:
    return full(type.shape, 0, type.dtype)


def iota(shape: Iterable[Size], axis: int, dtype: DType = dtypes.int32) -> Value:
    type = TensorType(shape, dtype)
    return emit(ops.Iota(type, *_axes(axis, type.rank)))


def flat_positions(shape: Shape, axes: Sequence[int]) -> Value:
    """Each element's index in the flattened `axes`."""
    sizes = [shape[axis] for axis in axes]
    return broadcast(reshape(iota([dims.product(sizes)], 0), sizes), shape, axes)


def splat_of(x: Value) -> Any:
    """The NumPy scalar that every element of x is known to be, or None."""
    while x.node is not None and isinstance(x.node.op, ops.Broadcast):
        x = x.node.operands[0]
    op = x.op
    return op.array.reshape(())[()] if isinstance(op, ops.Literal) and x.type.size == 1 else None


# Shapes


def broadcast(x: Value, shape: Iterable[Size], axes: Iterable[int]) -> Value:
    shape = tuple(shape)
    return x if shape == x.shape else emit(ops.Broadcast(shape, tuple(axes)), x)


def broadcast_to(x: Value, shape: Shape) -> Value:
    if x.rank > len(shape):
        raise ShapeError(
            f"cannot broadcast {x.type} to {x.type.with_shape(shape)}, with fewer axes"
        )
    return broadcast(x, shape, range(len(shape) - x.rank, len(shape)))


def common_shape(shapes: Iterable[Shape]) -> Shape:
    """The shape that these broadcast to. Raises with the two sizes that disagree."""
    common: Shape = ()
    for shape in shapes:
        if shape == common:
            continue
        longer, shorter = (shape, common) if len(shape) > len(common) else (common, shape)
        merged = list(longer)
        for axis, size in enumerate(shorter, len(longer) - len(shorter)):
            if merged[axis] == 1:
                merged[axis] = size
            elif size != 1 and size != merged[axis]:
                a, b = common[axis - len(longer)], shape[axis - len(longer)]
                raise ShapeError(
                    f"the shapes {common} and {shape} do not broadcast: {a} is not {b}"
                )
        common = tuple(merged)
    return common


def broadcast_together(*values: Value, operation: str = "broadcast") -> list[Value]:
    try:
        shape = common_shape([value.type.shape for value in values])
    except ShapeError as error:
        types = " with ".join(str(value.type) for value in values)
        sizes = error.message.rpartition(": ")[2]
        message = f"{operation} cannot combine {types}: {sizes}"
        raise ShapeError(message, *describe_origins(values)) from None
    return [value if value.type.shape == shape else broadcast_to(value, shape) for value in values]


def reshape(x: Value, shape: Iterable[Size]) -> Value:
    shape = tuple(shape)
    return x if shape == x.shape else emit(ops.Reshape(shape), x)


def expand_dims(x: Value, axes: int | Sequence[int]) -> Value:
    """x with axes of size 1 at these positions of the result."""
    rank = x.rank + (1 if isinstance(axes, int) else len(axes))
    new, sizes = _axes(axes, rank), iter(x.shape)
    return reshape(x, [1 if axis in new else next(sizes) for axis in range(rank)])


def squeeze(x: Value, axes: int | Iterable[int]) -> Value:
    return reshape(x, ops.without_axes(x.shape, _axes(axes, x.rank)))


def spread(x: Value, shape: Shape, axes: int | Iterable[int]) -> Value:
    """Repeats x along the `axes` of `shape` that a reduction took away."""
    new = _axes(axes, len(shape))
    return broadcast(x, shape, [axis for axis in range(len(shape)) if axis not in new])


def transpose(x: Value, permutation: Iterable[int]) -> Value:
    order = _axes(permutation, x.rank)
    return x if order == tuple(range(x.rank)) else emit(ops.Transpose(order), x)


def inverse_permutation(permutation: Sequence[int]) -> list[int]:
    return sorted(range(len(permutation)), key=permutation.__getitem__)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(destination % x.rank, order.pop(source))
    return transpose(x, order)


def matrix_transpose(x: Value) -> Value:
    return move_axis(x, -1, -2)


def adjoint(x: Value) -> Value:
    return conj(matrix_transpose(x))


def reverse(x: Value, axes: int | Iterable[int]) -> Value:
    listed = _axes(axes, x.rank)
    return emit(ops.Reverse(listed), x) if listed else x


def slice_all(x: Value, starts: Shape, stops: Shape, steps: Sequence[int] | None = None) -> Value:
    op = ops.Slice(tuple(starts), tuple(stops), (1,) * x.rank if steps is None else tuple(steps))
    return x if op == ops.Slice((0,) * x.rank, x.shape, (1,) * x.rank) else emit(op, x)


def slice_axis(x: Value, axis: int, start: Size, stop: Size, step: int = 1) -> Value:
    starts, steps = replaced((0,) * x.rank, axis, start), replaced((1,) * x.rank, axis, step)
    return slice_all(x, starts, replaced(x.shape, axis, stop), steps)


def concat(values: Sequence[Value], axis: int) -> Value:
    if len(values) == 1:
        return values[0]
    return emit(ops.Concat(*_axes(axis, values[0].rank)), *values)


def stack(values: Sequence[Value], axis: int = 0) -> Value:
    return concat([expand_dims(value, axis) for value in values], axis)


def pad(
    x: Value, low: Shape, high: Shape, interior: Sequence[int] | None = None, fill: Operand = 0
) -> Value:
    nothing = (0,) * x.rank
    op = ops.Pad(tuple(low), tuple(high), nothing if interior is None else tuple(interior))
    return x if op == ops.Pad(nothing, nothing, nothing) else emit(op, x, full((), fill, x.dtype))


def pad_axis(x: Value, axis: int, low: Size, high: Size, fill: Operand = 0) -> Value:
    nothing = (0,) * x.rank
    return pad(x, replaced(nothing, axis, low), replaced(nothing, axis, high), fill=fill)


def _subscript(x: Value, key: Any) -> Value:
    """`x[key]` for ints, None, `...` and slices that lie within the array and step forward."""
    items = list(key) if isinstance(key, tuple) else [key]
    if Ellipsis not in items:
        items.append(Ellipsis)
    at, taken = items.index(Ellipsis), sum(item is not None for item in items) - 1
    items[at : at + 1] = [slice(None)] * (x.rank - taken)
    starts: list[Size] = []
    stops: list[Size] = []
    for item, size in zip([item for item in items if item is not None], x.shape, strict=True):
        ends = (item.start, item.stop) if isinstance(item, slice) else (item, item)
        start, stop = (end + size if isinstance(end, int) and end < 0 else end for end in ends)
        starts.append(0 if start is None else start)
        stops.append(size if stop is None else stop + (0 if isinstance(item, slice) else 1))
    steps = [getattr(item, "step", None) or 1 for item in items if item is not None]
    window = slice_all(x, tuple(starts), tuple(stops), steps)
    sizes = iter(window.shape)
    shape = [(item, 1 if item is None else next(sizes)) for item in items]
    return reshape(window, [size for item, size in shape if item is None or type(item) is slice])


# Elementwise


def convert(x: Value, dtype: DType) -> Value:
    return x if x.type.dtype == dtype else emit(ops.Convert(dtype), x)


def bitcast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else emit(ops.Bitcast(dtype), x)


def _as_values(operands: Sequence[Operand]) -> list[Value]:
    dtype = next(operand.type.dtype for operand in operands if isinstance(operand, Value))
    return [x if isinstance(x, Value) else constant(x, dtype) for x in operands]


def binary(op: ops.Op, x: Operand, y: Operand) -> Value:
    if isinstance(x, Value) and isinstance(y, Value) and x.type is y.type:
        return emit(op, x, y)
    return emit(op, *broadcast_together(*_as_values([x, y]), operation=op.name))


def _unary(op: ops.Op) -> Callable[[Value], Value]:
    return lambda x: emit(op, x)


def _binary(op: ops.Op) -> Callable[[Operand, Operand], Value]:
    return lambda x, y: binary(op, x, y)


absolute, sign, floor = _unary(ops.Abs()), _unary(ops.Sign()), _unary(ops.Floor())
exp, log, log1p = _unary(ops.Exp()), _unary(ops.Log()), _unary(ops.Log1p())
sqrt, rsqrt, square = _unary(ops.Sqrt()), _unary(ops.Rsqrt()), _unary(ops.Square())
sin, cos, tanh = _unary(ops.Sin()), _unary(ops.Cos()), _unary(ops.Tanh())
is_finite, stop_gradient = _unary(ops.IsFinite()), _unary(ops.StopGradient())
minimum, maximum = _binary(ops.Min()), _binary(ops.Max())
equal, not_equal = _binary(ops.Eq()), _binary(ops.Ne())
power, rem, make_complex = _binary(ops.Pow()), _binary(ops.Rem()), _binary(ops.Complex())


def select(pick: Value, on_true: Operand, on_false: Operand) -> Value:
    """One of the two choices must be a `Value`, to give the dtype."""
    choices = _as_values([on_true, on_false])
    return emit(ops.Select(), *broadcast_together(pick, *choices, operation="select"))


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def is_nan(x: Value) -> Value:
    return not_equal(x, x)


def real(x: Value) -> Value:
    return emit(ops.Real(), x) if x.dtype in dtypes.COMPLEX else x


def imag(x: Value) -> Value:
    return emit(ops.Imag(), x) if x.dtype in dtypes.COMPLEX else zeros(x.type)


def conj(x: Value) -> Value:
    return make_complex(real(x), -imag(x)) if x.dtype in dtypes.COMPLEX else x


def _shift_right(x: Value, count: Operand) -> Value:
    signed = x.dtype in dtypes.SIGNED
    return binary(ops.ShiftRightArithmetic() if signed else ops.ShiftRightLogical(), x, count)


# Reductions and products


def _fold(op: type[ops.Fold]) -> Callable[..., Value]:
    def fold(x: Value, axes: int | Iterable[int] | None = None, keepdims: bool = False) -> Value:
        listed = _axes(range(x.rank) if axes is None else axes, x.rank)
        result = emit(op(tuple(sorted(listed))), x) if listed else x
        return expand_dims(result, listed) if keepdims else result

    return fold


reduce_sum, reduce_prod = _fold(ops.ReduceSum), _fold(ops.ReduceProd)
reduce_max, reduce_min = _fold(ops.ReduceMax), _fold(ops.ReduceMin)
reduce_any, reduce_all = reduce_max, reduce_min


def matmul(x: Value, y: Value) -> Value:
    """The product of two stacks of matrices with the same batch axes."""
    batch = tuple(range(x.rank - 2))
    return emit(ops.DotGeneral(((x.rank - 1,), (y.rank - 2,)), (batch, batch)), x, y)


def triangle(x: Value, lower: bool, offset: int = 0) -> Value:
    """Matrices with zeros outside one triangle, which ends at the diagonal `offset`."""
    above = iota(x.shape[-2:], 1) - iota(x.shape[-2:], 0)
    return select(above <= offset if lower else above >= offset, x, 0)


def eye(rows: Size, columns: Size, dtype: DType) -> Value:
    return convert(equal(iota((rows, columns), 0), iota((rows, columns), 1)), dtype)


# Positions known at run time


def as_indices(indices: Sequence[Value | Size]) -> list[Value]:
    """Integers of any dtype, or sizes, in the one dtype that indexing ops take."""
    given = {index.dtype for index in indices if isinstance(index, Value)}
    wide = given & {dtypes.uint32, dtypes.int64, dtypes.uint64}
    dtype = dtypes.int64 if wide else dtypes.int32

    def as_index(index: Value | Size) -> Value:
        if not isinstance(index, Value):
            return constant(index, dtype)
        if index.dtype == dtypes.uint64:
            index = minimum(index, 2**63 - 1)
        # Other dtypes go on to the type rule, which refuses them.
        return convert(index, dtype) if index.dtype in dtypes.INTEGER else index

    return [as_index(index) for index in indices]


def dynamic_slice(x: Value, starts: Sequence[Value | Size], sizes: Iterable[Size]) -> Value:
    return emit(ops.DynamicSlice(tuple(sizes)), x, *as_indices(starts))


def dynamic_update(x: Value, update: Value, starts: Sequence[Value | Size]) -> Value:
    return emit(ops.DynamicUpdate(), x, update, *as_indices(starts))


def get_row(x: Value, index: Value, axis: int = 0) -> Value:
    """x at one scalar index of an axis, without that axis."""
    starts = replaced((0,) * x.rank, axis, index)
    return squeeze(dynamic_slice(x, starts, replaced(x.shape, axis, 1)), axis)


def set_row(x: Value, index: Value, row: Value, axis: int = 0) -> Value:
    return dynamic_update(x, expand_dims(row, axis), replaced((0,) * x.rank, axis, index))


def take(x: Value, axes: Sequence[int], indices: Sequence[Value]) -> Value:
    """x at clamped indices of `axes`. The result has the indices' axes, then the rest of x's."""
    axes, indices = _axes(axes, x.rank), broadcast_together(*as_indices(indices))
    windows = emit(ops.Gather(axes, (1,) * len(axes)), x, *indices)
    return squeeze(windows, [indices[0].rank + axis for axis in axes])


def put(
    x: Value,
    axes: Sequence[int],
    indices: Sequence[Value],
    updates: Value,
    combine: str = "set",
    unique: bool = False,
) -> Value:
    """Combines updates, laid out as `take` gives them, into x. Indices out of range are dropped."""
    axes, indices = _axes(axes, x.rank), broadcast_together(*as_indices(indices))
    windows = expand_dims(updates, [indices[0].rank + axis for axis in axes])
    return emit(ops.Scatter(axes, combine, unique), x, windows, *indices)


def indices_along(indices: Value, axis: int) -> list[Value]:
    """One index array per axis: `indices` on `axis`, and each position's own on the others."""
    return [
        indices if other == axis % indices.rank else iota(indices.shape, other)
        for other in range(indices.rank)
    ]


def take_along(x: Value, indices: Value, axis: int) -> Value:
    return take(x, range(x.rank), indices_along(indices, axis))


def flatten_axes(x: Value, axes: Sequence[int]) -> Value:
    """x with `axes` moved to the front and merged into one."""
    rest = [axis for axis in range(x.rank) if axis not in axes]
    moved = transpose(x, [*axes, *rest])
    return reshape(moved, (dims.product(moved.shape[: len(axes)]), *moved.shape[len(axes) :]))


def _give_values_operators() -> None:
    arithmetic = {"add": ops.Add(), "sub": ops.Sub(), "mul": ops.Mul(), "truediv": ops.Div()}
    bitwise = {"and": ops.And(), "or": ops.Or(), "xor": ops.Xor(), "lshift": ops.ShiftLeft()}
    ordering = {"lt": ops.Lt(), "le": ops.Le(), "gt": ops.Gt(), "ge": ops.Ge()}
    operators: dict[str, Callable[..., Value]] = {
        **{name: _binary(op) for name, op in (arithmetic | bitwise | ordering).items()},
        **{f"r{name}": lambda x, y, op=op: binary(op, y, x) for name, op in arithmetic.items()},
        "neg": _unary(ops.Neg()),
        "invert": _unary(ops.Not()),
        "rshift": _shift_right,
        "matmul": matmul,
        "getitem": _subscript,
    }
    for name, function in operators.items():
        setattr(Value, f"__{name}__", function)


_give_values_operators()
