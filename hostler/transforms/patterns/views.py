"""Follows named axes back through views, and reads masks that depend only on position."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from hostler.ir import dtypes, ops
from hostler.ir.emit import prims
from hostler.ir.graph import Node, Value

# A letter for each axis, as in einsum. An axis of size 1 may have `UNIT` for its letter.
Labels = str
UNIT = "1"


class Labelled(NamedTuple):
    value: Value
    labels: Labels


def _operand_labels(node: Node, labels: Labels) -> Labels | None:
    op = node.op
    if isinstance(op, ops.StopGradient):
        return labels
    if isinstance(op, ops.Transpose):
        return "".join(labels[axis] for axis in prims.inverse_permutation(op.permutation))
    if isinstance(op, ops.Broadcast):
        pairs = zip(op.axes, node.operands[0].shape, strict=True)
        return "".join(UNIT if size == 1 else labels[axis] for axis, size in pairs)
    if isinstance(op, ops.Reshape):
        shape = node.operands[0].shape
        if [size for size in shape if size != 1] == [size for size in op.shape if size != 1]:
            kept = (label for label, size in zip(labels, op.shape, strict=True) if size != 1)
            return "".join(UNIT if size == 1 else next(kept) for size in shape)
    return None


def behind_views(x: Labelled, passed: list[Node] | None = None) -> Labelled:
    """What x repeats or rearranges. Stopped gradients are passed only when `passed` is given."""
    while (node := x.value.node) and (labels := _operand_labels(node, x.labels)) is not None:
        if passed is not None:
            passed.append(node)
        elif isinstance(node.op, ops.StopGradient):
            break
        x = Labelled(node.operands[0], labels)
    return x


def arranged(x: Value, labels: Labels, wanted: Labels) -> Value:
    """x with its axes in the wanted order. An axis that only one side has is of size 1."""
    x = prims.squeeze(x, [axis for axis, label in enumerate(labels) if label not in wanted])
    kept = [label for label in labels if label in wanted]
    x = prims.transpose(x, [kept.index(label) for label in wanted if label in kept])
    return prims.expand_dims(x, [axis for axis, label in enumerate(wanted) if label not in kept])


class Halves(NamedTuple):
    """One number where the key "t" is at most the query "s", and another where it is later."""

    earlier: Any
    later: Any


class _Plane(NamedTuple):
    """The integers `s * query + t * key + offset`."""

    s: int
    t: int
    offset: int


_Functions = dict[type[ops.Op], Any]

_MAX_DEPTH = 8
_COMPARISONS: _Functions = {
    ops.Lt: operator.lt,
    ops.Le: operator.le,
    ops.Gt: operator.gt,
    ops.Ge: operator.ge,
}
_SUMS: _Functions = {ops.Add: operator.add, ops.Sub: operator.sub}
_FUNCTIONS: _Functions = {
    **_COMPARISONS,
    **_SUMS,
    ops.Eq: operator.eq,
    ops.Ne: operator.ne,
    ops.Not: operator.invert,
    ops.Mul: operator.mul,
    ops.Neg: operator.neg,
    ops.Convert: lambda x: x,
    ops.Select: lambda pick, x, y: x if pick else y,
}
_OF_POSITIVE_FLOATS: _Functions = {
    ops.Div: operator.truediv,
    ops.Pow: operator.pow,
    ops.Sqrt: math.sqrt,
    ops.Rsqrt: lambda x: x**-0.5,
}


def halves_of(x: Labelled) -> Halves | None:
    """The two numbers of a triangular constant, however it was written, or one number twice."""
    with np.errstate(all="ignore"):
        found = _read(x, _MAX_DEPTH)
    return found if isinstance(found, Halves) else None


def _read(x: Labelled, depth: int) -> Halves | _Plane | None:
    value, labels = behind_views(x)
    if value.node is None or not depth or value.dtype in dtypes.COMPLEX:
        return None
    if (number := prims.splat_of(value)) is not None:
        return Halves(number, number)
    op, operands = value.node.op, value.node.operands
    # Narrower and unsigned integers might wrap around.
    is_index = value.dtype in (dtypes.int32, dtypes.int64)
    if isinstance(op, ops.Iota):
        return (
            {"s": _Plane(1, 0, 0), "t": _Plane(0, 1, 0)}.get(labels[op.axis]) if is_index else None
        )
    if isinstance(op, ops.Slice) and set(op.starts) == {0} and set(op.steps) == {1}:
        return _read(Labelled(operands[0], labels), depth - 1)
    function = _FUNCTIONS.get(type(op)) or _OF_POSITIVE_FLOATS.get(type(op))
    if function is None:
        return None
    parts: list[Any] = []
    for operand in operands:
        parts.append(_read(Labelled(operand, labels), depth - 1))
        if parts[-1] is None:
            return None
    if any(isinstance(part, _Plane) for part in parts):
        return _of_planes(type(op), parts)
    if type(op) in _OF_POSITIVE_FLOATS and not (value.dtype in dtypes.FLOAT and min(parts[0]) > 0):
        return None
    return Halves(*(np.asarray(y).astype(value.dtype)[()] for y in map(function, *parts)))


def _of_planes(op: type[ops.Op], parts: list[Any]) -> Halves | _Plane | None:
    if op not in _SUMS and op not in _COMPARISONS:
        return None
    if any(
        isinstance(p, Halves) and (p.earlier != p.later or abs(int(p.later)) > 2) for p in parts
    ):
        return None
    a, b = (_Plane(0, 0, int(p.later)) if isinstance(p, Halves) else p for p in parts)
    plane = _Plane(*map(_SUMS.get(op, operator.sub), a, b))
    if op in _SUMS:
        return plane if max(abs(plane.s), abs(plane.t)) <= 1 else None
    # The comparison must turn between the diagonal and the key just after it.
    diagonal, after = (np.bool_(_COMPARISONS[op](plane.offset + n * plane.t, 0)) for n in (0, 1))
    return Halves(diagonal, after) if plane.s == -plane.t and diagonal != after else None
