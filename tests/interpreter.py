"""A NumPy interpreter of the IR, as an oracle that shares no code with the compiler."""

import functools

import numpy as np

from hostler.ir import ops
from tests.table import elementwise, structure


def interpret(graph, *arguments):
    """The outputs of a graph with fixed shapes, as a list of NumPy arrays."""
    known = dict(zip(graph.inputs, arguments, strict=True))
    for node in graph.nodes:
        with np.errstate(all="ignore"):
            results = _apply(node, *(known[operand] for operand in node.operands))
        results = results if isinstance(results, list) else [results]
        for value, result in zip(node.results, results, strict=True):
            known[value] = np.asarray(result).astype(value.dtype)
            assert known[value].shape == value.shape, f"the type rule of {node.op.name} is wrong"
    return [known[output] for output in graph.outputs]


_ELEMENTWISE = {
    case.name.rstrip("_"): case.oracle for case in elementwise.UNARY + elementwise.BINARY
}


def _apply(node, *xs):
    match node.op:
        case ops.Literal() as op:
            return op.array
        case ops.Iota(type, axis):
            return np.indices(type.shape)[axis]
        case ops.Select():
            return np.where(*xs)
        case ops.Convert():
            return xs[0]
        case ops.Broadcast(shape, axes):
            new = [axis for axis in range(len(shape)) if axis not in axes]
            return np.broadcast_to(np.expand_dims(xs[0], new), shape)
        case ops.Reshape(shape):
            return xs[0].reshape(shape)
        case ops.Transpose(permutation):
            return xs[0].transpose(permutation)
        case ops.Reverse(axes):
            return np.flip(xs[0], axes)
        case ops.Slice(starts, stops, steps):
            return xs[0][tuple(map(slice, starts, stops, steps))]
        case ops.Concat(axis):
            return np.concatenate(xs, axis)
        case ops.Pad(low, high, interior):
            return structure.pad(*xs, list(zip(low, high, interior, strict=True)))
        case ops.DynamicSlice(sizes):
            return structure.dynamic_slice(xs[0], xs[1:], sizes)
        case ops.DynamicUpdate():
            return structure.dynamic_update(xs[0], xs[1], xs[2:])
        case ops.Gather(axes, sizes):
            return structure.gather(xs[0], xs[1:], axes, sizes)
        case ops.Scatter(axes, combine):
            return structure.scatter(xs[0], xs[2:], xs[1], axes, combine)
        case ops.DotGeneral() as op:
            return _dot_general(op, *xs)
        case ops.Bitcast(dtype):
            return xs[0].view(dtype)
        case ops.ReduceSum(axes):
            return xs[0].sum(axes)
        case ops.ReduceProd(axes):
            return xs[0].prod(axes)
        case ops.Reduce() as op:
            return _reduce(op, node.results, xs)
        case ops.Sort() as op:
            return _sort(op, xs[: op.count], xs[op.count :])
        case ops.Map(count, body):
            return _each(node.results, lambda i: interpret(body, *_at(xs[:count], i), *xs[count:]))
        case ops.Cond(branches):
            chosen = int(xs[0]) if 0 <= xs[0] < len(branches) else -1
            return interpret(branches[chosen], *xs[1:])
        case ops.While(condition, body):
            carry, captures = list(xs[: len(body.outputs)]), xs[len(body.outputs) :]
            while interpret(condition, *carry, *captures)[0]:
                carry = interpret(body, *carry, *captures)
            return carry
        case ops.Scan() as op:
            return _scan(op, node.results, *op.split(xs))
        case ops.Wrapper() | ops.Composite() as op:
            return interpret(op.body, *xs)
    return _ELEMENTWISE[node.op.name](*xs)


def _at(arrays, position):
    return [np.asarray(x[position]) for x in arrays]


def _each(results, compute):
    """Arrays typed like `results`, filled with `compute(position)`."""
    arrays = [np.zeros(value.shape, value.dtype) for value in results]
    for position in np.ndindex(arrays[0].shape):
        for array, element in zip(arrays, compute(position), strict=True):
            array[position] = element
    return arrays


def _dot_general(op, x, y):
    left, right = list(range(x.ndim)), list(range(x.ndim, x.ndim + y.ndim))
    for a, b in [*zip(*op.contracting, strict=True), *zip(*op.batch, strict=True)]:
        right[b] = left[a]
    free = [label for label in left + right if (label in left) != (label in right)]
    return np.einsum(x, left, y, right, [*op.batch[0], *free])


def _reduce(op, results, operands):
    count, ends = len(results), range(-len(op.axes), 0)
    arrays = [np.moveaxis(x, op.axes, ends) for x in operands[:count]]

    def fold(position):
        total, rows = operands[count : 2 * count], _at(arrays, position)
        for inner in np.ndindex(rows[0].shape):
            total = interpret(op.body, *total, *_at(rows, inner), *operands[2 * count :])
        return total

    return _each(results, fold)


def _sort(op, arrays, captures):
    arrays = [np.moveaxis(x, op.axis, -1).copy() for x in arrays]

    def compare(rows, a, b):
        return -int(interpret(op.comparator, *_at(rows, a), *_at(rows, b), *captures)[0])

    for position in np.ndindex(arrays[0].shape[:-1]):
        rows = _at(arrays, position)
        key = functools.cmp_to_key(functools.partial(compare, rows))
        order = sorted(range(len(rows[0])), key=key)
        for row in rows:
            row[:] = row[order]
    return [np.moveaxis(x, -1, op.axis) for x in arrays]


def _scan(op, results, carry, xs, captures):
    ys = [np.zeros(value.shape, value.dtype) for value in results[op.carry_count :]]
    for step in reversed(range(op.length)) if op.reverse else range(op.length):
        outputs = interpret(op.body, *carry, *_at(xs, step), *captures)
        carry = outputs[: op.carry_count]
        for y, row in zip(ys, outputs[op.carry_count :], strict=True):
            y[step] = row
    return [*carry, *ys]
