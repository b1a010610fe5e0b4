"""Convolution in any number of dimensions, its two gradients, and transposed convolution."""

from __future__ import annotations

from typing import Any

from hostler.dsl.nn.arguments import check_shape, floats
from hostler.dsl.nn.sliding import check_fits, data_axes, per_axis, to_padding
from hostler.errors import ArgumentError, ShapeError
from hostler.ir import dims, ops
from hostler.ir.builder import emit
from hostler.ir.emit import prims
from hostler.ir.graph import Value
from hostler.ir.types import TensorType
from hostler.runtime.array import ArrayLike
from hostler.tracing.eager import operation
from hostler.tracing.values import to_int, to_shape
from hostler.transforms.expand import windows


def _kernel_axes(name: str, rank: int, w: TensorType, channels_last: bool) -> ops.Axes:
    if w.rank != rank:
        raise ShapeError(f"the weight 'w' of {name}, {w}, has {w.rank} axes, and 'x' has {rank}")
    return (rank - 1, rank - 2, *range(rank - 2)) if channels_last else tuple(range(rank))


def _plan(
    name: str,
    x: TensorType,
    w: TensorType,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    channels_last: bool,
    tf32: bool,
) -> ops.Conv:
    """The op for a user's arguments, which are checked in the user's terms."""
    axes, kernel_axes = (
        data_axes(name, x, channels_last),
        _kernel_axes(name, x.rank, w, channels_last),
    )
    _, channels, *space = (x.shape[axis] for axis in axes)
    outputs, inputs, *window = (w.shape[axis] for axis in kernel_axes)
    groups = to_int(groups, f"the 'groups' of {name}")
    for count, whose in ((channels, "channels of 'x'"), (outputs, "output channels of 'w'")):
        if groups < 1 or count % groups != 0:
            raise ShapeError(f"the {groups} 'groups' of {name} do not divide the {count} {whose}")
    if inputs * groups != channels:
        each = f" in each of its {groups} groups" if groups > 1 else ""
        raise ShapeError(
            f"the weight 'w' of {name}, {w}, takes {inputs} channels, "
            f"and 'x', {x}, has {channels // groups}{each}"
        )
    strides = per_axis(name, "stride", stride, len(space))
    gaps = per_axis(name, "dilation", dilation, len(space))
    reaches = list(map(ops.dilated, window, gaps))
    ends = to_padding(name, padding, space, reaches, strides)
    check_fits(name, "w", space, reaches, ends)
    ones = (1,) * len(space)
    return ops.Conv(axes, kernel_axes, axes, strides, ends, ones, gaps, groups, 1, bool(tf32))


def _flipped(op: ops.Conv, w: Value, flip_kernel: bool) -> Value:
    return prims.reverse(w, op.kernel_axes[2:]) if flip_kernel else w


def _with_bias(name: str, y: Value, bias: Value | None, axis: int) -> Value:
    check_shape(name, "bias", bias, (y.shape[axis],), "there is one for each output channel")
    return y if bias is None else y + prims.broadcast(bias, y.shape, [axis])


@operation("x", "w", "bias")
def conv(
    x: ArrayLike,
    w: ArrayLike,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    flip_kernel: bool = False,
    *,
    bias: ArrayLike | None = None,
    channels_last: bool = False,
    tf32: bool = False,
) -> Value:
    """Slides w [O, C/groups, *window] over x [N, C, *space], giving [N, O, *space].

    With `channels_last`, x is [N, *space, C] and w is [*window, C/groups, O]. `stride` and
    `dilation` are an int, or one for each axis of space. So is `padding`, where an axis may have a
    (before, after) pair; it may also be "valid" or "same". As in PyTorch this is a correlation,
    unless `flip_kernel`. `tf32` lets a GPU round float32 operands to 10 bits.
    """
    data, kernel, offset = floats("conv", x, w, bias, optional=1)
    op = _plan(
        "conv", data.type, kernel.type, stride, padding, dilation, groups, channels_last, tf32
    )
    y = emit(op, data, _flipped(op, kernel, flip_kernel))
    return _with_bias("conv", y, offset, op.output_axes[1])


def _check_gradient(name: str, op: ops.Conv, given: Value, x: TensorType, w: TensorType) -> None:
    (result,) = op.result_types(x, w)
    check_shape(name, "gradient", given, result.shape, f"that is what conv makes of {x} and {w}")


@operation("gradient", "w")
def conv_input_gradient(
    gradient: ArrayLike,
    w: ArrayLike,
    input_shape: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    flip_kernel: bool = False,
    *,
    channels_last: bool = False,
    tf32: bool = False,
) -> Value:
    """The gradient of `conv` for an x of `input_shape`, from the `gradient` of its result."""
    name = "conv_input_gradient"
    given, kernel = floats(name, gradient, w)
    x = given.type.with_shape(to_shape(input_shape))
    op = _plan(name, x, kernel.type, stride, padding, dilation, groups, channels_last, tf32)
    _check_gradient(name, op, given, x, kernel.type)
    return windows.conv_input_gradient(op, given, _flipped(op, kernel, flip_kernel), x.shape)


@operation("gradient", "x")
def conv_weight_gradient(
    gradient: ArrayLike,
    x: ArrayLike,
    weight_shape: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    flip_kernel: bool = False,
    *,
    channels_last: bool = False,
    tf32: bool = False,
) -> Value:
    """The gradient of `conv` for a w of `weight_shape`, from the `gradient` of its result."""
    name = "conv_weight_gradient"
    given, data = floats(name, gradient, x)
    w = given.type.with_shape(to_shape(weight_shape))
    op = _plan(name, data.type, w, stride, padding, dilation, groups, channels_last, tf32)
    _check_gradient(name, op, given, data.type, w)
    return _flipped(op, windows.conv_kernel_gradient(op, given, data, w.shape), flip_kernel)


@operation("x", "w", "bias")
def conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    flip_kernel: bool = False,
    *,
    output_padding: Any = 0,
    bias: ArrayLike | None = None,
    channels_last: bool = False,
    tf32: bool = False,
) -> Value:
    """The transpose of `conv` with the same w and options, so w is [C, O/groups, *window].

    An axis of size n becomes (n - 1) stride + the window's span - its padding + `output_padding`,
    or n stride with "same". With `channels_last`, w is [*window, O/groups, C].
    """
    name = "conv_transpose"
    data, kernel, offset = floats(name, x, w, bias, optional=1)
    axes = data_axes(name, data.type, channels_last)
    batch, channels, *space = (data.shape[axis] for axis in axes)
    kernel_axes = _kernel_axes(name, data.rank, kernel.type, channels_last)
    inputs, outputs, *window = (kernel.shape[axis] for axis in kernel_axes)
    if inputs != channels:
        raise ShapeError(
            f"the weight 'w' of {name}, {kernel.type}, takes {inputs} channels, "
            f"and 'x', {data.type}, has {channels}"
        )
    if to_int(groups, f"the 'groups' of {name}") < 1 or channels % groups != 0:
        raise ShapeError(
            f"the {groups} 'groups' of {name} do not divide the {channels} channels of 'x'"
        )
    strides = per_axis(name, "stride", stride, len(space))
    extras = per_axis(name, "output_padding", output_padding, len(space), least=0)
    gaps = per_axis(name, "dilation", dilation, len(space))
    if any(extra >= max(steps) for extra, *steps in zip(extras, strides, gaps, strict=True)):
        raise ArgumentError(
            f"the 'output_padding' of {name} is below its stride or dilation, not {extras}"
        )
    reaches = list(map(ops.dilated, window, gaps))
    grown = [size * step for size, step in zip(space, strides, strict=True)]
    ends = to_padding(name, padding, grown, reaches, strides)
    if not (isinstance(padding, str) and padding.lower() == "same"):
        listed = zip(grown, strides, reaches, ends, strict=True)
        grown = [size - step + reach - low - high for size, step, reach, (low, high) in listed]
    sizes = [batch, outputs * groups, *(a + b for a, b in zip(grown, extras, strict=True))]
    if any(dims.upper_bound(size) < 1 for size in sizes[2:]):
        raise ShapeError(f"the 'padding' of {name}, {ends}, leaves nothing of {data.type}")
    shape = tuple(sizes[axes.index(axis)] for axis in range(data.rank))
    op = ops.Conv(
        axes, kernel_axes, axes, strides, ends, (1,) * len(space), gaps, groups, 1, bool(tf32)
    )
    y = windows.conv_input_gradient(op, data, _flipped(op, kernel, flip_kernel), shape)
    return _with_bias(name, y, offset, axes[1])
