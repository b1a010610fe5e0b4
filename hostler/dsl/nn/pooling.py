"""Max and average pooling in any number of dimensions, with PyTorch's results."""

from __future__ import annotations

from typing import Any

from hostler.dsl.nn.arguments import floats
from hostler.dsl.nn.sliding import check_fits, data_axes, per_axis, to_padding
from hostler.errors import ShapeError
from hostler.ir import dims, ops
from hostler.ir.builder import emit
from hostler.ir.emit import prims
from hostler.ir.graph import Value
from hostler.runtime.array import ArrayLike
from hostler.tracing.eager import operation
from hostler.tracing.values import to_value
from hostler.transforms.expand.activations import widened


def _plan(
    name: str,
    x: Value,
    window: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    channels_last: bool,
) -> tuple[dict[str, Any], ops.Padding]:
    """The attributes of a pooling op, and the padding that was asked for."""
    axes = data_axes(name, x.type, channels_last)[2:]
    space, count = [x.shape[axis] for axis in axes], len(axes)
    sizes, gaps = (
        per_axis(name, "window", window, count),
        per_axis(name, "dilation", dilation, count),
    )
    strides = sizes if stride is None else per_axis(name, "stride", stride, count)
    reaches = list(map(ops.dilated, sizes, gaps))
    asked = ends = to_padding(name, padding, space, reaches, strides)
    for pair, reach in zip(asked, reaches, strict=True):
        if any(isinstance(size, int) and not 0 <= size < reach for size in pair):
            raise ShapeError(
                f"the 'padding' of {name} is {pair}, and must be from 0 to {reach - 1} "
                f"for a window that spans {reach}"
            )
    if ceil_mode:
        ends = ()
        for size, reach, step, (low, high) in zip(space, reaches, strides, asked, strict=True):
            # A last, partial window counts only if it starts before the padding at the end.
            last = dims.min_size(
                (size + low + high - reach + step - 1) // step, (size + low - 1) // step
            )
            ends += (
                (low, last * step + reach - size - low if dims.upper_bound(last) >= 0 else high),
            )
    check_fits(name, "window", space, reaches, ends)
    return {
        "axes": axes,
        "window": sizes,
        "strides": strides,
        "padding": ends,
        "dilation": gaps,
    }, asked


@operation("x")
def max_pool(
    x: ArrayLike,
    window: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    *,
    dilation: Any = 1,
    channels_last: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window over x [N, C, *space]. The first maximum gets the gradient.

    `stride` is the window by default. The other options are as in `conv`. `ceil_mode` keeps a last
    window that is partial. `return_indices` adds where each maximum lies in the flattened space.
    """
    value = to_value(x)
    plan, _ = _plan("max_pool", value, window, stride, padding, dilation, ceil_mode, channels_last)
    largest = emit(ops.PoolMax(**plan), value)
    return (largest, emit(ops.PoolArgmax(**plan), value)) if return_indices else largest


@operation("x")
def avg_pool(
    x: ArrayLike,
    window: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    *,
    dilation: Any = 1,
    count_include_pad: bool = True,
    channels_last: bool = False,
) -> Value:
    """The mean of each window over x [N, C, *space], with the options of `max_pool`.

    Padding counts as zeros, unless `count_include_pad` is False. What `ceil_mode` adds does not.
    """
    (value,) = floats("avg_pool", x)
    plan, asked = _plan(
        "avg_pool", value, window, stride, padding, dilation, ceil_mode, channels_last
    )
    op = ops.PoolSum(**plan)
    total = emit(op, widened(value))
    counts = prims.constant(1, total.dtype)
    for i, axis in enumerate(op.axes):
        size, (low, high) = value.shape[axis], asked[i]
        first, stop = (0, size + low + high) if count_include_pad else (low, size + low)
        if first == 0 and dims.always_at_most(size + low + op.padding[i][1], stop):
            counts = counts * op.window[i]
            continue
        taps = (total.shape[axis], op.window[i])
        places = prims.iota(taps, 0) * op.strides[i] + prims.iota(taps, 1) * op.dilation[i]
        inside = prims.reduce_sum(
            prims.convert((places >= first) & (places < stop), total.dtype), 1
        )
        counts = counts * prims.expand_dims(inside, range(1, total.rank - axis))
    return prims.convert(total / counts, value.dtype)
