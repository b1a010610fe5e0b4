"""Ops that make arrays, move their elements, or index them."""

import numpy as np

from hostler import ops
from hostler.ir import dtypes
from hostler.ir.dtypes import ALL, NUMBER, ORDERED
from tests.table.case import Arg, Case

COMBINERS = {
    "set": lambda old, new: new,
    "add": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


def pad(x, fill, padding):
    for axis, (low, high, gap) in enumerate(padding):
        x = np.moveaxis(x, axis, 0)
        spread = len(x) + max(len(x) - 1, 0) * gap
        padded = np.full((low + spread + high, *x.shape[1:]), fill, x.dtype)
        for index, row in enumerate(x):
            if 0 <= (position := low + index * (gap + 1)) < len(padded):
                padded[position] = row
        x = np.moveaxis(padded, 0, axis)
    return x


def _window(rank, axes, starts, sizes):
    cuts = {a: slice(s, s + size) for a, s, size in zip(axes, starts, sizes, strict=True)}
    return tuple(cuts.get(axis, slice(None)) for axis in range(rank))


def clamped_window(x, axes, starts, sizes):
    listed = zip(axes, starts, sizes, strict=True)
    starts = [min(max(int(start), 0), x.shape[axis] - size) for axis, start, size in listed]
    return _window(x.ndim, axes, starts, sizes)


def dynamic_slice(x, starts, sizes):
    return x[clamped_window(x, range(x.ndim), starts, sizes)]


def dynamic_update(x, update, starts):
    x = x.copy()
    x[clamped_window(x, range(x.ndim), starts, update.shape)] = update
    return x


def gather(x, indices, axes, sizes):
    size_of = dict(zip(axes, sizes, strict=True))
    window = [size_of.get(axis, size) for axis, size in enumerate(x.shape)]
    result = np.zeros((*indices[0].shape, *window), x.dtype)
    for position in np.ndindex(indices[0].shape if x.size else (0,)):
        result[position] = x[clamped_window(x, axes, [i[position] for i in indices], sizes)]
    return result


def scatter(x, indices, updates, axes, combine):
    """`updates` has the indices' axes, then either every axis of x or those not indexed."""
    outer, x = indices[0].ndim, x.copy()
    if updates.ndim < outer + x.ndim:
        updates = np.expand_dims(updates, [outer + axis for axis in axes])
    sizes = [updates.shape[outer + axis] for axis in axes]
    for position in np.ndindex(indices[0].shape):
        starts = [int(index[position]) for index in indices]
        listed = zip(axes, starts, sizes, strict=True)
        if all(0 <= start <= x.shape[axis] - size for axis, start, size in listed):
            window = _window(x.ndim, axes, starts, sizes)
            x[window] = COMBINERS[combine](x[window], updates[position])
    return x


def _moves(name, function, oracle, *args, **options):
    return Case(name, function, oracle, args or [Arg()], ALL, tolerance=0, **options)


def _index(shape, low=-2, high=6, dtype=np.int32, **options):
    return Arg(shape, low, high, dtype, **options)


def _pad(name, padding, **options):
    return _moves(
        name,
        lambda x, fill: ops.pad(x, fill, padding),
        lambda x, fill: pad(x, fill, padding),
        Arg(),
        Arg(""),
        **options,
    )


def _scatter(name, combine, args, axes=(0,), unique=False):
    return Case(
        name,
        lambda x, updates, *indices: ops.scatter(x, indices, updates, axes, combine, unique=unique),
        lambda x, updates, *indices: scatter(x, indices, updates, axes, combine),
        args,
        {"set": ALL, "add": NUMBER, "mul": NUMBER}.get(combine, ORDERED),
    )


def _distinct(indices):
    return np.argsort(indices, kind="stable") - 1


MODEST = {"low": -1.5, "high": 1.5}
ROWS = [Arg(**MODEST), Arg("6,3", **MODEST)]

CASES = [
    Case(
        "literal",
        lambda x: ops.mul(x, ops.literal([1, 2, 3], x.dtype)),
        lambda x: x * np.array([1, 2, 3], x.dtype),
        dtypes=NUMBER,
    ),
    Case(
        "iota",
        lambda x: (ops.iota(x.shape, 0, x.dtype), ops.add(x, ops.iota(x.shape, 1, x.dtype))),
        lambda x: (np.indices(x.shape)[0], x + np.arange(3).astype(x.dtype)),
        dtypes=NUMBER,
    ),
    Case("size_value", lambda x: ops.mul(x, x.shape[0] + 1), lambda x: x * (len(x) + 1)),
    _moves(
        "broadcast",
        lambda x: ops.broadcast(x, (x.shape[0], 2, 3), (0, 2)),
        lambda x: np.repeat(x[:, None], 2, 1),
    ),
    _moves(
        "broadcast_size_one",
        lambda x: ops.broadcast(x, (2, x.shape[0], 3)),
        lambda x: np.broadcast_to(x, (2, len(x), 3)),
        Arg("n,1"),
    ),
    _moves(
        "broadcast_to_empty",
        lambda x: ops.broadcast(x, (x.shape[0], 0)),
        lambda x: x[:, :0],
        Arg("n,1"),
    ),
    Case(
        "bitcast",
        lambda x: (ops.bitcast(x, np.float32), ops.bitcast(x, np.uint8)),
        lambda x: (x.view(np.float32), x.view(np.uint8).reshape(*x.shape, 4)),
        [Arg(low=2**28, high=2**30)],
        [dtypes.int32, dtypes.uint32],
        differentiable=False,
    ),
    Case(
        "bitcast_wider",
        lambda x: ops.bitcast(x, np.int64),
        lambda x: x.view(np.int64)[:, 0],
        [Arg("n,2")],
        [dtypes.int32],
        differentiable=False,
    ),
    _moves("reshape", lambda x: ops.reshape(x, (3, x.shape[0])), lambda x: x.reshape(3, len(x))),
    _moves("reshape_flat", lambda x: ops.reshape(x, (x.size,)), np.ravel),
    _moves(
        "transpose",
        lambda x: ops.transpose(x, (2, 0, 1)),
        lambda x: x.transpose(2, 0, 1),
        Arg("n,2,3"),
    ),
    _moves("reverse", lambda x: ops.reverse(x, (0, 2)), lambda x: x[::-1, :, ::-1], Arg("n,2,3")),
    _moves("slice", lambda x: ops.slice(x, (0, 1), (x.shape[0], 3)), lambda x: x[:, 1:]),
    _moves(
        "slice_strided",
        lambda x: ops.slice(x, (0, 1), (x.shape[0], 6), (2, 3)),
        lambda x: x[::2, 1:6:3],
        Arg("n,7"),
    ),
    _moves(
        "concat",
        lambda x, y: ops.concat([x, y, x], 0),
        lambda x, y: np.concatenate([x, y, x]),
        Arg(),
        Arg("2,3"),
    ),
    _moves(
        "concat_last",
        lambda x, y: ops.concat([x, y], -1),
        lambda x, y: np.concatenate([x, y], -1),
        Arg(),
        Arg("n,2"),
    ),
    _pad("pad", [(1, 2, 0), (0, 1, 0)]),
    _pad("pad_interior", [(1, 0, 2), (0, 1, 1)]),
    _pad("pad_negative", [(-1, 2, 0), (-1, -2, 2)]),
    _moves(
        "dynamic_slice",
        lambda x, i: ops.dynamic_slice(x, [0, i], (x.shape[0], 2)),
        lambda x, i: dynamic_slice(x, [0, i], (len(x), 2)),
        Arg("n,5"),
        _index(""),
    ),
    _moves(
        "dynamic_slice_of_rows",
        lambda x, i, j: ops.dynamic_slice(x, [i, j], (2, 1)),
        lambda x, i, j: dynamic_slice(x, [i, j], (2, 1)),
        Arg("n+2,3"),
        _index("", dtype=np.int64),
        _index(""),
    ),
    _moves(
        "dynamic_update",
        lambda x, update, i, j: ops.dynamic_update_slice(x, update, [i, j]),
        lambda x, update, i, j: dynamic_update(x, update, [i, j]),
        Arg("n+2,5"),
        Arg("n,2"),
        _index(""),
        _index(""),
    ),
    _moves(
        "gather",
        lambda x, i: ops.gather(x, [i], [0]),
        lambda x, i: gather(x, [i], [0], [1])[:, :, 0],
        Arg(),
        _index("2,3"),
    ),
    _moves(
        "gather_two_axes",
        lambda x, i, j: ops.gather(x, [i, j], [2, 0]),
        lambda x, i, j: gather(x, [i, j], [2, 0], [1, 1])[:, 0, :, 0],
        Arg("3,n,4"),
        _index("n"),
        _index("n", dtype=np.uint8),
    ),
    _moves(
        "gather_windows",
        lambda x, i: ops.gather(x, [i], [1], [2]),
        lambda x, i: gather(x, [i], [1], [2]),
        Arg("n,5"),
        _index("4"),
    ),
    *(_scatter(f"scatter_{how}", how, [*ROWS, _index("6", -1, 4)]) for how in COMBINERS),
    *(
        _scatter(f"scatter_{how}_unique", how, [*ROWS, _index("6", make=_distinct)], unique=True)
        for how in COMBINERS
    ),
    *(
        _scatter(f"scatter_{how}_windows", how, [Arg("n,5"), Arg("3,n,2"), _index("3", 0, 4)], [1])
        for how in ("set", "add")
    ),
    _scatter(
        "scatter_two_axes",
        "set",
        [Arg("2,3,2"), Arg("n,3"), _index("n", 0, 2), _index("n", 0, 1)],
        [2, 0],
    ),
]
