"""Finds the RMS norm that gives a product its input, which few_rows.cc can work out itself."""

from __future__ import annotations

from typing import NamedTuple

from hostler.compiler import modules
from hostler.compiler.mlir import MlirValue, ir
from hostler.compiler.modules import splat_of
from hostler.specialize.kernels.cpu.epilogue import per_channel


class Norm(NamedTuple):
    """`x / √(factor Σx² + epsilon) * gain` for each row of x. `gain` has one array or none."""

    x: MlirValue
    gain: tuple[MlirValue, ...]
    factor: float
    epsilon: float


def norm_that_gives(y: MlirValue, width: int) -> Norm | None:
    """For rows of `width`. Roundings to a narrower float on the way are left out, as XLA may."""
    y = _before_conversions(y)
    gained = [(a, per_channel(b, width)) for a, b in _both_orders(y, "multiply")]
    for scaled, *gain in [(y,), *((_before_conversions(a), g) for a, g in gained if g)]:
        for x, scale in _both_orders(scaled, "multiply"):
            is_wide = isinstance(x.type.element_type, ir.F32Type) and x.type.shape[-1:] == [width]
            if is_wide and (found := _inverse_root(x, scale)):
                return Norm(x, tuple(gain), *found)
    return None


def _inverse_root(x: MlirValue, scale: MlirValue) -> tuple[float, float] | None:
    """The factor and the epsilon, if `scale` repeats each row's inverse root along that row."""
    if modules.maker(scale) != "stablehlo.broadcast_in_dim":
        return None
    root, axes = scale.owner.operands[0], scale.owner.attributes["broadcast_dimensions"]
    varying = [axis for axis, size in zip(axes, root.type.shape, strict=True) if size > 1]
    if varying != [axis for axis, size in enumerate(x.type.shape[:-1]) if size > 1]:
        return None
    if modules.maker(root := _before_reshapes(root)) != "stablehlo.rsqrt":
        return None
    for mean, added in _both_orders(_before_reshapes(root.owner.operands[0]), "add"):
        if (epsilon := splat_of(added)) is None:
            continue
        mean = _before_reshapes(mean)
        sums = [(total, splat_of(by)) for total, by in _both_orders(mean, "multiply")]
        sums += [
            (total, 1 / n) for total, by in _both_orders(mean, "divide")[:1] if (n := splat_of(by))
        ]
        for total, factor in sums:
            if factor and _sums_squares(_before_reshapes(total), x):
                return factor, epsilon
    return None


def _sums_squares(total: MlirValue, x: MlirValue) -> bool:
    if modules.maker(total) != "stablehlo.reduce" or len(total.owner.operands) != 2:
        return False
    (squares, start), body = total.owner.operands, total.owner.regions[0].blocks[0]
    *_, end = body.operations
    return (
        list(total.owner.attributes["dimensions"]) == [x.type.rank - 1]
        and splat_of(start) == 0
        and tuple(body.arguments) in _both_orders(end.operands[0], "add")
        and (x, x) in _both_orders(squares, "multiply")
    )


def _both_orders(y: MlirValue, name: str) -> list[tuple[MlirValue, MlirValue]]:
    if modules.maker(y) != f"stablehlo.{name}":
        return []
    a, b = y.owner.operands
    return [(a, b), (b, a)]


def _before_reshapes(y: MlirValue) -> MlirValue:
    while modules.maker(y) == "stablehlo.reshape":
        y = y.owner.operands[0]
    return y


def _before_conversions(y: MlirValue) -> MlirValue:
    """Only those between float32 and bfloat16, which have one range."""
    while modules.maker(y := _before_reshapes(y)) == "stablehlo.convert":
        pair = y, y.owner.operands[0]
        if not all(isinstance(x.type.element_type, ir.F32Type | ir.BF16Type) for x in pair):
            break
        y = pair[1]
    return y
