"""Ops with regions, with captures and control flow inside them."""

import numpy as np

import hostler as hl
from hostler import ops
from hostler.ir import dtypes
from hostler.ir.dtypes import ALL, NUMBER, ORDERED, REAL
from hostler.ir.emit import prims
from tests.table.case import WIDE, Arg, Case

SCALAR, MODEST = Arg(""), Arg(low=-1.2, high=1.2)


def _fold(name, oracle, takes, arg):
    fold = getattr(prims, name)
    return Case(
        name,
        lambda x: tuple(hl.Array(fold(x._data, axes)) for axes in (0, 1, None)),
        lambda x: tuple(oracle(x, axes) for axes in (0, 1, None)),
        [arg],
        takes,
        smallest=1 if takes is ORDERED else 0,
    )


def _argmax(x):
    def better(a, b):
        keep = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return ops.select(keep, a[0], b[0]), ops.select(keep, a[1], b[1])

    return ops.reduce((x, ops.iota(x.shape, 1)), (ops.lowest(x.dtype), 3), better, 1)


def _larger_by_cond(a, b):
    return hl.cond(a > b, lambda: a, lambda: b)


def _order(keys, axis):
    return np.argsort(keys, axis, kind="stable")


def _sort_pairs(keys, others):
    return tuple(np.take_along_axis(x, _order(-keys, 1), 1) for x in (keys, others))


def _distance(x, centre):
    return hl.cond(x > centre, lambda: x - centre, lambda: centre - x)


def _halve_until_small(x, limit):
    return hl.while_loop(lambda v: ops.abs(v) > limit, lambda v: v * 0.5, x)


def _halved(x, limit):
    while (large := np.abs(x) > limit).any():
        x = np.where(large, x * 0.5, x)
    return x


def python_scan(step, carry, xs, reverse=False):
    ys = np.zeros_like(xs)
    for index in reversed(range(len(xs))) if reverse else range(len(xs)):
        carry, ys[index] = step(carry, xs[index])
    return carry, ys


def _scan(name, **options):
    def run(scan, tanh, init, xs, w, **options):
        return scan(lambda carry, x: (tanh(carry * w + x), carry * x), init, xs, **options)

    reverse = options.get("reverse", False)
    return Case(
        name,
        lambda *args: run(hl.scan, ops.tanh, *args, **options),
        lambda *args: run(python_scan, np.tanh, *args, reverse=reverse),
        [Arg("3", -1, 1), Arg("n+1,3" if options else "n,3"), Arg("3", -1, 1)],
        tolerance=32,
    )


def _repeat(steps, step, carry):
    for index in range(steps):
        carry = step(index, carry)
    return carry


def _counted(x, w, steps):
    return hl.while_loop(lambda c: c[0] < steps, lambda c: (c[0] + 1, ops.sin(c[1]) * w), (0, x))


def _nested(x, w):
    def step(carry, row):
        inner = hl.fori_loop(0, 2, lambda i, v: ops.sin(v) + row, carry)
        return hl.cond(w > 0, lambda: inner * w, lambda: inner - w), inner

    return hl.scan(step, ops.broadcast(w, (3,)), x)


def _nested_oracle(x, w):
    def step(carry, row):
        inner = np.sin(np.sin(carry) + row) + row
        return inner * w if w > 0 else inner - w, inner

    return python_scan(step, np.full(3, w), x)


def _called_twice(x, w):
    def layer(v):
        return ops.sin(v) * w

    return ops.call(layer, ops.call(layer, x))


CASES = [
    _fold("reduce_sum", np.sum, NUMBER, MODEST),
    _fold("reduce_prod", np.prod, NUMBER, Arg(low=0.7, high=1.3)),
    _fold("reduce_max", np.max, ORDERED, Arg()),
    _fold("reduce_min", np.min, ORDERED, Arg()),
    Case(
        "reduce",
        lambda x: ops.reduce(x, 0, ops.add, (0, 2)),
        lambda x: x.sum((0, 2)),
        [Arg("n,3,2")],
        [*WIDE, dtypes.int8, dtypes.uint64, dtypes.complex64],
    ),
    Case("reduce_argmax", _argmax, lambda x: (x.max(1), x.argmax(1)), dtypes=ORDERED),
    Case(
        "reduce_capture",
        lambda x, w: ops.reduce(x, 0, lambda a, b: a + b + w * a * b, 0),
        lambda x, w: (np.prod(1 + w * x, 0) - 1) / w,
        [MODEST, Arg("", 0.3, 0.8)],
        tolerance=32,
    ),
    Case(
        "reduce_cond",
        lambda x: ops.reduce(x, -np.inf, _larger_by_cond, 1),
        lambda x: x.max(1),
    ),
    Case("sort", lambda x: ops.sort(x, ops.lt, 0), lambda x: np.sort(x, 0), dtypes=ORDERED),
    Case(
        "sort_pairs",
        lambda keys, others: ops.sort((keys, others), lambda a, b: a[0] > b[0]),
        _sort_pairs,
        [Arg("n,5", dtype=np.int32, low=0, high=2), Arg("n,5")],
        ALL,
    ),
    Case(
        "sort_capture",
        lambda x, w: ops.sort(x, lambda a, b: ops.abs(a - w) < ops.abs(b - w), 0),
        lambda x, w: np.take_along_axis(x, _order(np.abs(x - w), 0), 0),
        [Arg(), SCALAR],
    ),
    Case(
        "sort_cond",
        lambda x, w: ops.sort(x, lambda a, b: _distance(a, w) < _distance(b, w), 0),
        lambda x, w: np.take_along_axis(x, _order(np.abs(x - w), 0), 0),
        [Arg("n+1,2"), SCALAR],
    ),
    Case(
        "map",
        lambda x, y, w: ops.map(lambda a, b: (a * b + w, ops.max(a, b)), x, y),
        lambda x, y, w: (x * y + w, np.maximum(x, y)),
        [MODEST, MODEST, SCALAR],
        REAL,
    ),
    Case(
        "map_cond",
        lambda x: ops.map(lambda v: hl.cond(v > 0, ops.sqrt, ops.neg, v), x),
        lambda x: np.where(x > 0, np.sqrt(np.abs(x)), -x),
    ),
    Case(
        "map_while",
        lambda x, limit: ops.map(lambda v: _halve_until_small(v, limit), x),
        _halved,
        [Arg(), Arg("", 0.3, 0.6)],
    ),
    Case(
        "cond",
        lambda pick, x, y: hl.cond(pick, lambda v: (v, y), lambda v: (y, ops.reverse(v, 0)), x),
        lambda pick, x, y: (x, y) if pick else (y, x[::-1]),
        [Arg("", dtype=bool), Arg(), Arg()],
        ALL,
    ),
    Case(
        "cond_on_data",
        lambda x, w: hl.cond(w > 0, lambda: x * ops.sqrt(w), lambda: ops.sin(x)),
        lambda x, w: x * np.sqrt(w) if w > 0 else np.sin(x),
        [Arg(), SCALAR],
    ),
    Case(
        "switch",
        lambda index, x, w: hl.switch(index, [ops.sin, lambda v: v * w, ops.exp], x),
        lambda index, x, w: [np.sin(x), x * w, np.exp(x)][np.clip(index, 0, 2)],
        [Arg("", -1, 3, np.int32), Arg(), SCALAR],
    ),
    Case(
        "while_counted",
        _counted,
        lambda x, w, steps: (steps, _repeat(steps, lambda i, v: np.sin(v) * w, x)),
        [Arg(), Arg("3", -1, 1), Arg("", 1, 5, np.int32)],
        tolerance=32,
    ),
    Case("while_on_data", _halve_until_small, _halved, [Arg("", 2, 9), Arg("", 0.1, 0.6)]),
    Case(
        "fori_loop",
        lambda x, w: hl.fori_loop(0, x.shape[0], lambda i, v: v * w + i, x),
        lambda x, w: _repeat(len(x), lambda i, v: v * w + i, x),
        [Arg(), Arg("", -1, 1)],
    ),
    _scan("scan"),
    _scan("scan_reverse", reverse=True),
    _scan("scan_unroll", unroll=2),
    _scan("scan_reverse_unroll", reverse=True, unroll=3),
    Case(
        "scan_copy",
        lambda init, xs: hl.scan(lambda carry, x: (x, carry), init, xs),
        lambda init, xs: python_scan(lambda carry, x: (x, carry), init, xs),
        [Arg("3"), Arg()],
        ALL,
    ),
    Case("nested_loops", _nested, _nested_oracle, [Arg(), Arg("", -1, 1)], tolerance=32),
    Case("call", _called_twice, lambda x, w: np.sin(np.sin(x) * w) * w, [Arg(), Arg("3", -1, 1)]),
]
