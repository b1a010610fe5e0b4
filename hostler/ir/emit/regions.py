"""Shorthand for ops with regions. Bodies are Python functions of values, and may capture any."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from hostler.ir import dtypes, ops
from hostler.ir.builder import emit_all, region
from hostler.ir.dims import Size
from hostler.ir.emit import prims
from hostler.ir.graph import Graph, Value
from hostler.ir.types import TensorType

Values = Sequence[Value]
Region = tuple[Graph, list[Value]]


def types_of(values: Iterable[Value]) -> list[TensorType]:
    return [value.type for value in values]


def row_type(x: Value) -> TensorType:
    return x.type.with_shape(x.shape[1:])


def share_captures(regions: Sequence[Region]) -> tuple[tuple[Graph, ...], list[Value]]:
    """The same graphs, each taking the captures of all."""
    shared = list(dict.fromkeys(value for _, captures in regions for value in captures))
    graphs = []
    for graph, captures in regions:
        declared = len(graph.inputs) - len(captures)
        own = dict(zip(captures, graph.inputs[declared:], strict=True))
        trailing = [own.get(value) or Value(value.type, None) for value in shared]
        graphs.append(Graph([*graph.inputs[:declared], *trailing], graph.nodes, graph.outputs))
    return tuple(graphs), shared


def cond(selector: Value, branches: Sequence[Callable[[], Values]]) -> list[Value]:
    """For a bool selector the branches are (if false, if true)."""
    graphs, captures = share_captures([region(branch, ()) for branch in branches])
    return emit_all(ops.Cond(graphs), selector, *captures)


def while_loop(
    condition: Callable[..., Value],
    body: Callable[..., Values],
    carry: Values,
    checkpoints: int = ops.DEFAULT_CHECKPOINTS,
) -> list[Value]:
    """Both functions take the carry as separate arguments."""
    types = types_of(carry)
    tested = region(lambda *values: [condition(*values)], types)
    (test, step), captures = share_captures([tested, region(body, types)])
    return emit_all(ops.While(test, step, checkpoints), *carry, *captures)


def for_loop(
    start: Value | Size, stop: Value | Size, body: Callable[..., Values], carry: Values
) -> list[Value]:
    """Runs `carry = body(index, *carry)` for each index from start up to stop."""
    first, end = prims.as_indices([start, stop])
    return while_loop(
        lambda index, *_: index < end,
        lambda index, *values: [index + 1, *body(index, *values)],
        [first, *carry],
    )[1:]


def scan(
    body: Callable[[list[Value], list[Value]], tuple[Values, Values]],
    carry: Values,
    xs: Values,
    length: Size,
    reverse: bool = False,
    unroll: int = 0,
) -> tuple[list[Value], list[Value]]:
    """`body(carry, rows)` gives (carry, ys). Returns the last carry and the stacked ys."""
    count = len(carry)

    def step(*values: Value) -> Values:
        next_carry, ys = body(list(values[:count]), list(values[count:]))
        return [*next_carry, *ys]

    graph, captures = region(step, [*types_of(carry), *map(row_type, xs)])
    op = ops.Scan(length, count, len(xs), graph, reverse, unroll)
    results = emit_all(op, *carry, *xs, *captures)
    return results[:count], results[count:]


Combiner = Callable[[list[Value], list[Value]], Values]


def _pair_region(body: Combiner, arrays: Values) -> Region:
    count = len(arrays)
    scalars = [x.type.scalar for x in arrays]
    return region(lambda *xs: body(list(xs[:count]), list(xs[count:])), scalars * 2)


def reduce(arrays: Values, identities: Values, body: Combiner, axes: Sequence[int]) -> list[Value]:
    graph, captures = _pair_region(body, arrays)
    return emit_all(ops.Reduce(tuple(axes), graph), *arrays, *identities, *captures)


def sort(
    arrays: Values,
    goes_before: Callable[[list[Value], list[Value]], Value],
    axis: int,
    stable: bool = True,
) -> list[Value]:
    graph, captures = _pair_region(lambda a, b: [goes_before(a, b)], arrays)
    return emit_all(ops.Sort(axis, len(arrays), stable, graph), *arrays, *captures)


def better_of(first: Values, second: Values, largest: bool) -> Values:
    """Of two (element, index) pairs, the larger or the smaller, or else the earlier. NaN wins."""
    (a, a_index), (b, b_index) = first, second
    a_is_best, b_is_best = (a >= b, b >= a) if largest else (a <= b, b <= a)
    if a.dtype in dtypes.FLOAT:
        a_is_best, b_is_best = a_is_best | prims.is_nan(a), b_is_best | prims.is_nan(b)
    keep = a_is_best & (~b_is_best | (a_index < b_index))
    # Either of two equal elements will do, so the next step need not wait for the index.
    return [prims.select(a_is_best, a, b), prims.select(keep, a_index, b_index)]


def arg_extreme(x: Value, axis: int, largest: bool) -> Value:
    """The index of the first largest or smallest element. NaN beats every number."""
    size = x.shape[axis]
    dtype = dtypes.int64 if isinstance(size, int) and size >= 2**31 else dtypes.int32

    worst = prims.constant(dtypes.full_range(x.dtype)[0 if largest else 1], x.dtype)
    last = prims.constant(dtypes.finite_range(dtype)[1], dtype)
    arrays = [prims.stop_gradient(x), prims.iota(x.shape, axis, dtype)]
    return reduce(arrays, [worst, last], lambda a, b: better_of(a, b, largest), [axis % x.rank])[1]
