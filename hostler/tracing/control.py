"""Branches and loops that run on the device."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

from hostler.errors import ArgumentError, DTypeError, ShapeError
from hostler.ir import dims, dtypes, ops, promotion
from hostler.ir.builder import Builder, emit_all
from hostler.ir.dims import Dim
from hostler.ir.emit import prims, regions
from hostler.ir.emit.regions import Region
from hostler.ir.graph import Value
from hostler.ir.types import TensorType
from hostler.runtime import trees
from hostler.runtime.array import Array, ArrayLike, WeakScalar
from hostler.runtime.conversion import (
    Parameter,
    Weak,
    flatten_arrays,
    kind_of,
    result_dtype,
    result_kind,
)
from hostler.runtime.pjrt import TreeDef
from hostler.tracing import tracer, values
from hostler.tracing.eager import staged

Function = Callable[..., Any]


def _scalar(x: Any, allowed: frozenset[dtypes.DType], role: str) -> Value:
    value = values.to_value(values.to_traced(x))
    if value.rank:
        hint = "reduce it with hl.any or hl.all, or choose for each element with hl.where"
        raise ShapeError(
            f"{role} must be a scalar, not {value.type}", f"it is {value.origin()}", hint
        )
    if value.dtype not in allowed:
        raise DTypeError(f"{role} must be {dtypes.describe(allowed)}, not {value.type}")
    return value


def _check_agree(
    subject: tuple[str, str],
    structures: tuple[TreeDef, TreeDef],
    first: Sequence[Value],
    second: Sequence[Value],
) -> None:
    """Raises unless two trees have one structure and the same types."""
    types = regions.types_of(first), regions.types_of(second)
    if structures[0] != structures[1]:
        shown = [trees.describe(*pair) for pair in zip(structures, types, strict=True)]
        raise ShapeError(f"{subject[0]} {shown[0]}, but {subject[1]} {shown[1]}")
    for index, (a, b) in enumerate(zip(*types, strict=True)):
        if a is not b:
            path = trees.paths(structures[0])[index]
            raise (DTypeError if a.shape == b.shape else ShapeError)(
                f"{subject[0]} {a}{path and ' at ' + path}, but {subject[1]} {b}",
                f"the {b} is {second[index].origin()}",
            )


def _branch(
    selector: Value, branches: Sequence[Function], names: Sequence[str], operands: Any
) -> Any:
    leaves, structure = flatten_arrays(operands, "an operand")
    arguments = [values.to_traced(leaf) for leaf in leaves]
    builders, returned = [], []
    for index, (branch, name) in enumerate(zip(branches, names, strict=True)):
        tracer.check_callable(branch, name)
        is_cond = selector.dtype == dtypes.bool_
        guard = values.guarded(selector, not index) if is_cond else contextlib.nullcontext()
        with guard, Builder() as builder:
            # A branch may assign to its operands, which neither its caller nor another one sees.
            own = [
                x if isinstance(x, WeakScalar) else Array(builder.adopt(x._data)) for x in arguments
            ]
            results, tree = flatten_arrays(
                branch(*structure.unflatten(own)), f"the result of {name}"
            )
            # An array from outside that the branch has changed is about to be restored.
            returned.append(
                ([Array(x._data, x._placed) if type(x) is Array else x for x in results], tree)
            )
        builders.append(builder)
    first_tree = returned[0][1]
    # A Python scalar from one branch takes the dtype that the others give it.
    columns = zip(*(results for results, tree in returned if tree == first_tree), strict=True)
    common = [values.shared_dtype(column) for column in columns]
    built: list[Region] = []
    for builder, name, (results, tree) in zip(builders, names, returned, strict=True):
        with builder:
            matched = tree == first_tree
            outputs = list(
                map(values.weak_as, results, common) if matched else map(values.to_value, results)
            )
            built.append((builder.finish(outputs), list(builder.captures)))
        subject = f"the branches disagree: {names[0]} returns", f"{name} returns"
        _check_agree(subject, (first_tree, tree), built[0][0].outputs, outputs)
    graphs, captures = regions.share_captures(built)
    graphs = graphs[::-1] if selector.dtype == dtypes.bool_ else graphs
    return first_tree.unflatten(map(Array, emit_all(ops.Cond(graphs), selector, *captures)))


@staged
def cond(pred: ArrayLike, true_fun: Function, false_fun: Function, *operands: Any) -> Any:
    """`true_fun(*operands)` if the scalar `pred` is not zero, else `false_fun(*operands)`.

    Both are traced, and only one runs. They must return the same tree, shapes and dtypes.
    """
    selector = prims.convert(_scalar(pred, dtypes.ORDERED, "the condition of cond"), dtypes.bool_)
    return _branch(
        selector, [true_fun, false_fun], ["the true branch", "the false branch"], operands
    )


@staged
def switch(index: ArrayLike, branches: Sequence[Function], *operands: Any) -> Any:
    """`branches[index](*operands)`. An index out of range takes the nearest branch."""
    branches = values.to_list(branches, "the branches of switch")
    if not branches:
        raise ArgumentError("switch needs at least one branch")
    chosen = _scalar(index, dtypes.BITS, "the index of switch")
    (chosen,) = prims.as_indices(
        [prims.convert(chosen, dtypes.int32) if chosen.dtype == dtypes.bool_ else chosen]
    )
    selector = prims.convert(prims.clamp(chosen, 0, len(branches) - 1), dtypes.int32)
    return _branch(selector, branches, [f"branch {i}" for i in range(len(branches))], operands)


class _Loop:
    """Traces a loop's body, `step(carry, *rows) -> (carry, ys)`.

    A Python scalar in the first carry takes the dtype that the body gives it.
    """

    def __init__(
        self, name: str, init: Any, step: Function, rows: Sequence[Parameter] = ()
    ) -> None:
        leaves, self.tree = flatten_arrays(init, f"the first carry of {name}")
        first = [values.to_traced(leaf) for leaf in leaves]
        self.parameters: list[Parameter] = [
            Weak(x._type) if isinstance(x, WeakScalar) else x._type for x in first
        ]
        while not self._trace(name, step, rows):
            pass
        types = self.body[0].input_types
        self.init = [values.to_value(x, type.dtype) for x, type in zip(first, types, strict=False)]

    def carry(self) -> list[Array]:
        """Adds the carry to the current graph's inputs."""
        paths = trees.paths(self.tree)
        return [
            tracer.new_input(p, f"carry{path}")
            for p, path in zip(self.parameters, paths, strict=True)
        ]

    def _trace(self, name: str, step: Function, rows: Sequence[Parameter]) -> bool:
        with Builder() as builder:
            carry = self.carry()
            returned, ys = step(self.tree.unflatten(carry), *map(tracer.new_input, rows))
            leaves, tree = flatten_arrays(returned, f"the carry of {name}")
            if tree == self.tree and self._adopt_dtypes(carry, leaves):
                return False
            wanted = [x.dtype for x in carry]
            outputs = list(
                map(values.weak_as, leaves, wanted)
                if tree == self.tree
                else map(values.to_value, leaves)
            )
            subject = f"the carry of {name} changes: it starts as", "the body returns"
            _check_agree(subject, (self.tree, tree), [x._data for x in carry], outputs)
            y_leaves, self.ys_tree = flatten_arrays(ys, f"the output of {name}")
            graph = builder.finish([*outputs, *map(values.to_value, y_leaves)])
        self.body: Region = graph, list(builder.captures)
        return True

    def _adopt_dtypes(self, carry: Sequence[Array], returned: Sequence[Any]) -> bool:
        before = list(self.parameters)
        for index, (old, new) in enumerate(zip(carry, returned, strict=True)):
            if isinstance(old, WeakScalar) and (dtype := result_dtype(old, new)) != old.dtype:
                weak = isinstance(kind_of(new), type)
                self.parameters[index] = (
                    Weak(TensorType((), dtype)) if weak else TensorType((), dtype)
                )
        return self.parameters != before


def _while(name: str, test: Function, body: Function, init: Any, checkpoints: int) -> Any:
    loop = _Loop(name, init, lambda carry: (body(carry), None))
    with Builder() as builder:
        going = test(loop.tree.unflatten(loop.carry()))
        graph = builder.finish([_scalar(going, dtypes.BOOL, f"the condition of {name}")])
    (condition, step), captures = regions.share_captures(
        [(graph, list(builder.captures)), loop.body]
    )
    op = ops.While(condition, step, values.to_int(checkpoints, "checkpoints"))
    return loop.tree.unflatten(map(Array, emit_all(op, *loop.init, *captures)))


@staged
def while_loop(
    cond_fun: Function,
    body_fun: Function,
    init_val: Any,
    *,
    checkpoints: int = ops.DEFAULT_CHECKPOINTS,
) -> Any:
    """Runs `carry = body_fun(carry)` while `cond_fun(carry)`, and returns the last carry.

    The carry is a tree whose shapes and dtypes must not change. A reverse-mode gradient keeps
    `checkpoints` copies of it, however many steps there are: more copies mean fewer replays.
    """
    tracer.check_callable(cond_fun, "the condition of while_loop")
    tracer.check_callable(body_fun, "the body of while_loop")
    return _while("while_loop", cond_fun, body_fun, init_val, checkpoints)


def _scan(
    name: str,
    step: Function,
    init: Any,
    xs: Sequence[Value],
    length: dims.Size,
    reverse: bool,
    unroll: int | bool | None,
) -> tuple[Any, Any]:
    if isinstance(unroll, bool):
        unroll = max(operator.index(length), 1) if unroll else 1
    elif unroll is not None and values.to_int(unroll, "unroll") < 1:
        raise ArgumentError(f"unroll is a bool or at least 1, not {unroll}")
    loop = _Loop(name, init, step, [regions.row_type(x) for x in xs])
    (body, captures), count = loop.body, len(loop.init)
    op = ops.Scan(length, count, len(xs), body, bool(reverse), operator.index(unroll or 0))
    results = [Array(value) for value in emit_all(op, *loop.init, *xs, *captures)]
    return loop.tree.unflatten(results[:count]), loop.ys_tree.unflatten(results[count:])


@staged
def scan(
    f: Function,
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool | None = None,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` over the rows of the tree `xs`. Returns (carry, stacked ys).

    With no `xs`, give `length`. `unroll` steps share one iteration of the compiled loop; by
    default the compiler chooses.
    """
    tracer.check_callable(f, "the first argument of scan")
    leaves, structure = flatten_arrays(xs, "the xs of scan")
    arrays = [values.to_value(leaf) for leaf in leaves]
    lengths = [] if length is None else [(values.to_size(length), "length")]
    for x, path in zip(arrays, trees.paths(structure), strict=True):
        if not x.rank:
            raise ShapeError(f"scan takes rows of xs{path}, but it is the scalar {x.type}")
        lengths.append((x.shape[0], f"the first axis of xs{path}"))
    if not lengths:
        raise ArgumentError("scan needs xs or a length")
    steps, source = lengths[0]
    for size, other in lengths:
        if size != steps:
            raise ShapeError(
                f"scan cannot tell its length: {source} is {steps}, but {other} is {size}"
            )

    def step(carry: Any, *rows: Array) -> Any:
        result = f(carry, structure.unflatten(rows))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ShapeError("the function of scan must return a pair, (carry, y)", "y may be None")
        return result

    return _scan("scan", step, init, arrays, steps, reverse, unroll)


@staged
def fori_loop(
    lower: ArrayLike,
    upper: ArrayLike,
    body_fun: Function,
    init_val: Any,
    *,
    unroll: int | bool | None = None,
) -> Any:
    """Runs `carry = body_fun(i, carry)` for i from `lower` up to, and without, `upper`.

    With bounds that are Python ints or sizes it is a `scan`, and otherwise a `while_loop`.
    """
    tracer.check_callable(body_fun, "the body of fori_loop")
    kind = result_kind(lower, upper)
    dtype = promotion.settle(kind)
    if dtype not in dtypes.INTEGER:
        raise DTypeError(f"the bounds of fori_loop must be integers, not {dtypes.NAMES[dtype]}")
    first, stop = (
        _scalar(values.to_value(end, dtype), dtypes.INTEGER, "a bound of fori_loop")
        for end in (lower, upper)
    )

    def step(carry: tuple[Array, Any]) -> tuple[Value, Any]:
        index = carry[0]._data
        return index + 1, body_fun(WeakScalar(index) if kind is int else Array(index), carry[1])

    init = (first, init_val)
    if isinstance(lower, int | Dim) and isinstance(upper, int | Dim):
        length = dims.max_size(upper - lower, 0)
        return _scan("fori_loop", lambda c: (step(c), None), init, [], length, False, unroll)[0][1]
    return _while("fori_loop", lambda c: c[0]._data < stop, step, init, ops.DEFAULT_CHECKPOINTS)[1]
