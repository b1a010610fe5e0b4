"""One function for each op of the IR, as `hl.ops`.

These keep StableHLO's meaning, and convert no array: operands must have one dtype, though a
Python scalar takes that of the others. Elementwise operands broadcast as in NumPy.
"""

from __future__ import annotations

import builtins
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from hostler.errors import ShapeError
from hostler.ir import dtypes, ops
from hostler.ir.builder import emit, emit_all
from hostler.ir.emit import prims, regions
from hostler.ir.graph import Value
from hostler.ir.types import TensorType
from hostler.runtime.array import Array, ArrayLike, WeakScalar
from hostler.runtime.conversion import flatten_arrays, host_array
from hostler.runtime.devices import DeviceLike
from hostler.tracing import tracer, values
from hostler.tracing.eager import operation, staged
from hostler.tracing.values import to_axes, to_axis, to_list, to_shape, to_value

__all__ = [
    "abs", "acos", "acosh", "add", "and_", "asin", "asinh", "atan", "atan2", "atanh", "bitcast",
    "broadcast", "call", "ceil", "cholesky", "complex", "concat", "convert", "cos", "cosh", "div",
    "dot_general", "dynamic_slice", "dynamic_update_slice", "eq", "erf", "erf_inv", "erfc", "exp",
    "expm1", "floor", "gather", "ge", "gt", "highest", "imag", "iota", "is_finite", "le", "literal",
    "log", "log1p", "logistic", "lowest", "lt", "map", "max", "min", "mul", "ne", "neg", "not_",
    "or_", "pad", "pow", "real", "reduce", "rem", "reshape", "reverse", "rng", "round", "rsqrt",
    "scatter", "select", "shift_left", "shift_right_arithmetic", "shift_right_logical", "sign",
    "sin", "sinh", "slice", "sort", "sqrt", "square", "sub", "tan", "tanh", "transpose",
    "triangular_solve", "xor",
]  # fmt: skip

Axes = Sequence[int]
Sizes = Sequence[Any]


def _alike(*operands: Any) -> list[Value]:
    """The operands as values. Python scalars take the first array's dtype, if that holds them."""
    return [values.weak_as(x, values.shared_dtype(operands)) for x in operands]


def _named(function: Callable[..., Value], op: ops.Op) -> Callable[..., Array]:
    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = f"The op `{op.name}`, on each element. {type(op).__doc__ or ''}".strip()
    return operation(*inspect.signature(function).parameters)(function)


def _unary(op: ops.Op) -> Callable[[ArrayLike], Array]:
    def function(x: ArrayLike, /) -> Value:
        return emit(op, to_value(x))

    return _named(function, op)


def _binary(op: ops.Op) -> Callable[[ArrayLike, ArrayLike], Array]:
    def function(x: ArrayLike, y: ArrayLike, /) -> Value:
        return prims.binary(op, *_alike(x, y))

    return _named(function, op)


abs, neg, sign, not_ = _unary(ops.Abs()), _unary(ops.Neg()), _unary(ops.Sign()), _unary(ops.Not())
ceil, floor, round = _unary(ops.Ceil()), _unary(ops.Floor()), _unary(ops.Round())
real, imag, is_finite = _unary(ops.Real()), _unary(ops.Imag()), _unary(ops.IsFinite())
exp, expm1, logistic = _unary(ops.Exp()), _unary(ops.Expm1()), _unary(ops.Logistic())
log, log1p = _unary(ops.Log()), _unary(ops.Log1p())
sqrt, rsqrt, square = _unary(ops.Sqrt()), _unary(ops.Rsqrt()), _unary(ops.Square())
sin, cos, tan = _unary(ops.Sin()), _unary(ops.Cos()), _unary(ops.Tan())
sinh, cosh, tanh = _unary(ops.Sinh()), _unary(ops.Cosh()), _unary(ops.Tanh())
asin, acos, atan = _unary(ops.Asin()), _unary(ops.Acos()), _unary(ops.Atan())
asinh, acosh, atanh = _unary(ops.Asinh()), _unary(ops.Acosh()), _unary(ops.Atanh())
erf, erfc, erf_inv = _unary(ops.Erf()), _unary(ops.Erfc()), _unary(ops.ErfInv())

add, sub, mul = _binary(ops.Add()), _binary(ops.Sub()), _binary(ops.Mul())
div, rem, pow = _binary(ops.Div()), _binary(ops.Rem()), _binary(ops.Pow())
min, max = _binary(ops.Min()), _binary(ops.Max())
atan2, complex = _binary(ops.Atan2()), _binary(ops.Complex())
and_, or_, xor = _binary(ops.And()), _binary(ops.Or()), _binary(ops.Xor())
shift_left = _binary(ops.ShiftLeft())
shift_right_logical = _binary(ops.ShiftRightLogical())
shift_right_arithmetic = _binary(ops.ShiftRightArithmetic())
eq, ne, lt = _binary(ops.Eq()), _binary(ops.Ne()), _binary(ops.Lt())
le, gt, ge = _binary(ops.Le()), _binary(ops.Gt()), _binary(ops.Ge())


@operation("pred", "on_true", "on_false")
def select(pred: ArrayLike, on_true: ArrayLike, on_false: ArrayLike, /) -> Value:
    """`on_true` where the bool `pred` holds, and `on_false` elsewhere."""
    return prims.select(to_value(pred), *_alike(on_true, on_false))


@operation()
def literal(value: Any, dtype: Any = None, *, device: DeviceLike = None) -> Value:
    """A constant that is part of the program, however large, and never a weight."""
    array = host_array(value, None if dtype is None else dtypes.as_dtype(dtype))
    return prims.constant(array, array.dtype)


def _extreme(dtype: Any, finite: bool, end: int) -> Array:
    dtype = dtypes.as_dtype(dtype)
    return literal((dtypes.finite_range if finite else dtypes.full_range)(dtype)[end], dtype)


def lowest(dtype: Any, *, finite: bool = False) -> Array:
    """The dtype's lowest value: -inf where it has one, unless `finite`."""
    return _extreme(dtype, finite, 0)


def highest(dtype: Any, *, finite: bool = False) -> Array:
    """The dtype's highest value: inf where it has one, unless `finite`."""
    return _extreme(dtype, finite, 1)


@operation()
def iota(
    shape: Sizes, axis: int = 0, dtype: Any = dtypes.int32, *, device: DeviceLike = None
) -> Value:
    """An array in which each element is its own index along `axis`."""
    sizes = to_shape(shape)
    return prims.iota(sizes, to_axis(axis, len(sizes), "iota"), dtypes.as_dtype(dtype))


@operation("x")
def broadcast(x: ArrayLike, shape: Sizes, axes: Axes | None = None) -> Value:
    """Axis i of x becomes axis `axes[i]` of `shape`. By default they are the last axes."""
    value, sizes = to_value(x), to_shape(shape)
    if axes is None:
        return prims.broadcast_to(value, sizes)
    return emit(ops.Broadcast(sizes, to_axes(axes, len(sizes), "broadcast")), value)


@operation("x")
def convert(x: ArrayLike, dtype: Any) -> Value:
    """The nearest values of another dtype. Floats round toward zero to integers, and saturate."""
    return to_value(x, dtypes.as_dtype(dtype))


@operation("x")
def bitcast(x: ArrayLike, dtype: Any) -> Value:
    """The same bits as another dtype. A narrower one adds a last axis, and a wider takes it."""
    return prims.bitcast(to_value(x), dtypes.as_dtype(dtype))


@operation("x")
def reshape(x: ArrayLike, shape: Sizes) -> Value:
    """The same elements, in row-major order, in another shape."""
    return prims.reshape(to_value(x), to_shape(shape))


@operation("x")
def transpose(x: ArrayLike, permutation: Axes) -> Value:
    """Axis i of the result is axis `permutation[i]` of x."""
    value = to_value(x)
    order = to_list(permutation, "the permutation of transpose")
    return prims.transpose(value, [to_axis(axis, value.rank, "transpose") for axis in order])


@operation("x")
def reverse(x: ArrayLike, axes: Axes | int) -> Value:
    """x with its elements in the opposite order along `axes`."""
    value = to_value(x)
    return prims.reverse(value, to_axes(axes, value.rank, "reverse"))


@operation("x")
def slice(x: ArrayLike, starts: Sizes, stops: Sizes, steps: Axes | None = None) -> Value:
    """`x[start:stop:step]` on each axis, where 0 <= start <= stop <= size and step >= 1."""
    strides = None if steps is None else [int(step) for step in to_shape(steps)]
    return prims.slice_all(to_value(x), to_shape(starts), to_shape(stops), strides)


def _indices(indices: Sequence[Any]) -> list[Value]:
    def as_value(index: Any) -> Value:
        if isinstance(index, WeakScalar):
            return index._data
        narrow = type(index) is not int or -(2**31) <= index < 2**31
        return to_value(index, None if narrow else dtypes.int64)

    return prims.as_indices([as_value(index) for index in to_list(indices, "the indices")])


@operation("x", lists="starts")
def dynamic_slice(x: ArrayLike, starts: Sequence[ArrayLike], sizes: Sizes) -> Value:
    """A window of x at one scalar start per axis. Starts are clamped so that the window fits."""
    return prims.dynamic_slice(to_value(x), _indices(starts), to_shape(sizes))


@operation("x", "update", lists="starts")
def dynamic_update_slice(x: ArrayLike, update: ArrayLike, starts: Sequence[ArrayLike]) -> Value:
    """x with a window replaced by `update`. Starts are clamped so that the window fits."""
    target, window = _alike(x, update)
    return prims.dynamic_update(target, window, _indices(starts))


@operation(lists="arrays")
def concat(arrays: Sequence[ArrayLike], axis: int = 0) -> Value:
    """The arrays, joined along an axis."""
    parts = [to_value(x) for x in to_list(arrays, "the arrays of concat")]
    if not parts:
        raise ShapeError("concat needs at least one array")
    return prims.concat(parts, to_axis(axis, parts[0].rank, "concat"))


@operation("x", "value")
def pad(x: ArrayLike, value: ArrayLike, padding: Sequence[Sizes]) -> Value:
    """Pads with a scalar. `padding` has (low, high, interior) for each axis. Negative edges cut."""
    triples = [to_shape(triple) for triple in to_list(padding, "the padding")]
    if any(len(triple) != 3 for triple in triples):
        raise ShapeError(f"pad takes (low, high, interior) for each axis, not {padding}")
    low, high, interior = (tuple(triple[part] for triple in triples) for part in range(3))
    return emit(ops.Pad(low, high, tuple(builtins.map(int, interior))), *_alike(x, value))


@operation("x", lists="indices")
def gather(
    x: ArrayLike, indices: Sequence[ArrayLike], axes: Axes, sizes: Sizes | None = None
) -> Value:
    """Reads x at one index array for each of `axes`. Indices are clamped to the array.

    The result has the indices' shape, then the other axes of x. With `sizes` each index starts a
    window, and the result has the indices' shape, then every axis of x.
    """
    value, starts = to_value(x), prims.broadcast_together(*_indices(indices))
    listed = to_axes(axes, value.rank, "gather")
    if sizes is not None:
        return emit(ops.Gather(listed, to_shape(sizes)), value, *starts)
    windows = emit(ops.Gather(listed, (1,) * len(listed)), value, *starts)
    return prims.squeeze(windows, [starts[0].rank + axis for axis in listed])


@operation("x", "updates", lists="indices")
def scatter(
    x: ArrayLike,
    indices: Sequence[ArrayLike],
    updates: ArrayLike,
    axes: Axes,
    combine: str = "set",
    *,
    unique: bool = False,
) -> Value:
    """x with `updates`, laid out as `gather` gives them, combined in by set, add, mul, min or max.

    Updates out of range are dropped. Where "set" writes twice, the last update stays. `unique`
    promises that no element is written twice.
    """
    (target, new), starts = _alike(x, updates), prims.broadcast_together(*_indices(indices))
    listed = to_axes(axes, target.rank, "scatter")
    if starts and new.rank < starts[0].rank + target.rank:
        shape = (*starts[0].shape, *ops.without_axes(target.shape, listed))
        return prims.put(
            target, listed, starts, prims.broadcast_to(new, shape), combine, bool(unique)
        )
    return emit(ops.Scatter(listed, combine, bool(unique)), target, new, *starts)


@operation("a", "b")
def dot_general(
    a: ArrayLike,
    b: ArrayLike,
    dimension_numbers: Sequence[Sequence[Axes]],
    *,
    dtype: Any = None,
    tf32: bool = False,
) -> Value:
    """Sums products over pairs of axes: `((a's summed, b's summed), (a's batch, b's batch))`.

    The result has the batch axes, a's others, then b's. `dtype` asks for a wider result, and
    `tf32` lets a GPU round float32 operands to 10 bits.
    """
    x, y = _alike(a, b)
    match dimension_numbers:
        case ((_, _), (_, _)):
            pass
        case _:
            raise ShapeError(f"dot_general takes two pairs of axis lists, not {dimension_numbers}")
    contracting, batch = (
        (to_axes(left, x.rank, "dot_general"), to_axes(right, y.rank, "dot_general"))
        for left, right in dimension_numbers
    )
    wider = None if dtype is None else dtypes.as_dtype(dtype)
    return emit(ops.DotGeneral(contracting, batch, wider, bool(tf32)), x, y)


@operation("a")
def cholesky(a: ArrayLike, lower: bool = True) -> Value:
    """The triangular factor of Hermitian matrices, of which only that triangle is read.

    A matrix that is not positive definite gives NaN.
    """
    return emit(ops.Cholesky(bool(lower)), to_value(a))


@operation("a", "b")
def triangular_solve(
    a: ArrayLike,
    b: ArrayLike,
    lower: bool = True,
    *,
    left: bool = True,
    transpose: bool = False,
    unit_diagonal: bool = False,
) -> Value:
    """Solves `a @ x = b`, or `x @ a = b` if not `left`, reading one triangle of a.

    b is matrices, or one vector per matrix. `transpose` solves with a's transpose, not conjugated.
    """
    op = ops.TriangularSolve(bool(lower), bool(left), bool(transpose), bool(unit_diagonal))
    matrix, sides = _alike(a, b)
    if sides.rank and sides.rank == matrix.rank - 1:
        axis = -1 if left else -2
        return prims.squeeze(emit(op, matrix, prims.expand_dims(sides, axis)), axis)
    return emit(op, matrix, sides)


@operation("state")
def rng(state: ArrayLike, shape: Sizes = (), dtype: Any = dtypes.uint32) -> tuple[Value, ...]:
    """ThreeFry bits from a u64[2] state. Returns (next state, bits), the same on any device."""
    op = ops.Rng(TensorType(to_shape(shape), dtypes.as_dtype(dtype)))
    return tuple(emit_all(op, to_value(state)))


class _Operands:
    """One array or a tuple of them, and a user's function that takes and gives the same form."""

    def __init__(self, operands: Any, name: str) -> None:
        self.name = name
        self.several = isinstance(operands, tuple | list)
        self.values = [to_value(x) for x in self.listed(operands)]
        if not self.values:
            raise ShapeError(f"{name} needs at least one array")

    def listed(self, given: Any) -> list[Any]:
        return list(given) if isinstance(given, tuple | list) else [given]

    def matching(self, given: Any, role: str) -> list[Value]:
        if len(items := self.listed(given)) != len(self.values):
            raise ShapeError(f"{self.name} has {len(self.values)} arrays, but {len(items)} {role}")
        return [values.weak_as(item, x.dtype) for item, x in zip(items, self.values, strict=True)]

    def shaped(self, results: Sequence[Value]) -> Any:
        return tuple(builtins.map(Array, results)) if self.several else Array(results[0])


@staged
def reduce(
    operands: Any, init_values: Any, body: Callable[[Any, Any], Any], axes: Axes | int | None = None
) -> Any:
    """Reduces one array, or a tuple of them together, by `body(accumulated, new)` on scalars.

    The order is the device's choice, so the body must be associative and commutative, and the
    initial values must be its identity.
    """
    tracer.check_callable(body, "the body of reduce")
    arrays = _Operands(operands, "reduce")

    def combine(a: list[Value], b: list[Value]) -> list[Value]:
        return arrays.matching(body(arrays.shaped(a), arrays.shaped(b)), "results from its body")

    listed = sorted(to_axes(axes, arrays.values[0].rank, "reduce"))
    identities = arrays.matching(init_values, "initial values")
    return arrays.shaped(regions.reduce(arrays.values, identities, combine, listed))


@staged
def sort(
    operands: Any, comparator: Callable[[Any, Any], Any], axis: int = -1, stable: bool = True
) -> Any:
    """Sorts one array, or a tuple of them together. `comparator(a, b)` says if a goes before b.

    It must be a strict weak order, which `<` is not where there are NaNs.
    """
    tracer.check_callable(comparator, "the comparator of sort")
    arrays = _Operands(operands, "sort")

    def goes_before(a: list[Value], b: list[Value]) -> Value:
        return to_value(comparator(arrays.shaped(a), arrays.shaped(b)))

    along = to_axis(axis, arrays.values[0].rank, "sort")
    return arrays.shaped(regions.sort(arrays.values, goes_before, along, bool(stable)))


@staged
def map(function: Callable[..., Any], *operands: ArrayLike) -> Any:
    """Applies a function of scalars at each position of the arrays. It may return a tree."""
    tracer.check_callable(function, "the first argument of map")
    arrays = prims.broadcast_together(*(to_value(x) for x in operands), operation="map")
    traced = tracer.trace(function, [x.type.scalar for x in arrays])
    return traced.call(ops.Map(len(arrays), traced.graph), [Array(x) for x in arrays])


@staged
def call(function: Callable[..., Any], *args: Any, name: str | None = None) -> Any:
    """`function(*args)` as a named function, which is lowered once for each signature."""
    tracer.check_callable(function, "the first argument of call")
    leaves, structure = flatten_arrays(args, "an argument")
    arguments = [values.to_traced(leaf) for leaf in leaves]
    traced = tracer.trace(
        lambda *arrays: function(*structure.unflatten(arrays)),
        [tracer.parameter_of(x) for x in arguments],
        tracer.leaf_names(function, args, {}),
    )
    return traced.call(
        ops.Call(str(name or tracer.function_name(function)), traced.graph), arguments
    )
